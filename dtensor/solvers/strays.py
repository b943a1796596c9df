"""A few stray gaps, which a solver for complete data fills as it goes."""

import math
from dataclasses import replace

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.kernels.forms import Tucker
from dtensor.kernels.products import Array, energy, inner_along
from dtensor.kernels.sparse import Entries
from dtensor.solvers.driver import State, close_enough
from dtensor.solvers.tucker.truncation import compressed, stronger, widths_of

_MARGIN = 4  # over the squared errors of the fills; a stronger component is not made of them


def proposed(tensor: BlockedTensor, old: State | None, new: State, tol: float) -> State:
    """`new`, which carries better fills, and does not stop while those would change the model."""
    if (strays := tensor.strays) is None:
        return new
    distance = new.error**2 * tensor.energy
    fills = _trusted(strays, new.form, distance, tensor)
    gain = _gain(strays._replace(data=fills - strays.data), new.form)
    # A pass updates only some modes, so the others still answer to the fills before.
    pending = gain + (old.carry.get("fills_gain", 0.0) if old else 0.0)
    if (change := new.change) is not None:
        variation = tensor.energy - float(new.form.core.flat[0]) ** 2
        change = max(change, pending / (2 * distance + 1e-300))
        change = min(change, tol * close_enough(distance, variation))
    return replace(new, change=change, carry={**new.carry, "fills": fills, "fills_gain": gain})


def refilled(tensor: BlockedTensor, state: State) -> State:
    """Puts in the fills that a state has `proposed`. Gives its error for those."""
    if (before := tensor.strays) is None or "fills" not in state.carry:
        return state
    if not tensor.meter.allows(1):  # the state is the last, and must keep to its own fills
        return state
    fitted, distance = before.evaluate(state.form), state.error**2 * tensor.energy
    tensor.fill_strays(fills := state.carry["fills"])
    distance += energy(fills - fitted) - energy(before.data - fitted)
    return replace(state, error=math.sqrt(max(distance, 0) / (tensor.energy or 1)))


def _trusted(strays: Entries, model: Tucker, distance: float, tensor: BlockedTensor) -> Array:
    """The model's values, from the components that are far stronger than the fills' errors.

    One that fitted those errors would keep them for ever. Each set of components shows better
    how large they are, and so admits more.
    """
    share = len(strays.data) / tensor.size
    doubt, ranks = share * tensor.energy, None
    while True:
        base = stronger(model, _MARGIN * doubt)
        values = strays.evaluate(base)
        if ranks == (ranks := widths_of(base.factors)):
            return values
        missed = max(energy(model.core) - energy(base.core), 0) + distance
        doubt = min(doubt, energy(values - strays.data) + share * missed)


def _gain(changes: Entries, model: Tucker) -> float:
    """How far an orthonormal model's factors would follow these changes, as a squared norm."""
    total = 0.0
    for mode in compressed(widths_of(model.factors)):
        pull = np.zeros((changes.shape[mode], model.rank(mode)))
        for piece, design in changes.designs(model, mode):
            np.add.at(pull, changes.coords[mode][piece], changes.data[piece, None] * design)
        curvature = inner_along(model.core, model.core, mode).diagonal()
        total += float(np.sum(np.square(pull).sum(axis=0) / (curvature + 1e-300)))
    return total


def observed(tensor: BlockedTensor, state: State) -> tuple[State, float | None]:
    """The state without the stray gaps' part in its error, and the observed squared norm."""
    if (strays := tensor.strays) is None:
        return state, tensor.known_energy
    theirs = energy(strays.data - strays.evaluate(state.form))
    squares = max(tensor.energy - energy(strays.data), 0)
    distance = max(state.error**2 * tensor.energy - theirs, 0)
    objective = state.objective and state.objective - theirs
    return replace(state, error=math.sqrt(distance / (squares or 1)), objective=objective), squares
