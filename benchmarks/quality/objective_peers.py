"""Other libraries' fits of the `objective_cases`, as traces of objective against CPU time."""

import math
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray as Array

from benchmarks.quality.algebra import Entries, Model
from benchmarks.quality.objective_cases import CASES, DELTA, DISPERSION, SMOOTHNESS, Case

Trace = list[tuple[float, float]]
Fit = Callable[[Case, Any, int], Model]
"""From a case, its data and a number of iterations to a model, always from the same start."""


def _toolbox(model: Any, scale: float = 1.0) -> Model:
    return Model(scale * np.array(model.weights), [np.array(f) for f in model.factor_matrices])


def _start(case: Case, x: Any) -> Any:
    """Uniform, as the peers' own, and of the data's size."""
    import pyttb

    rng = np.random.default_rng(0)
    factors = [rng.random((n, case.rank)) for n in x.shape]
    values = x.values if isinstance(x, Entries) else x
    mean = np.abs(values).sum() / math.prod(x.shape)
    size = (mean / case.rank) ** (1 / len(factors))
    return pyttb.ktensor([2 * size * f for f in factors])


def _tensor(x: Any) -> Any:
    import pyttb

    if isinstance(x, Entries):
        return pyttb.sptensor(np.transpose(x.indices), x.values[:, None], x.shape)
    return pyttb.tensor(x)


def _pyttb_gcp(case: Case, x: Array, iterations: int) -> Model:
    import pyttb
    from pyttb.gcp import handles
    from pyttb.gcp.optimizers import LBFGSB

    name, scale = case.loss.replace("-", "_").replace("bernoulli", "bernoulli_odds"), 1.0
    value, gradient = getattr(handles, name), getattr(handles, f"{name}_grad")
    if name == "huber":
        value, gradient = partial(value, threshold=DELTA), partial(gradient, threshold=DELTA)
    elif name == "negative_binomial":
        value = partial(value, num_trials=(scale := 1 / DISPERSION))

        def gradient(x: Array, m: Array) -> Array:  # pyttb 1.8's own has 1 for the data
            return (scale + x) / (1 + m) - x / (m + 1e-10)

    loss, solver = (value, gradient, -np.inf if name == "huber" else 0), LBFGSB(maxiter=iterations)
    model = pyttb.gcp_opt(_tensor(x), case.rank, loss, solver, init=_start(case, x), printitn=0)[0]
    return _toolbox(model, scale)


def _pyttb_apr(algorithm: str, case: Case, x: Any, iterations: int) -> Model:
    import pyttb

    options = {"maxiters": iterations, "init": _start(case, x), "printitn": 0}
    return _toolbox(pyttb.cp_apr(_tensor(x), case.rank, algorithm, **options)[0])


def _genten(case: Case, x: Any, iterations: int) -> Model:
    import pygenten

    options = {"rank": case.rank, "maxiters": iterations, "loss_function_type": case.loss}
    options |= {"init": _start(case, x), "printitn": 0}
    if isinstance(x, Entries):
        return _toolbox(pygenten.gcp_sgd(_tensor(x), epoch_iters=100, **options)[0])
    options["mttkrp_method"] = pygenten.MttkrpPhan
    options["mttkrp_all_method"] = pygenten.MttkrpAllIterated
    return _toolbox(pygenten.gcp_opt(_tensor(x), **options)[0])


def _tensorly(case: Case, x: Array, iterations: int) -> Model:
    from tensorly.decomposition import constrained_parafac

    options = {"non_negative": {0: True, 1: True}, "unimodality": {2: True}, "random_state": 0}
    weights, factors = constrained_parafac(x, case.rank, iterations, tol_outer=0, **options)
    return Model(weights, [*factors[:2], factors[2].clip(0)])


def _matcouply(case: Case, x: Array, iterations: int) -> Model:
    """It fits CP if its matrices B are held equal, and takes any projection."""
    from matcouply import penalties
    from matcouply.decomposition import cmf_aoadmm

    positive, smooth = case.constraint == "unimodal", case.constraint == "smooth"
    # Roughness is charged on one factor, so the others must not take over its size.
    bound = penalties.L2Ball(1.0 if smooth else 1e100, non_negativity=positive)

    class Equal(penalties.HardConstraintMixin, penalties.MatricesPenalty):
        def factor_matrices_update(self, matrices: Any, weights: Any, auxes: Any) -> list[Array]:
            mean = np.average(matrices, axis=0, weights=weights)
            return [bound.factor_matrix_update(mean, 1, None)] * len(matrices)

    class Projected(penalties.HardConstraintMixin, penalties.MatrixPenalty):
        def factor_matrix_update(self, matrix: Array, weight: Any, aux: Any) -> Array:
            if case.constraint == "orthogonal":
                left, _, right = np.linalg.svd(matrix, full_matrices=False)
                return left @ right
            levels = (np.sort(matrix)[:, ::-1].cumsum(axis=1) - 1) / np.arange(1, case.rank + 1)
            return (matrix - levels.max(axis=1, keepdims=True)).clip(0)

    last: Any = penalties.Unimodality(non_negativity=True) if positive else Projected()
    if smooth:
        differences = np.diff(np.eye(x.shape[2]), 2, axis=0)
        matrix = SMOOTHNESS / 2 * differences.T @ differences
        last = penalties.GeneralizedL2Penalty(matrix, validate=False)
    first = [bound] if positive or smooth else []
    options = {"constant_feasibility_penalty": True, "random_state": 0, "tol": None}
    options |= {"absolute_tol": None, "regs": [first, [Equal()], [last]], "return_admm_vars": True}
    (_, (a, _, _)), (auxes, _) = cmf_aoadmm(list(x), case.rank, n_iter_max=iterations, **options)
    return Model(np.ones(case.rank), [auxes[0][0] if first else a, auxes[1][0][0], auxes[2][0]])


PEERS: dict[str, Fit] = {
    "pyttb gcp_opt": _pyttb_gcp,
    "pyttb cp_apr mu": partial(_pyttb_apr, "mu"),
    "pyttb cp_apr pdnr": partial(_pyttb_apr, "pdnr"),
    "GenTen": _genten,
    "TensorLy": _tensorly,
    "MatCoupLy": _matcouply,
}


def entrants(case: Case) -> list[str]:
    """TensorLy's simplex is on columns, and its smoothing has no objective to compare."""
    if case.form == "coo":
        return ["pyttb cp_apr mu", "pyttb cp_apr pdnr", "GenTen"]
    if case.form != "numpy":
        return []
    if case.constraint:
        return ["MatCoupLy", *["TensorLy"] * (case.constraint == "unimodal")]
    return ["pyttb gcp_opt", *["GenTen"] * (case.loss in ("poisson", "bernoulli", "gamma"))]


def trace(name: str, peer: str, folder: str | None, cap: float) -> Trace:
    """Runs of ever more iterations, until one gains nothing or takes about `cap` seconds."""
    case = next(case for case in CASES if case.name == name)
    x, fit, points = case.load(folder and Path(folder)), PEERS[peer], Trace()
    iterations = 2 if case.form == "coo" else 10
    with warnings.catch_warnings(action="ignore"):
        fit(case, x, 1)  # imports and compilation are not timed
        while iterations:
            began = time.process_time()
            model = fit(case, x, iterations)
            points.append((seconds := time.process_time() - began, case.objective(x, model)))
            level = len(points) > 1 and math.isclose(points[-2][1], points[-1][1], rel_tol=1e-5)
            growth = min(2, cap / seconds)
            iterations = 0 if level or growth < 1.3 else math.ceil(iterations * growth)
    return points


def seconds_to(points: Trace, target: float, best: float) -> float:
    """When a trace reaches `target`, taking its excess over `best` to fall geometrically."""
    before = None
    for seconds, objective in points:
        excess = math.log(max(objective - best, 1e-3 * (target - best), 1e-300))
        if objective <= target:
            if before is None:
                return seconds
            share = (before[1] - math.log(max(target - best, 1e-300))) / (before[1] - excess)
            return before[0] + share * (seconds - before[0])
        before = seconds, excess
    return math.inf
