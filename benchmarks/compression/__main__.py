"""Sizes on disk and CPU seconds at equal error, beside SPERR and SZ3."""

import argparse
import json
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import zarr
from numpy.typing import NDArray as Array

import dtensor as dt
from benchmarks.compression import peers
from benchmarks.compression.cases import BOUNDS, CASES, TUNED_ON, errors, spread

Rows = dict[str, dict[str, float]]
_SUMMED = ("bytes", "chunks", "encode", "decode")


def ours(x: Array, kind: str, bound: float) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        path, began = Path(folder, "x.zarr"), time.process_time()
        dt.compress(x, path, progress=False, **{kind: bound})
        written = time.process_time()
        back = zarr.open_array(path / "data", mode="r")[...]
        seconds = {"encode": written - began, "decode": time.process_time() - written}
        sizes = {file: file.stat().st_size for file in path.rglob("*") if file.is_file()}
    if errors(x, back)[kind] > bound or not np.array_equal(np.isnan(x), np.isnan(back)):
        raise AssertionError(f"{kind}={bound} does not hold")
    chunks = sum(size for file, size in sizes.items() if file.name != "zarr.json")
    return {"bytes": sum(sizes.values()), "chunks": chunks} | seconds


def measure(case: str, arrays: list[Array], libraries: list[str], rows: Rows, path: Path) -> None:
    """Add the missing rows of the peers, and all of dtensor's."""
    filled = None
    for library in libraries:
        for kind, levels in BOUNDS.items():
            for level, share in levels.items():
                key, total = f"{case} {kind} {level} {library}", Counter[str]()
                if library != "dtensor" and key in rows:
                    continue
                for n, x in enumerate(arrays):
                    if library == "dtensor":
                        row = ours(x, kind, share * spread(x))
                    else:
                        filled = filled or [peers.smoothly_filled(each) for each in arrays]
                        row = peers.measure(library, x, filled[n], kind, share * spread(x))
                    total.update({name: row[name] for name in _SUMMED})
                rows[key] = dict(total)
                path.write_text(json.dumps(rows, indent=1))


def report(rows: Rows, cases: list[str]) -> None:
    for kind, levels in BOUNDS.items():
        print(f"\n{kind}: kB; the smaller peer over ours, by files and by chunks; speed over SPERR")
        gains = {}
        for case, level in ((case, level) for case in cases for level in levels):
            own, *others = (rows[f"{case} {kind} {level} {n}"] for n in ("dtensor", *peers.PEERS))
            gain = [min(row[name] for row in others) / own[name] for name in ("bytes", "chunks")]
            speed = [others[0][name] / own[name] for name in ("encode", "decode")]
            gains[case, level] = gain
            sizes = "".join(f"{row['bytes'] / 1000:10.1f}" for row in (own, *others))
            print(f"{case:18}{level:7}{sizes}", *(f"{ratio:6.2f}" for ratio in gain + speed))
        held_out = [case for case in cases if case not in TUNED_ON]
        for title, group in ("all", cases), ("held out", held_out):
            columns = zip(*(gain for (case, _), gain in gains.items() if case in group))
            for name, column in zip(("files", "chunks"), columns):
                print(
                    f"{title}, {name}: mean {geometric_mean(column):.2f}, least {min(column):.2f}"
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of real data")
    parser.add_argument("--rows", type=Path, required=True, help="a JSON file of results to extend")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    libraries = [*peers.PEERS, "dtensor"]
    parser.add_argument("--run", nargs="*", choices=libraries, default=libraries)
    options = parser.parse_args()
    rows = json.loads(options.rows.read_text()) if options.rows.exists() else {}
    if "dtensor" in options.run:  # Numba loads its code at the first call
        noise = np.random.default_rng(0).normal(size=(40, 40, 40)).cumsum(0)
        for bound in 1e-4, 1.0:
            ours(np.where(noise > 9, np.nan, noise), "max_abs_error", bound)
    for case in options.cases if options.run else ():
        measure(case, CASES[case](options.data), options.run, rows, options.rows)
    if any(key.endswith("dtensor") for key in rows):
        report(rows, options.cases)


if __name__ == "__main__":
    main()
