"""Models as bundles. docs/format.md describes the layout, which must stay readable for good."""

import os
from collections.abc import Mapping
from typing import Any

from dtensor.formats.labels import Coordinate, Labels
from dtensor.formats.report import Report
from dtensor.formats.units import Preprocessing
from dtensor.kernels.products import Array
from dtensor.models.base import Model
from dtensor.models.cp import CPModel
from dtensor.models.tucker import TuckerModel
from dtensor.storage.encoding import decode, encode

KIND = "model"


def save(
    model: Model,
    path: str | os.PathLike[str],
    overwrite: bool,
    storage_options: Mapping[str, Any] | None,
) -> None:
    """See `Model.save`."""
    from dtensor.storage import bundle, folder

    bundle.write(folder.Folder(path, storage_options), KIND, *pack(model), overwrite=overwrite)


def load(
    path: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
) -> TuckerModel | CPModel:
    """Read a model that `save` wrote, and check it against its checksums.

    Parameters
    ----------
    path : str or path
        A folder, or an fsspec URL.
    storage_options : mapping, optional
        Passed to the URL's file system.

    Raises
    ------
    FileNotFoundError
        If there is nothing at `path`.
    ValueError
        If `path` is not a model, is damaged, or was written in a newer format.
    """
    from dtensor.storage import bundle, folder

    return unpack(*bundle.read(folder.Folder(path, storage_options), KIND))


def pack(model: Model) -> tuple[dict[str, Array], dict[str, Any]]:
    """A model's named arrays and its JSON metadata."""
    kind, first = ("cp", "weights") if isinstance(model, CPModel) else ("tucker", "core")
    arrays = {first: model.form[0]}
    arrays |= {f"factor_{n}": f for n, f in enumerate(model.factors) if f is not None}
    arrays |= {f"unobserved_{n}": mask for n, mask in enumerate(model.unobserved)}
    report = labels = preprocessing = None
    if (units := model.preprocessing) is not None:
        preprocessing = {"centered": list(units.centered), "scaled": list(units.scaled)}
        arrays |= {name: a for name in ("offset", "scale") if (a := vars(units)[name]) is not None}
    if model.report is not None:
        report = vars(model.report) | {
            "history": [float(error) for error in model.report.history],
            "details": {name: list(records) for name, records in model.report.details.items()},
        }
    if model.labels is not None:
        labels = vars(model.labels) | {
            "dims": list(model.labels.dims),
            "coords": {
                name: {"dims": list(c.dims), "values": c.values, "attrs": c.attrs}
                for name, c in model.labels.coords.items()
            },
        }
    metadata = {
        "type": kind,
        "order": model.ndim,
        "error": model.error,
        "report": report,
        "labels": labels,
        "preprocessing": preprocessing,
        "unobserved": len(model.unobserved),
        "nonnegative": list(model.nonnegative),
    }
    return arrays, encode(metadata, arrays)


def unpack(arrays: Mapping[str, Array], metadata: Mapping[str, Any]) -> TuckerModel | CPModel:
    """The inverse of `pack`."""
    fields = decode(metadata, arrays)
    report, labels = fields["report"], fields["labels"]
    if report is not None:
        details = {name: tuple(records) for name, records in report["details"].items()}
        report = Report(**report | {"history": tuple(report["history"]), "details": details})
    if labels is not None:
        coords = {
            name: Coordinate(tuple(c["dims"]), c["values"], c["attrs"])
            for name, c in labels["coords"].items()
        }
        labels = Labels(**labels | {"dims": tuple(labels["dims"]), "coords": coords})
    factors: list[Any] = [arrays.get(f"factor_{n}") for n in range(fields["order"])]
    model, first = (CPModel, "weights") if fields["type"] == "cp" else (TuckerModel, "core")
    if (units := fields.get("preprocessing")) is not None:
        modes = tuple(units["centered"]), tuple(units["scaled"])
        units = Preprocessing(*modes, arrays.get("offset"), arrays.get("scale"))
    masks = [arrays[f"unobserved_{n}"] for n in range(fields.get("unobserved", 0))]
    return model(
        arrays[first],
        factors,
        error=fields["error"],
        report=report,
        labels=labels,
        preprocessing=units,
        unobserved=masks,
        nonnegative=fields.get("nonnegative", ()),
    )
