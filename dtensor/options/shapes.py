"""Modes and ranks, by number or by dimension name."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from dtensor.options.checks import integer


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
