"""Finding components that grow and cancel each other."""

import numpy as np

from dtensor.kernels.forms import Kruskal

_OPPOSED = -0.85


def cancelling(model: Kruskal) -> list[int]:
    """The components that are nearly opposite to another of like weight, and large."""
    weights = model.weights.astype(np.float64) / (model.weights.max() or 1)
    congruence = np.prod([f.T @ f for f in model.factors], axis=0, dtype=np.float64)
    norm = np.sqrt(max(weights @ congruence @ weights, 0))
    smaller = np.minimum.outer(weights, weights)
    alike = smaller > 0.5 * np.maximum.outer(weights, weights)
    opposed = (congruence < _OPPOSED) & alike & (smaller > 0.5 * norm)
    return np.flatnonzero(opposed.any(axis=0)).tolist()
