"""The experiments of the Singleshot paper. Run `python -m benchmarks.singleshot --help`."""
