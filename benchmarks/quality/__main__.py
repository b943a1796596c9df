"""Judges default fits, of real and awkward data, against the best of many independent starts.

Tune on one half and report the other. A fit's name gives the data, its gaps after "~", the draw
after "#", the model ("+" is non-negative), the rank, the container or order of modes, and the seed.
"/ ref" and "held" are the error and the held-out error over the reference's. "match" compares the
components with the reference's, and "cont." with the fit's own at a tight tolerance. A star marks a
degenerate reference, and "!" a missed bar. The first run computes the references and caches them.

With --race, dtensor and each peer start again until they reach the reference: its components at a
match of 0.95, or for Tucker or a degenerate CP its error within 0.2% or 1%. A peer is stopped at
the first sweep that does, which no user could know. ">" marks one that ran out of time.
"""

import argparse
import json
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import dtensor as dt
from benchmarks.measure import Row, machine
from benchmarks.quality import fits, race, summary
from benchmarks.quality.cases import HALVES, Case, cases
from benchmarks.quality.references import reference


def run(
    chosen: list[Case], data: Path | None, cache: Path | None, judge: Callable[..., Row]
) -> Iterator[Row]:
    """Each case's row, from `judge(case, x, held, reference)`."""
    for problem, group in groupby(chosen, lambda case: case.problem):
        try:
            x, held = problem.load(data)
        except (FileNotFoundError, ModuleNotFoundError) as reason:
            print(f"{problem.name}: skipped, {reason}")
            continue
        best = reference(problem, x, held, cache)
        for case in group:
            yield judge(case, x, held, best)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dtensor-quality")
    add = parser.add_argument
    add("--data", type=Path, default=os.environ.get("DTENSOR_TEST_DATA"), help="the real data")
    add("--cache", type=Path, default=cache, help="for the references (%(default)s)")
    add("--half", choices=HALVES, default="tune")
    add("--quick", action="store_true", help="a few small fits, with no data folder or cache")
    add("--only", metavar="PATTERN", default="", help="a regular expression for the fits' names")
    add("--skip", metavar="PATTERN", help="the same, for fits to leave out")
    add("--continuation", action="store_true", help="also run each CP fit on, to tol=1e-9")
    add("--json", type=Path, help="write the rows, the versions and the machine here")
    add("--compare", type=Path, metavar="OLD.json", help="show what changed since that run")
    add("--race", action="store_true", help="time the peers to the reference, on real data")
    add(
        "--cap", type=float, default=3, help="seconds for a peer in the race, restarts included (3)"
    )
    return parser


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    half, cache = ("quick", None) if args.quick else (args.half, args.cache)
    chosen = [
        case
        for case in cases(half)
        if re.search(args.only, case.name) and not (args.skip and re.search(args.skip, case.name))
    ]
    table: Any = summary
    judge = partial(fits.measure, continued=args.continuation)
    if args.race:
        if args.compare:
            parser.error("--compare does not apply to --race")
        chosen, table, judge = race.entrants(chosen), race, partial(race.contest, cap=args.cap)
    if not chosen:
        parser.error(f"no fit is left; their names are like {cases(half)[0].name!r}")
    earlier = json.loads(args.compare.read_text())["rows"] if args.compare else None
    rows: list[Row] = []
    record = {"machine": machine(), "package": dt.__file__, "half": half, "rows": rows}
    print(table.HEADER)
    for row in run(chosen, args.data, cache, judge):
        rows.append(row)
        print(table.line(row), flush=True)
        if args.json:
            args.json.write_text(json.dumps(record, indent=1))
    print("", *table.summary(rows), sep="\n")
    if earlier is not None:
        print("", *summary.comparison(rows, earlier), sep="\n")


if __name__ == "__main__":
    main()
