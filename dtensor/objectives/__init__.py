"""What a fit minimises: a loss, constraints on the factors, and penalties."""

from collections.abc import Mapping
from typing import Any

from dtensor import options
from dtensor.objectives.bernoulli import Bernoulli
from dtensor.objectives.constraints import Constraint, NonNegative
from dtensor.objectives.gamma import Gamma
from dtensor.objectives.huber import Huber
from dtensor.objectives.losses import Loss, Squared
from dtensor.objectives.negative_binomial import NegativeBinomial
from dtensor.objectives.orthogonal import Orthogonal
from dtensor.objectives.poisson import Poisson
from dtensor.objectives.simplex import Simplex
from dtensor.objectives.smooth import Smooth as Smooth
from dtensor.objectives.unimodal import Unimodal

LOSSES: dict[str, Loss] = {
    str(loss.name): loss
    for loss in (Squared(), Poisson(), Bernoulli(), Gamma(), NegativeBinomial(), Huber())
}
"""The losses that can be given by name."""
CONSTRAINTS: dict[str, Constraint] = {
    "nonnegative": NonNegative(),
    "unimodal": Unimodal(),
    "simplex": Simplex(),
    "orthogonal": Orthogonal(),
}
"""The constraints that can be given by name."""


def as_loss(value: Any) -> Loss | None:
    """From the argument `loss`. `None` stands for least squares."""
    loss = options.named(value, "loss", LOSSES, Loss)
    return None if type(loss) is Squared else loss


def is_named(loss: Loss) -> bool:
    """Whether `restored` can make it again. A user's subclass of a named loss is not."""
    return type(LOSSES.get(str(loss.name))) is type(loss)


def restored(name: str, settings: Mapping[str, Any]) -> Loss:
    """From the `name` and the `settings()` of a loss."""
    options.choice(name, "loss", LOSSES)
    return type(LOSSES[name])(**settings)


def settled(loss: Loss | None, record: Mapping[str, Any]) -> Loss | None:
    """The loss with the settings that a fit estimated, which are in each sweep's record."""
    if loss is None or None not in loss.settings().values():
        return loss
    return type(loss)(**{name: record[name] for name in loss.settings()})
