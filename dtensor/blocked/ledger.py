"""Making sure that all the runs of a checkpointed fit have read the same data.

Every whole pass must give the checksum of the first. What that leaves open is read again: samples
that an earlier run took before the first whole pass, and, at the end of the fit, the tiles that
this run has not seen itself.
"""

from collections.abc import Callable, Sequence
from typing import Any

from dtensor.blocked import checksums, sizing, tiling
from dtensor.blocked.budget import Budget
from dtensor.blocked.fingerprint import OtherData
from dtensor.blocked.graph import Scheduler
from dtensor.blocked.journal import Tally
from dtensor.blocked.passes import Checksum, ask_tiles
from dtensor.blocked.sources import InGraph, Source
from dtensor.kernels.products import Array, Box
from dtensor.kernels.reading import Reading


class Ledger:
    """A read that is still owed is a `Tally`, whose only array is the checksum it must reach."""

    def __init__(self, source: Source, budget: Budget, saved: dict[str, Any] | None) -> None:
        self.source, self.budget = source, budget
        saved = saved or {"whole": None, "samples": [], "unseen": None}
        self._whole: Array | None = saved["whole"]
        self._earlier = [sample.unpacked() for sample in saved["samples"]]
        self._samples: list[Tally] = []
        """Of this run, while no whole pass has ended."""
        self._unseen: Tally | None = None
        if self._whole is not None:
            self._unseen = saved["unseen"].unpacked() if saved["unseen"] else _owed([], self._whole)
        self._advanced = False

    def saved(self) -> dict[str, Any]:
        # The last check goes in instalments only if it has had a whole run to itself.
        unseen = self._unseen and self._unseen.done and not self._advanced and self._unseen.packed()
        samples = [sample.packed() for sample in self._earlier + self._samples]
        return {"whole": self._whole, "samples": samples, "unseen": unseen or None}

    def covers(self, source: Source) -> bool:
        """A tensor in memory needs no ledger, since it is hashed whole."""
        return source.array is self.source.array and not source.local

    def begin(self, tally: Tally) -> Tally | None:
        """Have a pass summed. Returns the part of it that an earlier run has read, for `end`."""
        self._advanced = True
        if tally.checksum is None:
            tally.checksum = checksums.empty()
        return _owed(tally.boxes[: tally.done], tally.checksum) if tally.done else None

    def end(self, tally: Tally, whole: bool, inherited: Tally | None) -> None:
        assert tally.checksum is not None
        if not whole or tiling.Tiles.of(tally.boxes).entries < self.source.size * (1 - 1e-12):
            if self._whole is None:
                samples = self._earlier if inherited else self._samples
                samples.append(_owed(tally.boxes, tally.checksum))
            return
        if self._whole is None:
            self._whole = tally.checksum
        self._compare(self._whole, tally.checksum)
        self._unseen, self._samples = inherited, []

    def settle(self, added: Callable[[], None] | None, last: bool = False) -> None:
        """Read what is owed by now. `added` is called whenever there is more to save."""
        while self._earlier and (last or self._whole is not None):
            self._read(self._earlier[-1], added)
            self._earlier.pop()
        if last and self._unseen is not None:
            self._read(self._unseen, added)
            self._unseen = None

    def _read(self, owed: Tally, added: Callable[[], None] | None) -> None:
        source, scheduler, question = self.source, Scheduler(self.source), Checksum()
        if not owed.boxes:
            plan = sizing.plan(source, self.budget, scheduler, question, gaps=False)
            owed.boxes = tiling.tiles(source, sizing.cuts(source, plan))
        reading = Reading(source.dtype, 1.0, False, False)
        ask_tiles(
            scheduler, owed, question, reading, "dtensor_check", self.budget, lambda _: None, added
        )
        found, owed.checksum, owed.done = owed.checksum, checksums.empty(), 0
        assert found is not None
        self._compare(owed.arrays[0], found)

    def _compare(self, expected: Array, found: Array) -> None:
        dtype = self.source.dtype
        rounded = isinstance(self.source, InGraph) and dtype.kind == "f" and dtype.itemsize < 8
        if checksums.differ(expected, found, 1e-5 if rounded else 1e-11):
            raise OtherData


def _owed(boxes: Sequence[Box], expected: Array) -> Tally:
    return Tally(False, boxes, arrays={0: expected}, checksum=checksums.empty())
