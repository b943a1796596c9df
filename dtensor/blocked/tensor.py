"""The tensor as solvers see it: something that answers questions, at one pass each."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dtensor.blocked import pencils, sampling, tiling
from dtensor.blocked.blocks import Weighted
from dtensor.blocked.budget import DEFAULT_AIM, Budget
from dtensor.blocked.derived import Cut, Derived, unchanged
from dtensor.blocked.graph import Scheduler
from dtensor.blocked.joining import join
from dtensor.blocked.passes import Meter
from dtensor.blocked.patching import Patching
from dtensor.blocked.questions import (
    Gram,
    Mttkrp,
    PowerStep,
    Projection,
    Residual,
    RowEquations,
    Whole,
)
from dtensor.blocked.sources import InMemory, Source, as_source, origin
from dtensor.kernels import cells, gaps
from dtensor.kernels.dense import Modes
from dtensor.kernels.forms import Form
from dtensor.kernels.products import Array, Factors, energy, symmetric
from dtensor.kernels.sparse import Entries

_SMALL = 2**18  # entries
_LEAST_COPY = 2**22  # bytes, which are lost among the kernels' own pieces
_LEARNT = {"_energy": "known_energy"} | {n: n for n in ("scale", "has_gaps", "gaps", "_rescaled")}
"""From names in a checkpoint to attributes."""


class Gaps(NamedTuple):
    """Where a tensor's missing values lie, as one pass shows it."""

    count: int  # type: ignore[assignment]
    """Of observed entries."""
    mean: float
    unobserved: tuple[Array, ...]
    """Boolean arrays that broadcast against the tensor, and mark its empty slices and fibres."""
    densities: tuple[float, float, float]
    """The least, the overall and the greatest share of a slice that is observed, those apart."""
    effective: float
    """The number of Gaussian entries whose variation would be spread as evenly."""
    pattern: Array | None = None
    """The share of each fibre along one mode that is observed, if those shares differ much."""
    explained: float = 0.0
    """How much of the gaps that pattern explains: 1 if they are fixed along its mode."""
    excess: float = 1.0
    """The most that a slice along that mode observes, over what the pattern has."""
    mass: float = 0.0
    """The sum of the observed entries' weights."""


class BlockedTensor(Patching):
    """A tensor in memory, on disk or on a cluster."""

    gaps: Gaps | None = None
    glimpse: Any = None
    """What the survey of the gaps kept, until a solver takes it."""
    time: int | None = None
    """The mode that its labels show to be time."""

    @property
    def copy_room(self) -> float:
        """The bytes of a copy that is compressed in one mode alone. It saves many passes."""
        if self.budget.strict:  # a descent on it holds several more of its size
            return max(self.budget.room / 2, _LEAST_COPY)
        return max(self.budget.room, self.budget.limit / 32)

    @property
    def energy(self) -> float:
        """The squared norm, as the first whole pass has measured it."""
        if self.known_energy is None and self._intermediate:
            self.known_energy = energy(self.source.array)
        assert self.known_energy is not None, "No whole pass has run. Use measure_energy()."
        return self.known_energy

    def measure_energy(self) -> float:
        """`energy`, which costs a pass if none has run."""
        if self.known_energy is None and not self._intermediate:
            self.project([np.zeros((n, 1)) for n in self.shape])
        return self.energy

    @property
    def count(self) -> int:
        """Of observed entries. If there are gaps, they must have been surveyed."""
        return self.size if self.gaps is None else self.gaps.count

    @property
    def variation(self) -> float:
        """The squared norm about the mean. It is NaN until gaps have been surveyed."""
        if self.gaps is None:
            return math.nan
        return max(self.energy - (self.gaps.mass or self.count) * self.gaps.mean**2, 0.0)

    def mapped(self, function: Callable[..., Any], cut: Cut | None = None) -> "BlockedTensor":
        """The tensor whose blocks are `function(values, *cut(box))`. It shares this one's meter.

        The values are unscaled: an ndarray with NaN in its gaps, or `Entries`.
        """
        meter = self.meter if self._copy is None else Meter()
        tensor = BlockedTensor(Derived(self.source, function, cut), self.budget, meter)
        tensor.name, tensor.dtype, tensor.has_gaps = self.name, self.dtype, self.has_gaps
        tensor.is_weighted, tensor.time = self.is_weighted, self.time
        return tensor

    def weighted(self, weights: Array) -> "BlockedTensor":
        """With gaps, and with weights from 0 to 1 that broadcast against it."""
        tensor = self.mapped(Weighted, lambda box: (cells.cut(weights, box),))
        tensor.is_weighted = bool(((weights > 0) & (weights < 1)).any())
        tensor = tensor if tensor.is_weighted else self
        tensor.accept_gaps()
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

    @property
    def is_free(self) -> bool:
        """Whether questions are answered without a read of the data."""
        return self._intermediate or self.is_loaded

    def load(self) -> None:
        """Read a small tensor, or a few nonzeros, and answer all later questions from that copy."""
        if self.is_loaded or (self.is_weighted and self.is_sparse):
            return
        if not (self.is_small or self._has_few_nonzeros()):
            return
        self.require_double()
        if self.is_small:
            source: Source = InMemory(np.ascontiguousarray(self._whole()) / self.scale)
            if self.is_weighted:
                with self.meter.unrecorded():  # of the weights, and not of the data
                    weights = self.observed().project([None] * self.ndim)
                source = Derived(source, Weighted, lambda box: (weights[box],))
        else:
            source = self.source if self.source.local else self._gathered()
        self._copy = copy = BlockedTensor(source, self.budget)
        copy.scale, copy.has_gaps, copy.known_energy = self.scale, self.has_gaps, self.known_energy
        self.source, self.is_sparse = source, source.sparse
        self.meter.limit = math.inf  # nothing more will be read

    def _whole(self) -> Array:
        if not self.is_sparse:
            return self.ask(Whole())[0]
        values = self.project([None] * self.ndim)
        if self.has_gaps:
            return np.where(self.observed().project([None] * self.ndim), values, np.nan)
        return values

    def keeps_nonzeros(self, nbytes: float) -> bool:
        """Whether so many bytes of them are worth a `load`."""
        return nbytes <= min(_SMALL * 8 * (1 + self.ndim), self.budget.room)

    def _has_few_nonzeros(self) -> bool:
        if not self.is_sparse or not self.meter.allows(3):
            return False
        if not self.source.local and self.source.nbytes == self.size * self.source.dtype.itemsize:
            self.source.nbytes = round(self.observed().measure_energy()) * 8 * (1 + self.ndim)
        return self.keeps_nonzeros(self.source.nbytes) and math.isfinite(self.measure_energy())

    def _gathered(self) -> Source:
        import sparse

        self.meter.charge(1)
        source = self.source
        boxes = tiling.tiles(source, [len(e) - 1 for e in source.edges])
        whole = join(Scheduler(source).each(unchanged, boxes, f"{self.name}_gather"), source.edges)
        assert isinstance(whole, Entries)
        fill = np.nan if whole.absent_missing else 0.0
        data = whole.data.astype(np.float64)
        return as_source(sparse.COO(np.array(whole.coords), data, self.shape, fill_value=fill))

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

    def distance(self, form: Form) -> float:
        """‖X − form‖², from the differences themselves."""
        self.require_double()
        return float(self.ask(Residual(form))[0])

    def error(self, form: Form) -> float:
        """‖X − form‖ / ‖X‖."""
        distance = self.distance(form)
        if self.energy == 0:
            return 0.0 if distance == 0 else math.inf
        return math.sqrt(distance / self.energy)

    def measure(self, form: Form) -> float:
        """The `error` of a model in the data's own units."""
        return self.attempt(lambda: self.error(form.times(self.scale)))

    def fibres(self, mode: int, count: int, rng: np.random.Generator, apart: bool = False) -> Array:
        """Up to `count` fibres as columns, for a fraction of a pass. Needs `can_sample(mode)`.

        Neighbours are quicker to fetch, but in real data they are alike, unlike fibres `apart`.
        """
        sample = sampling.choose_fibres(self.source, mode, count, self.budget.tile(1), rng, apart)
        return self.ask(sample.question, sample.boxes, sample.share)[0]

    def draws(self, modes: Modes, fibres: int, most: float) -> list[pencils.Draw]:
        """Pencils with so many `fibres` along each mode, within `most` reads if chunks allow."""
        itemsize = max(self.precision.itemsize, self.source.dtype.itemsize)
        entries = min(self.budget.room, Budget().tile(2)) // itemsize
        if itemsize == self.source.dtype.itemsize:  # a chunk is held in any case
            entries = max(entries, math.prod(self.source.chunk_shape))
        return pencils.draws(self.source, modes, fibres, most, entries)

    def spectra(
        self, draw: pencils.Draw, width: int, rng: np.random.Generator
    ) -> tuple[list[Array], float]:
        """For each of its modes, columns with the fibres' leading directions and strengths.

        Also the fibres' squared norm.
        """
        boxes, read = draw.boxes(rng)
        question = pencils.Spectra(draw.modes, width, boxes)
        *spectra, total = self.ask(question, boxes, read / self.size)
        return [each.astype(np.float64) for each in spectra], float(total)

    @property
    def is_read_anew(self) -> bool:
        """Whether it is dense, and too large to be kept from one pass to the next."""
        root = origin(self.source)
        return not (root.local or root.sparse or self.is_free) and 2 * root.nbytes > self.budget.aim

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
        learnt = {key: getattr(self, name) for key, name in _LEARNT.items()}
        learnt["strays"] = self.strays and [self.strays.coords, self.strays.data]
        return learnt | {"precision": self.precision.name, "loaded": self.is_loaded}

    def learn(self, knowledge: dict[str, Any]) -> None:
        """Take on another run's `knowledge`. The next whole pass checks that it is of this data."""
        vars(self).update({n: knowledge[key] for key, n in _LEARNT.items() if key in knowledge})
        strays = knowledge.get("strays")
        self._patch(strays and Entries(strays[0], strays[1], self.shape, False))
        self.precision = np.dtype(knowledge["precision"])
        self._hearsay = self.known_energy is not None and not self.source.local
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
