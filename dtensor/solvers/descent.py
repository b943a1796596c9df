"""Descending from several starts at once.

The models are stacked along a leading axis. On a small copy a step costs mostly Python's time, and
on stored data mostly the read, so a step for many costs little more than a step for one.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from dtensor.blocked import OutOfPasses
from dtensor.kernels.products import Array
from dtensor.solvers.driver import share_of_error
from dtensor.solvers.target import Target

SAME = 1e-3
"""Of the objective. Starts that end closer than this have found the same, for any user."""


class Walk(NamedTuple):
    """Stacked models on their way down. Every array has one entry per model."""

    form: Any
    distance: Array
    objective: Array
    """The distance with its penalties."""
    change: Array
    """An estimate of the share of the error that is left to gain."""
    falls: Array
    """Of the objective, in each step so far."""
    memory: dict[str, Any]
    """What else the method keeps between steps."""

    @classmethod
    def start(cls, stack: Any) -> "Walk":
        unknown = np.full(len(stack[0]), math.inf)
        return cls(stack, unknown, unknown, unknown, np.zeros((len(unknown), 0)), {})

    @property
    def model(self) -> Any:
        """The first one."""
        return each(lambda a: a[0], self.form)


Step = Callable[[Walk], Walk]


def each(function: Callable[..., Any], *trees: Any) -> Any:
    """`function` of the matching arrays in nested forms, lists and dicts."""
    first = trees[0]
    if isinstance(first, dict):
        return {key: each(function, *(tree[key] for tree in trees)) for key in first}
    if isinstance(first, list | tuple):
        items = [each(function, *parts) for parts in zip(*trees)]
        return items if isinstance(first, list) else type(first)(*items)
    return None if first is None else function(*trees)


def stacked(models: Sequence[Any]) -> Any:
    listed = (model._replace(factors=list(model.factors)) for model in models)
    return each(lambda *arrays: np.stack(arrays), *listed)


def unstacked(stack: Any) -> list[Any]:
    return [each(lambda a, b=b: a[b], stack) for b in range(len(stack[0]))]


def take(walk: Walk, index: Any) -> Walk:
    return each(lambda a: a[index], walk)


def where(chosen: Array, first: Any, second: Any) -> Any:
    """For each model, its arrays from `first` if it is `chosen`, and otherwise from `second`."""
    if chosen.all() or not chosen.any():
        return first if chosen[0] else second
    return each(lambda a, b: np.where(along(chosen, a), a, b), first, second)


def along(values: Array, stack: Array) -> Array:
    """One value per model, shaped to broadcast against `stack`."""
    return values.reshape(-1, *[1] * (stack.ndim - 1))


def distances(target: Target, stack: Any, explained: Array) -> Array:
    found = target.total() - explained
    if target.subtracts(found.min(), stack):
        return found
    return np.array([target.distance(m, e) for m, e in zip(unstacked(stack), explained)])


def best_of(walks: Sequence[Walk]) -> Walk:
    return min(walks, key=lambda walk: walk.objective[0])


def descend(step: Step, walk: Walk, tol: float, steps: int) -> list[Walk]:
    """Each model once its `change` is below `tol`, or after `steps`, as a walk of its own.

    A model also drops out when its pace would never bring it level with the best.
    """
    numbers, best = np.arange(len(walk.distance)), math.inf
    ended: dict[int, Walk] = {}
    for done in range(steps):
        try:
            walk = step(walk)
        except OutOfPasses:
            if not done:
                raise
            break
        over, best = walk.change < tol, min(best, walk.objective.min())
        if walk.falls.shape[1] > 10:
            reach = (steps - done) * np.abs(walk.falls[:, -10:]).mean(axis=1)
            over |= walk.objective - reach > best * (1 + SAME)
        if over.all():
            break
        if over.any():
            ended |= {int(numbers[i]): take(walk, [i]) for i in np.flatnonzero(over)}
            walk, numbers = take(walk, ~over), numbers[~over]
    ended |= {int(number): take(walk, [i]) for i, number in enumerate(numbers)}
    return [ended[number] for number in sorted(ended)]


class Blocks(Protocol):
    """A method that updates one block of a model after another."""

    target: Target

    def sweep(self, start: Any, old: Walk) -> tuple[Any, Array, Array, Array]:
        """From `start`: the next models, their distances, their penalties, and those of `old`."""

    def admit(self, stack: Any) -> Any:
        """The nearest models that the method allows."""


@dataclass
class Momentum:
    """Block descent with Nesterov's extrapolation, restarted whenever it overshoots.

    That costs no read, and shortens the long, straight valleys in which such methods crawl.
    """

    blocks: Blocks

    def __call__(self, old: Walk) -> Walk:
        target, age = self.blocks.target, old.memory.get("age", np.zeros(len(old.distance)))
        form, distance, cost, old_cost = self.blocks.sweep(old.memory.get("ahead", old.form), old)
        fall, doubt = old.distance + old_cost - distance - cost, target.doubt(distance.min())
        kept = (fall > -doubt) | (age == 0)
        age = np.where(kept & np.isfinite(fall), age + 1, 0)
        new = form, distance, distance + cost, fall
        same = old.form, old.distance, old.objective, np.zeros(len(age))
        form, distance, objective, fall = where(kept, list(new), list(same))

        reach = age / (age + 3)
        ahead = each(lambda a, b: b + along(reach, b) * (b - a), old.form, form)
        memory = {"age": age, "ahead": self.blocks.admit(ahead) if age.any() else form}
        if not np.isfinite(fall).all():
            return Walk(form, distance, objective, old.change, old.falls, memory)
        # Progress comes in spurts, which are the further apart the longer a descent has taken.
        falls = np.column_stack([old.falls, fall])
        window = falls[:, -max(falls.shape[1] // 3, 2) :]
        gain = np.maximum(np.abs(window.sum(axis=1)) - doubt, 0)
        change = share_of_error(gain, objective, target.total())
        young = falls.shape[1] < (10 if target.tensor.is_free else 2)
        return Walk(form, distance, objective, change + (math.inf if young else 0), falls, memory)
