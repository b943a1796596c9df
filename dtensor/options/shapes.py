"""Modes and ranks, by number or by dimension name."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from dtensor.options.checks import integer


def mode(value: Any, name: str, ndim: int, dims: Sequence[Any] | None) -> int:
    """One mode's number, from that or its dimension name."""
    if dims is not None and value in dims:
        return list(dims).index(value)
    if isinstance(value, Integral) and not isinstance(value, bool) and value in range(-ndim, ndim):
        return int(value) % ndim
    known = f"0 to {ndim - 1}" + ("" if dims is None else f", or {tuple(dims)}")
    raise ValueError(f"{name} names {value!r}, but the modes are {known}.")


def modes(value: Any, name: str, ndim: int, dims: Sequence[Any] | None) -> tuple[int, ...]:
    """Mode numbers, from `True` for all, or from one or several numbers or dimension names."""
    if value is None or isinstance(value, bool | np.bool_):
        return tuple(range(ndim)) if value else ()
    if isinstance(value, str) or not hasattr(value, "__iter__"):
        value = [value]
    return tuple(sorted({mode(entry, name, ndim, dims) for entry in value}))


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
