"""Threads that have no chunk of their own, and so help with another's. They change no result."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_pool: ContextVar[ThreadPoolExecutor | None] = ContextVar("spare", default=None)


@contextmanager
def helping(count: int) -> Iterator[None]:
    """Within this, so many threads help this one."""
    with ThreadPoolExecutor(max(count, 1), "dtensor-spare") as pool:
        token = _pool.set(pool if count else None)
        try:
            yield
        finally:
            _pool.reset(token)


def each(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """`map`. Helpers take items from the front, and this thread from the back."""
    items = list(items)
    if (pool := _pool.get()) is None or len(items) < 2:
        return [*map(function, items)]
    futures, token = [pool.submit(function, item) for item in items[:-1]], _pool.set(None)
    try:
        own = {len(futures): function(items[-1])}
        own |= {n: function(items[n]) for n in range(len(futures))[::-1] if futures[n].cancel()}
    finally:
        _pool.reset(token)
    return [own[n] if n in own else futures[n].result() for n in range(len(items))]


def halves(length: int, entries: int) -> list[slice]:
    """A range, in two parts if there is help and enough work."""
    if _pool.get() is None or entries < 2**18 or length < 2:
        return [slice(0, length)]
    return [slice(0, length // 2), slice(length // 2, length)]
