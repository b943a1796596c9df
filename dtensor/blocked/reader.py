"""Putting any question to a source, and keeping what the reads show of its values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from dtensor.blocked import footprint, keeping, sizing, tiling
from dtensor.blocked.budget import Budget
from dtensor.blocked.fingerprint import OtherData
from dtensor.blocked.graph import Scheduler
from dtensor.blocked.journal import Tally
from dtensor.blocked.passes import Checksum, Meter, Rescaled, ask_directly, ask_tiles
from dtensor.blocked.questions import Question
from dtensor.blocked.sources import Source, origin
from dtensor.io import Stored
from dtensor.kernels.products import Array, Box
from dtensor.kernels.reading import SAFE_ENERGY, GapFound, Reading

_DIRECT_BYTES = 2**24  # in memory, less than this is done before a graph would have started
_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
T = TypeVar("T")


class Reader:
    """Answers concern the data times `scale`, which is 1 unless the values are extreme."""

    def __init__(self, source: Source, budget: Budget, meter: Meter | None = None) -> None:
        self.source = source
        self.budget = budget
        self.meter = meter or Meter()
        self.shape, self.size, self.ndim = source.shape, source.size, len(source.shape)
        self.dtype = _SINGLE if source.dtype.newbyteorder("=") == _SINGLE else _DOUBLE
        """Of a model of this tensor."""
        self.name = "dtensor"
        """Begins the names of its tasks."""
        self.scale = 1.0
        self.precision: np.dtype = _DOUBLE
        """Of the products on each tile."""
        self.is_sparse = source.sparse
        self.has_gaps = source.absent_missing
        """Whether any are known. They are zeros to contractions, and absent from norms."""
        self.is_weighted = False
        """Whether entries have weights, which then multiply them in contractions and norms."""
        self.most_strays = 0
        """How many unexpected gaps a read may take for zeros, rather than raise `GapFound`."""
        self.found: Array | None = None
        """Their places, in the last read."""
        self.checks_range = True
        """Whether a read that meets extreme values changes `scale`, and raises `Rescaled`."""
        self.known_energy: float | None = None
        """The squared norm, once a whole pass has measured it, which costs no extra read."""
        self._copy: Reader | None = None
        self._tilings: dict[sizing.Tiling, tiling.Tiles] = {}
        self._rescaled = self._intermediate = False
        self._hearsay = False
        """Whether the squared norm comes from a checkpoint, and no read has confirmed it."""

    @property
    def is_loaded(self) -> bool:
        return self._copy is not None

    def allow_single(self) -> None:
        """Multiply in float32, if that holds every value exactly and the time matters."""
        if np.can_cast(self.source.dtype, _SINGLE) and self.size > 2**22:
            self.precision = _DOUBLE if self.is_sparse or self.has_gaps else _SINGLE

    def accept_gaps(self) -> None:
        """Until this is called, a read that meets a missing value raises `GapFound`."""
        self.has_gaps = True
        self.require_double()

    def attempt(self, job: Callable[[], T], on_gap: Callable[[GapFound], None] | None = None) -> T:
        """Run a job that reads, and start it again whenever a read changes what is known.

        That is a new scale, or a first gap, unless `on_gap` raises.
        """
        while True:
            try:
                return job()
            except Rescaled:
                pass
            except GapFound as gap:
                if on_gap is not None:
                    on_gap(gap)
                self.accept_gaps()

    def require_double(self) -> None:
        if self.precision != _DOUBLE:
            self.precision, self.known_energy = _DOUBLE, None

    def ask(
        self, question: Question, boxes: Sequence[Box] | None = None, share: float | None = None
    ) -> list[Array]:
        """Answer a question from every tile, or from `boxes`, which are `share` of the data."""
        if self._copy is not None:
            return self._copy.ask(question, boxes, share)
        measure = self.known_energy is None and not self._intermediate
        reading = Reading(self.precision, self.scale, measure, self.has_gaps, self.most_strays)
        source = self.source
        self.meter.charge(1.0 if share is None else share)
        # Sparse, gappy and derived blocks take several times the work per byte.
        work = source.nbytes if self.is_sparse else self.size * self.precision.itemsize
        small = work <= _DIRECT_BYTES // (1 if source.resident and not self.has_gaps else 4)
        if source.local and boxes is None and (small or share is not None):
            tally = ask_directly(source, question, reading)
        else:
            tally = self._ask_tiles(question, reading, boxes, share)
        self.found = tally.strays
        self._spare(tally, boxes, share)
        if reading.measure:
            # A sample may suggest a scale, but only a whole pass may change it.
            if self.checks_range and tally.peak and (share is None or not self._rescaled):
                self._check_range(tally.energy, tally.peak)
            if share is None:
                self.known_energy, self._hearsay = tally.energy, tally.complete and not source.local
        return [tally.arrays[number] for number in range(len(tally.arrays))]

    def _spare(self, tally: Tally, boxes: Sequence[Box] | None, share: float | None) -> None:
        """Boxes that cut through chunks cost a larger `share` than they hold."""
        each = share / tiling.Tiles.of(boxes).entries if boxes and share else 1 / self.size
        self.meter.spared += tally.spared * each

    def _ask_tiles(
        self, question: Question, reading: Reading, boxes: Sequence[Box] | None, share: float | None
    ) -> Tally:
        meter, journal, source = self.meter, self.meter.journal, self.source
        tally = Tally(reading.measure)
        if journal is not None:
            tally = journal.begin(source, question, reading, share or 1.0)
        if tally.complete:
            if tally.gap is not None:
                self._spare(tally, boxes, share)
                raise GapFound(tally.gap)
            return tally
        scheduler = Scheduler(source)
        keeper = self._keeper(question, scheduler, whole=boxes is None)
        if not tally.done:
            tally.boxes = boxes or self.tiles(question, scheduler)
            if keeper is not None and boxes is None:
                tally.boxes = keeper.tiling(tiling.Tiles.of(tally.boxes), question)
            tally.measure |= self._hearsay and share is None
        ledger = meter.ledger if meter.ledger and meter.ledger.covers(source) else None
        inherited = ledger and ledger.begin(tally)
        read = tiling.Tiles.of(tally.boxes[: tally.done]).entries

        def advance(entries: int) -> None:
            nonlocal read
            read += entries
            meter.show(meter.passes - (share or 1.0) + read / self.size)

        label = f"{self.name}_{question.name}"
        reading = reading._replace(measure=tally.measure)
        try:
            added = None if journal is None else journal.changed
            ask_tiles(
                scheduler, tally, question, reading, label, self.budget, advance, added, keeper
            )
        except GapFound as gap:
            self._spare(tally, boxes, share)
            if journal is not None:
                journal.end(replace(tally, gap=str(gap)))
            raise
        if self._hearsay and tally.measure and share is None:
            self._confirm(tally.energy)
        if ledger:
            ledger.end(tally, share is None, inherited)
        if journal is not None:
            journal.end(tally)
            if ledger:
                ledger.settle(journal.changed)
        return tally

    def _keeper(
        self, question: Question, scheduler: Scheduler, whole: bool
    ) -> keeping.Keeper | None:
        """What keeps this source, once it has left room for this question."""
        keeper, source = self.meter.keeper, self.source
        if keeper is None or source.local or keeper.source is not origin(source):
            return None
        if isinstance(keeper.source.array, Stored):  # a lost store must not go unnoticed
            keeper.source.array.require_present()
        asked = question if whole else Checksum()  # a sample's tiles are no larger
        each = footprint.of_pass(self, asked, scheduler)
        keeper.limit(keeping.capacity(source, self.budget, scheduler, keeper.solver, each))
        return keeper

    def _confirm(self, measured: float) -> None:
        tolerance = 1e-5 if _SINGLE in (self.precision, self.dtype) else 1e-12
        if self.known_energy is not None and not math.isclose(
            measured, self.known_energy, rel_tol=tolerance
        ):
            raise OtherData
        self._hearsay = False

    def _check_range(self, measured: float, peak: float) -> None:
        if not SAFE_ENERGY[0] < measured < SAFE_ENERGY[1]:
            self.scale = 2.0 ** min(-math.frexp(peak)[1], 1000)
            self._rescaled = True
            self.require_double()
            raise Rescaled

    def tiles(self, question: Question, scheduler: Scheduler) -> tiling.Tiles:
        plan = sizing.plan(self.source, self.budget, scheduler, question, self.has_gaps)
        if plan not in self._tilings:
            self._tilings[plan] = tiling.tiles(
                self.source, sizing.cuts(self.source, plan), plan.summed
            )
        return self._tilings[plan]
