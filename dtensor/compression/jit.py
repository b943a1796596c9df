"""Numba without fast mathematics, for whatever a decoder must round exactly as its encoder did.

Whatever calls such a function needs it too, since Numba passes a caller's flags on.
"""

from functools import partial

from dtensor.kernels.compiled import jit

exact = partial(jit, exact=True)
