"""Cutting the tiles of a pass into runs."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from dtensor.blocked.keeping import Keeper
from dtensor.blocked.placement import Placement
from dtensor.blocked.runs import Recipe, Run
from dtensor.blocked.sizing import Load
from dtensor.blocked.sources import origin
from dtensor.blocked.tiling import Tiles

_MOST_TILES = 1024
_CROWD = 64  # threads, past which the scheduler's time counts for more than an even finish


class Span(NamedTuple):
    """A range of a pass's tiles."""

    start: int
    stop: int


def lengths(tiles: int, threads: int, longest: int) -> Iterator[int]:
    """Of runs: few, but ever shorter, so that all threads finish at about the same time."""
    each, left = tiles / threads, tiles
    # Shares of a thread's part: of what is left of it, and the least and the most of the whole.
    step, least, most = (0.4, 1 / 9, 1.0) if threads > _CROWD else (1 / 3, 1 / 20, 1 / 6)
    while left > 0:
        length = min(max(step * left / threads, least * each), most * each)
        length = min(max(round(length), 1), longest)
        for _ in range(min(threads, -(-left // length))):
            yield min(length, left)
            left -= length


class Course:
    """A pass, from the tile `first` on."""

    def __init__(
        self,
        recipe: Recipe,
        tiles: Tiles,
        first: int,
        label: str,
        load: Load,
        keeper: Keeper | None,
    ) -> None:
        self.recipe, self.tiles, self.first, self.label = recipe, tiles, first, label
        self.load, self.keeper, self.source = load, keeper, recipe.source
        outputs = recipe.question.outputs(self.source.shape)
        self.placement = Placement(recipe.question, outputs, tiles, recipe.reading.dtype.itemsize)
        self.terms = keeper.terms(tiles) if keeper else None
        self.distant = origin(self.source).distant
        self.reads: list[int] = []
        """The entries that are known to have been read, should the pass end early."""

    @cached_property
    def self_contained(self) -> bool:
        """Whether a run can read its tiles itself, with at most a few inputs that all share."""
        upstream = self.source.upstream
        if upstream is None:
            return True
        ends = self.recipe.steps([self.tiles[0], self.tiles[-1]])
        shared = len({step.needs for step in ends}) == 1
        return upstream.nests and shared and not self.source.entangled

    def longest(self, own: int, given: int) -> int:
        """The most tiles in a run that may read `own` bytes, or be `given` them by other tasks."""
        source, upstream = self.source, self.source.upstream
        if source.local or source.sparse or (upstream and not upstream.nests):
            return 1
        nbytes = own if self.self_contained else given
        return min(max(nbytes // (self.tiles.largest * source.dtype.itemsize), 1), _MOST_TILES)

    def spans(self, start: int, sizes: Iterator[int], summed_only: bool = False) -> list[Span]:
        """Runs of these sizes, cut further where their sums would take too much memory."""
        edges = itertools.accumulate(sizes, initial=start)
        most = self.load.room // (4 * self.load.threads)
        return [
            span
            for whole in itertools.pairwise(edges)
            for span in self._within(Span(*whole), most, summed_only)
        ]

    def _within(self, whole: Span, most: int, summed_only: bool) -> Iterator[Span]:
        start, stop = whole

        def nbytes(end: int) -> int:
            return self.placement.nbytes(start, end, summed_only)

        while stop - start > 1 and nbytes(stop) > (allowed := max(most, 2 * nbytes(start + 1))):
            fitting = max(bisect.bisect(range(start + 1, stop), allowed, key=nbytes), 1)
            end = start + (stop - start) // math.ceil((stop - start) / fitting)
            yield Span(start, end)
            start = end
        yield Span(start, stop)

    def run(self, span: Span, listed: bool = True) -> Run:
        """Unless `listed`, whoever performs it works out its steps."""
        tiles = self.tiles.part(*span)
        steps: Sequence = list(self.recipe.steps(tiles)) if listed else ()
        needs = list(dict.fromkeys(key for step in steps for key in step.needs))
        return Run(tiles, span.start, self.distant, self.terms, needs, steps)
