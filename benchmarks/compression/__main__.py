"""Sizes on disk and seconds at equal error, beside SPERR and SZ3."""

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
from benchmarks.compression.cases import BOUNDS, CASES, SMALL, TUNED_ON, errors, spread
from dtensor.compression import masks
from dtensor.compression.wire import Writer

Rows = dict[str, dict[str, float]]
_COLUMNS = ("files", "with gaps", "chunks", "encode", "decode")
_LEGEND = """Sizes in kB on disk; the smaller peer over dtensor; speeds over SPERR's.
files: the peer does not store where the gaps are. with gaps: it does, at dtensor's price.
chunks: the same, without either side's metadata."""
_SUMMED = ("bytes", "chunks", "gaps", "encode", "decode")


def ours(x: Array, kind: str, bound: float) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        path, began = Path(folder, "x.zarr"), time.perf_counter()
        dt.compress(x, path, progress=False, **{kind: bound})
        written = time.perf_counter()
        back = zarr.open_array(path / "data", mode="r")[...]
        seconds = {"encode": written - began, "decode": time.perf_counter() - written}
        sizes = {file: file.stat().st_size for file in path.rglob("*") if file.is_file()}
    if errors(x, back)[kind] > bound or not np.array_equal(np.isnan(x), np.isnan(back)):
        raise AssertionError(f"{kind}={bound} does not hold")
    chunks = sum(size for file, size in sizes.items() if file.name != "zarr.json")
    gaps = Writer()
    if np.isnan(x).any():
        masks.write(gaps, np.isnan(x))
    return {"bytes": sum(sizes.values()), "chunks": chunks, "gaps": len(gaps)} | seconds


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
                        if n == 0:  # Numba loads its code at the first call
                            ours(x[:128, :128, :128], kind, share * spread(x))
                        row = ours(x, kind, share * spread(x))
                    else:
                        filled = filled or [peers.smoothly_filled(each) for each in arrays]
                        row = peers.measure(library, x, filled[n], kind, share * spread(x))
                    total.update({name: row.get(name, 0) for name in _SUMMED})
                rows[key] = dict(total)
                path.write_text(json.dumps(rows, indent=1))


def report(rows: Rows, cases: list[str]) -> None:
    print(_LEGEND)
    for kind, levels in BOUNDS.items():
        print(f"\n{kind:25}", *(f"{name:>9}" for name in ("dtensor", *peers.PEERS, *_COLUMNS)))
        ratios = {}
        for case, level in ((case, level) for case in cases for level in levels):
            own, *others = (rows[f"{case} {kind} {level} {n}"] for n in ("dtensor", *peers.PEERS))
            files, chunks = (min(row[name] for row in others) for name in ("bytes", "chunks"))
            ratios[case, level] = [
                files / own["bytes"],
                (files + own["gaps"]) / own["bytes"],
                (chunks + own["gaps"]) / own["chunks"],
                *(others[0][name] / own[name] for name in ("encode", "decode")),
            ]
            sizes = (f"{row['bytes'] / 1000:9.1f}" for row in (own, *others))
            print(f"{case:18}{level:7}", *sizes, *(f"{r:9.2f}" for r in ratios[case, level]))
        groups = {
            "all": cases,
            "held out": [case for case in cases if case not in TUNED_ON],
            "over a million entries": [case for case in cases if case not in SMALL],
        }
        for title, group in groups.items():
            columns = list(zip(*(row for (case, _), row in ratios.items() if case in group)))
            for name, summary in ("geometric mean", geometric_mean), ("least", min):
                print(f"{title + ', ' + name:55}", *(f"{summary(c):9.2f}" for c in columns))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of real data")
    parser.add_argument("--rows", type=Path, required=True, help="a JSON file of results to extend")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    libraries = [*peers.PEERS, "dtensor"]
    parser.add_argument("--run", nargs="*", choices=libraries, default=libraries)
    options = parser.parse_args()
    rows = json.loads(options.rows.read_text()) if options.rows.exists() else {}
    for case in options.cases if options.run else ():
        measure(case, CASES[case](options.data), options.run, rows, options.rows)
    if any(key.endswith("dtensor") for key in rows):
        report(rows, options.cases)


if __name__ == "__main__":
    main()
