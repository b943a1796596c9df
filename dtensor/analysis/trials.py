"""CP fits of several ranks from several starts, none of which sees the held-out entries."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from dtensor.analysis.holdout import Holdout
from dtensor.blocked import BlockedTensor
from dtensor.kernels.forms import Kruskal, Tucker
from dtensor.kernels.products import Array, energy, unfold
from dtensor.kernels.reading import GapFound
from dtensor.kernels.sparse import Entries
from dtensor.solvers.cp.als import Als
from dtensor.solvers.cp.alternating import AlternatingCp, OnCore
from dtensor.solvers.cp.compressed import CompressedCp
from dtensor.solvers.cp.starts import numbered_start
from dtensor.solvers.driver import State, iterate
from dtensor.solvers.problem import CpProblem
from dtensor.solvers.tucker.subspace import SubspaceIteration

_TOL, _SWEEPS = 1e-5, 150
_EXCESS = 0.1
_MOST_PARAMETERS = 0.25  # per entry; beyond it a Tucker model fills holes poorly

Trial = Callable[[CpProblem, int], tuple[Kruskal, float]]
"""From a problem and a start's number to a model in the data's units, and its training loss."""


def trials(tensor: BlockedTensor, held: Holdout, largest: CpProblem, passes: int) -> Trial:
    """Fits on one shared compression, made in `passes`, wherever that stands for the data."""
    ranks = [min(largest.rank, n) for n in tensor.shape]
    parameters = math.prod(ranks) + sum(r * n for r, n in zip(ranks, tensor.shape))
    spare = CompressedCp(tensor, largest).spare()
    complete = not tensor.is_sparse and not tensor.has_gaps
    if complete and spare and parameters <= _MOST_PARAMETERS * tensor.size:
        try:
            return _on_core(*_compress(tensor, held, ranks, spare, largest.seed, passes))
        except GapFound:
            tensor.accept_gaps()
    return _on_data(held.hidden(tensor), held)


def _compress(
    tensor: BlockedTensor, held: Holdout, ranks: list[int], spare: int, seed: int, passes: int
) -> tuple[BlockedTensor, State]:
    """Each pass sees, at the held-out places, what the pass before predicts there."""
    training, state = held.replaced(tensor, 0.0), None

    def sweep(number: int) -> State:
        return SubspaceIteration(training, ranks, seed, spare=spare).sweep(state, number)

    state = training.attempt(partial(sweep, 0), _raise)
    for number in range(1, passes):
        scale, fill = training.scale, _prediction(state.form, held)
        if number == 1:  # the zeros shrank the model
            fill /= 1 - held.share
        training = held.replaced(tensor, fill / scale)
        training.scale, training.checks_range = scale, False
        state = sweep(number)
    return training, state


def _raise(gap: GapFound) -> None:
    raise gap


def _prediction(model: Tucker, held: Holdout) -> Array:
    """The model at the held-out places, without components that lie there far more than by chance.

    Spare components fit the errors of the last fill, and would hand them on for ever.
    """
    entries = Entries(held.places, held.places[0], model.shape, True)
    core = model.core.astype(np.float64)
    for mode, factor in enumerate(model.factors):
        there = np.zeros(core.shape[mode])
        for piece, design in entries.designs(model, mode):
            there += np.square(design * np.asarray(factor)[held.places[mode][piece]]).sum(axis=0)
        everywhere = np.square(unfold(model.core, mode)).sum(axis=1)
        np.moveaxis(core, mode, 0)[there > (held.share + _EXCESS) * everywhere] = 0
    return entries.evaluate(Tucker(core, model.factors))


def _on_core(training: BlockedTensor, bound: State) -> Trial:
    wide = bound.carry.get("wide") or bound.form
    total = energy(bound.form.core) / (1 - bound.error**2 or 1)

    def trial(problem: CpProblem, number: int) -> tuple[Kruskal, float]:
        start = numbered_start(training, problem, number)
        if problem.penalties:
            state = iterate(OnCore(training, wide, total, start, problem), _TOL, 4 * _SWEEPS)
            model, loss = state.form, state.error
        else:  # the first start is algebraic
            problem = replace(problem, starts=1, init=start if number else None)
            model, loss, _ = CompressedCp(training, problem).solve_core(wide, bound)
        return model.times(1 / training.scale), loss

    return trial


def _on_data(training: BlockedTensor, held: Holdout) -> Trial:
    # Zeros in place of a share of the entries shrink the model by that share.
    thinning = 1.0 if training.has_gaps else 1 - held.share

    def trial(problem: CpProblem, number: int) -> tuple[Kruskal, float]:
        def fit() -> State:
            start = numbered_start(training, problem, number)
            solver = Als(training, start, problem.seed, problem.penalties, extrapolate=True)
            return iterate(
                solver if number else AlternatingCp(training, problem), 10 * _TOL, _SWEEPS
            )

        state = training.attempt(fit)
        return state.form.times(np.float64(1) / training.scale / thinning), state.error

    return trial
