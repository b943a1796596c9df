"""The default CP: its starts, and its step."""

import math
from dataclasses import replace

import numpy as np

from dtensor.blocked import BlockedTensor, OutOfPasses
from dtensor.kernels.forms import Kruskal
from dtensor.kernels.matching import match
from dtensor.kernels.products import Array
from dtensor.solvers import costs
from dtensor.solvers.copies import Copy
from dtensor.solvers.cp.als import Als, mass, normalized
from dtensor.solvers.cp.degeneracy import cancelling
from dtensor.solvers.cp.gappy_newton import GappyNewton
from dtensor.solvers.cp.gauss_newton import GaussNewton
from dtensor.solvers.cp.starts import algebraic_start, by_idleness, numbered_start, without
from dtensor.solvers.decisions import decide
from dtensor.solvers.descent import SAME, Momentum, Step, Walk, best_of, descend, stacked, unstacked
from dtensor.solvers.outline import Outline, held
from dtensor.solvers.pipeline import Pipeline, Tuning
from dtensor.solvers.problem import CpProblem
from dtensor.solvers.target import Target, expanded
from dtensor.solvers.tree import mttkrp_outline
from dtensor.solvers.tucker.gappy import unmasked

_SWEEPS_FIRST = 10  # of ALS, which is safer than Gauss-Newton far from a minimum
_MOST_ROUNDS = 10
_SWAMP = 20  # thorough steps, after which components that still cancel are taken to diverge
_SHRINKAGE_COSTS = 0.005  # of the error, at most, to keep components from cancelling


class DefaultCp(Pipeline):
    id = "cp-1"
    tol = 1e-4
    usual_rigour = 1000.0

    def __init__(self, tensor: BlockedTensor, problem: CpProblem) -> None:
        super().__init__(tensor, problem.seed)
        self.problem, self.columns, self.starts = problem, problem.rank, problem.starts
        self.penalties = problem.penalties.in_units(tensor.scale, tensor.ndim)
        self.ridge = self.penalties.ridge
        self.tuning = Tuning(shrinkage=self.penalties.shrinkage)
        self.ranks = [min(problem.rank, n) for n in tensor.shape]
        self.parameters = problem.rank * (sum(tensor.shape) - tensor.ndim + 1)
        if self.penalties.smooth and not (tensor.has_gaps and tensor.is_sparse):
            self.usual_rigour *= 50  # Gauss-Newton can afford that

    def step_outline(self) -> Outline:
        tensor, data, rank = self.tensor, Target.of(self.tensor), self.columns
        starts = min(costs.starts(data, rank), self.starts or math.inf)
        together = round(starts * costs.start_bytes(data, rank))
        free = self.penalties.smooth and not (tensor.has_gaps or tensor.is_sparse)
        if free and self.layout.corrected:  # the starts then run in a copy's coordinates
            together = min(together, held(tensor.shape, [rank] * tensor.ndim, 18, 0))
        return mttkrp_outline(tensor, rank, 10)._replace(held=together)

    def given(self) -> Kruskal | None:
        return self.problem.init and self._admitted(self.problem.init.times(self.tensor.scale))

    def is_free(self, mode: int) -> bool:
        return self.penalties.is_free(mode)

    def standard(self, model: Kruskal) -> Kruskal:
        sizes, factors = normalized(model.factors)
        return Kruskal(model.weights * sizes, factors)

    def cost(self, model: Kruskal) -> float:
        return float(replace(self.penalties, shrinkage=0.0).cost(model))

    def match(self, first: Kruskal, second: Kruskal) -> float:
        return match(first, second)

    def is_degenerate(self, model: Kruskal) -> bool:
        return bool(cancelling(model))

    def is_unique(self, model: Kruskal, distance: float) -> bool:
        return self.tensor.ndim > 2 and not (cancelling(model) or self.faint(model, distance))

    def faint(self, model: Kruskal, distance: float) -> float:
        which, noise = self._faint(model, distance)
        return noise * which.any()

    def _faint(self, model: Kruskal, distance: float) -> tuple[Array, float]:
        tensor, mask = self.tensor, self.layout.mask
        seen = tensor.count / tensor.size if mask is None else mass(model, tensor.holding(mask))
        noise = costs.noise(tensor, distance)
        which = seen * model.weights**2 < noise
        return which & (not tensor.is_free and not which.all()), noise

    def turned(self, first: Kruskal, second: Kruskal, distance: float) -> float:
        if self.tensor.ndim == 2 or cancelling(second) or not second.weights.any():
            return 0.0  # such components are not unique
        cosines = math.prod((f * g).sum(axis=0) for f, g in zip(first.factors, second.factors))
        present = second.weights >= 1e-7 * second.weights.max()
        present &= ~self._faint(second, distance)[0]
        # A match loses a weight's whole change, but only the square of an angle.
        grown = np.mean(np.abs(first.weights[present] / second.weights[present] - 1))
        return float(np.mean((1 - np.abs(cosines)).clip(0) * present) + 100 * grown**2)

    def _takes_newton(self, target: Target, trial: bool) -> bool:
        """With gaps its steps are dear, so ALS compares the starts."""
        cheap = target.tensor.is_free and not (trial or target.tensor.is_sparse)
        return self.penalties.smooth and (cheap or not target.has_gaps)

    def most_steps(self, target: Target, trial: bool = False) -> int:
        if not self._takes_newton(target, trial):
            return super().most_steps(target)
        return 60 if trial else 40

    def step(self, target: Target, tuning: Tuning, trial: bool = False) -> Step:
        sweep = self._sweep(target, tuning)
        if not self._takes_newton(target, trial):
            return sweep
        als = self._als(target, tuning) if target.tensor.is_free and not trial else None
        newton = (GappyNewton if target.has_gaps else GaussNewton)(
            target, tuning.shrinkage, not trial, als
        )

        diverges = als and not tuning.shrinkage and self.ridge is None  # and `tuned` will stop it

        def step(walk: Walk) -> Walk:
            if "step" in walk.memory:
                walk = newton(walk)
                if diverges and walk.falls.shape[1] >= _SWAMP:
                    walk.change[[bool(cancelling(m)) for m in unstacked(walk.form)]] = 0
                return walk
            # One sweep finds the weights. A start that has none is random, and needs more.
            sweeps = 1 if walk.form.weights.all() else _SWEEPS_FIRST
            if not (left := walk.memory.get("left", np.full(len(walk.distance), sweeps))).any():
                return newton(walk._replace(memory={}, falls=walk.falls[:, :0]))
            walk = sweep(walk)
            memory = {**walk.memory, "left": left - 1}
            return walk._replace(memory=memory, change=walk.change + math.inf)

        return step

    def _sweep(self, target: Target, tuning: Tuning) -> Step:
        return Momentum(self._als(target, tuning))

    def _als(self, target: Target, tuning: Tuning) -> Als:
        penalties = replace(self.penalties, shrinkage=tuning.shrinkage)
        return Als(target, penalties, self.strength(tuning))

    def first(self, copy: Copy) -> list[Kruskal]:
        """The algebraic start. Under constraints or gaps, the copy's free minimum from there."""
        if self.penalties.fixed:
            return []
        target, rank = copy.target, self.columns
        if target.mask is not None:
            target = unmasked(target, self.ranks)
        start = algebraic_start(target.tensor.source.array, rank, self.rng())
        if not self.penalties.smooth or self.tensor.has_gaps:
            free = replace(target, bases=[None] * len(self.ranks))
            plain = DefaultCp(free.tensor, CpProblem(rank))
            start = plain.descend(free, [start], Tuning(), trial=True)[0].model
        return [self._admitted(self._signed(expanded(start, target.bases)))]

    def search(self, target: Target, first: list[Kruskal], tuning: Tuning) -> list[Walk]:
        """Rounds of starts, until the best is found twice and no exchange improves on it."""
        width, walks, fresh = costs.starts(target, self.columns), list[Walk](), list[Walk]()
        before, calm = math.inf, 0

        def add(models: list[Kruskal], count: int) -> None:
            numbers = range(len(walks) + len(models), len(walks) + count)
            starts = models + [self._random(target, number) for number in numbers]
            walks.extend(self.descend(target, starts, tuning, trial=True))
            fresh.extend(walks[numbers.start :])

        try:
            add(first, min(width, self.starts or width))
            while len(walks) < (self.starts or 0):
                add([], min(width, (self.starts or 0) - len(walks)))
            for _ in range(0 if self.starts else _MOST_ROUNDS):
                best = best_of(walks)
                least = best.objective[0] * (1 + SAME) + 1e-24 * target.total()
                found = sum(walk.objective[0] <= least for walk in fresh)
                calm, before = (calm + 1) * (before <= least), best.objective[0]
                # The fewer random starts reach it, the more rounds must fail to beat it.
                patience = 4 if found < 2 else 2 if 2 * found < len(fresh) else found < len(fresh)
                if calm >= min(patience, width):
                    break
                count = width - width // 4
                add(self._exchanges(target, best.model, count, calm, len(walks), tuning), width)
        except OutOfPasses:
            if not walks:
                raise
        decide(f"{len(walks)} starts were compared, up to {width} at a time.")
        return walks

    def _random(self, target: Target, number: int) -> Kruskal:
        """It lies in the target's bases, where the factor is free."""
        inner, bases = target.in_coordinates(self.free_modes())
        start = expanded(numbered_start(inner.shape, self.problem, number), bases)
        if target.has_gaps and number % 2:  # ratings and fields lie around a level
            for factor in start.factors:
                factor[:, 0] = len(factor) ** -0.5
        return self._admitted(start)

    def _signed(self, model: Kruskal) -> Kruskal:
        """The model with its signs chosen to suit the constraints."""
        factors, flips = list(model.factors), np.ones(self.columns)
        for mode, constraint in self.penalties.constraints.items():
            kept, flipped = (constraint.project(sign * factors[mode].T) for sign in (1, -1))
            signs = np.where(np.vecdot(kept, kept) < np.vecdot(flipped, flipped), -1, 1)
            factors[mode], flips = factors[mode] * signs, flips * signs
        if free := [m for m in range(len(factors)) if m not in self.penalties.constraints]:
            factors[free[-1]] = factors[free[-1]] * flips
        return Kruskal(model.weights, factors)

    def _admitted(self, model: Kruskal) -> Kruskal:
        return Als(Target.of(self.tensor), self.penalties).admit(model)

    def _exchanges(
        self, target: Target, model: Kruskal, count: int, calm: int, number: int, tuning: Tuning
    ) -> list[Kruskal]:
        """The model with more components, which find what it lacks, and then without idle ones."""
        if self.penalties.fixed:
            return []
        extra = replace(self.problem, rank=1 + self.columns // 4 * (1 - calm % 2))
        added = self._admitted(numbered_start(target.shape, extra, number))
        factors = [np.hstack(pair) for pair in zip(model.factors, added.factors)]
        walk = Walk.start(stacked([Kruskal(np.append(model.weights, added.weights), factors)]))
        larger = descend(self._sweep(target, tuning), walk, 0, _SWEEPS_FIRST)[0].model
        models = []
        # The first gives up whichever are the most idle. The others each give up an old one,
        # and after `calm` rounds that found nothing, they go on to other old ones.
        old = [r for r in by_idleness(larger) if r < self.columns]
        for smaller in [
            larger,
            *(without(larger, r) for r in np.roll(old, -calm * (count - 1))[: count - 1]),
        ]:
            while len(smaller.weights) > self.columns:
                smaller = without(smaller, by_idleness(smaller)[0])
            models.append(smaller)
        return models

    def tuned(self, target: Target, walk: Walk, tuning: Tuning) -> tuple[Walk, Tuning]:
        """If components cancel: a penalty on their size that stops it, if the error allows one."""
        while walk.distance[0] > tuning.limit and tuning.shrinkage > 1e-15:
            tuning = tuning._replace(shrinkage=tuning.shrinkage / 3)
            (walk,) = self.descend(target, [walk.model], tuning)
        if tuning.shrinkage or self.ridge is not None or not cancelling(walk.model):
            return walk, tuning
        distance = float(walk.distance[0])
        limit = distance * (1 + _SHRINKAGE_COSTS) ** 2
        light = _SHRINKAGE_COSTS * distance / np.vdot(walk.form.weights, walk.form.weights)
        for shrinkage in light * 3.0 ** np.arange(12 if light > 1e-30 else 0) / 2:
            trial = tuning._replace(shrinkage=float(shrinkage), limit=limit)
            if not target.tensor.meter.allows(3 * len(self.ranks)):
                break
            (held,) = self.descend(target, [walk.model], trial, trial=True)
            if tuning.shrinkage and held.distance[0] > limit:
                break
            walk, tuning = held, trial
            if not cancelling(walk.model, margin=2):
                break
        if tuning.shrinkage:
            if target.tensor.is_free:
                (walk,) = self.descend(target, [walk.model], tuning)
            decide(
                "Components cancelled each other, so a penalty on their size holds them back. It "
                f"raises the error by {max(math.sqrt(walk.distance[0] / distance) - 1, 0):.2%}."
            )
        return walk, tuning
