"""How a fit takes its weights.

With one weight per index of each mode, sum(w (x − m)²) is the plain distance between √w x and √w m,
and √w m is a model of the same rank. So such weights are absorbed into the data, at no pass. All
others travel with the tiles, and the solvers treat them as they do gaps.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.formats.report import Report, Start
from dtensor.formats.units import times_rows
from dtensor.formats.weights import Weighting, absorbed
from dtensor.kernels.forms import Form, Kruskal, Tucker
from dtensor.kernels.products import Array, contract
from dtensor.kernels.rows import solve_rows, times
from dtensor.objectives.penalties import Penalties
from dtensor.solvers.cp.als import normalized
from dtensor.solvers.driver import State
from dtensor.solvers.problem import CpProblem

_LIGHT = 0.03  # the root of a weight whose row's errors come back too large


class Weighing:
    def __init__(self, weighting: Weighting, tensor: BlockedTensor, problem: Any) -> None:
        self._weighting, self._peak = weighting, weighting.peak
        self._roots = weighting.roots() if weighting.is_product else {}
        if not _scales_freely(problem, self._roots):
            self._roots = {}
        self.data = weighting.apply(tensor, profiles=not self._roots)
        """With the weights that are not absorbed."""
        self.problem = _posed(problem, self._roots, self._peak)
        self.left_out = [root == 0 for root in self._roots.values() if not root.all()]
        """The slices that absorbing turns into zeros."""

    def measured(self, tensor: BlockedTensor) -> BlockedTensor:
        """`data` with all its weights, for sums over it."""
        if not self._roots:
            return tensor
        return replace(self._weighting, rest=None).apply(tensor)

    def absorbed(self, tensor: BlockedTensor) -> BlockedTensor:
        return absorbed(tensor, self._roots)

    def sharpened(self, tensor: BlockedTensor, state: State) -> State:
        """With the rows of very light slices solved for, if fills of the `tensor` blurred them.

        The objective hardly sees such rows, but `restored` magnifies them. Each mode takes a pass.
        """
        held = getattr(self.problem, "penalties", Penalties()).fixed
        for mode, root in self._roots.items():
            form, light = state.form, (root.ravel() < _LIGHT) & (root.ravel() > 0)
            blurred = tensor.gaps is not None and tensor.gaps.densities[1] < 1
            if not (blurred and light.any() and tensor.meter.allows(1)):
                continue
            if (old := form.factors[mode]) is None or mode in held:
                continue
            (grams, rhs), factors = tensor.row_equations(form, mode), list(form.factors)
            new = solve_rows(grams, rhs, old, mode in self.problem.nonnegative)
            factors[mode] = new = np.where(light[:, None], new, old)
            gain = float(np.vdot(new - old, 2 * rhs - times(new + old, grams)))
            error = math.sqrt(max(state.error**2 - gain / (tensor.energy or 1), 0))
            state = replace(state, form=form._replace(factors=factors), error=error, objective=None)
        return state

    def restored(self, form: Form, orthonormal: bool) -> Form:
        """A model of the data, from one of the `absorbed` data."""
        inverses = {m: np.divide(1, r, out=0 * r, where=r > 0) for m, r in self._roots.items()}
        form = times_rows(form, inverses)
        if isinstance(form, Tucker) and orthonormal:
            core, factors = form.core, list(form.factors)
            for mode in (mode for mode in inverses if factors[mode] is not None):
                factors[mode], triangle = np.linalg.qr(np.asarray(factors[mode]))
                core = contract(core, triangle.T, mode)
            return Tucker(core, factors)
        return form

    def reported(self, report: Report) -> Report:
        """In the units of the user's weights."""
        peak = self._peak
        return replace(
            report,
            norm=report.norm and report.norm * math.sqrt(peak),
            objective=report.objective and report.objective * peak,
            starts=tuple(Start(s.objective * peak, s.match) for s in report.starts),
        )


def _scales_freely(problem: Any, roots: dict[int, Array]) -> bool:
    """Whether the objective is the same for factors whose rows are scaled."""
    if problem.loss or not isinstance(problem, CpProblem):
        return not problem.loss and not problem.ridge
    penalties = problem.penalties
    # A row of a fixed factor could not be brought back from a weight of 0.
    lost = any(mode in roots and not roots[mode].all() for mode in penalties.fixed)
    return not lost and penalties.scales_freely(roots)


def _posed(problem: Any, roots: dict[int, Array], peak: float) -> Any:
    """The problem for the absorbed data, and for weights that have been divided by their `peak`."""
    if not roots and peak == 1:
        return problem
    if not isinstance(problem, CpProblem):
        core, factors = problem.init_core, problem.init
        if factors is not None:
            scaled, factors = times_rows(
                Tucker(np.ones(()) if core is None else core, factors), roots
            )
            core = None if core is None else scaled
        ridge = problem.ridge and problem.ridge / peak
        return replace(problem, init=factors, init_core=core, ridge=ridge)
    init, penalties = problem.init, problem.penalties.times(1 / peak)
    if init is not None:
        sizes, factors = normalized(list[Any](times_rows(init, roots).factors))
        init = Kruskal(init.weights * sizes, factors)
    fixed = {
        mode: normalized([f * roots[mode].reshape(-1, 1)]).factors[0] if mode in roots else f
        for mode, f in penalties.fixed.items()
    }
    return replace(problem, init=init, penalties=replace(penalties, fixed=fixed))
