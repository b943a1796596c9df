"""Numbers, sizes, seeds and choices."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

_LEAST_MEMORY = 2**20


def integer(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def number(value: Any, name: str, least: float = 0.0) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not least <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and at least {least:g}, not {value}.")
    return float(value)


def choice(value: Any, name: str, choices: Any) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def share(value: Any, name: str) -> float:
    if not 0 < number(value, name) <= 1:
        raise ValueError(f"{name} must be above 0 and at most 1, not {value}.")
    return float(value)


def memory_bytes(memory: Any) -> int | None:
    if memory is None:
        return None
    from dask.utils import parse_bytes

    try:
        nbytes = parse_bytes(memory) if isinstance(memory, str) else int(number(memory, "memory"))
    except ValueError:
        raise ValueError(f'memory must be a size such as "4GB", not {memory!r}.') from None
    if nbytes < _LEAST_MEMORY:
        raise ValueError(f'memory={memory!r} is under 1 MiB. Give it a unit, as in "4GB".')
    return nbytes


def seed(value: Any) -> int:
    """An integer as it is. `None` gives a fresh one, and a NumPy generator its next."""
    if value is None or isinstance(value, np.random.Generator):
        return int(np.random.default_rng(value).integers(2**32))
    return integer(value, "seed", 0)


def named(value: Any, name: str, known: Mapping[str, Any], kind: type) -> Any:
    """A loss or a constraint, given as one or by its name."""
    if isinstance(value, kind):
        return value
    if isinstance(value, str) and value in known:
        return known[value]
    names = ", ".join(map(repr, known))
    raise ValueError(f"{name} must be {names} or a dt.{kind.__name__}, not {value!r}.")
