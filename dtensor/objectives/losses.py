"""Losses: what a fit pays for each observed entry."""

from dataclasses import dataclass

import numpy as np

from dtensor.kernels.products import Array


class Loss:
    """A cost for each observed entry. Subclass it, and define `value` and `gradient`.

    Both take arrays of one shape, in the data's units.

    Examples
    --------
    >>> class LogCosh(Loss):
    ...     def value(self, data, model):
    ...         return np.logaddexp(model - data, data - model) - np.log(2)
    ...     def gradient(self, data, model):
    ...         return np.tanh(model - data)
    """

    def __repr__(self) -> str:
        """A checkpoint knows it by this."""
        return f"{type(self).__name__}({vars(self) or ''})"

    def value(self, data: Array, model: Array) -> Array:
        """The cost of each entry, which is least, and 0, where the model equals the data."""
        raise NotImplementedError

    def gradient(self, data: Array, model: Array) -> Array:
        """The derivative of `value` with respect to `model`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Squared(Loss):
    def value(self, data: Array, model: Array) -> Array:
        return np.square(model - data)

    def gradient(self, data: Array, model: Array) -> Array:
        return 2 * (model - data)


LOSSES: dict[str, Loss] = {"squared": Squared()}
"""The losses that can be given by name."""
