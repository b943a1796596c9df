"""A source whose blocks are computed from another's as they are read."""

from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np
from dask.task_spec import Task

from dtensor.blocked.blocks import Weighted, plain, split
from dtensor.blocked.sources import Source
from dtensor.blocked.upstream import Upstream
from dtensor.kernels.products import Array, Box, whole_box

Cut = Callable[[Box], tuple[Any, ...]]
"""From a box to a function's further arguments for that box."""


def unchanged(values: Any) -> Any:
    return values


class Derived(Source):
    worthwhile = 2**22  # the function makes copies of a tile, best kept near the cache

    def __init__(self, base: Source, function: Callable[..., Any], cut: Cut | None) -> None:
        super().__init__(base.array)
        self.base, self._function, self._cut = base, function, cut or (lambda box: ())
        self.dtype = np.dtype(np.float64)
        self.local, self.sparse, self.nbytes = base.local, base.sparse, base.nbytes
        self.steps = f"{base.steps}/{getattr(function, '__name__', '')}"

    @property
    def axes(self) -> Sequence[int]:
        return self.base.axes

    @cached_property
    def edges(self) -> list[Array]:
        return self.base.edges

    @property
    def upstream(self) -> Upstream | None:
        return self.base.upstream

    @property
    def entangled(self) -> bool:
        return self.base.entangled

    @property
    def crops(self) -> bool:  # type: ignore[override]
        return self.base.crops

    def tasks(self, box: Box) -> int:
        return 1 + self.base.tasks(box)

    def cargo(self, box: Box) -> Any:
        return self._cut(box), self.base.cargo(box)

    def given(self) -> Any:
        return self._cut(whole_box(self.shape)), self.base.given()

    def stages(self, box: Box) -> tuple[Any, list[Callable[[Any], Any]]]:
        read, steps = self.base.stages(box)
        return read, [*steps, _Step(self._function, self._cut(box))]

    def read(self, box: Box) -> Any:
        read, steps = self.stages(box)
        return reduce(lambda values, step: Task(None, step, values), steps, read)


def steps_between(base: Source, source: Source, box: Box) -> list[Callable[[Any], Any]]:
    """The functions that turn a box of `base` into that of a source which is derived from it."""
    if source is base or not isinstance(source, Derived):
        return []
    return [*steps_between(base, source.base, box), _Step(source._function, source._cut(box))]


class _Step:
    """Holds the arguments out of Dask's sight, which would take a form for a nested task."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.function, self.arguments = function, arguments

    def __call__(self, block: Any) -> Any:
        values, weights = split(block)
        with np.errstate(all="ignore"):
            values, more = split(self.function(plain(values), *self.arguments))
        if more is not None:
            weights = more if weights is None else weights * more
        return values if weights is None else Weighted(values, weights)
