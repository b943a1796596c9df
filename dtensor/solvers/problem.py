"""What a user asks of a fit, checked and in standard form."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dtensor.kernels.forms import Kruskal
from dtensor.kernels.products import Array, Factors
from dtensor.solvers.cp.penalties import Penalties
from dtensor.solvers.tucker.truncation import Ranks


@dataclass(frozen=True)
class TuckerProblem:
    ranks: Ranks
    """With `max_error`, only a first guess."""
    seed: int = 0
    max_error: float | None = None
    init: Factors | None = None
    init_core: Array | None = None
    """In the data's own units."""
    nonnegative: tuple[int, ...] = ()
    """The modes whose factors are non-negative. If those are all, the core is too."""
    ridge: float | None = None


@dataclass(frozen=True)
class CpProblem:
    rank: int
    seed: int = 0
    starts: int | None = None
    init: Kruskal | None = None
    """With unit columns, and weights in the data's own units."""
    penalties: Penalties = field(default_factory=Penalties)
    fixed: Mapping[int, Array] = field(default_factory=dict)
    """The given factors of the modes in `penalties.fixed`, with unit columns."""

    @property
    def nonnegative(self) -> tuple[int, ...]:
        return self.penalties.nonnegative
