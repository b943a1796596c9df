"""Reading a saved model. Every layout that has been released must stay readable."""

from collections.abc import Mapping
from typing import Any

from dtensor.analysis.absent import AbsentLoss
from dtensor.formats.labels import Coordinate, Labels
from dtensor.formats.report import Report
from dtensor.formats.units import Preprocessing
from dtensor.kernels.products import Array
from dtensor.models.cp import CPModel
from dtensor.models.saving import KIND
from dtensor.models.tucker import TuckerModel
from dtensor.objectives import restored
from dtensor.objectives.losses import Loss
from dtensor.options import Location
from dtensor.storage.encoding import decode


def load(
    path: Location, *, loss: Loss | None = None, storage_options: Mapping[str, Any] | None = None
) -> TuckerModel | CPModel:
    """Read a model that `save` wrote, and check it against its checksums.

    Parameters
    ----------
    path : str or path
        A folder, or an fsspec URL.
    loss : Loss, optional
        Your own loss, if the model was fitted with one. Only its name is saved.
    storage_options : mapping, optional
        Passed to the URL's file system.

    Raises
    ------
    FileNotFoundError
        If there is nothing at `path`.
    ValueError
        If `path` is not a model, is damaged, or was written in a newer format.
    """
    from dtensor.storage import bundle

    model = unpack(*bundle.read(bundle.Folder(path, storage_options), KIND))
    if loss is not None:
        if not isinstance(model.loss, AbsentLoss):
            raise ValueError("This model was not fitted with a loss of your own, so give no loss.")
        if not isinstance(loss, Loss) or loss.has_link != model.loss.has_link:
            raise ValueError(f"loss must be the {model.loss.called} of the fit, not {loss!r}.")
        model.loss = loss
    return model


def unpack(arrays: Mapping[str, Array], metadata: Mapping[str, Any]) -> TuckerModel | CPModel:
    """The inverse of `saving.pack`."""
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
    count = fields.get("weighting", 0)
    if (loss := fields.get("loss")) is not None:
        loss = AbsentLoss(loss["own"], loss["has_link"]) if "own" in loss else restored(**loss)
    return model(
        arrays[first],
        factors,
        error=fields["error"],
        report=report,
        labels=labels,
        preprocessing=units,
        unobserved=masks,
        nonnegative=fields.get("nonnegative", ()),
        weighting=None if count is None else [arrays[f"weighting_{n}"] for n in range(count)],
        loss=loss,
    )
