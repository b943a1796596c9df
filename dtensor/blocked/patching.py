"""A few stray gaps, which the first pass lists, and later ones read as given values."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from dtensor.blocked.blocks import with_values
from dtensor.blocked.derived import Derived
from dtensor.blocked.questions import Question
from dtensor.blocked.reader import Reader
from dtensor.blocked.sources import Source
from dtensor.kernels import cells
from dtensor.kernels.products import Array, Box, energy
from dtensor.kernels.reading import GapFound
from dtensor.kernels.sparse import Entries

_PER_STRAY = 1000  # entries; with fewer, the first fills blur the bases
_MOST_STRAYS = 2**16  # each goes to its worker in every pass
_CROWDED = 0.1  # the share of a slice that is missing, above which its fills settle slowly


class Patching(Reader):
    takes_strays = False
    strays: Entries | None = None
    """A few gaps, with the values that are read in their places."""
    _unpatched: Source

    @property
    def few_gaps(self) -> int:
        """The most that count as strays."""
        return min(self.size // _PER_STRAY, _MOST_STRAYS)

    @property
    def observed_norm(self) -> float:
        """The share of the norm that is not in the fills of stray gaps."""
        filled = energy(self.strays.data) if self.strays else 0.0
        return math.sqrt(max(1 - filled / (self.known_energy or filled), 0)) if filled else 1.0

    @contextmanager
    def expecting_strays(self) -> Iterator[None]:
        """Within this, the first whole pass lists a few gaps in `strays`, if the fit takes any."""
        fresh = self.takes_strays and self.known_energy is None and not self.has_gaps
        self.most_strays = fresh * self.few_gaps
        try:
            yield
        finally:
            self.most_strays = 0

    def ask(
        self, question: Question, boxes: Sequence[Box] | None = None, share: float | None = None
    ) -> list[Array]:
        answer = super().ask(question, boxes, share)
        if self.most_strays and share is None:
            self.most_strays = 0
            if self.found is not None:
                self._list_strays(self.found)
        return answer

    def _list_strays(self, rows: Array) -> None:
        rows = rows[np.lexsort(rows.T[-2::-1])]
        places = list(rows.T[:-1].astype(np.intp))
        for index, size in zip(places, self.shape):
            shares = np.bincount(index) * (size / self.size)
            if ((shares > _CROWDED) & (shares < 1 - 1e-9)).any():
                self.known_energy = None
                raise GapFound("The tensor has a slice with many missing values (NaN or masked).")
        self._patch(Entries(places, rows[:, -1] * self.scale, self.shape, False))

    def fill_strays(self, values: Array) -> None:
        """Read other values in their places from now on."""
        assert self.strays is not None
        if (dtype := self._unpatched.dtype).itemsize < 8:  # as a tile will hold them
            values = (values / self.scale).astype(dtype).astype(float) * self.scale
        self.known_energy = (self.known_energy or 0) + energy(values) - energy(self.strays.data)
        self._patch(self.strays._replace(data=values))

    def _patch(self, strays: Entries | None) -> None:
        if self.strays is not None:
            self.source = self._unpatched
        self.strays, self._tilings = strays, {}
        if strays is not None:
            values = strays.data / self.scale

            def cut(box: Box) -> tuple[Any, ...]:
                places, numbers = cells.inside(strays.coords, box)
                return places, values[numbers]

            self._unpatched, self.source = self.source, Derived(self.source, with_values, cut)
