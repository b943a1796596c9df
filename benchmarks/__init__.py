"""dtensor timed beside TensorLy, pyttb and GenTen. Run `python -m benchmarks --help`."""
