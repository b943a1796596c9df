"""Descent on any loss: limited-memory BFGS on all parts of a model at once, a pass to a step.

BFGS corrects a first guess at the inverse Hessian. Here that guess is a step of block descent on a
quadratic: each part has the Gram matrix that least squares would give it, with its rows scaled to
the loss's own curvature. That step is taken under the part's constraints and penalties, so they
need no other treatment, and it makes the descent indifferent to units.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.kernels.forms import Form, Kruskal, Tucker
from dtensor.kernels.products import Array, gram_matrices, project
from dtensor.kernels.rows import times
from dtensor.kernels.slopes import of_sum, part_modes, parts, squared, with_parts
from dtensor.objectives.losses import Loss
from dtensor.objectives.penalties import Penalties
from dtensor.solvers import slopes
from dtensor.solvers.cp.als import normalized
from dtensor.solvers.tucker.blocks import Block, constrained, hessian_matrices
from dtensor.solvers.tucker.nonnegative import solve_block

MEMORY = 8  # steps
_SHRINK = 0.1  # the least that a step leaves of an entry, where a model of zero may cost dearly
_ROUNDING = 1e-14  # of the objective


class Point(NamedTuple):
    """A model, and what a pass found there. Vectors hold the moving parts one after another."""

    form: Any
    objective: float
    distance: float
    gradient: Array
    """Of the loss alone."""
    diagonal: Array


class Path(NamedTuple):
    """A descent so far."""

    point: Point
    damping: float
    """A multiple of the curvature. Parts that move together each make up for the same misfit."""
    moves: tuple[Array, ...] = ()
    turns: tuple[Array, ...] = ()
    """The change in the gradient over each of the `moves`."""
    objectives: tuple[float, ...] = ()
    """Before each step."""
    stuck: bool = False
    """Whether no step lowers the objective."""

    @property
    def change(self) -> float:
        """An estimate of the share of the objective that is left to gain.

        Progress comes in spurts, which are the further apart the longer a descent has taken.
        """
        window, now = max(len(self.objectives) // 5, 4), self.point.objective
        if self.stuck or len(self.objectives) < window:
            return 0.0 if self.stuck else math.inf
        return (self.objectives[-window] - now) / (abs(now) + 1e-9 * self.objectives[0] + 1e-300)


@dataclass
class QuasiNewton:
    tensor: BlockedTensor
    loss: Loss
    penalties: Penalties
    """For Tucker, only which modes are non-negative."""
    moving: Collection[int | None]
    """The modes of the parts to fit. `None` is the core."""

    def start(self, form: Form) -> Path:
        point = self.at(form)
        if not math.isfinite(point.objective + point.gradient.sum() + point.diagonal.sum()):
            raise ValueError(
                f"{self.loss!r} or its gradient is not finite at some entry. If the data is very "
                "large or very small, change its units."
            )
        return Path(point, min(len(self.moving), 2.0))

    def at(self, form: Form) -> Point:
        """One pass."""
        value, distance, each = slopes.measure(self.tensor, form, self.loss)
        gradient, diagonal = (self._vector(form, [s[order] for s in each]) for order in (0, 1))
        if self.penalties.charges:
            value += float(self.penalties.cost(normalized(parts(form))))
        return Point(form, value, distance, gradient, diagonal)

    def is_exact(self, point: Point) -> bool:
        return not self.penalties.charges and point.distance <= 1e-26 * self.tensor.energy

    def step(self, path: Path) -> Path:
        """One pass as a rule, and more if the step must be shortened."""
        if self.is_exact(path.point):
            return path._replace(stuck=True)
        point, damping, pairs = path.point, path.damping, list(zip(path.moves, path.turns))
        form, slope = point.form, self._slope(point)
        here = self._vector(form, parts(form))
        while True:
            direction, length = self._direction(point, here, slope, pairs, damping), 1.0
            for _ in range(3 if pairs else 1):
                trial = self._admitted(form, here + length * direction)
                move = self._vector(form, parts(trial)) - here
                promise = -float(slope @ move)
                if abs(promise) <= _ROUNDING * abs(point.objective) or (pairs and promise < 0):
                    break
                new = self.at(trial)
                if (rise := new.objective - point.objective) < 0:
                    pairs = [*pairs, (move, self._slope(new) - slope)][-MEMORY:]
                    moves, turns = zip(*pairs)
                    objectives = (*path.objectives, point.objective)
                    return Path(new, max(damping / 1.5, 1.0), moves, turns, objectives)
                # The minimum of the parabola through what is known.
                length *= min(max(0.1, promise / (2 * (rise + promise) + 1e-300)), 0.5)
            if not pairs and (damping > 1e6 or abs(promise) <= _ROUNDING * abs(point.objective)):
                return path._replace(stuck=True)
            pairs, damping = [], damping * (2 if pairs else 4)

    def _direction(
        self, point: Point, here: Array, slope: Array, pairs: list[Any], damping: float
    ) -> Array:
        """The two-loop recursion (Nocedal, 1980), on the entries that are not held at zero."""
        form = point.form
        bound = [np.full(p.shape, self._is_bound(form, m)) for m, p in self._parts(form)]
        held = np.concatenate(bound, axis=None) & (slope > 0) & (here * point.diagonal <= slope)
        free = ~held & (here != 0)
        # Each is masked as it is used, since copies of all would double a large fit's memory.
        pairs = [(s, y, 1 / inner) for s, y in pairs if (inner := (s * free) @ y) > 1e-300]
        left, shares = slope.copy(), []
        for s, y, inverse in reversed(pairs):
            shares.append(inverse * ((s * free) @ left))
            left -= shares[-1] * (y * free)
        direction = self._block_step(point, point.gradient + (left - slope), damping) - here
        for (s, y, inverse), share in zip(pairs, reversed(shares)):
            direction -= (share + inverse * ((y * free) @ direction)) * (s * free)
        return direction

    def _block_step(self, point: Point, gradient: Array, damping: float) -> Array:
        """Each part's minimum of its own quadratic."""
        form, penalties, new = point.form, self.penalties, []
        grams, usual = (
            gram_matrices(form.factors),
            dict(zip(part_modes(form), of_sum(squared(form)))),
        )
        each = self._split(form, gradient), self._split(form, point.diagonal)
        for (mode, old), slope, diagonal in zip(self._parts(form), *each):
            curvature = diagonal / (usual[mode] + 1e-300)
            scales = np.sqrt(damping * (curvature + 1e-12 * (curvature.mean() or 1)))
            if isinstance(form, Tucker):
                matrices = hessian_matrices(form.core, grams, mode)
            else:
                matrices = [None, math.prod(g for m, g in enumerate(grams) if m != mode)]  # type: ignore[misc,list-item]
            if mode is not None and not penalties.scales_freely([mode]):
                hessians = scales[:, :, None] * matrices[1] * scales[:, None, :]
                new.append(self._penalized(form, mode, hessians, slope))
                continue
            scaled = old * scales
            block = Block(mode, scaled, project(scaled, matrices) - slope / scales, matrices)
            new.append(solve_block(penalties.nonnegative, block, form) / scales)
        return np.concatenate(new, axis=None)

    def _penalized(self, form: Kruskal, mode: int, hessians: Array, slope: Array) -> Array:
        """Penalties are stated for a factor that has the weights, beside unit columns."""
        sizes = np.maximum(
            normalized([f for m, f in enumerate(form.factors) if m != mode])[0], 1e-150
        )
        gram, old = hessians / sizes / sizes[:, None] / 2, form.factors[mode] * sizes
        rhs, units = times(old, gram) - slope / sizes / 2, normalized(form.factors).factors
        return self.penalties.solve(None, mode, gram, rhs, old, units) / sizes

    def _admitted(self, form: Form, vector: Array) -> Form:
        """The model with these moving parts, or the nearest that meet the constraints."""
        new = dict(zip(part_modes(form), parts(form)))
        for (mode, old), part in zip(self._parts(form), self._split(form, vector)):
            if mode is not None and mode in self.penalties.shaped:
                part = self.penalties.constraints[mode].project(part.T).T
            elif self._is_bound(form, mode):
                kept = self.loss.nonnegative * (old > 1e-9 * old.max(axis=0))
                part = np.maximum(part, _SHRINK * kept * old)
            new[mode] = np.ascontiguousarray(part)
        return with_parts(form, list(new.values()))

    def _slope(self, point: Point) -> Array:
        """The gradient of the objective."""
        if not self.penalties.charges:
            return point.gradient
        return point.gradient + self._vector(
            point.form, self.penalties.gradient(point.form.factors)
        )

    def _is_bound(self, form: Form, mode: int | None) -> bool:
        return constrained(mode, self.penalties.nonnegative, len(form.factors))

    def _parts(self, form: Form) -> list[tuple[int | None, Array]]:
        return [pair for pair in zip(part_modes(form), parts(form)) if pair[0] in self.moving]

    def _vector(self, form: Form, arrays: list[Array]) -> Array:
        wanted = [a for mode, a in zip(part_modes(form), arrays) if mode in self.moving]
        return np.concatenate(wanted, axis=None)

    def _split(self, form: Form, vector: Array) -> list[Array]:
        shapes = [part.shape for _, part in self._parts(form)]
        pieces = np.split(vector, np.cumsum([math.prod(shape) for shape in shapes[:-1]], dtype=int))
        return [piece.reshape(shape) for piece, shape in zip(pieces, shapes)]
