"""Choosing the rank of a CP model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from dtensor import options
from dtensor.analysis import plot
from dtensor.analysis.diagnostics import Verdict, judge
from dtensor.analysis.held_out import Losses, losses
from dtensor.analysis.trials import trials
from dtensor.blocked import BlockedTensor, coverage, serial_blas
from dtensor.blocked.holdout import Holdout
from dtensor.blocked.totals import Tile, totals
from dtensor.formats.canonical import from_form
from dtensor.kernels.forms import Kruskal
from dtensor.kernels.products import Array
from dtensor.models import CPModel
from dtensor.models.summary import table
from dtensor.objectives.losses import Loss
from dtensor.options import Modes, Seed, TensorLike
from dtensor.run.fitting import Fit
from dtensor.run.job import Job
from dtensor.run.preprocessing import prepare
from dtensor.run.problems import cp_problem
from dtensor.run.progress import interactive
from dtensor.run.weighing import Weighing

_PASSES, _FREE_PASSES = 3, 10  # of compression
_STANDARD_ERRORS, _LEAST_GAIN = 2.0, 1e-3
_CONSISTENT, _AGREED = 80.0, 0.95
_EXACT = 1e-4  # below this, what is left of an error may be that of filling the held-out places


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
    loss, held_out_loss : ndarray or None
        Under a loss other than least squares: its mean over all entries, and over the held-out
        ones. The suggestion then follows these, and the table shows them in place of the errors.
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
    loss: Array | None = None
    held_out_loss: Array | None = None

    def plot(self) -> Any:
        """Draw the four measures against the rank, and return the axes."""
        return plot.selection(self)

    def _rows(self) -> list[tuple[str, ...]]:
        fit: Any = self.error, self.held_out_error
        fit = fit if self.loss is None else (self.loss, self.held_out_loss)
        columns = *fit, self.core_consistency, self.agreement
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

    def _header(self) -> tuple[str, ...]:
        name = "error" if self.loss is None else "loss"
        return "rank", name, f"held-out {name}", "core consistency", "agreement", ""

    def __repr__(self) -> str:
        widths, rows = (4, 10, 15, 17, 10, 0), [self._header(), *self._rows()]
        lines = (" ".join(map(str.rjust, row, widths)).rstrip() for row in rows)
        return "\n".join([*lines, self.reason])

    def _repr_html_(self) -> str:
        return f"{table(self._rows(), self._header())}<p>{self.reason}</p>"


def select_rank(
    x: TensorLike,
    ranks: int | Iterable[int],
    *,
    loss: str | Loss = "squared",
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
    every fit. So is any data under another `loss`, whose open settings, such as Huber's threshold,
    the highest rank estimates for all.

    Parameters
    ----------
    x : array or path
    ranks : int or iterable of int
        The ranks to try. An integer means all from 1 to it.
    loss, weight, nonnegative, center, scale, memory, seed, progress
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
    starts = options.integer(starts, "starts", 2)
    if holdout is not None and not 0 < options.number(holdout, "holdout") <= 0.5:
        raise ValueError(f"holdout must be above 0 and at most 0.5, not {holdout}.")
    controls = options.Controls(
        center, scale, None, None, None, seed, memory, None, None, None, weight
    )
    job = Fit(x, "cp", "auto", controls)
    tensor, meter, center, scale = job.tensor, job.tensor.meter, job.center, job.scale
    tensor.name = "select_rank"
    kept = (sum(ranks) + starts * ranks[-1]) * sum(tensor.shape)
    tensor.budget.require(8 * kept, "models of these ranks")
    problem = cp_problem(job, ranks[-1], starts, None, nonnegative, None, 0.0, None, None, loss)
    held = Holdout(tensor, holdout, job.seed)

    shown = interactive() if progress is None else progress
    bar = tqdm(total=len(ranks), desc="select_rank", unit="rank", leave=False, disable=not shown)
    meter.watcher = lambda passes: bar.set_postfix_str(f"{passes:.1f} passes", bar.n == 0)
    forms, matches = list[Kruskal](), list[list[float]]()
    with serial_blas(), bar:
        small = not tensor.is_sparse and tensor.is_small
        if small:
            tensor = Job(values := _loaded(tensor), memory=memory).tensor
            tensor.time, tensor.has_gaps = job.tensor.time, bool(np.isnan(values).any())
        weighing = Weighing(job.weighting, tensor, problem)
        tensor = weighing.data
        units = prepare(held.hidden(tensor), center, scale, weighing.measured).preprocessing
        tensor = weighing.absorbed(units.apply(tensor) if center or scale else tensor)
        trial = trials(tensor, held, problem, _FREE_PASSES if small else _PASSES)
        for rank in reversed(ranks):
            found = trial(replace(problem, rank=rank))
            problem = replace(problem, loss=found.loss)
            forms, matches = [found.model, *forms], [found.matches, *matches]
            bar.update()
        masks = coverage.survey(tensor).unobserved if tensor.has_gaps else ()
        verdict, costs = _judged(tensor, forms, problem.loss, held)
    if np.isnan(verdict.held_out_error if costs is None else costs.held_out_loss).any():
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
            weighting=job.weighting.kept(tensor.shape),
            nonnegative=problem.nonnegative,
            loss=problem.loss,
        )
        for rank, form, error in zip(ranks, forms, verdict.error)
    }
    agreement = np.array([np.median(each) for each in matches])
    return RankSelection(
        *_suggest(ranks, verdict, costs, agreement),
        ranks,
        verdict.error,
        verdict.held_out_error,
        verdict.consistency,
        agreement,
        models,
        held.places,
        round(meter.passes, 9),
        *(costs or ())[:2],
    )


def _judged(
    tensor: BlockedTensor, forms: list[Kruskal], loss: Loss | None, held: Holdout
) -> tuple[Verdict, Losses | None]:
    verdict = judge(tensor, forms, held)
    if loss is None:
        return verdict, None
    costs = losses(tensor, forms, loss, held)
    if loss.has_link:  # the factors do not multiply out to the data
        verdict = verdict._replace(consistency=np.full(len(forms), np.nan))
    return verdict._replace(error=costs.error, held_out_error=costs.held_out_error), costs


def _loaded(tensor: BlockedTensor) -> Array:
    (values,), _ = totals(tensor, _with_nan, [[tuple(range(tensor.ndim))]])
    return values


def _with_nan(tile: Tile) -> list[Array]:
    return [np.where(tile.seen, tile.values / tile.unit, np.nan)]


def _suggest(
    ranks: tuple[int, ...], verdict: Verdict, costs: Losses | None, agreement: Array
) -> tuple[int, str]:
    held = verdict.held_out_error**2 if costs is None else costs.held_out_loss
    noise = np.maximum(_STANDARD_ERRORS * (costs or verdict).doubt, _LEAST_GAIN * held[:, None])
    beaten = (np.subtract.outer(held, held) > noise).any(axis=1)
    beaten &= verdict.held_out_error > _EXACT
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
