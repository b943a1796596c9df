"""What a fit keeps of its source from pass to pass, and where.

This lies below all that a solver sees. It spares reads, and changes no question or answer.
"""

import uuid
from collections import Counter
from collections.abc import Iterable
from typing import Any

from dtensor.blocked import footprint
from dtensor.blocked.budget import Budget
from dtensor.blocked.graph import Scheduler
from dtensor.blocked.placement import Placement
from dtensor.blocked.questions import Question
from dtensor.blocked.shelf import Shelf, Terms
from dtensor.blocked.sources import Source, origin
from dtensor.blocked.tiling import Tiles

_WORTHWHILE = 1 / 8  # of the data; less would take much memory to save little time


def capacity(
    source: Source, budget: Budget, scheduler: Scheduler, solver: int, each: footprint.Footprint
) -> int:
    """The bytes that each process can keep, beside such a pass and the `solver`'s bytes."""
    root = origin(source)
    if not root.worth_keeping:
        return 0
    if not scheduler.remote:
        # A search for ranks outgrows its outline, but stays in proportion to its answers.
        free = budget.aim - max(solver, 4 * each.answer) - each.reading - each.shares
    else:
        given = scheduler.memory if scheduler.memory_limit < float("inf") else budget.aim
        allowed = min(given, budget.aim) if budget.strict else given
        free = int(0.8 * allowed) - footprint.of_worker(source, each)
    return min(free, root.nbytes) if free * scheduler.workers >= _WORTHWHILE * root.nbytes else 0


class Keeper:
    """The client's side of the shelves: how much they may hold, and which tiles are on which."""

    def __init__(self, source: Source, budget: Budget) -> None:
        self.source, self.budget = origin(source), budget
        self.solver = 0
        """The bytes that the fit needs between passes."""
        self.shelf = Shelf()
        """This process's."""
        self.shelves: dict[str, Any] = {}
        """The futures that hold the workers', which so end with the fit or with its client."""
        self.lengths: list[int] = []
        """Of the runs in which a cluster has read `tiles`. Later passes send it the same."""
        self._terms = Terms(f"dtensor_kept-{uuid.uuid4().hex}", self.source.nbytes, 0)
        self._tiles: Tiles | None = None
        self._holders: dict[int, str] = {}
        self._settled = False

    def reserve(self, nbytes: int, passes: float) -> None:
        """Leave room for a solver that needs `nbytes`, and usually takes so many passes."""
        self.solver = nbytes
        self.shelf.trim(max(self.budget.aim - nbytes, 0))
        if passes <= 1 and not self._settled:
            self.limit(0)

    def limit(self, nbytes: int) -> None:
        """Room that one pass has needed is never taken again."""
        self._terms = self._terms._replace(capacity=min(nbytes, self._terms.capacity))
        self.shelf.trim(self._terms.capacity)
        if not self._terms.capacity:
            self.close()

    def terms(self, tiles: Tiles) -> Terms | None:
        if not self._terms.capacity:
            return None
        return self._terms if self.follows(tiles) else self._terms._replace(generation=0)

    def follows(self, tiles: Tiles) -> bool:
        """Whether these are the tiles that it keeps."""
        return tiles is self._tiles

    def tiling(self, own: Tiles, question: Question) -> Tiles:
        """For a whole pass: the tiles that are kept, if they suit it about as well as its `own`."""
        if self._terms.capacity and own is not self._tiles:
            if self._tiles is not None and self._suits(self._tiles, own, question):
                return self._tiles
            if not self._settled:
                self._tiles, self._holders, self.lengths = own, {}, []
                self._terms = self._terms._replace(generation=self._terms.generation + 1)
        return own

    def _suits(self, kept: Tiles, own: Tiles, question: Question) -> bool:
        shape, outputs = self.source.shape, question.outputs(self.source.shape)
        if kept.largest > 2 * own.largest or not all(
            kept.span(m, shape[m]) for m in question.whole
        ):
            return False
        # With an itemsize of 1, these are the entries in one tile's share.
        theirs, ours = (
            Placement(question, outputs, t.part(0, 1), 1).nbytes(0, 1) / t.part(0, 1).entries
            for t in (kept, own)
        )
        return theirs <= max(2 * ours, 1 / 4)

    def note(self, tiles: Tiles, held: Iterable[tuple[str, int]], last: bool) -> None:
        """Take note of where tiles are, and of the end of their pass."""
        if self.follows(tiles):
            self._holders.update((number, worker) for worker, number in held)
            self._settled |= last

    def holder(self, tiles: Tiles, start: int, stop: int) -> str | None:
        """The worker that has the most of these tiles."""
        if not (self._holders and self.follows(tiles)):
            return None
        found = Counter(filter(None, map(self._holders.get, range(start, stop))))
        return found.most_common(1)[0][0] if found else None

    def close(self) -> None:
        self.shelf.trim(0)
        self._holders = {}
        while self.shelves:
            self.shelves.popitem()[1].release()
