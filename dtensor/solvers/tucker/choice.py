"""From a method's name or settings to its solver."""

import math
from typing import Any

from dtensor.blocked import BlockedTensor
from dtensor.solvers.driver import Solver
from dtensor.solvers.problem import TuckerProblem
from dtensor.solvers.tucker import singleshot
from dtensor.solvers.tucker.bounded import ErrorBounded
from dtensor.solvers.tucker.gappy import GappyBounded, GappyTucker
from dtensor.solvers.tucker.hooi import Hooi
from dtensor.solvers.tucker.hosvd import Hosvd
from dtensor.solvers.tucker.nonnegative import NonnegativeTucker
from dtensor.solvers.tucker.one_pass import OnePass
from dtensor.solvers.tucker.subspace import SubspaceIteration
from dtensor.solvers.tucker.truncation import HEAVY_CORE, Ranks, compressed, core_shape

TUCKER_METHODS: dict[str, Any] = {
    "auto": None,
    "hosvd": None,
    "hooi": None,
    "one-pass": None,
    **singleshot.METHODS,
}
"""Each name, with its default settings if it has any. Settings have a `name` and a `solver`."""
_CHEAP_GRAM = 1024  # rows
_CHEAP_HOSVD = 2**24  # entries


def tucker_solver(
    tensor: BlockedTensor, problem: TuckerProblem, method: str, settings: Any
) -> Solver:
    if settings is not None:
        return settings.solver(tensor, problem)
    ranks, max_error, init, seed = problem.ranks, problem.max_error, problem.init, problem.seed
    if tensor.has_gaps:
        return (GappyTucker if max_error is None else GappyBounded)(tensor, problem)
    if problem.nonnegative:
        return NonnegativeTucker(tensor, problem)
    if method == "one-pass":
        return OnePass(tensor, ranks, seed)
    hosvd = Hosvd(tensor, ranks, seed, max_error)
    if method == "hosvd":
        return hosvd
    first, *others = compressed(ranks)
    spanned = any(map(tensor.spans, compressed(ranks)))
    if max_error is None and init is None and not tensor.meter.allows(2) and method == "auto":
        return OnePass(tensor, ranks, seed)
    if not others and spanned and (method == "hooi" or tensor.shape[first] <= _CHEAP_GRAM):
        return hosvd  # with one mode to compress, its singular vectors are the answer
    if method == "hooi":
        if init is not None and max_error is None:
            return Hooi(tensor, init, seed)
        # The Gram matrices of ST-HOSVD would cost many sweeps, be dense, or be beyond any task.
        costly = max_error is None and (
            (tensor.size > _CHEAP_HOSVD and not tensor.is_sparse)
            or not spanned
            or (tensor.is_sparse and not all(map(tensor.spans, compressed(ranks))))
        )
        return Hooi(tensor, SubspaceIteration(tensor, ranks, seed) if costly else hosvd, seed)
    if max_error is not None:
        return ErrorBounded(tensor, ranks, max_error, seed, init)
    if init is None and _barely_compressed(tensor, ranks):
        solver = Hooi(tensor, hosvd, seed)
        solver.tol = SubspaceIteration.tol
        return solver
    return SubspaceIteration(tensor, ranks, seed, init)


def _barely_compressed(tensor: BlockedTensor, ranks: Ranks) -> bool:
    """Whether passes are free, and Gram matrices cost less than the work on spare columns."""
    free = tensor.source.resident and math.isinf(tensor.meter.limit)
    most = 4 if math.prod(core_shape(ranks, tensor.shape)) > HEAVY_CORE else 2
    return free and all(
        tensor.shape[m] <= most * (ranks[m] or 0) and Hosvd.by_gram(tensor, m)
        for m in compressed(ranks)
    )
