"""Choosing each mode's basis by what it would cost.

All modes start with the joint wavelet. The one that gains most from a basis of its own gets it,
and the rest are judged again, until none gains.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from dtensor.compression import bases, spare, wavelet
from dtensor.compression.bases import LONGEST, MOST_RANK, Basis, Kind
from dtensor.compression.spectrum import Spectrum, bits
from dtensor.kernels.products import Array, around

LARGE = 2**19  # entries, from which time matters more than the last bytes
_JUDGED = 2**15  # entries, in the fibres that bases are compared on
_LEARNT_FROM = 2**19  # and in those that a factor is learnt from
_FACTOR_BITS = 250  # of a learnt factor's header
_PRECISION = 0.25  # of a learnt column, over its share of the core in steps


class _Offer(NamedTuple):
    cost: float
    factor_cost: float
    make: Callable[[], Basis]


def choose(x: Array, step_of: Callable[[Spectrum], float]) -> tuple[list[Basis], Array, float]:
    """The bases, the core, and the step that `step_of` says it would be quantised with."""
    chosen = [Basis(size, Kind.JOINT) for size in x.shape]
    joint = [mode for mode, size in enumerate(x.shape) if size > 1]
    core = wavelet.split(x, joint)
    spectrum, hopeful = Spectrum(core), list(joint)
    while hopeful:
        step = step_of(spectrum)
        cost, best = spectrum.cost(step), None
        for offer, mode, rest in spare.each(partial(_judged, x, joint, step), hopeful):
            if offer.cost > cost * (0.97 if x.size > LARGE else 1.1):  # it is not judged again
                hopeful.remove(mode)
            elif best is None or offer.cost < best[0].cost:
                best = offer, mode, rest
        if best is None:
            break
        offer, mode, rest = best
        basis = offer.make()
        trial = bases.analyse_mode(rest, basis, mode)
        if (found := Spectrum(trial)).cost(step) + offer.factor_cost >= cost:
            break
        chosen[mode], core, spectrum = basis, trial, found
        joint.remove(mode)
        hopeful.remove(mode)
        if hopeful:
            x = bases.analyse_mode(x, basis, mode)
    return chosen, core, step_of(spectrum)


def _judged(x: Array, joint: list[int], step: float, mode: int) -> tuple[_Offer, int, Array]:
    rest = wavelet.split(x, [m for m in joint if m != mode])
    return _best_offer(rest, mode, step), mode, rest


def _best_offer(x: Array, mode: int, step: float) -> _Offer:
    size, folded = x.shape[mode], around(x, mode)
    energies = _energies(folded).ravel().astype(float) / step**2
    fibres, weights = _sample(folded, energies, max(_JUDGED // size, 32 if size <= LONGEST else 2))
    fibres = (fibres / step).astype(np.float32)

    def cost(coefficients: Array) -> float:
        return float(weights @ bits(np.square(coefficients)).sum(axis=1))

    kinds = [kind for kind in Kind if kind != Kind.JOINT]
    kinds = [kind for kind in kinds if size <= LONGEST or kind <= Kind.IDENTITY]
    kinds = [kind for kind in kinds if size >= 8 or kind in (Kind.IDENTITY, Kind.COSINE)]
    costs = {kind: cost(_coefficients(fibres, kind)) for kind in kinds}
    kind = min(costs, key=costs.__getitem__)
    best = _Offer(costs[kind], 0, lambda: Basis(size, kind))
    if size > LONGEST or len(energies) < 2:
        return best

    columns = _principal(folded, energies, step)[:, :MOST_RANK]
    scores = fibres @ columns.astype(np.float32)
    precisions = _PRECISION * np.sqrt(weights @ np.square(scores, dtype=float))
    # A column costs about what a fibre does, and one that is all zeros is no direction.
    most = min(int(np.sum(precisions > 2)), MOST_RANK, size - 1)
    prices = {
        k: np.cumsum(_column_bits(_coefficients((columns * precisions).T[:most], k)))
        for k in dict.fromkeys([kind, Kind.COSINE, Kind.WAVELET])
    }
    heads = np.cumsum(weights @ bits(np.square(scores)))
    rank, failures = 0, 0
    while rank < most and failures < 3:
        rank = min(max(rank + 1, rank * 3 // 2 + rank // 8), most)
        rest = fibres - scores[:, :rank] @ columns[:, :rank].T.astype(np.float32)
        # The rest lies in fewer dimensions than it has entries here.
        share = 1 - rank / size
        rest /= np.float32(np.sqrt(share))
        failures += 1
        cheapest = min(prices, key=lambda k: prices[k][rank - 1])
        for base in {kind, cheapest}:
            price = prices[base][rank - 1] + _FACTOR_BITS
            total = heads[rank - 1] + share * cost(_coefficients(rest, base)) + price
            if total < best.cost:
                arguments = base, columns[:, :rank], precisions[:rank]
                best, failures = _Offer(total, price, partial(bases.learnt, *arguments)), 0
    return best


def _coefficients(rows: Array, kind: Kind) -> Array:
    return bases.analyse_mode(rows, Basis(rows.shape[1], kind), 1) if len(rows) else rows


def _column_bits(scaled: Array) -> Array:
    size = scaled.shape[1]
    remaining = 1 - np.arange(len(scaled)) / size
    return remaining * bits(3 * np.square(scaled) / remaining[:, None]).sum(axis=1)


def _principal(folded: Array, energies: Array, step: float) -> Array:
    """Orthonormal columns that suit most fibres, the most useful first."""
    size = folded.shape[1]
    fibres, weights = _sample(folded, energies, _LEARNT_FROM // size)
    fibres *= (np.sqrt(weights) / step).astype(fibres.dtype)[:, None]
    return np.linalg.eigh((fibres.T @ fibres).astype(float))[1][:, ::-1]


def _sample(folded: Array, energies: Array, count: int) -> tuple[Array, Array]:
    """About `count` fibres, mostly costly ones, and how many each stands for."""
    scaled = (energies / folded.shape[1]).astype(np.float32)
    chances = np.log1p(4 * scaled).astype(np.float64) + 1e-12
    chances *= count / chances.sum()
    for _ in range(2):
        sure = chances >= 1
        chances[~sure] *= (count - sure.sum()) / max(chances[~sure].sum(), 1e-300)
        np.minimum(chances, 1, out=chances)
    marks = np.floor(np.cumsum(chances) + 0.5)
    picked = np.flatnonzero(np.diff(marks, prepend=0))
    before, after = np.divmod(picked, folded.shape[2])
    return folded[before, :, after], 1 / chances[picked]


def _energies(folded: Array) -> Array:
    if folded.shape[2] == 1:
        return np.einsum("ij,ij->i", folded[..., 0], folded[..., 0])
    return np.einsum("ijk,ijk->ik", folded, folded)
