"""Times every feature at three sizes, beside the fastest peer and beside a floor.

Fits are compared at equal error, as in `python -m benchmarks`; ">" marks a peer that was stopped
short of ours, at ten times our time. The floor is the bare work: for a fit in memory, two
products of the data with as many columns as the rank; otherwise such a product, a read or a copy
for each pass that the feature needs. "growth" is the time over that at the size before, and
"MB" is the rise in peak memory during the call.
"""

import argparse
import warnings

from benchmarks.measure import Row
from benchmarks.survey import features, fits
from benchmarks.survey.inputs import ENTRIES

LINE = "{:<24}{:>9}{:>7}{:>7}{:>7}{:>9}{:>9}{:>9}  {}"
HEADER = "seconds", "passes", "MB", "growth", "us/floor", "peer", "peer/us", ""


def gap(row: Row, size: str) -> float | None:
    """How many times too slow: 1 is twice a peer's speed, 1.5 floors, or if small 10 ms behind."""
    ours, peer = row["seconds"], row["peer"] and row["peer"]["seconds"]
    if size == "small" or row.get("small"):
        return peer and ours / (peer + 0.01)
    return ours / max(1.5 * row["floor"], (peer or 0) / 2)


def line(name: str, row: Row, before: Row | None) -> str:
    ours, peer = row["seconds"], row["peer"]
    against = ["-", "-", ""]
    if peer is not None:
        bound, theirs = "" if peer["reached"] else ">", peer["seconds"]
        against = [f"{bound}{theirs:.4f}", f"{bound}{theirs / ours:.1f}", peer["library"]]
    return LINE.format(
        name,
        f"{ours:.4f}",
        "-" if row["passes"] is None else f"{row['passes']:.1f}",
        "-" if row["added_mb"] is None else f"{row['added_mb']:.0f}",
        "-" if before is None else f"{ours / before['seconds']:.1f}",
        f"{ours / row['floor']:.1f}",
        *against,
    )


def main(argv: list[str] | None = None) -> None:
    modules = dict.fromkeys(fits.INPUTS, fits) | dict.fromkeys(features.GROUPS, features)
    parser = argparse.ArgumentParser(prog="python -m benchmarks.survey", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(modules)}")
    parser.add_argument(
        "--size", choices=ENTRIES, action="append", help="0.8 MB, 200 MB or 2 GB; default: all"
    )
    parser.add_argument("--peers", default="", help='only settings that begin so, or "none"')
    args = parser.parse_args(argv)
    if unknown := set(args.cases) - set(modules):
        parser.error(f"unknown case {unknown.pop()}")

    warnings.simplefilter("ignore")
    rows: dict[tuple[str, str], Row] = {}
    for size in (size for size in ENTRIES if size in (args.size or ENTRIES)):
        print(LINE.format(size, *HEADER))
        for case in args.cases or modules:
            found = modules[case].measure(case, ENTRIES[size], lambda p: p.startswith(args.peers))
            for name, row in found:
                rows[name, size] = row
                before = rows.get((name, "usual")) if size == "large" else None
                print(line(name, row, before), flush=True)
    gaps = sorted(((gap(row, key[1]) or 0, *key) for key, row in rows.items()), reverse=True)
    for times, name, size in (each for each in gaps if each[0] > 1):
        print(f"gap: {name}, {size}, takes {times:.1f} times the goal")


if __name__ == "__main__":
    main()
