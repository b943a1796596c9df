"""The mean of the observed entries, as a start for CP and Tucker with gaps."""

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.kernels.forms import Form, Kruskal

_LEVEL_SHARE = 0.1  # of the squared norm; a mean that explains less does not deserve a column


def better_level(tensor: BlockedTensor, rough: Form) -> Kruskal | None:
    """The mean as a model, if it is a better start than `rough`, a fit with zeros in the gaps.

    Where the observations are few and clustered, as ratings are, `rough` shows where they lie
    rather than what they are.
    """
    if 2 * tensor.count > tensor.size or not tensor.meter.allows(4 * tensor.ndim):
        return None
    units = [np.full((n, 1), n**-0.5) for n in tensor.shape]
    along = tensor.project(units).item()
    weight = along * (tensor.size / max(tensor.count, 1))
    explained = weight * along / (tensor.energy or 1)
    if explained < _LEVEL_SHARE or tensor.error(rough) ** 2 < 1 - explained:
        return None
    return Kruskal(np.array([abs(weight)]), [np.sign(weight) * units[0], *units[1:]])
