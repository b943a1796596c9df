"""From the name of a Tucker method to its solver."""

import math

from dtensor.blocked import BlockedTensor
from dtensor.solvers.decisions import decide
from dtensor.solvers.driver import Solver
from dtensor.solvers.problem import TuckerProblem
from dtensor.solvers.tucker.bounded import ErrorBounded
from dtensor.solvers.tucker.default import DefaultTucker
from dtensor.solvers.tucker.gappy_bounded import GappyBounded
from dtensor.solvers.tucker.hooi import Hooi
from dtensor.solvers.tucker.hosvd import Hosvd
from dtensor.solvers.tucker.one_pass import OnePass
from dtensor.solvers.tucker.subspace import SubspaceIteration
from dtensor.solvers.tucker.truncation import HEAVY_CORE, Ranks, compressed, core_shape

_CHEAP_GRAM = 1024  # rows
_CHEAP_HOSVD = 2**24  # entries


def default(tensor: BlockedTensor, problem: TuckerProblem) -> Solver:
    ranks, max_error, init, seed = problem.ranks, problem.max_error, problem.init, problem.seed
    if tensor.has_gaps and max_error is not None:
        return GappyBounded(tensor, problem)
    if tensor.has_gaps or problem.nonnegative or problem.loss:
        return DefaultTucker(tensor, problem)
    if max_error is None and init is None and not tensor.meter.allows(2):
        decide("Fewer than two passes are allowed, so the model comes from one-pass sketches.")
        solver = one_pass(tensor, problem)
        solver.direct = False  # more passes would improve it
        return solver
    first, *others = compressed(ranks)
    if not others and tensor.spans(first) and tensor.shape[first] <= _CHEAP_GRAM:
        decide("Only one short mode is compressed, so its singular vectors are the answer.")
        return hosvd(tensor, problem)
    if max_error is not None:
        return ErrorBounded(tensor, ranks, max_error, seed, init)
    if init is None and _barely_compressed(tensor, ranks):
        decide("The ranks are near the sizes, so Gram matrices cost less than spare columns.")
        solver = Hooi(tensor, hosvd(tensor, problem), seed)
        solver.tol = SubspaceIteration.tol
        return solver
    return SubspaceIteration(tensor, ranks, seed, init)


def _barely_compressed(tensor: BlockedTensor, ranks: Ranks) -> bool:
    free = tensor.source.resident and not tensor.is_free and tensor.meter.allows(3 * tensor.ndim)
    most = 4 if math.prod(core_shape(ranks, tensor.shape)) > HEAVY_CORE else 2
    return free and all(
        tensor.shape[m] <= most * (ranks[m] or 0) and Hosvd.by_gram(tensor, m)
        for m in compressed(ranks)
    )


def one_pass(tensor: BlockedTensor, problem: TuckerProblem) -> Solver:
    return OnePass(tensor, problem.ranks, problem.seed)


def hosvd(tensor: BlockedTensor, problem: TuckerProblem) -> Solver:
    return Hosvd(tensor, problem.ranks, problem.seed, problem.max_error)


def hooi(tensor: BlockedTensor, problem: TuckerProblem) -> Solver:
    modes = compressed(problem.ranks)
    spanned = any(map(tensor.spans, modes))
    if len(modes) == 1 and spanned:
        return hosvd(tensor, problem)
    if problem.init is not None and problem.max_error is None:
        return Hooi(tensor, problem.init, problem.seed)
    # The Gram matrices of ST-HOSVD would cost many sweeps, be dense, or be beyond any task.
    costly = problem.max_error is None and (
        not all(map(tensor.spans, modes))
        if tensor.is_sparse
        else tensor.size > _CHEAP_HOSVD or not spanned
    )
    start = (
        SubspaceIteration(tensor, problem.ranks, problem.seed) if costly else hosvd(tensor, problem)
    )
    return Hooi(tensor, start, problem.seed)
