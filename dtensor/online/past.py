"""All that a stream keeps of its blocks."""

import math
from dataclasses import dataclass

import numpy as np

from dtensor.blocked import Budget
from dtensor.formats.labels import Labels
from dtensor.kernels.forms import Tucker
from dtensor.online.unseen import Unseen
from dtensor.solvers.cp.following import Course
from dtensor.solvers.target import Target
from dtensor.solvers.tucker.masked import as_target
from dtensor.solvers.tucker.truncation import Ranks


@dataclass(frozen=True)
class Past:
    """An update replaces it whole, or not at all. Sizes are in the data's own units."""

    form: Tucker
    """The summary: a model of the blocks with their gaps filled, with spare columns."""
    labels: Labels | None
    unseen: Unseen
    ranks: Ranks
    nonnegative: tuple[int, ...]
    norm: float = 0.0
    """Of the observed entries."""
    missed: float = 0.0
    """An estimate of the distance from `form` to the data, if that had no gaps."""
    single: bool = True
    """Whether every block was float32."""
    blocks: int = 0
    read: float = 0.0
    """In entries."""
    seconds: float = 0.0
    along: int | None = None
    """If the summary is zero on land, and compressed only in the mode along which that is fixed."""
    noise: float = 0.0
    """The root mean square residual of the last fit that filled gaps."""
    course: Course | None = None
    """The model of a CP stream."""

    @property
    def density(self) -> float:
        """The share of the entries that is observed, land apart."""
        return self.unseen.count / self.unseen.places

    @property
    def unit(self) -> float:
        """About the norm that the data would have without gaps."""
        return self.norm / math.sqrt(self.density) or 1.0

    def target(self, budget: Budget) -> Target:
        """The summary over `unit`, as a copy to fit models to. It leaves land out."""
        mode = self.unseen.land
        mask = None if mode is None else np.asarray(~self.unseen.fibres[mode], np.float64)
        lost = (self.missed / self.unit) ** 2
        return as_target(self.form.times(1 / self.unit), mask, budget, lost)


def summary_ranks(ranks: Ranks, along: int | None) -> Ranks:
    """A mask that is fixed along a mode commutes with contracting that mode, and with no other."""
    return ranks if along is None else [r if m == along else None for m, r in enumerate(ranks)]
