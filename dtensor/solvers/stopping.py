"""How much of its error a default fit has left to gain, which its `tol` is compared with."""

import math

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.solvers.copies import Copy

_UNSEEN = 1e-3  # of the error; white noise that turns a basis by this little moves no component
_TURNED = 2e-3  # the mean squared angle that components may have left to turn, at the usual `tol`


def beyond_copy(
    tensor: BlockedTensor, copy: Copy, distance: float, parameters: int, usual: float
) -> float:
    """At most what the data could add to a model of the copy. `usual` is the default `tol`.

    No model beats the Tucker model of its ranks, and that fits more of the noise besides.
    """
    core = copy.tucker.form.core
    if copy.tucker.change or not copy.is_clear():
        return math.inf
    if distance <= 1e-26 * tensor.energy:
        return 0.0
    if (mask := copy.target.mask) is not None:  # only one mode's basis can be mended
        (weakest, spare), places = copy.margins(), np.count_nonzero(mask)
        blur = 1 + 3 * tensor.size / mask.size * spare / weakest if weakest else math.inf
        return usual * max(blur * core.size / mask.size / places / 2 / _UNSEEN, 0.1)
    theirs = core.size + sum(r * (n - r) for r, n in zip(core.shape, tensor.shape))
    freedom, left = max(theirs - parameters, 0), tensor.size - theirs
    least = copy.tucker.error**2 * tensor.energy
    least *= 1 + 1.2 * freedom / left if left > 10 * freedom else 1
    return max((1 - least / distance) / 2, usual / 10)


def after_step(moved: list[float], lasts: list[float], usual: float, filled: bool) -> float:
    """From the gain and the turn of a step, and of the one before.

    Sweeps converge linearly, so those to come are a multiple of the last. If the step was on a
    `filled` copy, what still turns and gains nothing lies in the gaps.
    """
    gain, angle = (
        now / (1 - min(now / last if last else 0.5, 0.9)) for now, last in zip(moved, lasts)
    )
    change = max(gain, angle**2 / _TURNED * usual)
    return min(change, 3000 * gain) if filled else change
