"""What each kind of gap costs: passes beyond the memory budget, and time in memory."""

import argparse
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import dask.array as da
import numpy as np

import dtensor as dt
from benchmarks import datasets
from benchmarks.measure import best_of
from dtensor.kernels.products import Array

KINDS = "none", "one", "200 strays", "land", "20%", "80%", "land and clouds"


def with_gaps(x: Array, kind: str) -> Array:
    """Land covers 31% of a frame, and three round clouds about 13% of what is left."""
    x, rng = x.copy(), np.random.default_rng(0)
    rows, columns = (index / x.shape[1] for index in np.ogrid[: x.shape[1], : x.shape[2]])
    if kind == "one":
        x[-1, -2, -3] = np.nan
    if kind == "200 strays":
        x.flat[rng.choice(x.size, 200)] = np.nan
    if kind.endswith("%"):
        x[rng.random(x.shape) < int(kind[:-1]) / 100] = np.nan
    if "land" in kind:
        x[:, (np.hypot(rows - 0.3, columns - 0.4) < 0.27) | (rows > 0.92)] = np.nan
    for frame in x if "clouds" in kind else ():
        for row, column in rng.random((3, 2)) * (1, columns.max()):
            frame[np.hypot(rows - row, columns - column) < 0.13] = np.nan
    return x


def passes(call: str, x: Array, rank: object, **options: object) -> str:
    """With nothing kept between passes, as for a store far beyond the budget."""
    chunks = da.from_array(x, (8, -1, -1), name=False)
    with mock.patch("dtensor.blocked.keeping.capacity", return_value=0):
        model = getattr(dt, call)(chunks, rank, memory=x.nbytes * 3 // 4, **options)
    return f"{call} {model.report.passes:.2f} passes, error {model.error:.5g}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gaps", description=__doc__)
    parser.add_argument("--size", type=int, default=240, help="of each mode (240)")
    parser.add_argument("--data", type=Path, help="holds the sea-surface file")
    args = parser.parse_args(argv)
    warnings.simplefilter("ignore", dt.UnobservedWarning)
    signal = dt.synthetic.cp((args.size,) * 3, 9, noise=0.1)[0].compute()
    field = 300 + signal / signal.std()
    for kind in KINDS:
        x = with_gaps(field, kind)
        for call in "tucker", "cp":
            seconds = best_of(partial(getattr(dt, call), x, 10), 1, 2)[1]["seconds"]
            print(f"{kind:<16}{passes(call, x, 10)}; {seconds:.3f} s in memory", flush=True)
    if args.data is None:
        return
    sst = datasets.climate(args.data, "sst", "sst")
    fields = {
        "sst": sst,
        "sst, land as 0": np.nan_to_num(sst),
        "sst, clouds": with_gaps(sst, "clouds"),
    }
    for name, x in fields.items():
        for options in {}, {"center": 0}:
            fits = passes("tucker", x, (10, 20, 20), **options), passes("cp", x, 8, **options)
            print(f"{name:<16}{'centred: ' * bool(options)}{'; '.join(fits)}", flush=True)
    print(f"sst, to 0.03    {passes('tucker', sst, None, max_error=0.03)}")


if __name__ == "__main__":
    main()
