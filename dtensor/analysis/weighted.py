"""The weights under which a model meets data: its own, or those given with the data."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.formats.factored import Factored
from dtensor.formats.labels import is_labelled, labels_of
from dtensor.formats.matching import in_mode_order, matching_rows
from dtensor.formats.units import hide, rows_of, times_rows
from dtensor.formats.weights import Weighting, absorbed, weighting
from dtensor.io import opened
from dtensor.kernels.products import Array
from dtensor.run.job import Job

_REMEDY = "Pass weight=, or weight=1 to count all entries alike."


def kept_weights(model: Factored) -> tuple[Array, ...]:
    if model.weighting is None:
        raise ValueError(
            f"The model was fitted with a weight for every entry, too many to keep. {_REMEDY}"
        )
    return model.weighting


def against(model: Factored, x: Any, weight: Any, memory: Any = None) -> tuple[Job, Weighting]:
    """For data of the model's shape."""
    x, weight = opened(x), opened(weight)
    check_pairing(model, x, weight)
    job = Job.against(model, x)
    if memory is not None:
        job.tensor = Job(job.tensor.source.array, memory=memory).tensor
    return job, weights_for(model, job, weight)


def weights_for(model: Factored, job: Job, weight: Any) -> Weighting:
    if weight is not None:
        return weighting(weight, job.tensor, job.labels)
    return _as_weighting(kept_weights(model))


def weights_for_new(
    model: Factored, job: Job, weight: Any, mode: int, rows: Mapping[int, Array]
) -> Weighting:
    """For new slices along `mode`, which hold the model's `rows` of other modes."""
    if weight is not None:
        labels = job.labels or (model.labels and model.labels.without(mode))
        return weighting(weight, job.tensor, labels)
    arrays = kept_weights(model)
    if any(1 < a.shape[mode] < a.size for a in arrays):
        raise ValueError(
            "The model's weights differ from one fitted slice to the next, so they say nothing "
            f"of new ones. {_REMEDY}"
        )
    # A new slice counts as much as the heaviest fitted one.
    return _as_weighting([rows_of(a.max(mode, keepdims=True), rows) for a in arrays])


def parts(weights: Weighting) -> list[Any]:
    """Arrays whose product is the weights over their peak. One that may be lazy comes first."""
    return [*([] if weights.rest is None else [weights.rest]), *weights.profiles]


def _as_weighting(arrays: Sequence[Array]) -> Weighting:
    peaks = [float(a.max()) for a in arrays]
    if not all(peaks):
        raise ValueError("The model gives a weight of 0 to all of this data.")
    varying = [a / peak for a, peak in zip(arrays, peaks) if a.size > 1]
    joint = [a for a in varying if a.size > max(a.shape)]
    rest: Any = reduce(np.multiply, joint) if joint else None
    if rest is not None and np.all((rest == 0) | (rest == 1)):
        rest = rest > 0
    profiles: dict[int, Array] = {}
    for array in (a for a in varying if a.size == max(a.shape)):
        mode = int(np.argmax(array.shape))
        profiles[mode] = profiles.get(mode, 1) * array
    return Weighting(math.prod(peaks), tuple(profiles.values()), rest)


def check_pairing(model: Factored, x: Any, weight: Any, by_label: bool = True) -> None:
    """Weights without labels cannot follow data that its labels reorder."""
    if model.labels and is_labelled(x) and not is_labelled(weight) and np.ndim(weight):
        ordered = in_mode_order(x, model.labels)
        moved = ordered.dims != x.dims and set(ordered.dims) == set(x.dims)
        if moved or (by_label and matching_rows(model.labels, labels_of(ordered))):
            raise ValueError(
                "The data's dimensions or labels are in another order than the model's, so weight "
                "needs labels too. Pass it as a DataArray."
            )


def must_absorb(weights: Weighting, tensor: BlockedTensor) -> bool:
    """No weight can travel with the absent zeros of a sparse tensor."""
    zeros = tensor.is_sparse and not tensor.has_gaps
    return zeros and weights.rest is None and bool(weights.profiles)


def uncovered(masks: Sequence[Array], roots: Mapping[int, Array]) -> list[Array]:
    """The masks that mark more than slices of weight 0."""
    return [
        mask
        for mask in masks
        if not any(r.shape == mask.shape and not r[mask].any() for r in roots.values())
    ]


def weighed(
    model: Factored, tensor: BlockedTensor, weights: Weighting
) -> tuple[Factored, BlockedTensor]:
    """A model and a tensor whose distance is the weighted one, but for the weights' peak."""
    if model._link() or not must_absorb(weights, tensor):
        return model, weights.apply(tensor)
    roots = weights.roots()
    context = model._context() | {"unobserved": uncovered(model.unobserved, roots)}
    kind: Any = type(model)
    return kind(*times_rows(model.form, roots), **context), absorbed(tensor, roots)


def as_fitted(
    model: Factored, tensor: BlockedTensor, weights: Weighting, absorb: bool = True
) -> tuple[BlockedTensor, dict[int, Array]]:
    """The data centred, scaled and weighted; and the roots of the weights that it has absorbed."""
    roots = weights.roots() if absorb and weights.is_product else {}
    tensor = hide(weights.apply(tensor, profiles=not roots), uncovered(model.unobserved, roots))
    if model.preprocessing is not None:
        tensor = model.preprocessing.apply(tensor)
    return absorbed(tensor, roots), roots
