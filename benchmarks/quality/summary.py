"""The bars that default fits are held to, and the printed tables."""

import math
from collections.abc import Callable, Iterator
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.measure import Row


class Bar(NamedTuple):
    text: str
    share: float  # of the fits that it applies to, which must meet it
    applies: Callable[[Row], bool]
    holds: Callable[[Row], bool]

    def misses(self, rows: list[Row]) -> tuple[list[Row], int]:
        """The fits that miss the bar, and how many it applies to."""
        judged = [row for row in rows if self.applies(row)]
        return [row for row in judged if not self.holds(row)], len(judged)


def _has_error(row: Row) -> bool:
    return "ratio" in row and not row["penalised"]


def _has_components(row: Row) -> bool:
    """A fit that beats the reference has no reason to match it."""
    sound = _has_error(row) and not row["degenerate"]
    return sound and row["model"] == "cp" and (row["ratio"] > 1 - 1e-5 or row["match"] >= 0.95)


def _as_planned(row: Row) -> bool:
    return 0.5 <= row["passes"] / row["planned"] <= 2


BARS = {
    "runs": Bar("raises no error", 1, lambda r: True, lambda r: "failure" not in r),
    "error": Bar(
        "error within 0.2% (1% if degenerate)",
        0.95,
        _has_error,
        lambda r: r["ratio"] <= (1.01 if r["degenerate"] else 1.002),
    ),
    "silent": Bar(
        "error within 2%, or a warning", 1, _has_error, lambda r: r["ratio"] <= 1.02 or r["warned"]
    ),
    "continuation": Bar(
        "CP matches its continuation at 0.99",
        1,
        lambda r: "continuation" in r,
        lambda r: r["continuation"] >= 0.99,
    ),
    "match": Bar(
        "CP matches the reference at 0.95", 0.9, _has_components, lambda r: r["match"] >= 0.95
    ),
    "held-out": Bar(
        "held-out error within 5%", 1, lambda r: "held_out" in r, lambda r: r["held_out"] <= 1.05
    ),
    "claim": Bar(
        "model.error is true to 1%",
        1,
        lambda r: r.get("claimed") is not None,
        lambda r: math.isclose(r["claimed"], r["error"], rel_tol=0.01),
    ),
    "plan": Bar("passes within 2x of the plan", 1, lambda r: r.get("gaps") is False, _as_planned),
    "plan-gaps": Bar("the same with gaps, unforeseen", 0, lambda r: r.get("gaps"), _as_planned),
}

_LINE = "{:<46}{:>11}{:>9}{:>7}{:>7}{:>10}{:>8}{:>7}{:>8}  {}"
HEADER = _LINE.format(
    "", "reference", "/ ref", "match", "cont.", "held", "passes", "plan", "seconds", "notes"
)
_FORMATS = {
    "ratio": ".4f",
    "match": ".3f",
    "continuation": ".3f",
    "held_out": "#.4g",
    "passes": ".1f",
    "planned": ".1f",
    "seconds": ".2f",
}


def missed(row: Row) -> list[str]:
    return [name for name, bar in BARS.items() if bar.share and bar.misses([row])[0]]


def line(row: Row) -> str:
    """A star marks a degenerate reference, and "!" a missed bar."""
    cells = [format(row[key], spec) if key in row else "-" for key, spec in _FORMATS.items()]
    notes = [row.get("stop") or row["failure"]]
    notes += [name.removesuffix("Warning") for name in row.get("warnings", [])]
    notes += [f"!{name}" for name in missed(row)]
    best = f"{row['reference']:.6f}{'*' if row['degenerate'] else ' '}"
    return _LINE.format(row["case"], best, *cells, " ".join(notes))


def summary(rows: list[Row]) -> Iterator[str]:
    for bar in BARS.values():
        misses, count = bar.misses(rows)
        if count:
            met = count - len(misses)
            verdict = "met" if met >= bar.share * count else "MISSED"
            need = f"needs {bar.share:>4.0%}  {verdict}" if bar.share else ""
            yield f"{bar.text:<40}{met:>4} of {count:<4}{met / count:>7.1%}  {need}"
    if done := [row for row in rows if "ratio" in row]:
        passes, seconds = (sum(row[key] for row in done) for key in ("passes", "seconds"))
        better = sum(row["ratio"] < 1 - 1e-4 for row in done if _has_error(row))
        yield f"{passes:.0f} passes, {seconds:.1f} s; {better} fits beat their reference"


def comparison(rows: list[Row], earlier: list[Row]) -> Iterator[str]:
    """The fits that gained or lost a bar, and the change in cost."""
    by_case = {row["case"]: row for row in earlier}
    pairs = [(by_case[row["case"]], row) for row in rows if row["case"] in by_case]
    for old, new in pairs:
        shared = {name for name, bar in BARS.items() if bar.applies(old) and bar.applies(new)}
        was, now = set(missed(old)) & shared, set(missed(new)) & shared
        changes = [f"loses {n}" for n in sorted(now - was)] + [
            f"gains {n}" for n in sorted(was - now)
        ]
        if changes:
            yield f"{new['case']:<46}{', '.join(changes)}"
    yield f"Before, on the {len(pairs)} fits in common:"
    yield from summary([old for old, _ in pairs])
    for key in "error", "passes", "seconds":
        if ratios := {
            new["case"]: new[key] / old[key] for old, new in pairs if key in old.keys() & new
        }:
            worst = max(ratios, key=ratios.__getitem__)
            mean = geometric_mean(ratios.values())
            yield f"{key} / before: geometric mean {mean:.3f}, most {ratios[worst]:.3f} ({worst})"
