"""Losses: what a fit pays for each observed entry."""

from typing import Any, Self

import numpy as np

from dtensor.kernels.products import Array

FLOOR = 1e-10
"""Times the data. It is added to a model under a logarithm, so that a zero has a finite cost."""


class Settings:
    """An object that is known by its class and its attributes, as a checkpoint needs."""

    def __repr__(self) -> str:
        listed = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({listed})"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and repr(other) == repr(self)

    def __hash__(self) -> int:
        return hash(type(self))


class Loss(Settings):
    """A cost for each observed entry. Subclass it, and define `value` and `gradient`.

    Both take arrays of one shape: the data in its own units, and the product of the factors.

    Examples
    --------
    >>> class LogCosh(Loss):
    ...     def value(self, data, model):
    ...         return np.logaddexp(model - data, data - model) - np.log(2)
    ...     def gradient(self, data, model):
    ...         return np.tanh(model - data)
    """

    name: str | None = None
    """Of a loss in the package. A saved model has only this and `settings`."""
    nonnegative = False
    """Whether the model must not be negative. Then no factor is."""
    domain = "real numbers"
    """In words, the data for which `outside` is false."""
    has_link = False
    """Whether `mean` differs from the model."""
    slope_at_zero: float | None = None
    """If the cost of a zero is this times the model, a fit need not visit the zeros."""

    def value(self, data: Array, model: Array) -> Array:
        """The cost of each entry, which is least, and 0, where the model equals the data."""
        raise NotImplementedError

    def gradient(self, data: Array, model: Array) -> Array:
        """The derivative of `value` with respect to `model`."""
        raise NotImplementedError

    def curvature(self, data: Array, model: Array) -> Array:
        """A stand-in for the second derivative that is never negative. It only sizes the steps.

        By default it is that of the parabola with this gradient and its minimum at the data.
        """
        model = np.where(model == data, data + 1e-8 * (np.abs(data) + (data == 0)), model)
        return np.abs(self.gradient(data, model) / (model - data))

    def terms(self, data: Array, model: Array) -> tuple[Array, Array, Array]:
        """`value`, `gradient` and `curvature` at once, which may share their work."""
        return self.value(data, model), self.gradient(data, model), self.curvature(data, model)

    def outside(self, data: Array) -> Array:
        """Which entries the loss is not defined for."""
        return np.zeros(data.shape, bool)

    def mean(self, model: Array) -> Array:
        """The data that is expected where the factors multiply out to `model`."""
        return model

    def settings(self) -> dict[str, Any]:
        """The arguments that make a named loss again. `None` stands for one left to the fit."""
        return {}

    def calibrated(self, data: Array, model: Array) -> Self:
        """With the settings that are `None` estimated, from a sample of the nonzero entries."""
        return self

    def refusal(self, value: float, index: tuple[int, ...]) -> ValueError:
        """The error for an entry that is `outside`."""
        label = repr(self.name or self)
        return ValueError(
            f"loss={label} needs {self.domain}, but the tensor has {value:g} at index {index}."
        )


class Fused(Loss):
    """A loss that defines `terms`, and takes the rest from there."""

    def value(self, data: Array, model: Array) -> Array:
        return self.terms(data, model)[0]

    def gradient(self, data: Array, model: Array) -> Array:
        return self.terms(data, model)[1]

    def curvature(self, data: Array, model: Array) -> Array:
        return self.terms(data, model)[2]


class Squared(Loss):
    name = "squared"

    def value(self, data: Array, model: Array) -> Array:
        return np.square(model - data)

    def gradient(self, data: Array, model: Array) -> Array:
        return 2 * (model - data)


def floored(data: Array, model: Array) -> Array:
    """The model, kept above zero."""
    return np.maximum(model, 1e-150) + FLOOR * data
