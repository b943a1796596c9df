"""The six sketches, as equations for the one ALS.

With M the Khatri-Rao product of the other factors, and a random S for which E[S Sᵀ] = I, each
gives MᵀS SᵀM and X(n) S SᵀM. None forms M. Given a model, each sketches the tensor's misfit.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce

import numpy as np

from dtensor.blocked import BlockedTensor, sketching
from dtensor.kernels.forms import Kruskal
from dtensor.kernels.products import Array
from dtensor.kernels.rows import pseudo_inverse
from dtensor.kernels.sketches import terms
from dtensor.solvers.completion import longest_step
from dtensor.solvers.cp.als import exact_equations
from dtensor.solvers.cp.rates import Size, sketch_size
from dtensor.solvers.target import Target

Generator = np.random.Generator
Sketch = Callable[..., tuple[Array, Array]]
"""Of a tensor, the factors, a mode, a `Size`, a generator, and perhaps a model."""

_PAGE = 2**12  # rows of a Gaussian matrix that exist at once


def sketched_equations(
    tensor: BlockedTensor, sketch: str, rate: float, rng: Generator, factors: list[Array]
) -> Iterator[tuple[int, Array, Array]]:
    """Each mode's equations, under a sketch of its own."""
    for mode in range(tensor.ndim):
        size = sketch_size(tensor, mode, factors[0].shape[1], rate)
        if size.whole:
            yield from exact_equations(Target.of(tensor), factors, [mode])
        else:
            yield mode, *SKETCHES[sketch](tensor, factors, mode, size, rng)


def completed_equations(
    tensor: BlockedTensor,
    sketch: str,
    rate: float,
    rng: Generator,
    model: Kruskal,
    mode: int,
    factors: list[Array],
) -> Iterator[tuple[int, Array, Array]]:
    """One mode's equations for a tensor with gaps: those of its completion by the model.

    A sample has too few entries in a rarely seen row for that row to have equations of its own.
    """
    size = sketch_size(tensor, mode, len(model.weights), rate)
    if size.whole:
        yield from exact_equations(Target.of(tensor), factors, [mode])
        return
    gram, rest = SKETCHES[sketch](tensor, factors, mode, size, rng, model)
    yield mode, gram, (factors[mode] * model.weights) @ gram + longest_step(tensor) * rest


def _others(items: Sequence[Array], mode: int) -> list[Array]:
    return [item for m, item in enumerate(items) if m != mode]


def uniform(factor: Array) -> Array:
    return np.full(len(factor), 1 / len(factor))


def leverage(factor: Array) -> Array:
    """Products of the factors' leverage scores bound those of M (Cheng et al., 2016)."""
    scores = np.vecdot(factor @ pseudo_inverse(factor.T @ factor), factor).clip(0)
    return scores / scores.sum()


def shrunk_leverage(factor: Array) -> Array:
    return (leverage(factor) + 1 / len(factor)) / 2


def _sampled(
    score: Callable[[Array], Array],
    tensor: BlockedTensor,
    factors: Sequence[Array],
    mode: int,
    size: Size,
    rng: Generator,
    model: Kruskal | None = None,
) -> tuple[Array, Array]:
    others = _others(factors, mode)
    edges = _others(sketching.chunk_edges(tensor.source), mode)
    index, weights = sketching.draw(
        edges, [score(f) for f in others], size.pencils, size.fibres, rng
    )
    rows = terms(others, index)
    weighted = rows * weights[:, None]
    return rows.T @ weighted, sketching.sampled_mttkrp(tensor, mode, index, weighted, model)


def _kronecker(
    project: Callable[[Array, int, Generator], Array],
    tensor: BlockedTensor,
    factors: Sequence[Array],
    mode: int,
    size: Size,
    rng: Generator,
    model: Kruskal | None = None,
) -> tuple[Array, Array]:
    """For S = ⊗ S_m, S SᵀM is the Khatri-Rao product of the S_m S_mᵀ A_m, which `project` gives."""
    modes = sorted(set(range(tensor.ndim)) - {mode}, key=lambda m: (tensor.shape[m], m))
    projected, wanted = list(factors), float(size.fibres)
    for done, m in enumerate(modes):
        width = min(math.ceil(wanted ** (1 / (len(modes) - done))), tensor.shape[m])
        wanted /= width
        if width < tensor.shape[m]:
            projected[m] = project(factors[m], width, rng)
    gram = reduce(np.multiply, [factors[m].T @ projected[m] for m in modes])
    data = tensor if model is None else tensor.misfit(model)
    return gram, data.mttkrp(projected, [(mode,)])[0]


def _gaussian(factor: Array, width: int, rng: Generator) -> Array:
    starts, seed = range(0, len(factor), _PAGE), rng.integers(2**63)

    def pages() -> Iterator[Array]:
        again = np.random.default_rng(seed)
        return (again.standard_normal((min(_PAGE, len(factor) - s), width)) for s in starts)

    sketch = sum(page.T @ factor[s : s + _PAGE] for s, page in zip(starts, pages())) / width
    return np.concatenate([page @ sketch for page in pages()])


def _srht(factor: Array, width: int, rng: Generator) -> Array:
    length = 1 << (len(factor) - 1).bit_length()
    signs = rng.choice([-1.0, 1.0], (len(factor), 1))
    mixed = _hadamard(np.pad(signs * factor, ((0, length - len(factor)), (0, 0))))
    kept = rng.permutation(length)[:, None] < width
    return signs * _hadamard(mixed * kept)[: len(factor)] / width


def _hadamard(matrix: Array) -> Array:
    """The Walsh-Hadamard transform of each column, not normalised."""
    half = 1
    while half < len(matrix):
        a, b = matrix.reshape(-1, 2, half * matrix.shape[1]).swapaxes(0, 1)
        matrix = np.stack([a + b, a - b], axis=1).reshape(matrix.shape)
        half *= 2
    return matrix


def _tensor_sketch(
    tensor: BlockedTensor,
    factors: Sequence[Array],
    mode: int,
    size: Size,
    rng: Generator,
    model: Kruskal | None = None,
) -> tuple[Array, Array]:
    """A CountSketch whose buckets add up over modes, so SᵀM is a convolution (Pagh, 2013)."""
    others = _others(factors, mode)
    buckets = [rng.integers(size.fibres, size=len(f)) for f in others]
    signs = [rng.choice([-1.0, 1.0], len(f)) for f in others]
    spectra = []
    for factor, bucket, sign in zip(others, buckets, signs):
        counted = np.zeros((size.fibres, factor.shape[1]))
        np.add.at(counted, bucket, sign[:, None] * factor)
        spectra.append(np.fft.rfft(counted, axis=0))
    sketch = np.fft.irfft(reduce(np.multiply, spectra), size.fibres, axis=0)
    data = tensor if model is None else tensor.misfit(model)
    return sketch.T @ sketch, sketching.hashed_mttkrp(data, mode, buckets, signs, sketch)


SKETCHES: dict[str, Sketch] = {
    "uniform": partial(_sampled, uniform),
    "leverage": partial(_sampled, leverage),
    "shrunk-leverage": partial(_sampled, shrunk_leverage),
    "srht": partial(_kronecker, _srht),
    "gaussian": partial(_kronecker, _gaussian),
    "countsketch": _tensor_sketch,
}
