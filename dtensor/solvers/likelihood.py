"""A fitted model's loss on other data, and the factor that other data give it."""

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.kernels.forms import Form, Kruskal, in_double
from dtensor.kernels.products import Array
from dtensor.kernels.slopes import of_sum, part_modes
from dtensor.objectives.constraints import NonNegative
from dtensor.objectives.losses import Loss
from dtensor.objectives.penalties import Penalties
from dtensor.solvers import slopes
from dtensor.solvers.quasi_newton import QuasiNewton

_MOST_STEPS, _TOL = 300, 1e-11


def total_loss(tensor: BlockedTensor, form: Form, loss: Loss) -> float:
    """The weighted sum over the observed entries; one pass. `form` is in the data's own units."""
    slopes.require_affordable(tensor, loss)
    tensor.require_double()
    question = slopes.Slopes(slopes.unweighted(form), loss, derive=False)
    return float(tensor.attempt(lambda: tensor.ask(question))[0][0])


def solve_mode(
    tensor: BlockedTensor, form: Form, mode: int, loss: Loss, nonnegative: bool
) -> Array:
    """The best factor of `mode` for the rest of the model, whose own is not used."""
    slopes.require_affordable(tensor, loss)
    tensor.require_double()
    totals = tensor.attempt(lambda: slopes.census(tensor, loss))
    form = in_double(form)
    factors = list(form.factors)
    factors[mode] = rows = np.zeros((tensor.shape[mode], form.rank(mode)))
    if isinstance(form, Kruskal):
        factors[mode - 1] = form.factors[mode - 1] * form.weights
        form = form._replace(weights=np.ones(len(form.weights)))
    form = form._replace(factors=factors)  # type: ignore[arg-type]
    if loss.nonnegative:  # each component starts with an equal part of the data's sum
        sums = of_sum(form)[part_modes(form).index(mode)]
        rows += np.divide(totals.sum / rows.size, sums, out=0 * sums, where=sums > 0)
    bound = {mode: NonNegative()} if nonnegative or loss.nonnegative else {}
    descent = QuasiNewton(tensor, loss, Penalties(bound), [mode])
    path = descent.start(form)
    while path.change > _TOL and len(path.objectives) < _MOST_STEPS:
        path = descent.step(path)
    return path.point.form.factors[mode]
