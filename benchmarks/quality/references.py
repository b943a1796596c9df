"""The best model of many starts of the independent solvers, and its cache on disk."""

import json
import math
import os
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from pathlib import Path

import numpy as np
from numpy.random import Generator
from threadpoolctl import threadpool_limits

from benchmarks.quality import algebra, solvers
from benchmarks.quality.algebra import Entries, Model, Tensor
from benchmarks.quality.cases import Problem
from benchmarks.quality.solvers import Observed, Run, descend

_VERSION = 2  # of the search: raising it sets the cached references aside
_objective = attrgetter("objective")
_INFLATED = 10  # components whose squared norms sum to this many times the model's cancel
_OPPOSED = -0.9  # so do two with this cosine, though a large mean keeps the sum small


@dataclass(frozen=True)
class Reference:
    model: Model
    error: float
    held_out: float | None  # root mean square, in the data's units
    degenerate: bool
    converged: bool
    ridge: float  # above 0, the data are too thin for the least error to be the aim
    starts: int
    repeats: int  # the starts that ended near this model
    seconds: float


def reference(problem: Problem, x: Tensor, held: Entries | None, cache: Path | None) -> Reference:
    if cache is None:
        return search(problem, x, held)
    values = (x.values if isinstance(x, Entries) else x).ravel()
    sample = values[:: max(values.size // 100_000, 1)].astype(np.float32)
    key = f"{problem.name.replace(' ', '_')}_v{_VERSION}_{zlib.crc32(sample.tobytes()):08x}"
    path = cache / f"{key}.npz"
    if not path.exists():
        facts = dict(vars(search(problem, x, held)))
        core, factors = facts.pop("model")
        cache.mkdir(parents=True, exist_ok=True)
        draft = cache / f"{os.getpid()}.npz"  # another run may be reading the cache
        np.savez(draft, core, *factors, facts=json.dumps(facts))
        draft.replace(path)
    with np.load(path) as file:
        core, *factors = (file[f"arr_{n}"] for n in range(len(file.files) - 1))
        return Reference(Model(core, factors), **json.loads(str(file["facts"])))


def held_out_error(held: Entries, model: Model) -> float:
    return math.sqrt(np.mean((held.values - model.at(held.indices)) ** 2))


@threadpool_limits.wrap(1)
def search(problem: Problem, x: Tensor, held: Entries | None, starts: int = 0) -> Reference:
    """Runs every start to a loose tolerance, the best few to a tight one, and the best further.

    Half of CP's starts are the best model so far, with one component drawn anew.
    """
    began, data, ridge = time.process_time(), Observed.of(x), 0.0
    most, sweeps = _effort(problem, data)
    if isinstance(x, Entries) and x.missing and held is not None:
        ridge = _best_ridge(problem, data, held)
    sweep = _sweep(problem, data, ridge)
    models = _starts(problem, x, held, data, sweeps)
    runs = [descend(sweep, next(models), sweeps, 1e-7) for _ in range(starts or most)]
    rng = np.random.default_rng(1)
    for turn in range(len(runs) if problem.model == "cp" and len(runs) > 2 else 0):
        leader = min(runs, key=_objective).model
        start = _exchanged(leader, turn, _random(problem, data, rng))
        runs.append(descend(sweep, start, sweeps, 1e-7))
    runs.sort(key=_objective)
    finalists = [
        descend(sweep, run.model, 2 * sweeps, 1e-9) for run in runs[: min(len(runs) // 4, 6)]
    ]
    before = min([runs[0], *finalists], key=_objective)
    _, model, converged = descend(sweep, before.model, (3 + len(runs) // 5) * sweeps, 1e-12)
    return Reference(
        model,
        algebra.error(x, model),
        None if held is None else held_out_error(held, model),
        model.is_cp and _degenerate(before.model, Run(0, model, converged)),
        converged,
        ridge,
        len(runs),
        sum(algebra.match(run.model, model) > 0.95 for run in runs),
        time.process_time() - began,
    )


def _effort(problem: Problem, data: Observed) -> tuple[int, int]:
    """The starts, and the sweeps of each: fewer where a sweep is dear."""
    rank = int(np.mean(problem.rank))
    columns = rank if data.mask is None else rank * (rank + 3) // 2
    sparse = isinstance(data.values, Entries)
    work = columns * (40 * len(data.values.values) if sparse else data.values.size)
    if problem.model == "cp":
        return int(np.clip(4e7 / work, 6 if work < 5e7 else 2, 30)), 500 if work < 6e5 else 200
    if data.mask is None and not problem.nonnegative:
        return (30, 40) if work < 5e6 else (6, 20) if work < 1e9 else (1, 4)
    return (16, 150) if work < 4e6 else (5, 80) if work < 1e8 else (1, 40)


def _sweep(problem: Problem, data: Observed, ridge: float = 0.0) -> solvers.Sweep:
    if problem.model == "cp":
        return partial(solvers.cp_sweep, data, problem.nonnegative, ridge)
    if problem.nonnegative:
        return partial(solvers.nonnegative_tucker_sweep, data)
    return partial(solvers.hooi_sweep if data.mask is None else solvers.masked_tucker_sweep, data)


def _starts(
    problem: Problem, x: Tensor, held: Entries | None, data: Observed, sweeps: int
) -> Iterator[Model]:
    """Random models, some of them first fitted to an easier problem."""
    rng = np.random.default_rng(0)
    draw = partial(_random, problem, data, rng)
    filled = None if data.mask is None or isinstance(x, Entries) else _mean_filled(x)
    if filled is not None and held is not None:  # thin data can hide the basin from all others
        whole = x.copy()
        whole[tuple(held.indices)] = held.values
        sweep = _sweep(problem, _mean_filled(whole))
        yield min((descend(sweep, draw(), 20, 1e-5) for _ in range(3)), key=_objective).model
    while True:
        if filled is not None:
            yield descend(_sweep(problem, filled), draw(), sweeps // 4, 1e-5).model
        if problem.model == "cp":
            yield draw()
            yield _eased(problem, data, draw())
        elif problem.nonnegative:
            yield draw()
            yield _from_cp(problem, data, rng)
        elif filled is None:
            yield draw()
        else:  # a rough fit, which varies more than a converged one
            yield descend(_sweep(problem, filled), draw(), 1, 0).model


def _random(problem: Problem, data: Observed, rng: Generator) -> Model:
    shape = data.values.shape
    ranks = np.broadcast_to(problem.rank, len(shape))
    draw = rng.random if problem.nonnegative else rng.standard_normal
    core = np.ones(problem.rank) if problem.model == "cp" else draw(tuple(ranks))
    factors = [draw((n, r)) for n, r in zip(shape, ranks)]
    scale = (data.energy / Model(core, factors).squared_norm()) ** (0.5 / len(shape))
    return Model(core, [scale * f for f in factors])


def _exchanged(model: Model, turn: int, fresh: Model) -> Model:
    chosen = np.arange(len(model.core)) == turn % len(model.core)
    pairs = zip(fresh.factors, model.factors)
    return Model(model.core, [np.where(chosen, 0.2 * new, old) for new, old in pairs])


def _mean_filled(x: Tensor) -> Observed:
    return Observed.of(np.where(np.isnan(x), np.nanmean(x), x))


def _eased(problem: Problem, data: Observed, model: Model) -> Model:
    """After a falling ridge, which keeps CP out of swamps and off the gaps."""
    order = len(model.factors)
    seen = 1.0 if data.mask is None else Observed.of(data.mask).energy / math.prod(data.mask.shape)
    for share in 1e-1, 3e-2, 1e-2, 1e-3, 1e-5:
        ridge = share * seen * (data.energy / seen) ** (1 - 1 / order)
        model = descend(_sweep(problem, data, ridge), model, 10, 0).model
        # Components that the ridge has wiped out start again, small.
        fresh = np.random.default_rng(0).random
        model = Model(model.core, [f + 1e-2 * f.std() * fresh(f.shape) for f in model.factors])
    return model


def _from_cp(problem: Problem, data: Observed, rng: Generator) -> Model:
    """A non-negative Tucker start with the columns of a non-negative CP model."""
    start = _random(problem, data, rng)
    cp = replace(problem, model="cp", rank=max(start.core.shape))
    _, factors = descend(_sweep(cp, data), _random(cp, data, rng), 100, 1e-6).model
    core = 1e-3 * start.core
    core[tuple(np.arange(cp.rank) % r for r in core.shape)] = 1
    return Model(core, [f[:, :r] for f, r in zip(factors, core.shape)])


def _best_ridge(problem: Problem, data: Observed, held: Entries) -> float:
    """Chosen on the held-out entries themselves, which favours the reference a little."""

    def predicts(ridge: float) -> float:
        start = _random(replace(problem, nonnegative=True), data, np.random.default_rng(0))
        return held_out_error(held, descend(_sweep(problem, data, ridge), start, 30, 1e-5).model)

    return min((3.0**n for n in range(6)), key=predicts)


def _degenerate(earlier: Model, run: Run) -> bool:
    """Whether CP components cancel, or still grow."""
    weights, factors = algebra.normalized(run.model)
    grown = np.sort(weights) > 1.05 * np.sort(algebra.normalized(earlier).core)
    return bool(
        algebra.inflation(run.model) > _INFLATED
        or math.prod(f.T @ f for f in factors).min() < _OPPOSED
        or (grown.any() and not run.converged)
    )
