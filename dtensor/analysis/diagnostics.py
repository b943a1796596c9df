"""Judging models against each other and against data."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dtensor import options
from dtensor.analysis import weighted
from dtensor.blocked import BlockedTensor
from dtensor.blocked.holdout import Holdout, held_in
from dtensor.blocked.questions import Output
from dtensor.blocked.totals import Tile, survey
from dtensor.formats import misfit, peers
from dtensor.formats.canonical import unit_columns
from dtensor.formats.factored import Factored, as_kruskal
from dtensor.formats.matching import labels_of_model, matched_model
from dtensor.formats.units import times_rows
from dtensor.kernels import cells, matching
from dtensor.kernels.dense import DenseBlock
from dtensor.kernels.forms import Kruskal, Tucker, in_double
from dtensor.kernels.products import Array, Box, energy
from dtensor.kernels.reading import Reading
from dtensor.kernels.sparse import Entries, SparseBlock
from dtensor.options import Modes

_LARGEST_CORE = 2**20  # entries; each tile returns one


def factor_match_score(
    first: Any,
    second: Any,
    *,
    weights: bool = True,
    skip: Modes = None,
    return_matching: bool = False,
) -> Any:
    """How alike two CP models are, from 0 to 1, whatever their components' order, scale and signs.

    With unit columns, components r and s score

        (1 - |w_r - v_s| / max(w_r, v_s)) · ∏_n |a_nr · b_ns|,

    and the result is the mean score of the one-to-one matching that makes it largest. If the
    ranks differ, the mean is over the smaller.

    Parameters
    ----------
    first, second : CPModel, (weights, factors), or a TensorLy or pyttb model
        If both have labels, their modes and rows are matched by them.
    weights : bool
        Whether to include the first term, which compares the components' sizes.
    skip : modes, optional
        Numbers or names of modes to leave out of the product, such as that of the samples. They
        may differ in size and labels. Their sizes still count in the weights.
    return_matching : bool
        Whether to return also the matched components, as two arrays of indices.

    Examples
    --------
    >>> a = ([2.0, 1.0], [np.eye(2), np.eye(2)])
    >>> b = ([1.0, 1.0], [np.eye(2)[:, ::-1], -np.eye(2)[:, ::-1]])
    >>> factor_match_score(a, b), factor_match_score(a, b, weights=False)
    (0.75, 1.0)
    """
    if any(isinstance(getattr(model, "form", None), Tucker) for model in (first, second)):
        raise TypeError("The match score compares CP models; Tucker factors are not unique.")
    labels, a = labels_of_model(first), _standard(first)
    named = labels or labels_of_model(second)
    skipped = options.modes(skip, "skip", len(a.shape), named.dims if named else None)
    if len(skipped) == len(a.shape):
        raise ValueError("skip covers every mode, which leaves nothing to compare.")
    for mode in skipped:
        labels = labels and labels.without(mode)
    b = _standard(matched_model(second, labels, whole=True))
    sizes = [[n for mode, n in enumerate(m.shape) if mode not in skipped] for m in (a, b)]
    if sizes[0] != sizes[1] or len(a.shape) != len(b.shape):
        raise ValueError(f"The models have different shapes: {a.shape} and {b.shape}.")
    a, b = leaving_out(a, skipped), leaving_out(b, skipped)
    scores = matching.scores(a, b, weights)
    pairs = matching.best_pairs(scores)
    score = min(float(scores[pairs].mean()), 1.0)
    return (score, pairs) if return_matching else score


def leaving_out(model: Kruskal, modes: Sequence[int]) -> Kruskal:
    return Kruskal(model.weights, [f for m, f in enumerate(model.factors) if m not in modes])


def _standard(model: Any) -> Kruskal:
    """With unit columns and weights of no sign, in the order given."""
    weights, factors = in_double(as_kruskal(*peers.as_pair(getattr(model, "form", model))))
    columns, norms = zip(*map(unit_columns, factors))
    return Kruskal(np.abs(weights) * np.prod(norms, axis=0), [c.T for c in columns])


def score(model: Factored, x: Any, weight: Any = None) -> float:
    """The relative error, whatever the model's loss."""
    job, weights = weighted.against(model, x, weight)
    model, tensor = weighted.weighed(model, job.tensor, weights)
    if model.preprocessing is None and not model.unobserved and model._link() is None:
        return tensor.measure(model.form)
    return misfit.error_and_norm(model, tensor)[0]


def slice_errors(
    model: Factored, x: Any, modes: Sequence[int], relative: bool, weight: Any
) -> list[Any]:
    """See `Model.slice_errors`."""
    job, weights = weighted.against(model, x, weight)
    model, tensor = weighted.weighed(model, job.tensor, weights)
    distances, energies, unit = misfit.squared_errors(model, tensor, [(m,) for m in modes])
    unit /= math.sqrt(weights.peak)
    errors = (
        (misfit.relative(distance, size) if relative else np.sqrt(distance) / unit).ravel()
        for distance, size in zip(distances, energies)
    )
    return list(map(job.labels.label_rows, errors, modes) if job.labels else errors)


def core_consistency(model: Factored, x: Any, weight: Any) -> float:
    """See `CPModel.core_consistency`."""
    if model._link() is not None:
        raise ValueError("Core consistency needs a model whose factors multiply out to the data.")
    job, weights = weighted.against(model, x, weight)
    tensor, roots = weighted.as_fitted(model, job.tensor, weights)
    if model.rank ** (order := len(_varying(model.shape))) > _LARGEST_CORE:
        raise ValueError(f"The core would have {model.rank}^{order} entries: too many.")
    form: Any = times_rows(in_double(model.form), roots)
    modes, peak = _varying(tensor.shape), float(np.abs(form.weights).max()) or 1.0

    def consistency() -> float:
        if tensor.has_gaps:  # the model fills them, which takes its residual
            return float(judge(tensor, [form]).consistency[0])
        core = tensor.project(_inverses(_loaded(form, peak, modes), modes, model.rank))
        return _consistency(core / (tensor.scale * peak), model.rank, order)

    return tensor.attempt(consistency)


def _inverses(factors: Sequence[Array], modes: Sequence[int], rank: int) -> list[Array]:
    pairs = enumerate(factors)
    return [np.linalg.pinv(f).T[:, :rank] if m in modes else np.ones((1, 1)) for m, f in pairs]


def _consistency(core: Array, rank: int, order: int) -> float:
    core = core.reshape((rank,) * order)
    core[np.diag_indices(rank, order)] -= 1
    return 100 * (1 - energy(core) / rank)


def _varying(shape: Sequence[int]) -> list[int]:
    """The modes of the core. One of length 1 only scales the components."""
    return [mode for mode, size in enumerate(shape) if size > 1] or [0]


def _loaded(model: Kruskal, peak: float, modes: Sequence[int]) -> list[Array]:
    """The factors, with the weights and all other modes multiplied into the first of `modes`."""
    others = (f[0] for mode, f in enumerate(model.factors) if mode not in modes)
    factors = [f if m in modes else np.ones_like(f) for m, f in enumerate(model.factors)]
    factors[modes[0]] = factors[modes[0]] * math.prod(others, start=model.weights / peak)
    return factors


class Verdict(NamedTuple):
    """One entry per model."""

    error: Array
    consistency: Array
    held_out_error: Array
    doubt: Array
    """For each pair, the standard error of the difference in squared held-out error."""


def judge(tensor: BlockedTensor, models: Sequence[Kruskal], held: Holdout | None = None) -> Verdict:
    """Everything that is asked of several CP models, from one pass."""
    modes, count = _varying(tensor.shape), len(models)
    order = len(modes)
    # The weights are taken relative to the largest so that no unit overflows.
    peaks = [float(np.abs(m.weights).max()) or 1.0 for m in models]
    loaded = [_loaded(m, p, modes) for m, p in zip(models, peaks)]
    ranks = [len(m.weights) if len(m.weights) ** order <= _LARGEST_CORE else 1 for m in models]
    inverses = [_inverses(factors, modes, rank) for factors, rank in zip(loaded, ranks)]

    def cut(box: Box) -> tuple[Any, ...]:
        parts = [[f[rows] for f, rows in zip(fs, box)] for fs in inverses]
        return [m.cut(box) for m in models], parts, held and held.cut(box)

    shapes = [(3,), (3, count), (count, count), *(tuple(p.shape[1] for p in ps) for ps in inverses)]
    outputs = [Output(shape, (None,) * len(shape)) for shape in shapes]
    (sizes, sums, variances, *cores), unit = survey(tensor, _evidence, outputs, cut)
    zeros = tensor.is_sparse and not tensor.has_gaps
    if zeros:  # the absent entries add the rest of each model's own squares
        rest = np.maximum([m.times(unit).energy() for m in models] - sums[2], 0)
        sums[:2] += np.outer([1, held.share if held else 0], rest)

    consistency = np.full(count, math.nan)
    for i, (model, core, rank) in enumerate(zip(models, cores, ranks)):
        if rank == len(model.weights):
            core = core / (unit * peaks[i])
            if not zeros:  # the pass projected the residual
                own = [p.T @ f for p, f in zip(inverses[i], loaded[i])]
                core += Kruskal(np.ones(rank), own).dense()
            consistency[i] = _consistency(core, rank, order)

    total, held_total, held_count = sizes
    return Verdict(
        misfit.relative(sums[0], total),
        consistency,
        misfit.relative(sums[1], held_total) if held_count else np.full(count, math.nan),
        np.sqrt(variances) / (held_total or 1),
    )


def _evidence(
    tile: Tile, models: Sequence[Kruskal], inverses: Sequence[Sequence[Array]], held: Any
) -> list[Array]:
    block, reading = tile.block, Reading(np.dtype(np.float64))
    places = held_in(block, held)
    sums, misses, cores = [], [], []
    kernels: DenseBlock | SparseBlock
    roots = None if tile.kernels.weights is None else np.sqrt(tile.kernels.weights)
    for model, inverse in zip(models, inverses):
        model = model.times(tile.unit)
        fitted = cells.evaluate(model, block)
        size = energy(fitted) if isinstance(block, Entries) else 0.0
        residual = np.subtract(tile.values, fitted, out=fitted)
        if isinstance(block, Entries):
            data = tile.weighted(residual) if block.absent_missing else tile.values
            kernels = SparseBlock(block._replace(data=data), reading)
        else:
            kernels = DenseBlock(tile.weighted(tile.masked(residual)), reading)
        residual = residual if roots is None else residual * roots
        misses.append(residual[places])
        sums.append([energy(residual), energy(misses[-1]), size])
        cores += kernels.project(inverse, [()], [None])
    # Noise enters the difference of two losses through its product with that of the predictions.
    variances = [[4 * energy((a - b) * b) for b in misses] for a in misses]
    values = tile.values if roots is None else tile.values * roots
    sizes = [energy(values), energy(values[places]), tile.seen[places].sum()]
    return [np.array(sizes), np.array(sums).T, np.array(variances), *cores]
