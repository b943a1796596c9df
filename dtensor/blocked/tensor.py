"""The tensor as solvers see it: something that answers questions, at one pass each."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dtensor.blocked import sampling, tiling
from dtensor.blocked.budget import DEFAULT_AIM, Budget
from dtensor.blocked.derived import Cut, Derived
from dtensor.blocked.passes import Meter
from dtensor.blocked.questions import (
    Gram,
    Mttkrp,
    PowerStep,
    Projection,
    Residual,
    RowEquations,
)
from dtensor.blocked.reader import Reader
from dtensor.blocked.sources import InMemory, as_source
from dtensor.kernels import gaps
from dtensor.kernels.dense import Modes
from dtensor.kernels.forms import Form
from dtensor.kernels.products import Array, Factors, energy, symmetric

_SMALL = 2**18  # entries
_LEARNT = ("scale", "has_gaps", "_energy", "_count", "_rescaled")


class BlockedTensor(Reader):
    """A tensor in memory, on disk or on a cluster."""

    @property
    def energy(self) -> float:
        """The squared norm. The first whole pass measures it, at no extra read."""
        if self._energy is None and self._intermediate:
            self._energy = energy(self.source.array)
        elif self._energy is None:
            self.project([np.zeros((n, 1)) for n in self.shape])
        assert self._energy is not None
        return self._energy

    @property
    def known_energy(self) -> float | None:
        """`energy`, if that costs no read."""
        return self._energy

    @property
    def count(self) -> int:
        """Of observed entries. If there are gaps, the first use costs a pass."""
        if self.has_gaps and self._count is None:
            self._count = round(self.observed().energy)
        return self.size if self._count is None else self._count

    def mapped(self, function: Callable[..., Any], cut: Cut | None = None) -> "BlockedTensor":
        """The tensor whose blocks are `function(values, *cut(box))`. It shares this one's meter.

        The values are unscaled: an ndarray with NaN in its gaps, or `Entries`.
        """
        meter = self.meter if self._copy is None else Meter()
        tensor = BlockedTensor(Derived(self.source, function, cut), self.budget, meter)
        tensor.name, tensor.dtype, tensor.has_gaps = self.name, self.dtype, self.has_gaps
        return tensor

    def observed(self) -> "BlockedTensor":
        """One where a value is observed, and zero in the gaps."""
        tensor = self.mapped(gaps.observed)
        tensor.has_gaps = False
        return tensor

    def misfit(self, form: Form | None, data: float = 1.0) -> "BlockedTensor":
        """data·X − form where X is observed, and zero in the gaps."""
        weight = data * self.scale
        tensor = self.mapped(gaps.misfit, lambda box: (form and form.cut(box), weight))
        tensor.has_gaps = tensor.checks_range = False
        return tensor

    def holding(self, values: Array) -> "BlockedTensor":
        """A tensor for an intermediate result in memory. Reading it costs no passes."""
        tensor = BlockedTensor(InMemory(values), self.budget)
        tensor.precision, tensor.dtype = values.dtype, self.dtype
        tensor.checks_range, tensor._intermediate = False, True
        return tensor

    @property
    def is_small(self) -> bool:
        """Whether it is worth a `load`."""
        return self.size <= min(_SMALL, self.budget.room // 16)

    def load(self) -> None:
        """Read a small tensor once, and answer all later questions from that copy."""
        if self.has_gaps or self.is_loaded:
            return
        self.require_double()
        values = np.ascontiguousarray(self.project([None] * self.ndim))
        self.is_sparse = False
        self._copy = self.holding(values)
        self.source = self._copy.source
        self.meter.limit = math.inf  # nothing more will be read

    def project(self, factors: Factors) -> Array:
        """X ×_n factors[n]ᵀ over the modes that have a factor."""
        if self._intermediate and all(f is None for f in factors):
            return self.source.array  # an intermediate result needs no checks, so no copy
        return self.views(factors, [()])[0]

    def views(
        self,
        factors: Factors,
        keeps: Sequence[Modes],
        against: Sequence[Array | None] | None = None,
    ) -> list[Array]:
        """Several projections from one pass, each leaving some modes uncontracted.

        Where `against` has a tensor W, that view keeps one mode n, and comes back as
        unfold(view, n) @ unfold(W, n).T, which is small even if the view is not.
        """
        return self.ask(Projection(factors, keeps, against or [None] * len(keeps)))

    def mttkrp(self, factors: Factors, keeps: Sequence[Modes]) -> list[Array]:
        """Products with the Khatri-Rao matrix of all but the kept modes, from one pass.

        Each has the kept modes' axes, then one for the rank.
        """
        return self.ask(Mttkrp(factors, keeps))

    def gram(self, mode: int, basis: Array | None = None) -> Array:
        """Bᵀ X(n) X(n)ᵀ B for a square `basis` B. Needs `spans(mode)`."""
        return self.ask(Gram(mode, basis))[0].astype(np.float64, copy=False)

    def power_step(self, mode: int, rows: Array) -> list[Array]:
        """Y = X(n) rows(n)ᵀ and X ×_n Yᵀ, from one pass. Needs `holds_slices(mode, ...)`."""
        return self.ask(PowerStep(mode, rows))

    def row_equations(self, form: Form, mode: int) -> tuple[Array, Array]:
        """For a tensor with gaps: each row of one factor has its own Gram matrix and right side."""
        question = RowEquations(form, mode)
        rank = question.rank
        self.budget.require(8 * self.shape[mode] * rank**2, "one Gram matrix per factor row")
        rhs, triangles = self.ask(question)
        return symmetric(triangles), rhs

    def error(self, form: Form) -> float:
        """‖X − form‖ / ‖X‖, from the differences themselves."""
        self.require_double()
        distance = float(self.ask(Residual(form))[0])
        if self.energy == 0:
            return 0.0 if distance == 0 else math.inf
        return math.sqrt(distance / self.energy)

    def measure(self, form: Form) -> float:
        """The `error` of a model in the data's own units."""
        return self.attempt(lambda: self.error(form.times(self.scale)))

    def fibres(self, mode: int, count: int, rng: np.random.Generator) -> Array:
        """Up to `count` fibres as columns, for a fraction of a pass. Needs `can_sample(mode)`."""
        sample = sampling.choose_fibres(self.source, mode, count, self.budget.tile(1), rng)
        return self.ask(sample.question, sample.boxes, sample.share)[0]

    def can_sample(self, mode: int) -> bool:
        return not self.has_gaps and sampling.can_sample(self.source, mode)

    def spans(self, mode: int) -> bool:
        """Whether one task can hold whole fibres along `mode`, and their Gram matrix."""
        across = [n for m, n in enumerate(self.source.chunk_shape) if m != mode]
        pencil = self.shape[mode] * math.prod(across) * self.source.dtype.itemsize
        held = 0 if self.source.local or self.is_sparse else pencil
        return max(held, 4 * 8 * self.shape[mode] ** 2) <= self.budget.room

    def holds_slices(self, mode: int, count: int) -> bool:
        """Whether one task can hold `count` whole slices along `mode`, with all their chunks."""
        if not self.source.resident:
            count = max(count, self.source.chunk_shape[mode])
        nbytes = count * self.size // self.shape[mode] * self.source.dtype.itemsize
        return not self.is_sparse and nbytes <= self.budget.tile(2)

    def traffic(self, widths: Sequence[int]) -> float:
        """The size of all tiles' partial results, over the data's, if modes shrink to `widths`.

        A width of 0 keeps the mode. Chunks that are thin in a contracted mode make this large.
        """
        modes = [mode for mode, width in enumerate(widths) if width]
        cuts = [1] * self.ndim
        if self.is_sparse:
            cuts = [1 if self.source.local else len(e) - 1 for e in self.source.edges]
        elif not self.source.resident:
            cuts = tiling.plan_cuts(self.source, self.budget.tile(2), widths, modes)
        return math.prod(widths[m] * cuts[m] / self.shape[m] for m in modes)

    def knowledge(self) -> dict[str, Any]:
        """What reads have shown, and what was decided from that."""
        learnt = {name: getattr(self, name) for name in _LEARNT}
        return learnt | {"precision": self.precision.name, "loaded": self.is_loaded}

    def learn(self, knowledge: dict[str, Any]) -> None:
        """Take on another run's `knowledge`. The next whole pass checks that it is of this data."""
        vars(self).update({name: knowledge[name] for name in _LEARNT})
        self.precision = np.dtype(knowledge["precision"])
        self._hearsay = self._energy is not None and not self.source.local
        if knowledge["loaded"]:
            self.load()

    def confirm(self) -> None:
        """Spend a pass, if no other has yet checked what another run learnt."""
        if self._hearsay:
            self.project([np.zeros((n, 1)) for n in self.shape])


def as_blocked(x: Any, memory: int | None = None, meter: Meter | None = None) -> BlockedTensor:
    """Wrap any accepted input, reading nothing. `memory` is a budget in bytes."""
    source = as_source(x, Budget(memory or DEFAULT_AIM).tile(2))
    if memory is not None:
        return BlockedTensor(source, Budget(memory, strict=True), meter)
    # Whoever holds the whole tensor in memory can spare a part of its size.
    held = source.nbytes if source.local else 0
    return BlockedTensor(source, Budget(max(DEFAULT_AIM, held // 2)), meter)
