"""`dt.compress` beside SPERR and SZ3: python -m benchmarks.compression --help."""
