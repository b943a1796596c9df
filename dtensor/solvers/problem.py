"""What a user asks of a fit, checked and in standard form."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from dtensor.kernels.forms import Kruskal, Tucker
from dtensor.kernels.products import Array, Factors
from dtensor.objectives.losses import Loss
from dtensor.objectives.penalties import Penalties


@dataclass(frozen=True)
class TuckerProblem:
    ranks: Sequence[int | None]
    """With `max_error`, only a first guess."""
    seed: int = 0
    max_error: float | None = None
    init: Factors | None = None
    init_core: Array | None = None
    """In the data's own units."""
    nonnegative: tuple[int, ...] = ()
    """The modes whose factors are non-negative. If those are all, the core is too."""
    ridge: float | None = None
    loss: Loss | None = None
    """`None` for least squares."""

    def starting_from(self, model: Tucker) -> Self:
        ranks = [None if f is None else f.shape[1] for f in model.factors]
        return replace(self, ranks=ranks, init=model.factors, init_core=model.core)


@dataclass(frozen=True)
class CpProblem:
    rank: int
    seed: int = 0
    starts: int | None = None
    init: Kruskal | None = None
    """With unit columns, and weights in the data's own units."""
    penalties: Penalties = field(default_factory=Penalties)
    loss: Loss | None = None

    @property
    def nonnegative(self) -> tuple[int, ...]:
        return self.penalties.nonnegative

    def starting_from(self, model: Kruskal) -> Self:
        return replace(self, init=model, starts=None)
