"""A Tucker model of a tensor that grows."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np

from dtensor import options
from dtensor.blocked import BlockedTensor, serial_blas
from dtensor.formats.canonical import from_form
from dtensor.formats.labels import Labels
from dtensor.formats.matching import aligned, joined
from dtensor.formats.report import Report
from dtensor.kernels.forms import Tucker
from dtensor.models import TuckerModel
from dtensor.models.loading import unpack
from dtensor.models.saving import pack
from dtensor.options import Location, Modes, Rank, Seed, TensorLike
from dtensor.run.job import Job, on_complete_data
from dtensor.run.progress import watching
from dtensor.solvers.driver import iterate
from dtensor.solvers.problem import TuckerProblem
from dtensor.solvers.tucker import growth
from dtensor.solvers.tucker.blocks import orthonormalized
from dtensor.solvers.tucker.singleshot import Exact, Singleshot
from dtensor.solvers.tucker.truncation import Ranks, capped, compressed
from dtensor.storage.encoding import decode, encode

KIND = "stream"


@dataclass(frozen=True)
class _Past:
    """All that a stream keeps of its blocks. An update replaces it whole, or not at all."""

    form: Tucker
    labels: Labels | None
    ranks: Ranks
    nonnegative: tuple[int, ...]
    norm: float = 0.0
    """Of the data."""
    missed: float = 0.0
    """An estimate of the distance from `form` to the data."""
    single: bool = True
    """Whether every block was float32."""
    blocks: int = 0
    read: float = 0.0
    """In entries."""
    seconds: float = 0.0


class OnlineTucker:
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
        self._rank, self._nonnegative, self._progress = rank, nonnegative, progress
        self._spare = None if spare is None else options.integer(spare, "spare", 0)
        self._memory, self._seed = options.memory_bytes(memory), options.seed(seed)
        self._tol = options.number(tol, "tol")
        self._past: _Past | None = None
        self._model: TuckerModel | None = None

    def __repr__(self) -> str:
        blocks = self._past.blocks if self._past else 0
        return f"OnlineTucker(rank={self._rank}, shape={self.shape}, blocks={blocks})"

    @property
    def shape(self) -> tuple[int, ...] | None:
        """Of everything seen; `None` before the first block."""
        return None if self._past is None else self._past.form.shape

    @property
    def model(self) -> TuckerModel:
        """The model of everything seen. It has no `error`, but a `report.error_estimate`."""
        if self._model is None:
            with serial_blas():
                self._model = self._fit_model()
        return self._model

    def partial_fit(self, block: TensorLike, mode: Hashable = 0) -> Self:
        """Add the first block, or new slices at the end of `mode`.

        Parameters
        ----------
        block : array or path
            Any input of `dtensor.tucker`, without missing values. It may be lazy and larger than
            memory. In all other modes it must have the stream's present sizes.
        mode : int or str
            A mode, or its dimension name.

        Raises
        ------
        ValueError
            For a wrong shape, other labels, NaN or infinity. The stream is left as it was.
        """
        past = self._past
        if past and past.labels:
            block = aligned(block, past.labels, _axis(mode, len(past.ranks), past.labels))
        job = Job(block, "online_tucker", self._memory)
        tensor, labels, past = job.tensor, job.labels, past or self._nothing(job)
        tensor.allow_single()
        axis = _axis(mode, len(past.ranks), past.labels or labels)
        if past.blocks:
            what = f"To extend mode {axis} of a stream of shape {self.shape}, the block"
            job.require_slices(past.form.shape, axis, what)
            labels = joined(past.labels, labels, axis)

        with watching(tensor.meter, "online", self._progress, quick=True):
            update = partial(self._update, past, tensor, axis)
            form, missed = on_complete_data(tensor, update, "A stream")
        norm = math.hypot(past.norm, math.sqrt(tensor.measure_energy()) / tensor.scale)
        if not (math.isfinite(norm) and np.isfinite(form.core).all()):
            raise ValueError("The block's values are too large, or too far from the stream's.")
        self._model = None
        self._past = replace(
            past,
            form=form,
            labels=labels,
            norm=norm,
            missed=math.hypot(past.missed, missed),
            single=bool(past.single and tensor.dtype == np.float32),
            blocks=past.blocks + 1,
            read=past.read + tensor.meter.passes * tensor.size,
            seconds=past.seconds + job.seconds,
        )
        return self

    def save(
        self,
        path: Location,
        overwrite: bool = False,
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """Write the stream for `OnlineTucker.load`. Arguments and safety are as in `Model.save`."""
        from dtensor.storage import bundle

        past = self._begun()
        arrays, metadata = pack(TuckerModel(*past.form, labels=past.labels))
        fields = {
            "past": {k: v for k, v in vars(past).items() if k not in ("form", "labels")},
            "singleshot": self._settings and asdict(self._settings),
            "options": {k: getattr(self, f"_{k}") for k in ("spare", "tol", "memory", "seed")},
        }
        metadata["stream"] = encode(fields, arrays)
        bundle.write(
            bundle.Folder(path, storage_options), KIND, arrays, metadata, overwrite=overwrite
        )

    @classmethod
    def load(cls, path: Location, *, storage_options: Mapping[str, Any] | None = None) -> Self:
        """Read a saved stream. It carries on exactly as if it had never been saved."""
        from dtensor.storage import bundle

        arrays, metadata = bundle.read(bundle.Folder(path, storage_options), KIND)
        kept, fields = unpack(arrays, metadata), decode(metadata["stream"], arrays)
        assert isinstance(kept, TuckerModel)
        past = _Past(kept.form, kept.labels, **fields["past"])
        method: Any = Singleshot(**fields["singleshot"]) if fields["singleshot"] else "auto"
        stream = cls(past.ranks, method=method, nonnegative=past.nonnegative, **fields["options"])
        stream._past = past
        return stream

    def _begun(self) -> _Past:
        if self._past is None:
            raise ValueError("The stream has no data yet. Call partial_fit first.")
        return self._past

    def _nothing(self, job: Job) -> _Past:
        """The past before the first block, which tells what the options mean."""
        tensor = job.tensor
        ranks = options.tucker_ranks(self._rank, [np.iinfo(np.int64).max] * tensor.ndim, job.dims)
        if self._settings is not None and capped(ranks, tensor.shape) != ranks:
            raise ValueError(
                f'With method="singleshot" the first block, of shape {tensor.shape}, must be at '
                f'least as large as the rank, {tuple(ranks)}. Method "auto" can start from less.'
            )
        nonnegative = job.modes(self._nonnegative, "nonnegative")
        return _Past(Tucker(np.empty(()), []), job.labels, ranks, nonnegative)

    def _update(self, past: _Past, tensor: BlockedTensor, mode: int) -> tuple[Tucker, float]:
        """The next form, and its distance to the block joined to the last form."""
        if tensor.is_small:
            tensor.load()
        seed = int(np.random.SeedSequence([self._seed, past.blocks]).generate_state(1)[0])
        if self._settings is None:
            order = len(compressed(past.ranks))
            usual = 10 if order < 4 else 5 if order == 4 else 2
            spare = usual if self._spare is None else self._spare
            plan = growth.Plan(past.ranks, spare, self._tol, seed)
            if past.blocks:
                return growth.absorb(past.form, past.missed, tensor, mode, plan)
            return growth.summary(tensor, plan)
        problem = TuckerProblem(past.ranks, seed, nonnegative=past.nonnegative)
        solver = Exact(tensor, problem, self._settings)
        if past.blocks:
            return growth.singleshot_online(past.form, solver, mode)
        state = iterate(solver, solver.tol, solver.max_sweeps)
        distance = state.error * math.sqrt(tensor.energy) / tensor.scale
        return state.form.times(1 / tensor.scale), distance

    def _fit_model(self) -> TuckerModel:
        past = self._begun()
        norm = past.norm or 1.0
        form, estimate = past.form.times(1 / norm), past.missed / norm
        if self._settings is None:
            form, estimate = growth.truncated(form, estimate, past.ranks, past.nonnegative)
        else:
            form = orthonormalized(form, past.nonnegative)
        report = Report(
            method="online" if self._settings is None else "singleshot-online",
            stop_reason="converged",
            history=(estimate,),
            passes=round(past.read / math.prod(form.shape), 9),
            seconds=past.seconds,
            error_estimate=estimate,
        )
        return from_form(
            TuckerModel,
            form.times(norm),
            dtype=np.float32 if past.single else np.float64,
            report=report,
            labels=past.labels,
            orthonormal=not past.nonnegative,
            nonnegative=past.nonnegative,
        )


def _check_rank(rank: Any) -> None:
    """What can be checked before a block has shown the number and names of the modes."""
    dims = tuple(rank) if isinstance(rank, Mapping) else None
    order = len(rank) if dims or np.ndim(rank) else 1
    options.tucker_ranks(rank, [np.iinfo(np.int64).max] * order, dims)


def _axis(mode: Hashable, order: int, labels: Labels | None) -> int:
    if isinstance(mode, bool) or not isinstance(mode, int | np.integer | str):
        raise TypeError(f"mode must be one mode's number or name, not {mode!r}.")
    return options.mode(mode, "mode", order, labels.dims if labels else None)
