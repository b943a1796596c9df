"""What a solver says of itself before it reads, for plans and for the memory budget."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.blocked.questions import Projection, Question


class Outline(NamedTuple):
    questions: list[Question]
    """Each kind that it asks, with `blank` arguments."""
    held: int
    """The bytes of its models and of the workspace for their algebra, at the peak."""
    first: float = 1
    """Passes up to the end of the first sweep."""
    each: float = 0
    """Passes for each later sweep."""
    sweeps: int = 1
    """That a fit usually takes."""

    @property
    def passes(self) -> float:
        return self.first + self.each * (self.sweeps - 1)

    def peak(self, tensor: BlockedTensor) -> int:
        """The bytes in use between passes: its own, the largest answer, and a rearranged copy."""
        answers = (question.outputs(tensor.shape) for question in self.questions)
        entries = max(sum(math.prod(output.shape) for output in each) for each in answers)
        return self.held + 2 * tensor.precision.itemsize * entries

    def after(self, start: "Outline") -> "Outline":
        """The same, if its first sweep begins with the whole of `start`."""
        both = start.questions + self.questions, max(start.held, self.held)
        return Outline(*both, start.passes + self.first, self.each, self.sweeps)


def blank(*shape: int) -> Any:
    """An array that takes no memory."""
    return np.broadcast_to(0.0, shape)


def blanks(shape: Sequence[int], widths: Sequence[int | None]) -> list[Any]:
    return [w and blank(n, w) for n, w in zip(shape, widths)]


def projection(factors: Sequence[Any], keeps: Sequence[tuple[int, ...]] = ((),)) -> Question:
    return Projection(factors, keeps, [None] * len(keeps))


def held(shape: Sequence[int], widths: Sequence[int | None], factors: float, cores: float) -> int:
    """The bytes of so many copies of all factors, and of the core."""
    rows = sum(n * w for n, w in zip(shape, widths) if w)
    return round(8 * (factors * rows + cores * math.prod(w or n for n, w in zip(shape, widths))))
