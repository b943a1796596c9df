"""TensorLy's and pyttb's models, to and from bare arrays."""

from importlib import import_module
from typing import Any

import numpy as np

from dtensor.formats.indexing import check_memory
from dtensor.kernels.forms import Form, Kruskal
from dtensor.kernels.products import Array


def unwrap(model: Any) -> Any:
    """A peer's model as a (core or weights, factors) pair. Anything else is returned as it is."""
    home = type(model).__module__.partition(".")[0]
    if home == "pyttb" and hasattr(model, "factor_matrices"):
        head = model.weights if hasattr(model, "weights") else model.core.double()
        factors = [f.toarray() if hasattr(f, "toarray") else f for f in model.factor_matrices]
        return np.array(head), [np.array(f) for f in factors]
    if home == "tensorly" and hasattr(model, "factors"):
        to_numpy = import_module("tensorly").to_numpy
        head, factors = model
        model = None if head is None else to_numpy(head), [to_numpy(f) for f in factors]
    return model


def as_pair(model: Any) -> Any:
    """`unwrap`, of what must be a model. TensorLy writes `None` for weights that are all 1."""
    pair = unwrap(model)
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"Expected a CP or Tucker model, not {type(model).__name__}.")
    head, factors = pair
    if head is None:
        head = np.ones(np.shape(factors[0])[1], np.asarray(factors[0]).dtype)
    return head, factors


def to_tensorly(form: Form) -> Any:
    tensorly = import_module("tensorly")
    head, *factors = (tensorly.tensor(a) for a in _copies(form, form.head.dtype))
    if isinstance(form, Kruskal):
        return tensorly.cp_tensor.CPTensor((head, factors))
    return tensorly.tucker_tensor.TuckerTensor((head, factors))


def to_pyttb(form: Form) -> Any:
    pyttb = import_module("pyttb")
    head, *factors = _copies(form, np.float64)
    if isinstance(form, Kruskal):
        return pyttb.ktensor(factors, head)
    return pyttb.ttensor(pyttb.tensor(head), factors)


def _copies(form: Form, dtype: Any) -> list[Array]:
    """The head and the factors. Neither peer has uncompressed modes, so those get identities."""
    check_memory(sum(8 * n * n for n, f in zip(form.shape, form.factors) if f is None))
    factors = [np.eye(n) if f is None else f for n, f in zip(form.shape, form.factors)]
    return [np.array(a, dtype, order="F") for a in (form.head, *factors)]
