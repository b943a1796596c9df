"""A CP model of a tensor that grows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

from dtensor import options
from dtensor.blocked import BlockedTensor
from dtensor.formats.canonical import from_form
from dtensor.models import CPModel
from dtensor.objectives.constraints import NonNegative
from dtensor.objectives.penalties import Penalties
from dtensor.online.past import Past
from dtensor.online.stream import Stream
from dtensor.options import Modes, Seed
from dtensor.solvers.cp.following import followed
from dtensor.solvers.problem import CpProblem


class OnlineCP(Stream[CPModel]):
    """A CP model of a tensor that grows along any modes. Past blocks are never read again.

    It keeps the summary that `OnlineTucker` does, and refits the model to that after each block.
    Components keep their order and signs from one update to the next, so only the first model's
    weights are sure to descend.

    Parameters
    ----------
    rank : int
    nonnegative : bool, or modes
        As for `dtensor.cp`.
    spare, tol, memory, seed, progress
        As for `OnlineTucker`.

    Examples
    --------
    >>> import dtensor as dt
    >>> x, _ = dt.synthetic.cp((60, 50, 40), 3, noise=0.1)
    >>> model = dt.OnlineCP(3).partial_fit(x[:20]).partial_fit(x[20:], mode=0).model
    >>> model.shape, round(model.score(x), 2)
    ((60, 50, 40), 0.1)
    """

    def __init__(
        self,
        rank: int,
        *,
        nonnegative: Modes = False,
        spare: int | None = None,
        tol: float = 3e-3,
        memory: int | str | None = None,
        seed: Seed = 0,
        progress: bool | None = None,
    ) -> None:
        self._columns = options.integer(rank, "rank")
        super().__init__(self._columns, nonnegative, spare, tol, memory, seed, progress)

    def _updated(self, past: Past, tensor: BlockedTensor, mode: int) -> Past:
        past, seed = super()._updated(past, tensor, mode), self._plan(past).seed
        constraints = dict.fromkeys(past.nonnegative, NonNegative())
        problem = CpProblem(self._columns, seed, penalties=Penalties(constraints))
        old = past.course and past.course._replace(model=past.course.model.times(1 / past.unit))
        new = followed(past.target(self._budget), problem, old)
        model = new.model
        if old is None:
            model = from_form(CPModel, model, dtype=np.float64, signed=past.nonnegative).form
        return replace(past, course=new._replace(model=model.times(past.unit)))

    def _fitted(self, past: Past) -> CPModel:
        assert past.course is not None
        (model, error, *_), every = past.course, range(len(past.ranks))
        return self._dressed(CPModel, model, "online", error, signed=every, ordered=False)

    @classmethod
    def _restored(cls, past: Past, fields: Mapping[str, Any]) -> Self:
        if past.course is None:
            raise ValueError("This is a stream of a Tucker model. Open it with OnlineTucker.load.")
        return cls(
            len(past.course.model.weights), nonnegative=past.nonnegative, **fields["options"]
        )
