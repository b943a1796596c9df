"""Checking what users pass, once, before any read."""

from dtensor.options.checks import choice, integer, memory_bytes, named, number, seed, share
from dtensor.options.controls import Controls
from dtensor.options.shapes import mode_name, modes, tucker_ranks

__all__ = [
    "Controls",
    "choice",
    "integer",
    "memory_bytes",
    "mode_name",
    "modes",
    "named",
    "number",
    "seed",
    "share",
    "tucker_ranks",
]
