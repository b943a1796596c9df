"""A factored tensor with its labels, units and report, and the arithmetic that it needs."""
