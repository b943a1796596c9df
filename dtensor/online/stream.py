"""What all streams share: taking blocks, keeping their summary, and saving."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Generic, Self

import numpy as np

from dtensor import options
from dtensor.blocked import BlockedTensor, Budget, serial_blas
from dtensor.formats.canonical import from_form
from dtensor.formats.factored import M
from dtensor.formats.labels import Labels
from dtensor.formats.matching import aligned, joined
from dtensor.formats.report import Report
from dtensor.kernels.forms import Form, Kruskal, Tucker
from dtensor.models import TuckerModel
from dtensor.models.loading import unpack
from dtensor.models.saving import pack
from dtensor.online import filling
from dtensor.online.past import Past
from dtensor.online.unseen import Unseen, census
from dtensor.options import Location, Modes, Rank, Seed, TensorLike
from dtensor.run.cautions import caution
from dtensor.run.job import Job
from dtensor.run.progress import watching
from dtensor.solvers.cp.following import Course
from dtensor.solvers.tucker import growth
from dtensor.solvers.tucker.truncation import Ranks, compressed
from dtensor.storage.encoding import decode, encode

KIND = "stream"


class Stream(ABC, Generic[M]):
    """A subclass says which model to make of the summary."""

    def __init__(
        self,
        rank: Rank,
        nonnegative: Modes,
        spare: int | None,
        tol: float,
        memory: int | str | None,
        seed: Seed,
        progress: bool | None,
    ) -> None:
        self._rank, self._nonnegative, self._progress = rank, nonnegative, progress
        self._spare = None if spare is None else options.integer(spare, "spare", 0)
        self._memory, self._seed = options.memory_bytes(memory), options.seed(seed)
        self._budget = Budget() if self._memory is None else Budget(self._memory, strict=True)
        self._tol = options.number(tol, "tol")
        self._past: Past | None = None
        self._model: M | None = None

    def __repr__(self) -> str:
        blocks = self._past.blocks if self._past else 0
        return f"{type(self).__name__}(rank={self._rank}, shape={self.shape}, blocks={blocks})"

    @property
    def shape(self) -> tuple[int, ...] | None:
        """Of everything seen; `None` before the first block."""
        return None if self._past is None else self._past.form.shape

    @property
    def model(self) -> M:
        """The model of everything seen. It has no `error`, but a `report.error_estimate`."""
        return self._made() if self._model is None else self._model

    def partial_fit(self, block: TensorLike, mode: Hashable = 0) -> Self:
        """Add the first block, or new slices at the end of `mode`.

        Parameters
        ----------
        block : array or path
            Any input of `dtensor.tucker`. It may have gaps, and may be lazy and larger than
            memory. In all other modes it must have the stream's present sizes.
        mode : int or str
            A mode, or its dimension name.

        Raises
        ------
        ValueError
            For a wrong shape, other labels or infinity. The stream is left as it was.
        """
        past = self._past
        if past and past.labels:
            block = aligned(block, past.labels, _axis(mode, len(past.ranks), past.labels))
        job = Job(block, "online", self._memory)
        tensor, labels, past = job.tensor, job.labels, past or self._nothing(job)
        tensor.allow_single()
        axis = _axis(mode, len(past.ranks), past.labels or labels)
        if past.blocks:
            what = f"To extend mode {axis} of a stream of shape {self.shape}, the block"
            job.require_slices(past.form.shape, axis, what)
            labels = joined(past.labels, labels, axis)
        if (past.unseen.slices or past.unseen.fibres) and not tensor.is_sparse:
            tensor.accept_gaps()

        with watching(tensor.meter, "online", self._progress, quick=True), serial_blas():
            past = tensor.attempt(partial(self._updated, past, tensor, axis))
        self._model = None
        self._past = replace(
            past,
            labels=labels,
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
        """Write the stream for `load`. Arguments and safety are as in `Model.save`."""
        from dtensor.storage import bundle

        past = self._begun()
        arrays, metadata = pack(TuckerModel(*past.form, labels=past.labels))
        kept = {k: v for k, v in vars(past).items() if k not in ("form", "labels")}
        fields = {
            "past": kept | {"unseen": vars(past.unseen)},
            "options": {k: getattr(self, f"_{k}") for k in ("spare", "tol", "memory", "seed")},
        }
        metadata["stream"] = encode(fields | self._saved(), arrays)
        bundle.write(
            bundle.Folder(path, storage_options), KIND, arrays, metadata, overwrite=overwrite
        )

    @classmethod
    def load(cls, path: Location, *, storage_options: Mapping[str, Any] | None = None) -> Self:
        """Read a saved stream. It carries on exactly as if it had never been saved."""
        from dtensor.storage import bundle

        arrays, metadata = bundle.read(bundle.Folder(path, storage_options), KIND)
        summary, fields = unpack(arrays, metadata), decode(metadata["stream"], arrays)
        assert isinstance(summary, TuckerModel)
        kept = fields["past"]
        kept["unseen"] = Unseen(**kept.get("unseen", {"shape": summary.shape}))
        if course := kept.get("course"):
            kept["course"] = Course(Kruskal(*course[0]), *course[1:])
        past = Past(summary.form, summary.labels, **kept)
        stream = cls._restored(past, fields)
        stream._past = past
        return stream

    @abstractmethod
    def _fitted(self, past: Past) -> M:
        """The model."""

    def _saved(self) -> dict[str, Any]:
        """The subclass's own options."""
        return {}

    @classmethod
    @abstractmethod
    def _restored(cls, past: Past, fields: Mapping[str, Any]) -> Self:
        """An empty stream with the saved options."""

    def _begun(self) -> Past:
        if self._past is None:
            raise ValueError("The stream has no data yet. Call partial_fit first.")
        return self._past

    def _nothing(self, job: Job) -> Past:
        """The past before the first block, which tells what the options mean."""
        ranks, nonnegative = self._ranks(job), job.modes(self._nonnegative, "nonnegative")
        return Past(Tucker(np.empty(()), []), job.labels, Unseen(()), ranks, nonnegative)

    def _ranks(self, job: Job) -> Ranks:
        unbounded = [np.iinfo(np.int64).max] * job.tensor.ndim
        return options.tucker_ranks(self._rank, unbounded, job.dims)

    def _plan(self, past: Past) -> growth.Plan:
        seed = int(np.random.SeedSequence([self._seed, past.blocks]).generate_state(1)[0])
        order = len(compressed(past.ranks))
        usual = 10 if order < 4 else 5 if order == 4 else 2
        spare = usual if self._spare is None else self._spare
        return growth.Plan(past.ranks, spare, self._tol, seed)

    def _updated(self, past: Past, tensor: BlockedTensor, mode: int) -> Past:
        if tensor.is_small:
            tensor.load()
        block, norm = Unseen(tensor.shape), None
        if tensor.has_gaps:
            tensor = filling.densified(tensor)
            block, norm = census(tensor, mode, past.unseen if past.blocks else None)
        if not (block.count or past.blocks):
            raise ValueError("The first block has no observed entries: all are NaN or masked.")
        whole = past.unseen.joined(block, mode) if past.blocks else block
        absorb = partial(self._absorbed, past, tensor, block, whole, mode)
        # A gap that is found only now must reach the caller, which begins again with a census.
        new = tensor.attempt(absorb) if tensor.has_gaps else absorb()
        norm = math.sqrt(tensor.measure_energy()) / tensor.scale if norm is None else norm
        new = replace(new, unseen=whole, norm=math.hypot(past.norm, norm))
        if not (math.isfinite(new.norm) and np.isfinite(new.form.core).all()):
            raise ValueError("The block's values are too large, or too far from the stream's.")
        return new

    def _absorbed(
        self, past: Past, tensor: BlockedTensor, block: Unseen, whole: Unseen, mode: int
    ) -> Past:
        """With the summary of the past and the block, which leave `whole` unseen."""
        plan = self._plan(past)
        if block.missing or past.unseen.slices or past.unseen.fibres:
            return filling.absorb(past, tensor, block, whole, mode, plan)
        if past.blocks:
            form, missed = growth.absorb(past.form, past.missed, tensor, mode, plan)
        else:
            form, missed = growth.summary(tensor, plan)
        return replace(past, form=form, missed=math.hypot(past.missed, missed))

    def _made(self) -> M:
        past = self._begun()
        with serial_blas():
            self._model = model = self._fitted(past)
        caution(model, math.prod(model.shape) + model.size, None)  # a young stream may be tiny
        return model

    def _dressed(
        self, kind: Callable[..., M], form: Form, method: str, estimate: float, **style: Any
    ) -> M:
        past = self._begun()
        report = Report(
            method=method,
            stop_reason="converged",
            history=(estimate,),
            passes=round(past.read / math.prod(form.shape), 9),
            seconds=past.seconds,
            error_estimate=estimate,
        )
        return from_form(
            kind,
            form,
            dtype=np.float32 if past.single else np.float64,
            report=report,
            labels=past.labels,
            nonnegative=past.nonnegative,
            unobserved=past.unseen.unobserved,
            **style,
        )


def _axis(mode: Hashable, order: int, labels: Labels | None) -> int:
    if isinstance(mode, bool) or not isinstance(mode, int | np.integer | str):
        raise TypeError(f"mode must be one mode's number or name, not {mode!r}.")
    return options.mode(mode, "mode", order, labels.dims if labels else None)
