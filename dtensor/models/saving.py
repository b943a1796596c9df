"""Models as bundles, in the layout that docs/format.md describes."""

from typing import Any

from dtensor.analysis.absent import AbsentLoss
from dtensor.formats.factored import Factored
from dtensor.kernels.forms import Kruskal
from dtensor.kernels.products import Array
from dtensor.objectives import is_named
from dtensor.objectives.losses import Loss
from dtensor.storage.encoding import encode

KIND = "model"


def pack(model: Factored) -> tuple[dict[str, Array], dict[str, Any]]:
    """A model's named arrays and its JSON metadata."""
    kind, first = ("cp", "weights") if isinstance(model.form, Kruskal) else ("tucker", "core")
    arrays = {first: model.form.head}
    arrays |= {f"factor_{n}": f for n, f in enumerate(model.factors) if f is not None}
    arrays |= {f"unobserved_{n}": mask for n, mask in enumerate(model.unobserved)}
    arrays |= {f"weighting_{n}": w for n, w in enumerate(model.weighting or ())}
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
        "weighting": None if model.weighting is None else len(model.weighting),
        "loss": model.loss and _described(model.loss),
    }
    return arrays, encode(metadata, arrays)


def _described(loss: Loss) -> dict[str, Any]:
    """A user's own loss is code, which is never saved."""
    if is_named(loss):
        return {"name": loss.name, "settings": loss.settings()}
    own = loss.called if isinstance(loss, AbsentLoss) else type(loss).__name__
    return {"own": own, "has_link": bool(loss.has_link)}
