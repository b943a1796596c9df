"""The problems, the ways in which each is given to dtensor, and the split into two halves."""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.quality import tensors
from benchmarks.quality.algebra import Entries, Tensor

HALVES = ("tune", "report")

# Columns: the data, with its gaps after "~"; the model, with "+" for non-negative; the ranks of
# the tuning half, and of the reporting half; and the fits, as keys of `fits.VARIANTS`.
# Synthetic data and all gaps are drawn anew for each half.
_TABLE = """
amino              cp       3,4,6     5,7,8     numpy reversed
amino              cp+      4,7       3,5       numpy ragged
amino              tucker   3x3x3     4x6x5     rolled
amino              tucker+  3x3x3     3x4x4     numpy
amino~80           cp       3         4         numpy coo
covid              cp       4,5,7     3,6,8     numpy dask
covid~nan          cp       4         6         numpy limit
covid~20           cp       3         2         rolled
covid              tucker   5x3x4     8x4x3     numpy slabs
il2                cp+      3,5,7     4,6,8     numpy rolled
il2~5              cp       3         4         numpy
il2~5              tucker   3x2x3x3   4x2x3x2   numpy
pines              tucker   30x30x10  10x10x10  numpy budget
pines              cp       -         20        numpy
pines2             cp       6         5         numpy budget
pines4             cp       8         4         reversed
pines4             cp+      5         6         numpy dask
pines4             tucker+  4x4x3     5x5x3     numpy
pines4~patch       tucker   6x6x4     8x8x3     numpy
video              tucker   20x40x40  -         numpy
video8             tucker   8x12x12   12x10x14  rolled budget
video8             cp       5         7         numpy budget
video16            cp+      6         4         numpy
video16            tucker+  3x5x5     4x4x5     slabs
mri                tucker   -         20x20x20  numpy
mri2               tucker   10x12x8   6x6x6     numpy budget
mri2               cp+      4         5         budget
mri4               cp       7         5         numpy coo
mri4               tucker+  4x4x4     5x4x3     numpy
sst                tucker   10x20x20  -         budget
levitus            tucker   -         5x15x15   budget
sst2               cp       4         5         numpy budget
sst2~clouds        tucker   4x8x8     5x7x9     budget
sst4~5             cp       6         8         numpy
anomalies4~5       tucker   5x8x8     6x6x10    numpy reversed
kelvin4~clouds     cp       4         3         numpy
kelvin4            tucker   4x6x6     3x8x8     numpy dask
levitus4~5         tucker   4x8x8     3x6x10    numpy
levitus4           cp+      4         3         numpy
salinity4~5        cp       3         4         slabs
heat2~5            cp       5         4         numpy
heat2~5            tucker   3x3x6x6   4x3x5x5   ragged
enron-month        cp       5         7         coo dask-coo
enron-month        cp+      8         6         coo dask-coo
enron-month        tucker   5x5x5     8x8x4     coo
enron-words        cp+      6         5         coo
enron-words        tucker   6x6x6     4x4x8     dask-coo
enron-days         cp       4         5         coo
movielens          tucker   4x4x3     3x5x4     coo
ratings~10         cp       3         10        coo
mean~nan           cp       4,5       4,5       numpy
mean~nan           tucker   5         5         numpy
mean~patch         cp       4         4         ragged
mean~land          cp       4         4         numpy reversed
mean~land          tucker   4         4         numpy dask
mean~80            tucker   4         4         numpy
mean-large         cp       4         4         budget
mean-large~nan     tucker   4         4         budget
mean-large~land    tucker   4         4         budget
mean-large~clouds  cp       4         4         numpy budget
mean-large~20      cp       4         4         budget
uneven             cp       4,5       3,5       numpy
uneven~20          tucker   5         4         rolled
tails              cp       5,6       4,5       dask
tails              tucker   3         4         numpy
spikes             cp       4,6       5,7       numpy
spikes             tucker   5         4         reversed
blocks~1           cp       6         6         numpy
blocks~30          cp       6         6         numpy dask
clusters           cp+      8         8         numpy coo dask-coo
clusters           cp       6         7         budget coo
fading             tucker+  5         4         numpy
fading~20          cp+      5         5         numpy
collinear          cp       4         4         limit budget
six                cp       5         4         numpy budget
six                tucker   5         5         numpy rolled budget
three~98           cp       3         3         numpy coo
three~80           tucker   3         3         numpy
"""

# Small, and with no need of the data folder.
_QUICK = """
covid       cp       4      -  numpy dask
il2         cp+      3      -  rolled
covid       tucker   5x3x4  -  slabs
mean~nan    cp       4      -  numpy
mean~land   tucker   4      -  numpy reversed
uneven      cp       4      -  ragged
spikes      tucker   5      -  numpy
blocks~30   cp       6      -  numpy
"""


@dataclass(frozen=True)
class Problem:
    """What has one reference."""

    data: str
    gaps: str
    model: str
    nonnegative: bool
    rank: int | tuple[int, ...]
    draw: int  # seeds synthetic data and gaps

    @property
    def name(self) -> str:
        drawn = f"#{self.draw}" if self.gaps or not self.is_real else ""
        data = self.data + (f"~{self.gaps}" if self.gaps else "") + drawn
        rank = "x".join(map(str, np.atleast_1d(self.rank)))
        return f"{data} {self.model}{'+' * self.nonnegative} {rank}"

    @property
    def is_real(self) -> bool:
        return self.data in tensors.REAL

    def load(self, folder: Path | None) -> tuple[Tensor, Entries | None]:
        """The data, and the entries held out of it."""
        rng = np.random.default_rng([self.draw, zlib.crc32(self.data.encode())])
        x = tensors.real(self.data, folder) if self.is_real else tensors.SYNTHETIC[self.data](rng)
        return tensors.with_gaps(x, self.gaps, rng) if self.gaps else (x, None)


class Case(NamedTuple):
    """One fit."""

    problem: Problem
    variant: str
    seed: int

    @property
    def name(self) -> str:
        return f"{self.problem.name} {self.variant} s{self.seed}"


def cases(half: str) -> list[Case]:
    """The fits of one of `HALVES`, or of "quick"."""
    draw = int(half == "report")
    found = []
    for line in (_QUICK if half == "quick" else _TABLE).strip().splitlines():
        source, model, tune, report, *variants = line.split()
        data, _, gaps = source.partition("~")
        for text in (tune, report)[draw].strip("-").replace(",", " ").split():
            rank = tuple(map(int, text.split("x"))) if "x" in text else int(text)
            problem = Problem(data, gaps, model.rstrip("+"), model.endswith("+"), rank, draw)
            found += [Case(problem, name, 10 * draw + n) for n, name in enumerate(variants)]
    return found
