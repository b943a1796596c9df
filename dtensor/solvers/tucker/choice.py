"""From the name of a Tucker method to its solver."""

import math

from dtensor.blocked import BlockedTensor
from dtensor.solvers import costs
from dtensor.solvers.decisions import decide
from dtensor.solvers.driver import Solver
from dtensor.solvers.problem import TuckerProblem
from dtensor.solvers.tucker.bounded import ErrorBounded
from dtensor.solvers.tucker.default import DefaultTucker
from dtensor.solvers.tucker.gappy_bounded import GappyBounded
from dtensor.solvers.tucker.hooi import Hooi
from dtensor.solvers.tucker.hosvd import Hosvd
from dtensor.solvers.tucker.one_pass import OnePass
from dtensor.solvers.tucker.stored import StoredIteration
from dtensor.solvers.tucker.subspace import SubspaceIteration
from dtensor.solvers.tucker.truncation import compressed

_FREE_TOL = 1e-5  # the factors still turn where the error is flat


def default(tensor: BlockedTensor, problem: TuckerProblem) -> Solver:
    ranks, max_error, init, seed = problem.ranks, problem.max_error, problem.init, problem.seed
    gappy = tensor.has_gaps and not _zeros_will_do(tensor, problem)
    if gappy and max_error is not None:
        return GappyBounded(tensor, problem)
    if gappy or problem.nonnegative:
        return DefaultTucker(tensor, problem)
    iteration = StoredIteration(tensor, ranks, seed, init)
    if max_error is None and init is None and not (tensor.meter.allows(2) or iteration.first_read):
        decide("Fewer than two passes are allowed, so the model comes from one-pass sketches.")
        solver = one_pass(tensor, problem)
        solver.direct = False  # more passes would improve it
        return solver
    first, *others = compressed(ranks)
    if not others and tensor.spans(first) and costs.affords(tensor, tensor.shape[first] ** 3, 0):
        decide("Only one short mode is compressed, so its singular vectors are the answer.")
        return hosvd(tensor, problem)
    if max_error is not None:
        return ErrorBounded(tensor, ranks, max_error, seed, init)
    if tensor.is_free:
        decide("Sweeps cost no read, so the fit converges tightly.")
        iteration.tol = _FREE_TOL
    # ST-HOSVD, and as much again for HOOI, against one oversampled sweep.
    grams = 2 * sum(_gram_cost(tensor, mode) for mode in compressed(ranks))
    fits = tensor.meter.allows(tensor.ndim + 1) and tensor.budget.allows(4 * tensor.size)
    sweep = min(iteration.costs(tuple(iteration.widths(ranks))).values())
    if init is None and fits and grams < sweep:
        decide("The ranks are near the sizes, so Gram matrices cost less than oversampling.")
        solver = Hooi(tensor, hosvd(tensor, problem), seed)
        solver.tol = iteration.tol
        return solver
    return iteration


def _zeros_will_do(tensor: BlockedTensor, problem: TuckerProblem) -> bool:
    """Whether the gaps are whole fibres along the only mode that is compressed."""
    mode, *others = compressed(problem.ranks)
    pattern = None if tensor.gaps is None else tensor.gaps.pattern
    if others or pattern is None or pattern.shape[mode] > 1 or tensor.is_weighted or problem.ridge:
        return False
    if exact := costs.is_fixed(tensor):
        decide("The gaps are whole fibres along the one compressed mode, so zeros can fill them.")
    return exact


def _gram_cost(tensor: BlockedTensor, mode: int) -> float:
    """Of a mode's Gram matrix and its eigenvectors."""
    size = tensor.shape[mode]
    return costs.reading(tensor, size // 2) + size**3 if tensor.spans(mode) else math.inf


def one_pass(tensor: BlockedTensor, problem: TuckerProblem) -> Solver:
    return OnePass(tensor, problem.ranks, problem.seed)


def hosvd(tensor: BlockedTensor, problem: TuckerProblem) -> Hosvd:
    return Hosvd(tensor, problem.ranks, problem.seed, problem.max_error)


def hooi(tensor: BlockedTensor, problem: TuckerProblem) -> Solver:
    modes = compressed(problem.ranks)
    if len(modes) == 1 and tensor.spans(modes[0]):
        return hosvd(tensor, problem)
    if problem.init is not None and problem.max_error is None:
        return Hooi(tensor, problem.init, problem.seed)
    grams = sum(_gram_cost(tensor, mode) for mode in modes)
    if problem.max_error is not None or costs.affords(tensor, grams, 0):
        return Hooi(tensor, hosvd(tensor, problem), problem.seed)
    decide("HOOI starts from the default fit, which costs less than the Gram matrices of ST-HOSVD.")
    return Hooi(tensor, SubspaceIteration(tensor, problem.ranks, problem.seed), problem.seed)
