"""From a method's name to its solver."""

from dtensor.blocked import BlockedTensor
from dtensor.kernels.products import Factors
from dtensor.solvers.driver import Solver
from dtensor.solvers.tucker.bounded import ErrorBounded
from dtensor.solvers.tucker.hooi import Hooi
from dtensor.solvers.tucker.hosvd import Hosvd
from dtensor.solvers.tucker.one_pass import OnePass
from dtensor.solvers.tucker.subspace import SubspaceIteration
from dtensor.solvers.tucker.truncation import Ranks, compressed

TUCKER_METHODS = ("auto", "hosvd", "hooi", "one-pass")
_CHEAP_GRAM = 1024  # rows


def tucker_solver(
    tensor: BlockedTensor,
    method: str,
    ranks: Ranks,
    max_error: float | None,
    init: Factors | None,
    seed: int,
) -> Solver:
    """With `max_error`, `ranks` are only a first guess."""
    if init is not None and method in ("hosvd", "one-pass"):
        raise ValueError(f"method={method!r} does not iterate, so it takes no init.")
    if method == "one-pass":
        if max_error is not None:
            raise ValueError('One pass cannot guarantee max_error. Give rank, or use "auto".')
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
        return Hooi(tensor, hosvd if init is None or max_error is not None else init, seed)
    if max_error is not None:
        return ErrorBounded(tensor, ranks, max_error, seed, init)
    return SubspaceIteration(tensor, ranks, seed, init)
