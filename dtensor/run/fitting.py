"""What a call of `tucker`, `cp` or `plan` asks for, and whether its method can do that."""

from dataclasses import is_dataclass, replace
from typing import Any

from dtensor import options
from dtensor.blocked import BlockedTensor
from dtensor.formats.weights import Weighting, weighting
from dtensor.kernels.reading import GapFound
from dtensor.run.job import Job
from dtensor.solvers import methods
from dtensor.solvers.decisions import noting

_SINGLE_TOL = 1e-6  # float32 products cannot show a smaller change


class Fit(Job):
    """A job with a method and its controls. `kind` is "tucker" or "cp"."""

    def __init__(self, x: Any, kind: str, method: Any, controls: options.Controls) -> None:
        self.kind, self.method, self.controls = kind, methods.find(kind, method), controls
        self.seed = options.seed(controls.seed)
        super().__init__(x, kind, controls.memory, controls.max_passes)
        self.center = self.modes(controls.center, "center")
        self.scale = self.modes(controls.scale, "scale")
        self._needs: set[str] = set()
        self.weighting = Weighting()
        if controls.weight is not None:
            self.weighting = weighting(controls.weight, self.tensor, self.labels)

    def require(self, tensor: BlockedTensor | None = None, **needs: Any) -> None:
        """Refuse the options, and what is known of the data, that the method does not support."""
        tensor = tensor or self.tensor
        needs |= {"weights that are not a product along modes": tensor.is_weighted}
        needs |= {"sparse input": tensor.is_sparse, "gaps": tensor.has_gaps, "scale": self.scale}
        self._needs |= {name for name, value in needs.items() if value}
        if reason := methods.refusal(self.kind, self.method, self._needs):
            raise ValueError(reason)

    def takes_gaps(self) -> bool:
        return not methods.refusal(self.kind, self.method, self._needs | {"gaps"})

    def require_gaps(self, gap: GapFound) -> None:
        """Refuse a gap that a read has met, unless the method supports gaps."""
        if reason := methods.refusal(self.kind, self.method, self._needs | {"gaps"}):
            raise ValueError(f"{gap} {reason}") from None

    def require_memory(self, problem: Any, tensor: BlockedTensor) -> None:
        """Refuse a fit that would exceed `memory`, by the estimate that `plan` gives."""
        if tensor.budget.strict:
            with noting(None):
                outline = self.method.solver(tensor, problem).outline()
            tensor.budget.require_total(outline.peak(tensor))

    def choose_precision(self, tensor: BlockedTensor) -> None:
        if not 0 < (self.controls.tol or 0) < _SINGLE_TOL:
            tensor.allow_single()

    def settings(self, problem: Any) -> dict[str, Any]:
        """What a checkpoint must agree with. A rerun may raise `max_sweeps` and `max_passes`."""
        return {
            "tol": self.controls.tol,
            "nonnegative": problem.nonnegative,
            "memory": options.memory_bytes(self.controls.memory),
            "model": self.kind,
            "method": self.method.name,
            "center": self.center,
            "scale": self.scale,
            "weight": self.weighting.identity(),
            "problem": replace(problem, seed=None) if self.controls.seed is None else problem,
            "settings": self.method if is_dataclass(self.method) else None,
        }
