"""Tucker from a single read: random linear sketches of the factors' ranges and of the core.

The scheme is that of Sun, Guo, Luo, Tropp and Udell (2020), with Kronecker-structured sketches.
Each mode's sketch then holds a core sketch too, in which that mode is not yet reduced.
"""

import math
from typing import Any

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.kernels.forms import Tucker
from dtensor.kernels.products import Array, energy, expand, project, unfold
from dtensor.kernels.subspaces import leading, random_basis
from dtensor.solvers.driver import Solver, State
from dtensor.solvers.outline import Outline, blanks, held, projection
from dtensor.solvers.tucker.schedule import view_bytes
from dtensor.solvers.tucker.truncation import Ranks, best_rotations, compressed, corner, rotate

_HELD_OUT = 6  # columns per mode that only score the model


class OnePass(Solver):
    id = "one-pass-1"
    direct = True

    def __init__(self, tensor: BlockedTensor, ranks: Ranks, seed: int) -> None:
        super().__init__(tensor, seed)
        self.ranks, self.modes = ranks, compressed(ranks)

    def outline(self) -> Outline:
        shape, widths = self.tensor.shape, [w and h and w + h for w, h in zip(*self.widths())]
        asked = projection(blanks(shape, widths), [(mode,) for mode in self.modes])
        return Outline([asked], held(shape, widths, 3, 0) + held(shape, self.ranks, 4, 4))

    def sweep(self, state: State | None, number: int) -> State:
        tensor, ranks, modes, rng = self.tensor, self.ranks, self.modes, self.rng()
        widths, unseen = self.widths()
        shape = tensor.shape
        maps: list[Any] = [w and random_basis(n, w, rng) for w, n in zip(widths, shape)]
        tests: list[Any] = [h and random_basis(n, h, rng) for h, n in zip(unseen, shape)]
        both = [None if m is None else np.hstack([m, t]) for m, t in zip(maps, tests)]
        views = dict(zip(modes, tensor.views(both, [(mode,) for mode in modes])))

        def part(mode: int, held_out: bool = False) -> Array:
            cuts = [slice(w, None) if held_out else slice(w) for w in widths]
            cuts[mode] = slice(None)
            return views[mode][tuple(cuts)].astype(np.float64)

        factors: list[Any] = [None] * tensor.ndim
        for mode in modes:
            # Spare columns let the final truncation choose for all modes together.
            width = max(ranks[mode] or 0, (widths[mode] or 0) // 4)
            factors[mode] = leading(unfold(part(mode), mode), width)
        # Undoing a sketch magnifies the residual, so the mode that would most is left whole.
        whole = max(modes, key=lambda m: (ranks[m] or 0) * (1 / (widths[m] or 1) - 1 / shape[m]))
        inverses = [None if f is None else np.linalg.pinv(m.T @ f).T for m, f in zip(maps, factors)]
        inverses[whole] = factors[whole]
        wide = Tucker(project(part(whole), inverses), factors)
        rotations = best_rotations(wide.core, ranks, 1e-6 * energy(wide.core))
        model = corner(rotate(wide, rotations), ranks)

        seen = [None if f is None else t.T @ f for t, f in zip(tests, model.factors)]
        seen[whole] = model.factors[whole]
        share = math.prod((unseen[m] or 1) / shape[m] for m in modes if m != whole)
        distance = energy(part(whole, held_out=True) - expand(model.core, seen)) / share
        error = math.sqrt(distance / tensor.energy) if tensor.energy else 0.0
        return State(model, error, exact=False)

    def widths(self) -> tuple[Ranks, Ranks]:
        """The widest sketches that fit, since no second pass can mend them, and the held-out."""
        tensor, modes = self.tensor, self.modes
        for oversampling, held_out in ((6, _HELD_OUT), (4, _HELD_OUT), (3, 3), (2, 2), (1.5, 2)):
            pairs = list(zip(self.ranks, tensor.shape))
            widths = [r and min(math.ceil(oversampling * (r + oversampling)), n) for r, n in pairs]
            unseen = [r and min(held_out, n) for r, n in pairs]
            both = [w and h and w + h for w, h in zip(widths, unseen)]
            needed = sum(view_bytes(tensor, both, tuple(set(modes) - {m})) for m in modes)
            if needed <= tensor.budget.room / 2:
                break
        tensor.budget.require(needed, "the one-pass sketches", 'use method="auto"')
        return widths, unseen
