"""Running a function on every chunk of some arrays, on whichever scheduler is active."""

import math
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.callbacks import Callback
from dask.system import CPU_COUNT

from dtensor.blocked import serial_blas, waiting
from dtensor.compression import spare
from dtensor.compression.layout import Layout
from dtensor.io.chunking import chunked
from dtensor.kernels.products import Array, boxes

_MOST_HELPERS = 2  # of one chunk, which has three modes as a rule
Work = Callable[[Array, tuple[int, ...], float], Any]


class Pass(NamedTuple):
    source: Any
    """As `as_array` returns it."""
    layout: Layout
    work: Work
    """Takes a chunk's values, its place in the grid of chunks, and its number."""
    numbers: Array | float = 0.0
    """One for all chunks, or one for each, in C order."""


def run(passes: Sequence[Pass], label: str, advance: Callable[[float], None]) -> list[list[Any]]:
    """Each pass's results, in C order. `advance` is told the share of all that is done."""
    client, tasks = _client(), sum(_boxes(each) for each in passes)
    # Sending an array to the workers is not worth it, and they may not see the output.
    local = client is None or all(isinstance(each.source, np.ndarray) for each in passes)
    threads = dask.config.get("num_workers", None) or CPU_COUNT
    helpers = min(max(threads // tasks - 1, 0), _MOST_HELPERS) * local
    lazy = [_lazy(each, label, helpers) for each in passes]
    total, done = sum(array.npartitions for array in lazy), 0

    def finished() -> None:
        nonlocal done
        done += 1
        advance(done / total)

    names = {array.name for array in lazy}
    if local:

        def count(key: Any, *_: Any) -> None:
            if isinstance(key, tuple) and key[0] in names:
                finished()

        callbacks = [*Callback.active, (None, None, None, count, None)]
        with serial_blas():
            scheduler = "threads" if client else None
            found = dask.compute(*lazy, scheduler=scheduler, callbacks=callbacks)
    else:
        from distributed import futures_of

        lazy = client.persist(lazy)
        try:
            with waiting.seceded():
                for future in futures_of(lazy):
                    waiting.result(future)
                    finished()
                found = dask.compute(*lazy)
        finally:
            client.cancel(lazy)  # nothing may go on writing after a failure
    return [list(results.ravel()) for results in found]


def _client() -> Any:
    owner = getattr(dask.base.get_scheduler(), "__self__", None)
    return owner if hasattr(owner, "scheduler_info") else None


def _boxes(each: Pass) -> int:
    return math.prod(-(-n // side) for n, side in zip(each.source.shape, each.layout.box))


def _lazy(each: Pass, label: str, helpers: int) -> Any:
    (chunk, box), x = each.layout, each.source
    x = x.rechunk(box, method="tasks") if hasattr(x, "__dask_graph__") else chunked(x, box)
    per_box = tuple(tuple(-(-n // c) for n in sizes) for sizes, c in zip(x.chunks, chunk))
    grid = tuple(map(sum, per_box))
    numbers = np.broadcast_to(each.numbers, math.prod(grid)).reshape(grid)
    return da.map_blocks(
        _on_box,
        x,
        chunked(numbers, per_box),
        name=f"dtensor_{label}-{uuid.uuid4().hex}",
        chunks=per_box,
        meta=np.empty((0,) * x.ndim, object),
        work=each.work,
        layout=each.layout,
        declared=x.dtype,
        helpers=helpers,
    )


def _on_box(
    values: Any,
    numbers: Array,
    work: Work,
    layout: Layout,
    declared: Any,
    helpers: int,
    block_id: Any = None,
) -> Array:
    if not np.can_cast(values.dtype, declared):
        raise TypeError(
            f"The array says that it holds {declared}, but a block of it holds {values.dtype}. "
            "Give it the right dtype, with x.astype."
        )
    if np.ma.is_masked(values):
        if declared.kind != "f":
            raise TypeError("Masked integers have no NaN for their gaps. Pass x.astype(float).")
        values = values.astype(declared).filled(np.nan)
    values, results = np.asarray(values, declared), np.empty(numbers.shape, object)
    first = [n * (b // c) for n, b, c in zip(block_id, layout.box, layout.chunk)]
    with spare.helping(helpers):
        for at, part in zip(np.ndindex(numbers.shape), boxes(values.shape, layout.chunk)):
            index = tuple(a + b for a, b in zip(first, at))
            results[at] = work(values[part], index, float(numbers[at]))
    return results
