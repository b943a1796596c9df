"""CP solvers, one file per method."""
