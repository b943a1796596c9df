"""What a checkpoint remembers of passes, so that asking the same questions again reads nothing.

A solver's sweep may hold many passes. A rerun starts that sweep again, and is given the answers
that the last run had, and the finished part of the pass that it was in.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dtensor.blocked.questions import Question
from dtensor.blocked.sources import Source
from dtensor.blocked.tasks import arrays_in
from dtensor.blocked.tiling import Tiles
from dtensor.kernels.products import Array, Box
from dtensor.kernels.reading import Reading

_PIECE = 2**16
_ROUNDING = 1e-9  # a rerun on another kind of processor asks the same only to round-off


@dataclass
class Tally:
    """A pass, finished or not: the sum of the shares of its first `done` tiles."""

    measure: bool
    """Whether it sums the squared norm."""
    boxes: Sequence[Box] = field(default_factory=list)
    done: int = 0
    arrays: dict[int, Array] = field(default_factory=dict)
    energy: float = 0.0
    peak: float = 0.0
    gap: str | None = None
    """The message, if a missing value ended it."""
    sound: bool = True
    """False while a share is being added."""
    complete: bool = False
    signature: tuple[str, Array] | None = None
    checksum: Array | None = None
    """Of the values that those tiles held, if it sums that."""
    strays: Array | None = None
    """The places of the gaps that they read as zeros."""
    spared: int = 0
    """The entries that were not read: they had been kept, or a gap came first."""

    def packed(self) -> "Tally":
        """With its boxes as one array, for a checkpoint."""
        bounds: Any = Tiles.of(self.boxes).bounds
        return replace(self, boxes=bounds)

    def unpacked(self) -> "Tally":
        return replace(self, boxes=Tiles(np.asarray(self.boxes)))


class Journal:
    """The passes since the last sweep ended."""

    def __init__(self, changed: Callable[[], None], earlier: Iterable[Tally] = ()) -> None:
        """`changed` is called whenever there is more to save. `earlier` is the last run's."""
        self.changed = changed
        self.finished: list[Tally] = []
        self.nbytes = 0
        """The passes that are not saved yet, and the size of their answers."""
        self.current: Tally | None = None
        self.replayed = 0
        """How many of the earlier passes have been asked for again, in their order."""
        self._earlier: Iterator[Tally] | None = iter(earlier)

    def drop_finished(self) -> None:
        self.finished, self.nbytes = [], 0

    def clear(self) -> None:
        self.drop_finished()
        self.current, self.replayed, self._earlier = None, 0, None

    def begin(self, source: Source, question: Question, reading: Reading, share: float) -> Tally:
        """The last run's tally, if this is the question that it asked next. Else an empty one."""
        arrays = list(arrays_in((question.given(), source.given())))
        sizes = [a.shape for a in arrays], question.outputs(source.shape), round(float(share), 12)
        how = reading.dtype.name, float(reading.scale), bool(reading.gaps)
        signature = f"{question.name} {source.steps} {sizes} {how}", np.array([*map(marks, arrays)])
        tally = next(self._earlier or iter(()), None)
        if not (tally and _same(tally.signature, signature) and tally.measure >= reading.measure):
            tally = Tally(reading.measure, signature=signature)
        if tally.complete:
            self.replayed += 1
        else:
            self._earlier, self.current = None, tally
        return tally

    def end(self, tally: Tally) -> None:
        # The solver may change the arrays that it is given.
        arrays = {number: a.copy(order="K") for number, a in tally.arrays.items() if not tally.gap}
        self.finished.append(replace(tally, boxes=[], done=0, arrays=arrays, complete=True))
        self.nbytes += sum(a.nbytes for a in arrays.values())
        self.current = None
        self.changed()


def marks(values: Any) -> Array:
    """Two numbers that tell arrays apart, beyond round-off: a norm, and a fixed projection."""
    flat, norm, inner = np.ravel(values), 0.0, 0.0
    top = max((_peak(flat[i : i + _PIECE]) for i in range(0, len(flat), _PIECE)), default=0) or 1
    waves = np.cos(np.arange(min(len(flat), _PIECE)) ** 2.0)
    for start in range(0, len(flat), _PIECE):
        piece = np.nan_to_num(np.divide(flat[start : start + _PIECE], top, dtype=float), False, 2)
        norm += piece @ piece
        inner += piece @ waves[: len(piece)] * (2 + math.cos(start))
    return np.array([math.sqrt(norm), inner]) * min(top, 1e290)


def _peak(values: Array) -> float:
    return float(np.abs(values.astype(float)).max(initial=0, where=np.isfinite(values)))


def agree(first: Array, second: Array, tolerance: float) -> bool:
    """Whether two stacks of `marks` are of the same arrays."""
    if first.shape != second.shape:
        return False
    return not first.size or bool((abs(first - second) <= tolerance * first[..., :1]).all())


def _same(first: Any, second: tuple[str, Array]) -> bool:
    return first[0] == second[0] and agree(first[1], second[1], _ROUNDING)
