"""Judging a model by a loss other than least squares."""

from typing import Any

import numpy as np

from dtensor.analysis import weighted
from dtensor.analysis.absent import required
from dtensor.blocked import BlockedTensor, serial_blas
from dtensor.blocked.totals import Tile, totals
from dtensor.formats.factored import Factored
from dtensor.kernels.dense import Modes
from dtensor.kernels.forms import Form
from dtensor.kernels.products import Array
from dtensor.objectives.losses import Loss
from dtensor.solvers.likelihood import solve_mode, total_loss


def mean_loss(model: Factored, x: Any, weight: Any, loss: Loss) -> float:
    """See `Model.score`."""
    linked = required(loss).has_link or model._link() is not None
    if (linked and type(loss) is not type(model.loss)) or (
        loss.nonnegative and model.preprocessing
    ):
        raise ValueError(
            f"loss={loss.name or loss!r} does not suit this model, whose factors multiply out to "
            "something else than that loss expects."
        )
    job, weights = weighted.against(model, x, weight)
    tensor, _ = weighted.as_fitted(model, job.tensor, weights, absorb=False)
    with serial_blas():
        total = total_loss(tensor, model.form, loss)
    if not (mass := _masses(tensor, ()).item() if tensor.has_gaps else tensor.size):
        raise ValueError("The data has no observed entry where the model has a value.")
    return total / mass


def best_rows(tensor: BlockedTensor, form: Form, mode: int, loss: Loss, nonnegative: bool) -> Array:
    """One factor for the rest of `form`, with NaN for a slice that has no observation."""
    rows = solve_mode(tensor, form, mode, loss, nonnegative)
    if tensor.has_gaps:
        rows[_masses(tensor, (mode,)).ravel() == 0] = np.nan
    return rows


def _masses(tensor: BlockedTensor, kept: Modes) -> Array:
    """The sums of the weights of the observed entries."""
    return totals(tensor, _seen, [[kept]])[0][0]


def _seen(tile: Tile) -> list[Array]:
    return [tile.seen]
