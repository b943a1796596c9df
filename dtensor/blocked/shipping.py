"""What travels to the workers: a pass's recipe once, or else each run's own rows of the factors."""

import io
from contextlib import suppress
from typing import Any

import cloudpickle

from dtensor.blocked.course import Course
from dtensor.blocked.journal import Journal
from dtensor.blocked.keeping import Keeper
from dtensor.blocked.runs import Recipe
from dtensor.blocked.tasks import arrays_in
from dtensor.blocked.upstream import Upstream

GRAPH_BYTES = 6 * 10**6  # of arguments in one graph; distributed warns from 10 MB
_TASK_BYTES = 400  # a pickled task, apart from its arrays
_SAMPLED = 8  # tiles


class _Unportable(Exception):
    pass


class _Parcel(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > GRAPH_BYTES:
            raise _Unportable
        return super().write(data.raw() if hasattr(data, "raw") else data)


class _Packer(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        # A function may have captured a whole tensor, with its graph and all that the fit keeps.
        if isinstance(obj, Keeper | Journal | Upstream) or hasattr(type(obj), "__dask_graph__"):
            raise _Unportable
        return super().reducer_override(obj)


def packed(recipe: Recipe) -> bytes | None:
    """The recipe, if it is small and needs nothing of the client's."""
    if recipe.source.upstream is None:
        # Whatever else cannot be pickled will say so when the steps are.
        with suppress(Exception), _Parcel() as parcel:
            _Packer(parcel, protocol=5).dump(recipe)
            return parcel.getvalue()
    return None


def listable(course: Course) -> int:
    """How many tiles' steps may travel in one task. Neighbours share most of their arrays."""
    boxes, source = course.tiles.part(0, _SAMPLED), course.source
    seen: dict[int, Any] = {}
    sizes = []
    for box in boxes:
        arrays = arrays_in((course.recipe.question.arguments(box), source.cargo(box)))
        new = {id(a): a for a in arrays if id(a) not in seen}
        sizes.append(_TASK_BYTES * (1 + source.tasks(box)) + sum(a.nbytes for a in new.values()))
        seen |= new
    further = sizes[1:] or sizes
    return max(GRAPH_BYTES // 3 * len(further) // sum(further), 1)
