"""A Tucker model of a tensor that grows."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np

from dtensor import options
from dtensor.blocked import BlockedTensor, coverage
from dtensor.models import TuckerModel
from dtensor.online import filling
from dtensor.online.past import Past
from dtensor.online.stream import Stream
from dtensor.online.unseen import Unseen
from dtensor.options import Modes, Rank, Seed
from dtensor.run.job import Job
from dtensor.solvers.completion import completed
from dtensor.solvers.driver import iterate
from dtensor.solvers.problem import TuckerProblem
from dtensor.solvers.tucker import growth, masked
from dtensor.solvers.tucker.blocks import orthonormalized
from dtensor.solvers.tucker.singleshot import Exact, Singleshot
from dtensor.solvers.tucker.truncation import Ranks, capped


class OnlineTucker(Stream[TuckerModel]):
    """A Tucker model of a tensor that grows along any modes. Past blocks are never read again.

    Parameters
    ----------
    rank : int, sequence or mapping
        As for `dtensor.tucker`. A mode that is still shorter than its rank uses its size.
    method : "auto", "singleshot" or Singleshot
        With "auto" the model stands in for the past, and the result is close to a batch fit's.
        "singleshot" is the paper's update, from the new slices alone, so it forgets.
    nonnegative : bool, or modes
        As for `dtensor.tucker`.
    spare : int, optional
        Columns that "auto" keeps beyond the rank, for directions that may yet grow. By default
        10, but 5 at order 4 and 2 above it.
    tol : float
        "auto" stops reading a block when a pass would lower its error by less than this share.
    memory, seed, progress
        As for `dtensor.tucker`.

    Examples
    --------
    >>> import dtensor as dt
    >>> x, _ = dt.synthetic.tucker((60, 50, 40), 3, noise=0.1)
    >>> stream = dt.OnlineTucker(rank=3).partial_fit(x[:20, :30])
    >>> model = stream.partial_fit(x[20:, :30], mode=0).partial_fit(x[:, 30:], mode=1).model
    >>> model.shape, round(model.score(x), 2)
    ((60, 50, 40), 0.1)
    """

    def __init__(
        self,
        rank: Rank,
        *,
        method: Literal["auto", "singleshot"] | Singleshot = "auto",
        nonnegative: Modes = False,
        spare: int | None = None,
        tol: float = 3e-3,
        memory: int | str | None = None,
        seed: Seed = 0,
        progress: bool | None = None,
    ) -> None:
        if not isinstance(method, Singleshot):
            options.choice(method, "method", ("auto", "singleshot"))
        named = Singleshot() if method == "singleshot" else None
        self._settings = method if isinstance(method, Singleshot) else named
        if self._settings is not None and self._settings.fraction < 1:
            raise ValueError("A stream reads all of each new block, so fraction must be 1.")
        _check_rank(rank)
        super().__init__(rank, nonnegative, spare, tol, memory, seed, progress)

    def _ranks(self, job: Job) -> Ranks:
        ranks, shape = super()._ranks(job), job.tensor.shape
        if self._settings is not None and capped(ranks, shape) != ranks:
            raise ValueError(
                f'With method="singleshot" the first block, of shape {shape}, must be at '
                f'least as large as the rank, {tuple(ranks)}. Method "auto" can start from less.'
            )
        return ranks

    def _absorbed(
        self, past: Past, tensor: BlockedTensor, block: Unseen, whole: Unseen, mode: int
    ) -> Past:
        if (settings := self._settings) is None:
            return super()._absorbed(past, tensor, block, whole, mode)
        problem = TuckerProblem(past.ranks, self._plan(past).seed, nonnegative=past.nonnegative)
        if past.blocks:
            data = _completed(past, tensor, mode) if block.missing else tensor
            update = partial(
                growth.singleshot_online, past.form, Exact(data, problem, settings), mode
            )
            form, missed = data.attempt(update) if block.missing else update()
        else:
            if tensor.has_gaps:
                coverage.survey(tensor)
            solver = Exact(tensor, problem, settings)
            state = iterate(solver, solver.tol, solver.max_sweeps)
            form = state.form.times(1 / tensor.scale)
            missed = state.error * math.sqrt(tensor.energy) / tensor.scale
        missed *= math.sqrt(whole.places / whole.count)
        return replace(past, form=form, missed=math.hypot(past.missed, missed))

    def _fitted(self, past: Past) -> TuckerModel:
        form, estimate = past.form.times(1 / past.unit), past.missed / past.unit
        if self._settings is not None:
            form = orthonormalized(form, past.nonnegative)
        elif past.unseen.land is None:
            form, estimate = growth.truncated(form, estimate, past.ranks, past.nonnegative)
        else:
            ranks = capped(past.ranks, form.core.shape)
            problem = TuckerProblem(ranks, self._seed, nonnegative=past.nonnegative)
            form, distance = masked.fitted(past.target(self._budget), problem)
            estimate = math.sqrt(distance)
        method = "online" if self._settings is None else "singleshot-online"
        form = form.times(past.unit)
        return self._dressed(TuckerModel, form, method, estimate, orthonormal=not past.nonnegative)

    def _saved(self) -> dict[str, Any]:
        return {"singleshot": self._settings and asdict(self._settings)}

    @classmethod
    def _restored(cls, past: Past, fields: Mapping[str, Any]) -> Self:
        if past.course is not None:
            raise ValueError("This is a stream of a CP model. Open it with OnlineCP.load.")
        method: Any = Singleshot(**fields["singleshot"]) if fields["singleshot"] else "auto"
        return cls(past.ranks, method=method, nonnegative=past.nonnegative, **fields["options"])


def _completed(past: Past, tensor: BlockedTensor, mode: int) -> BlockedTensor:
    """The block, with the model's predictions in its gaps."""
    noise = past.missed / math.sqrt(past.unseen.places)
    model, _ = filling.predicted(
        orthonormalized(past.form), noise, tensor, mode, past.form.rank(mode)
    )
    return completed(tensor, model, np.ones([1] * tensor.ndim))


def _check_rank(rank: Any) -> None:
    """What can be checked before a block has shown the number and names of the modes."""
    dims = tuple(rank) if isinstance(rank, Mapping) else None
    order = len(rank) if dims or np.ndim(rank) else 1
    options.tucker_ranks(rank, [np.iinfo(np.int64).max] * order, dims)
