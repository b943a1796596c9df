"""What a fit will cost, from shapes alone."""

from dtensor.planning.estimate import Plan, plan

__all__ = ["Plan", "plan"]
