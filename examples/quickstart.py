"""Write a noisy low-rank tensor to a temporary Zarr store, and decompose it from there."""

import tempfile
from pathlib import Path

import dtensor as dt

with tempfile.TemporaryDirectory() as folder:
    store = Path(folder, "tensor.zarr")
    x, _ = dt.synthetic.cp((400, 300, 300), 5, noise=0.05, chunks=100, dtype="float32")
    x.to_zarr(str(store))

    for model in dt.tucker(store, max_error=0.06, progress=True), dt.cp(store, 5, progress=True):
        print(f"{model}\n  {model.report.passes:.1f} passes in {model.report.seconds:.1f} s")
