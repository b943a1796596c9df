"""The questions that each method will ask, with stand-ins for the factors."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.blocked.questions import Gram, Mttkrp, PowerStep, Projection, Question, RowEquations
from dtensor.kernels.forms import Kruskal, Tucker
from dtensor.kernels.products import only, without
from dtensor.solvers import costs, tree
from dtensor.solvers.driver import Solver
from dtensor.solvers.problem import CpProblem, TuckerProblem
from dtensor.solvers.tucker.hosvd import Hosvd
from dtensor.solvers.tucker.one_pass import OnePass
from dtensor.solvers.tucker.schedule import (
    oversized_views,
    random_widths,
    schedule,
)
from dtensor.solvers.tucker.subspace import SubspaceIteration
from dtensor.solvers.tucker.truncation import Ranks, compressed, core_shape


class Outline(NamedTuple):
    questions: list[Question]
    widths: Ranks
    """The most columns that each factor has on the way."""
    core: int
    """The entries of the largest core."""
    first: float
    """Passes up to the end of the first sweep."""
    each: float
    """Passes for each later sweep."""
    sweeps: int
    """That data close to the model usually takes."""
    lean: bool = False
    """Whether sweeps do little algebra on the factors, and so copy them less."""


def _blank(*shape: int) -> Any:
    return np.broadcast_to(0.0, shape)


def _factors(tensor: BlockedTensor, widths: Ranks) -> list[Any]:
    return [w and _blank(n, w) for n, w in zip(tensor.shape, widths)]


def _projection(factors: Sequence[Any], keeps: Sequence[tuple[int, ...]] = ((),)) -> Question:
    return Projection(factors, keeps, [None] * len(keeps))


def _subspace(tensor: BlockedTensor, ranks: Ranks, spare: int | None = None) -> Outline:
    widths = SubspaceIteration(tensor, ranks, 0, spare=spare).widths(ranks)
    factors, modes, core = (
        _factors(tensor, widths),
        compressed(ranks),
        core_shape(widths, tensor.shape),
    )
    along, sets = schedule(tensor, widths)
    if along is not None:
        rows = _blank(*(core[m] if m == along else n for m, n in enumerate(tensor.shape)))
        return Outline([PowerStep(along, rows)], widths, math.prod(core), 1, 1, 2, lean=True)
    if sets is not None:
        questions = [_projection(only(factors, contracted)) for contracted in sets]
        sampled = any(len(s) == 1 and tensor.can_sample(s[0]) for s in sets)
        if not sampled:
            wider = random_widths(tensor, widths, sets[0])
            questions.append(_projection(only(_factors(tensor, wider), sets[0])))
        return Outline(questions, widths, math.prod(core), 1 + sampled / 16, 1, 3)
    against = [_blank(*core) if m in oversized_views(tensor, widths) else None for m in modes]
    question = Projection(factors, [*((m,) for m in modes), ()], [*against, None])
    return Outline([question], widths, math.prod(core), 1, 1, 3)


def _hosvd(tensor: BlockedTensor, ranks: Ranks) -> Outline:
    found = Hosvd(tensor, ranks, 0).streamed(lambda m: _blank(tensor.shape[m], ranks[m] or 0))
    questions: list[Question] = [Gram(mode, None) for mode in found]
    questions.append(_projection([*map(found.get, range(tensor.ndim))]))
    return Outline(
        questions, ranks, math.prod(core_shape(ranks, tensor.shape)), len(questions), 0, 1
    )


def _one_pass(tensor: BlockedTensor, ranks: Ranks) -> Outline:
    widths = [w and h and w + h for w, h in zip(*OnePass(tensor, ranks, 0).widths())]
    question = _projection(_factors(tensor, widths), [(m,) for m in compressed(ranks)])
    return Outline([question], widths, math.prod(core_shape(ranks, tensor.shape)), 1, 0, 1)


def _then(start: Outline, questions: list[Question], first: float, sweeps: int) -> Outline:
    """After `start`, sweeps that ask each of `questions` once."""
    every = start.questions + questions
    return start._replace(questions=every, first=first, each=len(questions), sweeps=sweeps)


def tucker_outline(
    tensor: BlockedTensor, problem: TuckerProblem, method: str, solver: Solver
) -> Outline:
    ranks = problem.ranks
    if isinstance(solver, OnePass | Hosvd):
        return (_one_pass if isinstance(solver, OnePass) else _hosvd)(tensor, ranks)
    start = _subspace(tensor, ranks)
    if isinstance(solver, SubspaceIteration):
        return start
    factors, modes, core = (
        _factors(tensor, ranks),
        compressed(ranks),
        core_shape(ranks, tensor.shape),
    )
    if tensor.has_gaps:
        rows: list[Question] = [RowEquations(Tucker(_blank(*core), factors), m) for m in modes]
        return _then(start, rows, 6 + len(rows), 10)
    groups = tree.projection_groups(tensor, core, modes)
    sweep = [_projection(without(factors, *group)) for group in groups]
    if isinstance(first := getattr(solver, "start", None), Hosvd):
        start = _hosvd(tensor, first.ranks)
        return _then(start, sweep, start.first, 3)
    outline = _then(start, sweep, 3 + len(sweep), 3)
    if fraction := getattr(getattr(solver, "settings", None), "fraction", 1) % 1:
        return outline._replace(each=fraction * len(sweep), sweeps=math.ceil(1 / fraction))
    return outline


def cp_outline(tensor: BlockedTensor, problem: CpProblem, method: str, solver: Solver) -> Outline:
    rank, modes = problem.rank, tuple(range(tensor.ndim))
    widths = [rank] * tensor.ndim
    factors = _factors(tensor, widths)
    sweep: list[Question]
    if tensor.has_gaps:
        sweep = [RowEquations(Kruskal(_blank(rank), factors), mode) for mode in modes]
    elif method == "auto":
        sweep = [Mttkrp(factors, [(mode,) for mode in modes])]
    else:
        groups = tree.mttkrp_groups(tensor, rank, modes)
        sweep = [Mttkrp(factors, [group]) for group in groups]
    ranks = [min(rank, n) for n in tensor.shape]
    found = None if tensor.has_gaps else costs.layout(tensor, ranks, 0).widths
    spare = max((w or 0) - r for w, r in zip(found, ranks)) if found else None
    if method != "auto" or tensor.is_sparse or spare is None:
        sweeps = 50 * (problem.starts or 1)
        return Outline(sweep, widths, rank**2, len(sweep), len(sweep), sweeps)
    start = _subspace(tensor, [min(rank, n) for n in tensor.shape], spare)
    return _then(start, sweep, start.first + 2, 2)
