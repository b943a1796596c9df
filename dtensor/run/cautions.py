"""The warnings that a finished fit may give."""

import warnings

from dtensor.blocked import coverage
from dtensor.formats.factored import Factored
from dtensor.kernels.forms import Kruskal
from dtensor.solvers.cp.degeneracy import cancelling


class ConvergenceWarning(UserWarning):
    """A fit stopped at a limit before it converged."""


class UnobservedWarning(UserWarning):
    """Some slices or fibres had no observation, so the model gives NaN there."""


class OverfitWarning(UserWarning):
    """A model is larger than its data, or predicts held-out entries no better than their mean."""


class DegeneracyWarning(UserWarning):
    """CP components have grown large and cancel each other."""


def caution(model: Factored, observations: int, max_error: float | None) -> None:
    """Warn the user's call of what is doubtful in a model, and refuse one that misses its bound."""

    def warn(kind: type[Warning], message: str) -> None:
        warnings.warn(message, kind, stacklevel=5)

    report = model.report
    assert report is not None
    if (reason := report.stop_reason) in ("max_sweeps", "max_passes"):
        warn(
            ConvergenceWarning,
            f"The fit reached {reason} after {report.sweeps} sweeps without converging. Raise "
            "that limit, or tol.",
        )
    if model.unobserved:
        places = coverage.describe(model.unobserved, model.labels.dims if model.labels else None)
        advice = "The model gives NaN there; model.filled() extrapolates instead."
        warn(UnobservedWarning, f"Nothing was observed in {places}. {advice}")
    if (ratio := report.details.get("held_out_over_mean", [0])[0] or 0) >= 1:
        warn(
            OverfitWarning,
            "The model predicts held-out entries no better than their mean: its error on them "
            f"is {ratio:.2f} times the mean's. Do not trust its fills; try a lower rank.",
        )
    elif model.size > observations:
        warn(
            OverfitWarning,
            f"The model has {model.size:,} numbers, and the data only {observations:,}. It "
            "compresses nothing, and its components may mean nothing. Lower the rank.",
        )
    if isinstance(model.form, Kruskal) and (components := cancelling(model.form)):
        warn(
            DegeneracyWarning,
            f"Components {components} have grown large and cancel each other, so they have no "
            "meaning one by one. The model as a whole is valid. Try a lower rank.",
        )
    reached = report.error_estimate if model.error is None else model.error
    if max_error is not None and reached is not None and reached > max_error:
        missed = f"The fit stopped ({reason}) at error {reached:.3g}, above {max_error=:g}."
        if reason != "callback":
            raise ValueError(f"{missed} Raise that limit, or max_error.")
        warn(ConvergenceWarning, missed)
