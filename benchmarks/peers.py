"""The other libraries, and those of their settings that can win.

A fit runs exactly `sweeps` sweeps, with its convergence check off. `start` is a seed, or an earlier
result to continue from.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dtensor.kernels.forms import Form, Kruskal, Tucker
from dtensor.kernels.products import Array


@dataclass(frozen=True)
class Setting:
    convert: Callable[[Array], Any]  # to the library's own format; not timed
    fit: Callable[..., Any]  # (data, rank, sweeps, start)
    form: Callable[[Any], Form]
    random: bool = True  # whether the seed matters
    resumes: bool = True  # if not, `fit` takes `keep`, a list for the result of every sweep


def tensorly_tucker(x: Array, rank: Any, sweeps: int, start: Any) -> Any:
    from tensorly.decomposition import tucker

    return tucker(x, rank, n_iter_max=sweeps, tol=0, **_tensorly_start(start, "random"))


def tensorly_masked_tucker(data: tuple[Array, Array], rank: Any, sweeps: int, start: Any) -> Any:
    from tensorly.decomposition import tucker

    values, mask = data
    return tucker(
        values, rank, n_iter_max=sweeps, tol=0, mask=mask, **_tensorly_start(start, "random")
    )


def tensorly_tucker_hals(x: Array, rank: Any, sweeps: int, start: Any) -> Any:
    from tensorly.decomposition import non_negative_tucker_hals

    return non_negative_tucker_hals(x, rank, sweeps, tol=0, **_tensorly_start(start, "random"))


def tensorly_cp(
    x: Array,
    rank: int,
    sweeps: int,
    start: Any,
    keep: Any = None,
    *,
    init: str,
    search: bool,
    mask: Any = None,
) -> Any:
    from tensorly.decomposition import parafac

    result = parafac(
        x,
        rank,
        n_iter_max=sweeps,
        tol=0,
        svd="randomized_svd",
        mask=mask,
        svd_mask_repeats=0,  # the sweeps fill the gaps for less
        linesearch=search,
        return_errors=search,  # the line search needs them
        callback=None if keep is None else lambda model, _: keep.append(model.cp_copy()),
        **_tensorly_start(start, init),
    )
    return result[0] if search else result


def tensorly_compressed_cp(
    x: Array, rank: int, sweeps: int, start: int, keep: Any = None, *, width: int
) -> Kruskal:
    """Two sweeps of Tucker at `width` times the rank, then CP with line search on its core."""
    core, bases = tensorly_tucker(x, [min(width * rank, n) for n in x.shape], 2, start)

    def expanded(model: Any) -> Kruskal:
        return Kruskal(model[0], [basis @ f for basis, f in zip(bases, model[1])])

    small: Any = None if keep is None else []
    model = tensorly_cp(core, rank, sweeps, start, small, init="random", search=True)
    if keep is not None:
        keep += map(expanded, small)
    return expanded(model)


def tensorly_masked(x: Array) -> tuple[Array, Array]:
    """The values and a mask. TensorLy multiplies by the mask, so the gaps must hold numbers."""
    seen = ~np.isnan(x)
    return np.where(seen, x, np.nanmean(x)).astype(np.float32), seen.astype(np.float32)


def tensorly_masked_cp(
    data: tuple[Array, Array], rank: int, sweeps: int, start: Any, keep: Any = None, **options: Any
) -> Any:
    x, mask = data
    if not isinstance(start, int):  # it fills the gaps from its model after each sweep
        x = np.where(mask > 0, x, start.to_tensor())
    return tensorly_cp(x, rank, sweeps, start, keep, mask=mask, **options)


def tensorly_hals(x: Array, rank: int, sweeps: int, start: Any, *, init: str) -> Any:
    from tensorly.decomposition import non_negative_parafac_hals

    options = {"n_iter_max": sweeps, "tol": 0, "svd": "randomized_svd"}
    return non_negative_parafac_hals(x, rank, **options, **_tensorly_start(start, init))


def _tensorly_start(start: Any, init: str) -> dict[str, Any]:
    if isinstance(start, int):
        return {"init": init, "random_state": start}
    return {"init": (start[0], list(start[1]))}


def pyttb_tensor(x: Array) -> Any:
    import pyttb

    return pyttb.tensor(np.array(x, np.float64, order="F"), copy=False)


def pyttb_hooi(x: Any, rank: Any, sweeps: int, start: Any) -> Any:
    import pyttb

    init = _pyttb_seeded(start, "random") if isinstance(start, int) else start.factor_matrices
    return pyttb.tucker_als(x, rank, stoptol=0, maxiters=sweeps, init=init, printitn=0)[0]


def pyttb_hosvd(x: Any, rank: Any, sweeps: int, start: Any) -> Any:
    """ST-HOSVD counts as the first sweep; HOOI follows."""
    import pyttb

    if isinstance(start, int):
        start, sweeps = pyttb.hosvd(x, 0, verbosity=0, ranks=rank), sweeps - 1
    return pyttb_hooi(x, rank, sweeps, start) if sweeps else start


def pyttb_cp(x: Any, rank: int, sweeps: int, start: Any, *, init: Any) -> Any:
    import pyttb

    init = _pyttb_seeded(start, init) if isinstance(start, int) else start
    return pyttb.cp_als(x, rank, 0, sweeps, init=init, printitn=0, fixsigns=False)[0]


def _pyttb_seeded(seed: int, init: str) -> Any:
    np.random.seed(seed)  # noqa: NPY002 (pyttb draws from the global state)
    return init


def genten_tensor(x: Array) -> Any:
    import pygenten

    return pygenten.Tensor(np.array(x, np.float64, order="F"), copy=True)


def genten_cp(x: Any, rank: int, sweeps: int, start: Any) -> Any:
    import pygenten

    first = {"seed": start + 1} if isinstance(start, int) else {"init": start}
    options = {"tol": 0, "printitn": 0, "mttkrp_method": pygenten.MttkrpPhan}
    return pygenten.cp_als(x, rank=rank, maxiters=sweeps, **options, **first)[0]


def _toolbox_tucker(model: Any) -> Tucker:
    return Tucker(model.core.data, model.factor_matrices)


def _toolbox_cp(model: Any) -> Kruskal:
    return Kruskal(np.array(model.weights), [np.array(f) for f in model.factor_matrices])


def _tensorly_cp(init: str, search: bool) -> Setting:
    return Setting(
        partial(np.array, dtype=np.float32),
        partial(tensorly_cp, init=init, search=search),
        lambda model: Kruskal(*model),
        random=init == "random",
        resumes=not search,
    )


def _tensorly_masked_cp(init: str, search: bool) -> Setting:
    fit = partial(tensorly_masked_cp, init=init, search=search)
    return replace(_tensorly_cp(init, search), convert=tensorly_masked, fit=fit)


def _tensorly_compressed_cp(width: int) -> Setting:
    fit = partial(tensorly_compressed_cp, width=width)
    return replace(_tensorly_cp("random", search=True), fit=fit)


def _tensorly_hals(init: str) -> Setting:
    return replace(_tensorly_cp(init, search=False), fit=partial(tensorly_hals, init=init))


# job -> "module:setting" -> how to run it
PEERS = {
    "tucker": {
        "tensorly:random": Setting(
            partial(np.array, dtype=np.float32), tensorly_tucker, lambda model: Tucker(*model)
        ),
        "pyttb:random": Setting(pyttb_tensor, pyttb_hooi, _toolbox_tucker),
        "pyttb:hosvd": Setting(pyttb_tensor, pyttb_hosvd, _toolbox_tucker, random=False),
    },
    "cp": {
        "tensorly:compressed": _tensorly_compressed_cp(1),
        "tensorly:compressed-wide": _tensorly_compressed_cp(2),
        "tensorly:random": _tensorly_cp("random", search=False),
        "tensorly:random+search": _tensorly_cp("random", search=True),
        "tensorly:svd": _tensorly_cp("svd", search=False),
        "tensorly:svd+search": _tensorly_cp("svd", search=True),
        "pyttb:random": Setting(pyttb_tensor, partial(pyttb_cp, init="random"), _toolbox_cp),
        "pyttb:nvecs": Setting(
            pyttb_tensor, partial(pyttb_cp, init="nvecs"), _toolbox_cp, random=False
        ),
        "pygenten:random": Setting(genten_tensor, genten_cp, _toolbox_cp),
    },
    "masked-tucker": {
        "tensorly:random": Setting(
            tensorly_masked, tensorly_masked_tucker, lambda model: Tucker(*model)
        ),
    },
    "masked-cp": {
        "tensorly:random": _tensorly_masked_cp("random", search=False),
        "tensorly:random+search": _tensorly_masked_cp("random", search=True),
        "tensorly:svd": _tensorly_masked_cp("svd", search=False),
        "tensorly:svd+search": _tensorly_masked_cp("svd", search=True),
    },
    "nonnegative-cp": {
        "tensorly:random": _tensorly_hals("random"),
        "tensorly:svd": _tensorly_hals("svd"),
    },
}
