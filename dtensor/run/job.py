"""The set-up that every call which reads data shares."""

import math
import time
from collections.abc import Sequence
from typing import Any

from dtensor import options
from dtensor.blocked import Meter, as_blocked
from dtensor.formats.factored import Factored
from dtensor.formats.labels import Labels, labels_of
from dtensor.formats.matching import aligned
from dtensor.io import opened


class Job:
    """One call's data, opened and put under its limits. Nothing is read yet."""

    def __init__(
        self, x: Any, name: str = "dtensor", memory: Any = None, max_passes: float | None = None
    ) -> None:
        self.began = time.perf_counter()
        x = opened(x)
        self.tensor = as_blocked(x, options.memory_bytes(memory), Meter(max_passes or math.inf))
        self.tensor.name = name
        self.labels = labels_of(x)
        self.dims = self.labels.dims if self.labels else None
        self.tensor.time = _time(self.labels)

    @staticmethod
    def against(model: Factored, x: Any) -> "Job":
        """For data that must match a model. Without labels of its own, it takes the model's."""
        job = Job(aligned(x, model.labels))
        model._check_shape(job.tensor.shape)
        job.labels = job.labels or model.labels
        return job

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.began

    def modes(self, value: options.Modes, name: str) -> tuple[int, ...]:
        return options.modes(value, name, self.tensor.ndim, self.dims)

    def require_slices(self, sizes: Sequence[int], mode: int, what: str) -> None:
        """Refuse data that lacks these sizes in any mode but `mode`."""
        shape = self.tensor.shape
        if len(shape) != len(sizes) or any(n != shape[m] for m, n in enumerate(sizes) if m != mode):
            needed = ", ".join("any" if m == mode else str(n) for m, n in enumerate(sizes))
            raise ValueError(f"{what} has shape {shape}, but it needs ({needed}).")


def _time(labels: Labels | None) -> int | None:
    """The mode that is named time, or has dates, if there is just one."""
    if labels is None:
        return None
    dated = {
        c.dims[0] for c in labels.coords.values() if len(c.dims) == 1 and c.values.dtype.kind == "M"
    }
    modes = [m for m, dim in enumerate(labels.dims) if dim in dated or str(dim).lower() == "time"]
    return modes[0] if len(modes) == 1 else None
