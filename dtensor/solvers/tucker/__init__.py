"""Tucker solvers, one file per method."""
