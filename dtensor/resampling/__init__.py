"""How far a CP model's components depend on which slices happened to be measured."""

from dtensor.resampling.halves import SplitHalf, split_half
from dtensor.resampling.replicates import Bootstrap, bootstrap

__all__ = ["Bootstrap", "SplitHalf", "bootstrap", "split_half"]
