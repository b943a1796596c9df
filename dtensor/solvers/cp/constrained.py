"""The default CP where some components are known in part."""

from typing import Any

import numpy as np

from dtensor.kernels.forms import Kruskal
from dtensor.kernels.matching import best_pairs
from dtensor.objectives.pinned import Pinned
from dtensor.solvers.cp.default import DefaultCp


class ConstrainedCp(DefaultCp):
    def _signed(self, model: Kruskal) -> Kruskal:
        """A start that was found without the known columns is first put in their order."""
        pins = {m: c for m, c in self.penalties.constraints.items() if isinstance(c, Pinned)}
        if not pins:
            return super()._signed(model)
        cosines = sum(np.abs(pin.known @ model.factors[mode]) for mode, pin in pins.items())
        order = best_pairs(np.asarray(cosines))[1]
        model = super()._signed(Kruskal(model.weights[order], [f[:, order] for f in model.factors]))
        factors = list(model.factors)
        spare = min(range(len(factors)), key=lambda mode: mode in self.penalties.constraints)
        for mode, pin in pins.items():
            signs = np.where(np.vecdot(pin.known, factors[mode].T) < 0, -1, 1)
            factors[mode] = factors[mode] * signs
            if spare not in self.penalties.constraints:
                factors[spare] = factors[spare] * signs
        return Kruskal(model.weights, factors)

    def _exchanges(self, *arguments: Any) -> list[Kruskal]:  # type: ignore[override]
        return [] if self.penalties.ordered else super()._exchanges(*arguments)
