"""The options that every method shares."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dtensor.options.checks import integer, number
from dtensor.options.types import Location, Modes, Seed


@dataclass(frozen=True)
class Controls:
    """The options that every method shares."""

    center: Modes
    scale: Modes
    tol: float | None
    max_sweeps: int | None
    max_passes: float | None
    seed: Seed
    memory: int | str | None
    progress: bool | None
    callback: Callable[[Any], Any] | None
    checkpoint: Location | None = None
    weight: Any = None

    def __post_init__(self) -> None:
        if self.tol is not None:
            number(self.tol, "tol")
        if self.max_sweeps is not None:
            integer(self.max_sweeps, "max_sweeps")
        if self.max_passes is not None:
            number(self.max_passes, "max_passes", 1)
        if self.callback is not None and not callable(self.callback):
            raise TypeError(f"callback must be a function of the model, not {self.callback!r}.")
        if not isinstance(self.checkpoint, str | os.PathLike | None):
            raise TypeError(f"checkpoint must be a path or a URL, not {self.checkpoint!r}.")
