"""The chunked tensor and the questions it answers: the one place that builds task graphs."""

from dtensor.blocked.budget import Budget
from dtensor.blocked.passes import Meter, OutOfPasses, Rescaled
from dtensor.blocked.tensor import BlockedTensor, as_blocked
from dtensor.blocked.threads import serial_blas

__all__ = [
    "BlockedTensor",
    "Budget",
    "Meter",
    "OutOfPasses",
    "Rescaled",
    "as_blocked",
    "serial_blas",
]
