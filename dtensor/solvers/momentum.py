"""Extrapolation with restarts, for any alternating method (Ang and Gillis, 2019).

Each sweep starts a little beyond the last model, in the direction that it moved. That costs no
read, and shortens the long, straight valleys in which alternating methods crawl.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dtensor.solvers.driver import State

_FIRST_REACH = 0.3


def extrapolated(
    state: State | None, sweep: Callable[[Any], State], start: Any, admit: Callable[[Any], Any]
) -> State:
    """The state after `sweep`, which takes a form and must carry its "objective".

    `admit` maps a form back to those that the method allows.
    """
    if state is None:
        return sweep(start)
    carry, old = state.carry, state.form
    ahead, reach = carry.get("ahead"), carry.get("reach", _FIRST_REACH)
    new = sweep(old if ahead is None else ahead)
    before, after = carry["objective"], new.carry["objective"]
    if ahead is not None and after > before:
        carry = {**carry, "ahead": None, "reach": reach / 1.5}
        return replace(state, change=math.inf, carry=carry)
    pairs = zip((old[0], *old.factors), (new.form[0], *new.form.factors))
    head, *factors = (b if b is None else b + reach * (b - a) for a, b in pairs)
    # Progress comes in spurts, so one slow sweep does not show that it is over.
    fall = abs(1 - math.sqrt(after / before)) if before else 0.0
    change = max(fall, carry.get("fall", 0.0))
    carry = {
        "ahead": admit(type(old)(head, factors)),
        "reach": min(1.15 * reach, 1.0),
        "fall": fall,
    }
    return replace(new, change=change, carry={**new.carry, **carry})
