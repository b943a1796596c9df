"""The time that dtensor's defaults and each peer take to reach the reference, restarts included."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import count
from typing import Any

import numpy as np

import dtensor as dt
from benchmarks import peers
from benchmarks.measure import Row, best_of, timed
from benchmarks.peers import PEERS, Setting
from benchmarks.quality import algebra, fits
from benchmarks.quality.algebra import Entries, Model, Tensor
from benchmarks.quality.cases import Case, Problem
from benchmarks.quality.references import Reference

# Real data that a peer can fit in seconds.
_DATA = {"amino", "covid", "il2", "pines", "pines2", "pines4", "video8", "video16", "mri2", "mri4"}
_DATA |= {"sst4", "levitus4", "enron-month"}
_LEAD, _SLACK = 5, 0.05  # we must be this many times as fast, or behind by at most these seconds
_STALLED = 1e-6  # a start has failed once a longer run gains less than this share of the error
_OUR_STARTS = 5

Judge = Callable[[Any], tuple[bool, float]]
"""From a model to whether it has reached the reference, and its error."""


def entrants(cases: list[Case]) -> list[Case]:
    """One plain fit of each problem. No peer keeps a fit with gaps non-negative."""
    return [
        Case(problem, "coo" if problem.data == "enron-month" else "numpy", 0)
        for problem in dict.fromkeys(case.problem for case in cases)
        if problem.data in _DATA
        and not (problem.nonnegative and problem.data in ("il2", "levitus4", "enron-month"))
    ]


def contest(case: Case, x: Tensor, held: Entries | None, best: Reference, cap: float) -> Row:
    def judge(result: Any) -> tuple[bool, float]:
        model = Model(np.asarray(result[0], float), [np.asarray(f, float) for f in result[1]])
        error = algebra.error(x, model)
        if not math.isfinite(error):
            return False, error
        if model.is_cp and not best.degenerate:
            return fits.observed_match(model, best.model, x) >= 0.95, error
        return error <= (1.01 if best.degenerate else 1.002) * best.error, error

    rows = []
    with warnings.catch_warnings(action="ignore"):
        ours = _ours(case, x, judge)
        cap = min(cap, 2 * _LEAD * ours["seconds"] + _SLACK)  # well past what decides the race
        for name, setting in _settings(case.problem, x).items():
            if find_spec(name.partition(":")[0]):
                limit = min([cap, *(row["seconds"] for row in rows if row["reached"])])
                rows.append(_peer(setting, x, case.problem.rank, judge, limit) | {"name": name})
    fastest = min(rows, key=lambda row: (not row["reached"], row["seconds"]), default=None)
    return {"case": case.problem.name, "ours": ours, "fastest": fastest, "peers": rows}


def _ours(case: Case, x: Tensor, judge: Judge) -> Row:
    given, seconds = fits.call(case, x), 0.0
    fit = partial(getattr(dt, case.problem.model), given.x, given.rank, progress=False)
    for seed in range(_OUR_STARTS):
        model, timing = best_of(partial(fit, **given.options | {"seed": seed}), 0.2, least=2)
        seconds += timing["seconds"]
        if reached := judge(tuple(model))[0]:
            break
    return {"reached": reached, "seconds": seconds, "starts": seed + 1}


def _peer(setting: Setting, x: Tensor, rank: Any, judge: Judge, cap: float) -> Row:
    fit = partial(setting.fit, setting.convert(x), rank)

    def attempt(seed: int, sweeps: int) -> tuple[bool, float, float]:
        try:
            result, seconds = timed(partial(fit, sweeps, seed))
        except (np.linalg.LinAlgError, AssertionError):  # pyttb asserts on a rank above a size
            return False, math.nan, 0.0
        return *judge(setting.form(result)), seconds

    attempt(0, 1)  # imports and fresh pages are not the peer's time
    spent = 0.0
    for seed in count():
        reached, seconds = _one_start(partial(attempt, seed), cap - spent)
        spent += seconds
        if reached or spent >= cap or not setting.random or seed == 100:
            break
    # A peer that cannot start elsewhere never arrives.
    return {"reached": reached, "seconds": spent if reached else cap, "starts": seed + 1}


def _one_start(
    attempt: Callable[[int], tuple[bool, float, float]], cap: float
) -> tuple[bool, float]:
    """Lengthens the run until it reaches the goal, stalls or takes `cap` seconds; then bisects."""
    low, sweeps, last_error, last_seconds = 0, 1, math.inf, 0.0
    while True:
        reached, error, seconds = attempt(sweeps)
        if reached:
            break
        if not error < (1 - _STALLED) * last_error:
            return False, last_seconds
        if seconds >= cap:
            return False, seconds
        low, last_error, last_seconds = sweeps, error, seconds
        sweeps = math.ceil(sweeps * min(2, 1.2 * cap / seconds))
    while sweeps - low > max(sweeps // 8, 1):
        middle = (low + sweeps) // 2
        reached, _, time = attempt(middle)
        low, sweeps, seconds = (low, middle, time) if reached else (middle, sweeps, seconds)
    return True, seconds


def _settings(problem: Problem, x: Tensor) -> dict[str, Setting]:
    job, tucker = problem.model, PEERS["tucker"]["tensorly:random"]
    if isinstance(x, Entries):
        return {"pyttb:random": replace(PEERS[job]["pyttb:random"], convert=_pyttb_sparse)}
    if np.isnan(x).any():
        return PEERS[f"masked-{job}"]
    if problem.nonnegative:
        hals = replace(tucker, fit=peers.tensorly_tucker_hals)
        return PEERS["nonnegative-cp"] if job == "cp" else {"tensorly:hals": hals}
    # GenTen needs a process of its own, since it can abort at exit.
    return {name: setting for name, setting in PEERS[job].items() if "genten" not in name}


def _pyttb_sparse(x: Entries) -> Any:
    import pyttb

    return pyttb.sptensor(x.indices.T, x.values[:, None], x.shape)


_LINE = "{:<36}{:>9}{:>7}  {:<28}{:>9}{:>7}{:>9}  {}"
HEADER = _LINE.format("", "seconds", "starts", "fastest peer", "seconds", "starts", "/ ours", "")


def _wins(row: Row) -> bool:
    ours, peer = row["ours"]["seconds"], row["fastest"]["seconds"]
    return row["ours"]["reached"] and (peer >= _LEAD * ours or abs(ours - peer) <= _SLACK)


def line(row: Row) -> str:
    ours, peer = row["ours"], row["fastest"]
    if peer is None:
        return f'{row["case"]}: no peer is installed; pip install ".[benchmarks]"'
    cells = [(f"{'>' * (not r['reached'])}{r['seconds']:.3f}", r["starts"]) for r in (ours, peer)]
    ratio = f"{'>' * (not peer['reached'])}{peer['seconds'] / ours['seconds']:.1f}x"
    verdict = (ratio if ours["reached"] else "-", "" if _wins(row) else "!")
    return _LINE.format(row["case"], *cells[0], peer["name"], *cells[1], *verdict)


def summary(rows: list[Row]) -> Iterator[str]:
    raced = [row for row in rows if row["fastest"]]
    yield (
        f"{_LEAD} times as fast as the fastest peer, or within {1000 * _SLACK:.0f} ms of it: "
        f"{sum(map(_wins, raced))} of {len(raced)}"
    )
