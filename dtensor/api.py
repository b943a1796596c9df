"""The two main calls: check the options, wrap the input, pick a solver."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from numpy.typing import ArrayLike

from dtensor import options
from dtensor.models import CPModel, TuckerModel
from dtensor.objectives.constraints import Constraint
from dtensor.objectives.losses import Loss
from dtensor.options import Location, Modes, Rank, Seed, TensorLike
from dtensor.run.fitting import Fit
from dtensor.run.problems import cp_problem, tucker_problem
from dtensor.run.sweeps import Sweeps
from dtensor.solvers.methods import Method

TuckerMethod = Literal["auto", "hosvd", "hooi", "one-pass", "singleshot", "singleshot-inexact"]
CpMethod = Literal["auto", "als", "sketched", "mwu"]


def tucker(
    x: TensorLike,
    rank: Rank | None = None,
    *,
    max_error: float | None = None,
    method: TuckerMethod | Method = "auto",
    loss: str | Loss = "squared",
    weight: TensorLike | None = None,
    nonnegative: Modes = False,
    ridge: float | None = None,
    center: Modes = None,
    scale: Modes = None,
    init: Any = None,
    tol: float | None = None,
    max_sweeps: int | None = None,
    max_passes: float | None = None,
    memory: int | str | None = None,
    seed: Seed = 0,
    progress: bool | None = None,
    callback: Callable[[TuckerModel], Any] | None = None,
    checkpoint: Location | None = None,
) -> TuckerModel:
    """Fit a Tucker model: a small core, times one orthonormal factor per mode.

    Parameters
    ----------
    x : array or path
        A dask, NumPy, memory-mapped, Zarr, h5py, xarray or sparse array of order 2 or more, or
        a path that `dtensor.open` reads. NaN and masked entries are missing. It is never changed,
        nor loaded whole unless it is small.
    rank : int, sequence or mapping
        One integer for all modes (capped at their sizes), one entry per mode, or a mapping from
        dimension name. `None`, or a name left out, leaves that mode uncompressed.
    max_error : float
        Instead of `rank`: a guaranteed bound on ‖X − model‖ / ‖X‖, met by as small a model as
        can be found.
    method : {"auto", "hosvd", "hooi", "one-pass", "singleshot", "singleshot-inexact"} or Singleshot
        Or a `Method` of your own.
    loss : {"squared", "poisson", "bernoulli", "gamma", "negative-binomial", "huber"} or Loss
        Such as ``Huber(delta=2)``, or your own. Those for counts, ones and positive data make
        the model non-negative. Its `error` stays the relative Frobenius error.
    weight : array, optional
        Multiplies each entry's loss. It broadcasts against `x`, by name for xarray, and
        may be lazy. A weight of 0 is a gap. The model's `error` is the weighted one.
    nonnegative : bool or modes
        Keep all factors and the core non-negative, or only the factors of some modes. Here and
        below, modes are numbers or dimension names.
    ridge : float, optional
        For a tensor with gaps: how strongly to hold back factor rows with few observations. By
        default it follows the noise.
    center, scale : modes, optional
        Subtract the mean across the `center` modes, then give each slice of the `scale` modes
        unit root mean square. Reconstructions undo both.
    init : model, (core, factors) or list of factors, optional
    tol : float, optional
        Stop when a sweep lowers the error by less than this share of it; 0 runs all
        `max_sweeps`. The default depends on the method.
    max_sweeps : int, optional
    max_passes : float, optional
        Read no more than this many times the data's size.
    memory : int or str, optional
        A budget for working memory, such as ``"4GB"``. On a cluster, it holds for each process.
    seed : int, numpy.random.Generator or None
        `None` gives other draws each time.
    progress : bool, optional
        By default a bar shows in a terminal or a notebook.
    callback : callable, optional
        Called with the model after each sweep. A true result stops the fit.
    checkpoint : path or URL, optional
        A folder where the fit saves its progress. Running the same call again carries on.

    Raises
    ------
    Interrupted
        A `KeyboardInterrupt`, on Ctrl-C or SIGTERM. Its `model` is the best so far.

    Examples
    --------
    >>> import dtensor as dt
    >>> x, _ = dt.synthetic.tucker((60, 50, 40), (4, 3, 2), noise=0.1)
    >>> core, factors = dt.tucker(x, max_error=0.11)
    >>> core.shape
    (4, 3, 2)
    """
    controls = options.Controls(
        center,
        scale,
        tol,
        max_sweeps,
        max_passes,
        seed,
        memory,
        progress,
        callback,
        checkpoint,
        weight,
    )
    fit = Fit(x, "tucker", method, controls)
    problem = tucker_problem(fit, rank, max_error, init, nonnegative, ridge, loss)
    return Sweeps(fit, problem, TuckerModel).run()


def cp(
    x: TensorLike,
    rank: int,
    *,
    method: CpMethod | Method = "auto",
    loss: str | Loss = "squared",
    weight: TensorLike | None = None,
    nonnegative: Modes = False,
    ridge: float | None = None,
    l1: float | Mapping[Any, float] = 0.0,
    fixed: Mapping[Any, ArrayLike] | Modes = None,
    constraints: Mapping[Any, str | Constraint] | None = None,
    starts: int | None = None,
    center: Modes = None,
    scale: Modes = None,
    init: Any = None,
    tol: float | None = None,
    max_sweeps: int | None = None,
    max_passes: float | None = None,
    memory: int | str | None = None,
    seed: Seed = 0,
    progress: bool | None = None,
    callback: Callable[[CPModel], Any] | None = None,
    checkpoint: Location | None = None,
) -> CPModel:
    """Fit a CP model: a weighted sum of `rank` outer products.

    Parameters
    ----------
    x : array or path
    rank : int
    method : {"auto", "als", "sketched", "mwu"}, SketchedALS or MWU
    nonnegative : bool or modes
        Keep all factors non-negative, or those of some modes.
    ridge : float, optional
        A penalty on the factors' squared norms. By default there is none, but the fit holds
        back rows that were seen rarely, and components that cancel; 0 turns both off.
    l1 : float or mapping from modes
        A penalty on the 1-norms of the factors, each with the weights multiplied in.
    fixed : mapping from modes to factors, or modes of `init`
        Factors to keep, up to the scale of their columns. Components stay in the order given.
        A column that is NaN, or left off the end, is free.
    constraints : mapping from modes to constraints
        Each is "nonnegative", "unimodal" (columns), "simplex" (rows), "orthogonal", a `Smooth`,
        or a `Constraint` of your own.
    starts : int, optional
        How many starts to try, keeping the best. By default "auto" goes on until it has found
        the best twice, and other methods try one. `report.starts` lists them.
    init : model, (weights, factors) or list of factors, optional
    loss, weight, center, scale, tol, max_sweeps, max_passes, memory, seed
        As for `tucker`.
    progress, callback, checkpoint
        As for `tucker`.

    Examples
    --------
    >>> import dtensor as dt
    >>> x, _ = dt.synthetic.cp((60, 50, 40), 3, noise=0.1)
    >>> round(dt.cp(x, 3).error, 2)
    0.1
    """
    controls = options.Controls(
        center,
        scale,
        tol,
        max_sweeps,
        max_passes,
        seed,
        memory,
        progress,
        callback,
        checkpoint,
        weight,
    )
    fit = Fit(x, "cp", method, controls)
    problem = cp_problem(fit, rank, starts, init, nonnegative, ridge, l1, fixed, constraints, loss)
    return Sweeps(fit, problem, CPModel).run()
