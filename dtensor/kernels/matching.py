"""Pairing the components of two CP models that have unit columns."""

import numpy as np

from dtensor.kernels.forms import Kruskal
from dtensor.kernels.products import Array


def scores(a: Kruskal, b: Kruskal, weights: bool = True) -> Array:
    """For each pair: the product of their columns' cosines, times the ratio of their weights."""
    found = np.abs(np.prod([f.T @ g for f, g in zip(a.factors, b.factors)], axis=0))
    if weights:
        larger = np.maximum.outer(a.weights, b.weights)
        smaller = np.minimum.outer(a.weights, b.weights)
        found *= np.divide(smaller, larger, out=np.ones_like(found), where=larger > 0)
    return found


def best_pairs(found: Array) -> tuple[Array, Array]:
    """The one-to-one matching with the highest total score."""
    best = found.argmax(axis=1)
    if len(set(best)) == len(best):  # as a rule; scipy.optimize takes longer to import than to fit
        return np.arange(len(best)), best
    from scipy.optimize import linear_sum_assignment

    return linear_sum_assignment(found, maximize=True)


def match(a: Kruskal, b: Kruskal) -> float:
    """The factor match score."""
    found = scores(a, b)
    return min(float(found[best_pairs(found)].mean()), 1.0)
