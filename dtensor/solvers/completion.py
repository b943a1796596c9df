"""A tensor with gaps or weights, completed by a model, for methods that need complete data.

With W the weights, which are 0 in the gaps and at most 1, the completion by a model M is

    M + step · W (X − M).

The distance to it, over `step`, has the gradient of the weighted distance to X at M. With a step
of 1 it also bounds that from above (Kiers, 1997), so whatever lowers one lowers the other. Where a
share ρ is observed at random, a step of 1 / ρ gives it the right curvature too.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dtensor.blocked import BlockedTensor, coverage
from dtensor.kernels import cells, gaps
from dtensor.kernels.forms import Tucker
from dtensor.kernels.products import Array, Box, Factors
from dtensor.solvers.target import coordinates

GAPS = "gaps", "weights that are not a product along modes"
"""For the `supports` of a method that works on completions."""


def longest_step(tensor: BlockedTensor) -> float:
    """The step that suits the best observed slice."""
    return 1 / coverage.survey(tensor).densities[2]


class Completion:
    """Answers projections without being formed, so sparse data stays sparse.

    `misfit` is the data's `BlockedTensor.misfit` for the model, or some `Slices` of that.
    """

    def __init__(self, misfit: Any, model: Tucker, step: float) -> None:
        self.misfit, self.model, self.step = misfit, model, step
        self.shape, self.budget, self.is_sparse = misfit.shape, misfit.budget, misfit.is_sparse

    @property
    def distance(self) -> float:
        """From the model to the data, as the first projection has measured it."""
        return self.misfit.energy

    def project(self, factors: Factors) -> Array:
        view = self.step * self.misfit.project(factors)
        view += coordinates(self.model, factors).dense()
        return view


def completed(
    tensor: BlockedTensor, model: Tucker | None, steps: Array, blanks: Sequence[Array] = ()
) -> BlockedTensor:
    """The completion of a dense tensor, by a model in the data's own units or by zeros.

    `steps` and `blanks` broadcast against it. It is zero wherever one of `blanks` is true.
    """

    def cut(box: Box) -> tuple[Any, ...]:
        return model and model.cut(box), *(cells.cut(a, box) for a in (steps, *blanks))

    whole = tensor.mapped(_complete, cut)
    whole.has_gaps = False
    return whole


def _complete(values: Array, model: Tucker | None, steps: Array, *blanks: Array) -> Array:
    whole = np.asarray(gaps.misfit(values, model, 1.0))
    if model is not None:
        whole *= steps
        whole += model.dense()
    for blank in blanks:
        whole *= ~blank
    return whole
