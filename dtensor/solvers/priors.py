"""How strongly a fit with gaps holds back the factor rows that were seen rarely."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dtensor.blocked import BlockedTensor, coverage
from dtensor.blocked.holdout import Holdout
from dtensor.kernels.products import Array
from dtensor.solvers import costs
from dtensor.solvers.decisions import decide
from dtensor.solvers.descent import Walk

LIGHT = 0.1
"""Times the Bayesian prior. It keeps components out of the gaps, and costs the error nothing."""
_HELD_OUT = 0.1
_FACTOR, _MOST_TRIALS = 5.0, 4


class Strength(NamedTuple):
    """A multiple of the prior that the noise and the spread of each column call for."""

    multiple: float
    density: float
    """The share of the entries that is observed."""
    land: Array | None
    """Zeros where the model gives no values, so that a component may hide there."""
    observed: float
    """The share of the other entries that is."""
    freedom: float
    """The observations that the parameters leave over."""
    floor: float
    """The least distance that the prior of a hidden component allows for."""

    @classmethod
    def of(cls, tensor: BlockedTensor, parameters: int, multiple: float) -> "Strength":
        # A larger correction for overfitting would let the prior's own bias pass for noise.
        freedom = max(tensor.count - parameters, tensor.count / 3)
        observed = coverage.survey(tensor).densities[1]
        land, floor = costs.land(tensor), 1e-4 * tensor.variation
        return cls(multiple, tensor.count / tensor.size, land, observed, freedom, floor)

    def noise(self, distance: Any, seen: Array, whole: Array) -> Array:
        """For each component, the variance of an entry times the share of the prior that it gets.

        `seen` of its `whole` squared norm, land aside, is observed. One that lies mostly in the
        gaps gets the full prior: if it is weak, it fits a few entries and spoils the fills.
        """
        hidden = np.clip(1 - seen / np.maximum(self.observed * whole, 1e-300), 0, 1)
        share, distance = (
            min(self.multiple, 1) * (1 - self.observed),
            np.asarray(distance)[..., None],
        )
        # An exact fit has no noise, but must not let a spare component grow in the gaps.
        return ((share + hidden**2) * distance + hidden**8 * self.floor) / self.freedom


def cross_validated(
    tensor: BlockedTensor, seed: int, fit: Callable[[BlockedTensor, float, Any], Walk]
) -> tuple[Any, float, float]:
    """The model and multiple that best predict held-out entries, and that error over the mean's.

    `fit` takes the other entries, a multiple, and a model to start from or `None`.
    """
    gaps = coverage.survey(tensor)
    training = Holdout(tensor, _HELD_OUT, seed).hidden(tensor)
    training.scale = tensor.scale
    training.load()
    if tensor.count * _HELD_OUT < 20 or coverage.survey(training).count == tensor.count:
        return fit(tensor, LIGHT, None).model, LIGHT, 0.0  # too few to judge by
    held = tensor.count - training.count

    def trial(multiple: float, start: Any) -> tuple[float, float, Any]:
        walk = fit(training, multiple, start)
        return max(tensor.distance(walk.model) - walk.distance[0], 0) / held, multiple, walk.model

    best = trial(1.0, None)
    for factor in _FACTOR, 1 / _FACTOR:
        for _ in range(_MOST_TRIALS):
            if not (other := trial(best[1] * factor, best[2]))[0] < best[0]:
                break
            best = other
        if best[1] != 1:
            break
    error, multiple, model = best
    variance = tensor.energy / tensor.count - gaps.mean**2
    ratio = math.sqrt(error / variance) if variance > 1e-12 * gaps.mean**2 else 0.0
    decide(
        f"Observations are few, so {held:,} were held out to choose the prior: {multiple:.2g} "
        f"times the Bayesian one. Their error is {ratio:.2g} times that of the mean."
    )
    return model, multiple, ratio
