"""Times dtensor beside TensorLy, pyttb and GenTen, on arrays in memory.

dtensor runs first, with its defaults. Each setting of each peer then runs the fewest sweeps that
reach dtensor's error (within a relative 1e-4), with its convergence check off and its input already
converted. Times are warm, the best of up to ten runs. Random starts use seeds 0, 1 and 2, and the
median seed counts. ">" marks a peer stopped short of the error: at the time cap, or at twice the
time of a faster peer. Peak memory is the process's, data included. The floor is two bare products
of the data with as many columns as the lowest rank.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import race
from benchmarks.cases import CASES
from benchmarks.measure import Row, machine, product

LINE = "  {:<30}{:>10}{:>12}{:>8}{:>8}{:>9}{:>10}"


def _times(row: Row, ours: Row) -> str:
    return f"{'' if row.get('reached', True) else '>'}{row['seconds'] / ours['seconds']:.1f}x"


def line(row: Row, ours: Row) -> str:
    if "missing" in row:
        return f"  {row['library']:<30}{row['missing']}"
    return LINE.format(
        row["library"],
        f"{'' if row.get('reached', True) else '>'}{row['seconds']:.4f}",
        f"{row['error']:.7f}",
        f"{row['passes']:.2f}" if "passes" in row else "-",
        row.get("sweeps", "-"),
        f"{row['peak_mb']:.0f}" if row.get("peak_mb") else "-",
        _times(row, ours),
    )


def verdict(rows: list[Row]) -> str:
    ours, peers = rows[0], [row for row in rows[1:] if "missing" not in row]
    if not peers:
        return "  no peer ran"
    fastest = min(peers, key=lambda row: row["seconds"])
    sweeps = ", ".join(f"{'' if s['reached'] else '>'}{s['sweeps']}" for s in fastest["seeds"])
    ratio = _times(fastest, ours)
    return f"  fastest peer: {fastest['library']}, {ratio} our time (sweeps by seed: {sweeps})"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--data", type=Path, help="holds amino/amino.npy and video/vtest.avi")
    parser.add_argument("--quick", action="store_true", help="small data, to check the set-up")
    parser.add_argument("--cap", type=float, default=10, help="seconds for one run of a peer (10)")
    parser.add_argument("--json", type=Path, help="a new file for raw rows, versions and machine")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.cases if name not in CASES]:
        parser.error(f"unknown case {unknown[0]}; choose from {', '.join(CASES)}")
    if args.json and (args.json.exists() or not args.json.parent.is_dir()):
        parser.error(f"--json needs a new file in an existing folder, got {args.json}")
    cap, budget = (min(args.cap, 0.3), 0) if args.quick else (args.cap, 2.5)

    record: Row = {"machine": machine(), "quick": args.quick, "cases": {}}
    print(LINE.format("", "seconds", "error", "passes", "sweeps", "peak MB", "/ ours"))
    for name in args.cases or CASES:
        case = CASES[name]
        try:
            x = case.load(args.data, args.quick)
        except (FileNotFoundError, ModuleNotFoundError) as reason:
            print(f"{name}: skipped, {reason}")
            continue
        title = (
            f"{'x'.join(map(str, x.shape))} {x.dtype}, {x.nbytes / 1e6:.1f} MB, rank {case.rank}"
        )
        print(f"{name}: {title}", flush=True)
        rows, peers = [], case.peers.split()
        floor = 2 * product(x.astype(np.result_type(x, np.float32), copy=False), np.min(case.rank))
        with tempfile.TemporaryDirectory() as folder:
            path = str(Path(folder, "x.npy"))
            np.save(path, x)
            del x
            for row in race.contest(
                race.Entry(case.job, path, case.rank), peers, lambda _: cap, budget
            ):
                rows.append(row)
                print(line(row, rows[0]), flush=True)
        print(verdict(rows))
        print(f"  floor: {floor:.4f} s; we take {rows[0]['seconds'] / floor:.1f}x that")
        record["cases"][name] = {"input": title, "rows": rows, "floor": floor}
        if args.json:
            args.json.write_text(json.dumps(record, indent=1))


if __name__ == "__main__":
    main()
