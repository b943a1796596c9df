"""Choosing the rank of a CP model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from dtensor import options
from dtensor.analysis import plot
from dtensor.analysis.diagnostics import Verdict, factor_match_score, judge
from dtensor.analysis.trials import trials
from dtensor.blocked import BlockedTensor, coverage, serial_blas
from dtensor.blocked.holdout import Holdout
from dtensor.blocked.totals import Tile, totals
from dtensor.formats.canonical import from_form
from dtensor.formats.weights import Weighting, weighting
from dtensor.kernels.products import Array
from dtensor.models import CPModel
from dtensor.models.summary import table
from dtensor.objectives.constraints import NonNegative
from dtensor.objectives.penalties import Penalties
from dtensor.options import Modes, Seed, TensorLike
from dtensor.run.job import Job
from dtensor.run.preprocessing import prepare
from dtensor.run.progress import interactive
from dtensor.run.weighing import Weighing
from dtensor.solvers.problem import CpProblem

_PASSES, _FREE_PASSES = 3, 10  # of compression
_STANDARD_ERRORS, _LEAST_GAIN = 2.0, 1e-3
_CONSISTENT, _AGREED = 80.0, 0.95
_EXACT = 1e-4  # below this, what is left of an error may be that of filling the held-out places
_HEADER = ("rank", "error", "held-out error", "core consistency", "agreement", "")


@dataclass(frozen=True, eq=False, repr=False)
class RankSelection:
    """What `select_rank` found. Each array has one entry per rank.

    Attributes
    ----------
    rank : int
        The suggestion.
    reason : str
        Why, in a sentence.
    ranks : tuple of int
    error, held_out_error : ndarray
        Relative errors over all entries and over the held-out ones, after centring and scaling.
    core_consistency : ndarray
        In percent; see `CPModel.core_consistency`.
    agreement : ndarray
        The median `factor_match_score` of the other starts with the best one.
    models : mapping of int to CPModel
        Each rank's best start. Pass one as `init` to `cp` to refine it on all the data.
    held_out : tuple of ndarray
        The indices of the held-out entries, per mode. Empty for a sparse tensor.
    passes : float
    """

    rank: int
    reason: str
    ranks: tuple[int, ...]
    error: Array
    held_out_error: Array
    core_consistency: Array
    agreement: Array
    models: Mapping[int, CPModel] = field(default_factory=dict)
    held_out: tuple[Array, ...] = ()
    passes: float = 0.0

    def plot(self) -> Any:
        """Draw the four measures against the rank, and return the axes."""
        return plot.selection(self)

    def _rows(self) -> list[tuple[str, ...]]:
        columns = self.error, self.held_out_error, self.core_consistency, self.agreement
        return [
            (
                str(rank),
                f"{error:.4g}",
                f"{held:.4g}",
                "< 0" if consistency < 0 else f"{consistency:.1f}",
                f"{agreement:.2f}",
                "suggested" * (rank == self.rank),
            )
            for rank, error, held, consistency, agreement in zip(self.ranks, *columns)
        ]

    def __repr__(self) -> str:
        widths = 4, 10, 15, 17, 10, 0
        lines = (" ".join(map(str.rjust, row, widths)).rstrip() for row in [_HEADER, *self._rows()])
        return "\n".join([*lines, self.reason])

    def _repr_html_(self) -> str:
        return f"{table(self._rows(), _HEADER)}<p>{self.reason}</p>"


def select_rank(
    x: TensorLike,
    ranks: int | Iterable[int],
    *,
    weight: TensorLike | None = None,
    nonnegative: Modes = False,
    center: Modes = None,
    scale: Modes = None,
    starts: int = 5,
    holdout: float | None = None,
    memory: int | str | None = None,
    seed: Seed = 0,
    progress: bool | None = None,
) -> RankSelection:
    """Fit CP models of several ranks, judge each, and suggest one.

    Dense data is compressed once for all ranks and starts, so that the whole call is at most five
    passes, or a few more with gaps. Sparse data, and data that is nearly all gaps, is read by
    every fit.

    Parameters
    ----------
    x : array or path
    ranks : int or iterable of int
        The ranks to try. An integer means all from 1 to it.
    weight, nonnegative, center, scale, memory, seed, progress
        As for `cp`.
    starts : int
        For each rank; at least 2.
    holdout : float, optional
        The share of entries that no fit sees, and that score them all. By default 5%, or less
        of a large dense tensor. Of a dense tensor, never more than 131,072 entries.

    Examples
    --------
    >>> import dtensor as dt
    >>> x, _ = dt.synthetic.cp((40, 30, 20), 3, noise=0.1)
    >>> select_rank(x, 5).rank
    3
    """
    if not isinstance(ranks, Iterable):
        ranks = range(1, options.integer(ranks, "ranks") + 1)
    ranks = tuple(sorted({options.integer(rank, "Each of ranks") for rank in ranks}))
    if not ranks:
        raise ValueError("ranks is empty. Give the ranks to try, such as range(1, 9).")
    starts, seed = options.integer(starts, "starts", 2), options.seed(seed)
    if holdout is not None and not 0 < options.number(holdout, "holdout") <= 0.5:
        raise ValueError(f"holdout must be above 0 and at most 0.5, not {holdout}.")
    job = Job(x, "select_rank", memory)
    tensor, meter, positive = job.tensor, job.tensor.meter, job.modes(nonnegative, "nonnegative")
    center, scale = job.modes(center, "center"), job.modes(scale, "scale")
    kept = (sum(ranks) + starts * ranks[-1]) * sum(tensor.shape)
    tensor.budget.require(8 * kept, "models of these ranks")
    weights = Weighting() if weight is None else weighting(weight, tensor, job.labels)
    held = Holdout(tensor, holdout, seed)
    problem = CpProblem(
        ranks[-1], seed, starts, None, Penalties(dict.fromkeys(positive, NonNegative()))
    )

    shown = interactive() if progress is None else progress
    bar = tqdm(total=len(ranks), desc="select_rank", unit="rank", leave=False, disable=not shown)
    meter.watcher = lambda passes: bar.set_postfix_str(f"{passes:.1f} passes", bar.n == 0)
    forms, agreement = [], []
    with serial_blas(), bar:
        small = not tensor.is_sparse and tensor.is_small
        if small:
            tensor = Job(_loaded(tensor), memory=memory).tensor
        weighing = Weighing(weights, tensor, problem)
        tensor = weighing.data
        units = prepare(held.hidden(tensor), center, scale, weighing.measured).preprocessing
        tensor = weighing.absorbed(units.apply(tensor) if center or scale else tensor)
        trial = trials(tensor, held, problem, _FREE_PASSES if small else _PASSES)
        for rank in ranks:
            best, *others = trial(replace(problem, rank=rank))
            forms.append(best)
            agreement.append(np.median([factor_match_score(best, other) for other in others]))
            bar.update()
        masks = coverage.survey(tensor).unobserved if tensor.has_gaps else ()
        verdict = judge(tensor, forms, held)
    if np.isnan(verdict.held_out_error).any():
        raise ValueError(
            "No held-out entry was observed. The tensor has too few, or raise holdout."
        )

    models = {
        rank: from_form(
            CPModel,
            weighing.restored(form, orthonormal=False),
            dtype=job.tensor.dtype,
            error=None if center or scale else error,
            labels=job.labels,
            preprocessing=units,
            unobserved=(*masks, *weighing.left_out),
            weighting=weights.kept(tensor.shape),
            nonnegative=positive,
        )
        for rank, form, error in zip(ranks, forms, verdict.error)
    }
    measures = verdict.error, verdict.held_out_error, verdict.consistency, np.array(agreement)
    suggestion = _suggest(ranks, verdict, np.array(agreement))
    return RankSelection(*suggestion, ranks, *measures, models, held.places, round(meter.passes, 9))


def _loaded(tensor: BlockedTensor) -> Array:
    (values,), _ = totals(tensor, _with_nan, [[tuple(range(tensor.ndim))]])
    return values


def _with_nan(tile: Tile) -> list[Array]:
    return [np.where(tile.seen, tile.values / tile.unit, np.nan)]


def _suggest(ranks: tuple[int, ...], verdict: Verdict, agreement: Array) -> tuple[int, str]:
    losses = verdict.held_out_error**2
    gains = np.subtract.outer(losses, losses)
    noise = np.maximum(_STANDARD_ERRORS * verdict.doubt, _LEAST_GAIN * losses[:, None])
    beaten = ((gains > noise) & (losses[:, None] > _EXACT**2)).any(axis=1)
    enough = int(np.argmin(beaten))  # the first rank that none predicts clearly better than
    # Similar columns in any one mode ruin core consistency, so starts that agree count as much.
    sound = ((verdict.consistency >= _CONSISTENT) | (agreement >= _AGREED))[: enough + 1]
    if not sound.any():
        return ranks[0], (
            "No rank tried has a consistent core, or starts that agree. Try lower ranks, or a "
            "Tucker model."
        )
    best = int(np.flatnonzero(sound)[-1])
    if best == len(ranks) - 1:
        return ranks[best], "The highest rank tried is the best, so try higher ones too."
    if best == enough:
        return ranks[best], "No higher rank predicts the held-out entries clearly better."
    return ranks[best], (
        "Higher ranks predict better, but their cores are inconsistent and their starts disagree: "
        "they would compress the data, but their components have no meaning one by one."
    )
