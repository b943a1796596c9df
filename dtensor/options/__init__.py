"""Checking what users pass, once, before any read."""

from dtensor.options.checks import choice, integer, memory_bytes, named, number, seed, share
from dtensor.options.controls import Controls
from dtensor.options.shapes import mode, mode_name, modes, tucker_ranks
from dtensor.options.types import Location, Modes, Rank, Seed, TensorLike

__all__ = [
    "Controls",
    "Location",
    "Modes",
    "Rank",
    "Seed",
    "TensorLike",
    "choice",
    "integer",
    "memory_bytes",
    "mode",
    "mode_name",
    "modes",
    "named",
    "number",
    "seed",
    "share",
    "tucker_ranks",
]
