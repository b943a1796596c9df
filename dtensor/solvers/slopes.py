"""The passes of a fit under any loss. Models and losses are in the data's own units."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.blocked.questions import Output, Question, Residual
from dtensor.kernels import slopes
from dtensor.kernels.forms import Form, Kruskal, in_double
from dtensor.kernels.products import Array, Box
from dtensor.objectives.losses import Loss

_MOST_ZEROS = 2**33  # entries of a sparse tensor that a pass may visit; it then takes minutes


class Census(Question):
    def __init__(self, loss: Loss, order: int) -> None:
        self.kernel, self.loss, self.summed = slopes.census, loss, tuple(range(order))

    def arguments(self, box: Box | None) -> tuple[Any, ...]:
        return self.loss, _corner(box, len(self.summed))

    def outputs(self, shape: Sequence[int]) -> list[Output]:
        return [Output((2,), (None,))]


class Slopes(Residual):
    def __init__(self, form: Form, loss: Loss, derive: bool = True) -> None:
        super().__init__(form)
        self.kernel, self.loss, self.derive = slopes.slopes, loss, derive  # type: ignore[assignment]

    def arguments(self, box: Box | None) -> tuple[Any, ...]:
        corner = None if self.derive else _corner(box, len(self.factors))
        return *super().arguments(box), self.loss, corner

    def outputs(self, shape: Sequence[int]) -> list[Output]:
        outputs, form = [Output((2,), (None,))], self.form
        whole = [mode if f is None else None for mode, f in enumerate(form.factors)]
        for mode, part in zip(slopes.part_modes(form), slopes.parts(form) if self.derive else ()):
            along = whole if mode is None else [mode, None]
            outputs.append(Output((2, *part.shape), (None, *along)))
        return outputs


def _corner(box: Box | None, order: int) -> list[int]:
    return [0] * order if box is None else [rows.start for rows in box]


class Totals(NamedTuple):
    nonzeros: int
    sum: float


def census(tensor: BlockedTensor, loss: Loss) -> Totals:
    """One pass, which refuses data that is outside the loss's domain."""
    nonzeros, total = tensor.ask(Census(loss, tensor.ndim))[0]
    return Totals(round(nonzeros), float(total))


def visits_zeros(tensor: BlockedTensor, loss: Loss) -> bool:
    """Whether a pass over a sparse tensor costs as much as one over a dense one."""
    return tensor.is_sparse and not tensor.has_gaps and loss.slope_at_zero is None


def require_affordable(tensor: BlockedTensor, loss: Loss) -> None:
    if visits_zeros(tensor, loss) and tensor.size > _MOST_ZEROS:
        raise ValueError(
            f"loss={loss.name or loss!r} has a cost at every zero, so each pass would visit all "
            f'{tensor.size:,} entries of this sparse tensor. Use loss="poisson", which visits '
            "only the nonzeros; or fill_value=nan, if the absent entries are missing."
        )


def unweighted(form: Form) -> Form:
    """In float64, and with CP weights spread evenly over the factors."""
    form = in_double(form)
    if not isinstance(form, Kruskal):
        return form
    roots = np.abs(form.weights) ** (1 / len(form.factors))
    first, *others = (factor * roots for factor in form.factors)
    return Kruskal(np.ones(len(roots)), [first * np.sign(form.weights), *others])


def measure(tensor: BlockedTensor, form: Form, loss: Loss) -> tuple[float, float, list[Array]]:
    """The loss, the squared distance times the tensor's scale, and the slopes of each part."""
    (value, distance), *each = tensor.ask(Slopes(form, loss))
    return float(value), max(float(distance), 0.0), each
