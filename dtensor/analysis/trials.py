"""CP fits of several ranks from several starts, none of which sees the held-out entries."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from dtensor.blocked import BlockedTensor, coverage
from dtensor.blocked.holdout import Holdout
from dtensor.kernels.forms import Kruskal, Tucker
from dtensor.kernels.matching import match
from dtensor.kernels.products import Array, unfold
from dtensor.kernels.reading import GapFound
from dtensor.kernels.sparse import Entries
from dtensor.objectives import settled
from dtensor.objectives.losses import Loss
from dtensor.solvers import copies, costs, glimpses, slopes
from dtensor.solvers.cp.default import DefaultCp
from dtensor.solvers.driver import Run, State, iterate
from dtensor.solvers.generalized import GeneralizedCp
from dtensor.solvers.pipeline import Tuning
from dtensor.solvers.problem import CpProblem
from dtensor.solvers.target import Target
from dtensor.solvers.tucker.subspace import SubspaceIteration

_EXCESS = 0.1
_LOSS_TOL, _LOSS_SWEEPS = 1e-5, 15  # ranks differ by far more, and surplus components only crawl
_MOST_PARAMETERS = 0.25  # per entry; beyond it a Tucker model fills holes poorly


class Outcome(NamedTuple):
    model: Kruskal
    """Of the best start, in the data's units."""
    matches: list[float]
    """Of the other starts with it."""
    loss: Loss | None = None
    """With the settings that the fit estimated."""


Trial = Callable[[CpProblem], Outcome]


def trials(tensor: BlockedTensor, held: Holdout, largest: CpProblem, passes: int) -> Trial:
    """Fits on one shared compression, made in `passes`, wherever that stands for the data."""
    if loss := largest.loss:
        tensor.attempt(lambda: slopes.census(tensor, loss))  # no fit checks what is held
        return _on_data(held.hidden(tensor), held)
    ranks = [min(largest.rank, n) for n in tensor.shape]
    parameters = math.prod(ranks) + sum(r * n for r, n in zip(ranks, tensor.shape))
    complete = not tensor.is_sparse and not tensor.has_gaps
    widths = costs.layout(tensor, ranks, parameters).widths if complete else None
    if widths and parameters <= _MOST_PARAMETERS * tensor.size:
        spare = max((w or 0) - r for w, r in zip(widths, ranks))
        try:
            return _on_core(*_compress(tensor, held, ranks, spare, largest.seed, passes))
        except GapFound:
            tensor.accept_gaps()
    training = held.hidden(tensor)
    shared = tensor.has_gaps and not (tensor.is_sparse or tensor.is_small)
    if shared and (copy := training.attempt(partial(_filled, training, largest))):
        return partial(_fits, training, copy)
    return _on_data(training, held)


def _filled(training: BlockedTensor, largest: CpProblem) -> copies.Copy | None:
    """The default fit's copy, to which held-out entries are just more gaps."""
    coverage.survey(training, largest.rank)
    layout = DefaultCp(training, largest).layout
    return glimpses.first_copy(training, layout, largest.seed) if layout.widths else None


def _compress(
    tensor: BlockedTensor, held: Holdout, ranks: list[int], spare: int, seed: int, passes: int
) -> tuple[BlockedTensor, State]:
    """Each pass sees, at the held-out places, what the pass before predicts there."""
    training, state = held.replaced(tensor, 0.0), None

    def sweep(number: int) -> State:
        return SubspaceIteration(training, ranks, seed, spare=spare, restart=False).sweep(
            state, number
        )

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
    return partial(_fits, training, copies.first_copy(training, bound))


def _on_data(training: BlockedTensor, held: Holdout) -> Trial:
    # Zeros in place of a share of the entries shrink the model by that share.
    thinning = 1.0 if training.has_gaps else 1 - held.share

    def fits(problem: CpProblem) -> Outcome:
        training.load()
        if training.has_gaps:
            coverage.survey(training)
        found = _under_loss(training, problem) if problem.loss else _fits(training, None, problem)
        return found._replace(model=found.model.times(1 / thinning))

    return lambda problem: training.attempt(partial(fits, problem))


def _fits(training: BlockedTensor, copy: copies.Copy | None, problem: CpProblem) -> Outcome:
    solver = DefaultCp(training, problem)
    target = Target.of(training) if copy is None else copy.target
    walks = solver.trials(target, copy, Tuning())
    best, *others = (walk.model for walk in sorted(walks, key=lambda walk: walk.objective[0]))
    return Outcome(best.times(1 / training.scale), [match(best, other) for other in others])


def _under_loss(training: BlockedTensor, problem: CpProblem) -> Outcome:
    solver, run = GeneralizedCp(training, problem), Run()
    solver.tol = _LOSS_TOL
    state = iterate(solver, solver.tol, _LOSS_SWEEPS, run)
    matches = [each for _, each in sorted(run.starts)[1:]]
    loss = settled(problem.loss, state.record)
    return Outcome(state.form.times(1 / training.scale), matches, loss)
