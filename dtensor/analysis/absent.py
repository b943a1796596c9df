"""What stands for a user's own loss in a loaded model, since code is never saved."""

from typing import NoReturn

from dtensor.kernels.products import Array
from dtensor.objectives.losses import Loss


class AbsentLoss(Loss):
    def __init__(self, called: str, has_link: bool) -> None:
        self.called, self.has_link = called, has_link

    def refuse(self) -> NoReturn:
        raise ValueError(
            f"The model was fitted with your own loss, {self.called}, of which only the name is "
            f"saved. Load it with dt.load(path, loss={self.called}(...))."
        )

    def value(self, data: Array, model: Array) -> Array:
        self.refuse()

    def gradient(self, data: Array, model: Array) -> Array:
        self.refuse()

    def mean(self, model: Array) -> Array:
        return self.refuse() if self.has_link else model


def required(loss: Loss) -> Loss:
    """For a call that needs the loss itself, before it reads."""
    return loss.refuse() if isinstance(loss, AbsentLoss) else loss
