"""Checking what users pass, once, before any read."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from dask.utils import parse_bytes

from dtensor.kernels.products import Array
from dtensor.models.peers import unwrap

_LEAST_MEMORY = 2**20


@dataclass(frozen=True)
class Controls:
    """The options that every method shares."""

    center: Any
    scale: Any
    tol: float | None
    max_sweeps: int | None
    max_passes: float | None
    seed: int | np.random.Generator | None
    memory: int | str | None
    progress: bool | None
    callback: Callable[[Any], Any] | None
    checkpoint: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if self.tol is not None:
            number(self.tol, "tol")
        if self.max_sweeps is not None:
            integer(self.max_sweeps, "max_sweeps")
        if self.max_passes is not None:
            number(self.max_passes, "max_passes", 1)
        if self.callback is not None and not callable(self.callback):
            raise TypeError(f"callback must be a function of the model, not {self.callback!r}.")
        if not isinstance(self.checkpoint, str | os.PathLike | None):
            raise TypeError(f"checkpoint must be a path or a URL, not {self.checkpoint!r}.")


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


def modes(value: Any, name: str, ndim: int, dims: Sequence[Any] | None) -> tuple[int, ...]:
    """Mode numbers, from `True` for all, or from one or several numbers or dimension names."""
    if value is None or isinstance(value, bool | np.bool_):
        return tuple(range(ndim)) if value else ()
    if isinstance(value, str) or not hasattr(value, "__iter__"):
        value = [value]
    found = set()
    for entry in value:
        if dims is not None and entry in dims:
            found.add(list(dims).index(entry))
        elif (
            isinstance(entry, Integral)
            and not isinstance(entry, bool)
            and entry in range(-ndim, ndim)
        ):
            found.add(int(entry) % ndim)
        else:
            known = f"0 to {ndim - 1}" + ("" if dims is None else f", or {tuple(dims)}")
            raise ValueError(f"{name} names {entry!r}, but the modes are {known}.")
    return tuple(sorted(found))


def mode_name(mode: int, dims: Sequence[Any] | None) -> str:
    return f"mode {mode}" if dims is None else f"mode {mode} ({dims[mode]!r})"


def tucker_ranks(rank: Any, shape: Sequence[int], dims: Sequence[Any] | None) -> list[int | None]:
    """One rank or `None` per mode, from an integer, a sequence or a mapping from names."""
    if isinstance(rank, Mapping):
        if dims is None:
            raise ValueError(
                "rank is a mapping, but the tensor's dimensions have no names. "
                "Pass an xarray.DataArray, or one rank per mode."
            )
        if unknown := [name for name in rank if name not in dims]:
            raise ValueError(f"rank names {unknown[0]!r}, but the dimensions are {tuple(dims)}.")
        rank = [rank.get(name) for name in dims]
    if isinstance(rank, np.ndarray):
        rank = rank.tolist()
    if isinstance(rank, str) or not isinstance(rank, Sequence):
        return [min(integer(rank, "rank"), size) for size in shape]
    if len(rank) != len(shape):
        raise ValueError(
            f"rank={tuple(rank)} has {len(rank)} entries, but shape {tuple(shape)} has "
            f"{len(shape)} modes. Give one per mode; None leaves a mode uncompressed."
        )
    ranks: list[int | None] = []
    for mode, (entry, size) in enumerate(zip(rank, shape)):
        name = f"The rank of {mode_name(mode, dims)}"
        ranks.append(None if entry is None else integer(entry, name))
        if entry is not None and entry > size:
            raise ValueError(f"{name} is {entry}, but that mode has only {size} entries.")
    if not any(ranks):
        raise ValueError("rank leaves every mode uncompressed. Give at least one mode a rank.")
    return ranks


def initial(init: Any, shape: Sequence[int]) -> tuple[Array | None, list[Array | None]]:
    """The core or weights, if given, and the factors, of a model, a pair or a list of factors."""
    head = None
    init = unwrap(init)
    if isinstance(init, str) or not hasattr(init, "__iter__"):
        raise TypeError(
            f"init must be a model, a (core or weights, factors) pair or a list of factors, "
            f"not {init!r}. For another random start, change seed."
        )
    factors = list(init)
    if len(factors) == 2 and _is_factor_list(factors[1]):
        head, factors = factors[0], list(factors[1])
    if len(factors) != len(shape):
        raise ValueError(f"init has {len(factors)} factors, but the tensor has {len(shape)} modes.")
    arrays = [None if f is None else np.array(f, dtype=np.float64) for f in factors]
    for mode, (f, size) in enumerate(zip(arrays, shape)):
        if f is not None and (f.ndim != 2 or len(f) != size):
            raise ValueError(f"Factor {mode} of init has shape {f.shape}, but needs {size} rows.")
    head = None if head is None else np.array(head, dtype=np.float64)
    if not all(np.isfinite(a).all() for a in (head, *arrays) if a is not None):
        raise ValueError("init holds values that are not finite.")
    return head, arrays


def _is_factor_list(value: Any) -> bool:
    return isinstance(value, Sequence) and all(f is None or np.ndim(f) == 2 for f in value)


def check_widths(factors: Sequence[Array | None], ranks: Sequence[int | None]) -> None:
    widths = tuple(None if f is None else f.shape[1] for f in factors)
    if widths != tuple(ranks):
        raise ValueError(f"The factors of init have {widths} columns, but need {tuple(ranks)}.")
