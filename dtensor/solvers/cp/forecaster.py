"""The label-efficient forecaster (Cesa-Bianchi and Lugosi, 2006), on log-weights."""

import numpy as np

from dtensor.kernels.products import Array

_DEPTH = 5.0  # how much further behind than it began a rate may fall, so that it can come back


def probabilities(log_weights: Array) -> Array:
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def normalized_losses(changes: Array, costs: Array) -> Array:
    """Changes in error per cost, in [−1, 1]: scaled so that the best, if it is a fall, is −1."""
    losses = changes / costs
    unit = -losses.min() if losses.min() < 0 else losses.max()
    return np.minimum(losses, unit) / (unit or 1.0)


def updated(log_weights: Array, losses: Array, step: float, prior: Array) -> Array:
    """w ← w · exp(−step · loss), where `step` is η / ε. `prior` holds the first log-weights."""
    log_weights = log_weights - step * losses
    return np.maximum(log_weights - log_weights.max(), prior - prior.max() - _DEPTH)
