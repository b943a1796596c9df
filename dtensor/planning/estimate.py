"""`dtensor.plan`."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from dask.blockwise import Blockwise
from dask.utils import format_bytes, key_split

from dtensor import api, options
from dtensor.blocked import BlockedTensor, footprint, keeping, sizing
from dtensor.blocked.graph import Scheduler
from dtensor.blocked.sources import InGraph, Source, origin
from dtensor.blocked.upstream import computes
from dtensor.formats.units import Preprocessing
from dtensor.run.fitting import Fit
from dtensor.run.problems import cp_problem, tucker_problem
from dtensor.run.weighing import Weighing
from dtensor.solvers import methods
from dtensor.solvers.outline import Outline

_CHUNK_BYTES = 2**17  # a guess at the nonzeros in a lazy sparse chunk
_MODELS: dict[str, tuple[Any, ...]] = {
    "tucker": (api.tucker, tucker_problem),
    "cp": (api.cp, cp_problem),
}


@dataclass(frozen=True, repr=False)
class Plan:
    """What a fit will cost. Memory is in bytes, beside the interpreter and an input in memory.

    Attributes
    ----------
    model, method : str
    nbytes : int
        The data's size: what one pass reads.
    passes : float
        The reads of the source that such a fit usually takes: up to half fewer on data close to
        the model, and up to twice as many on hard data. `notes` say if gaps would change that.
    passes_per_sweep, most_passes : float
        What each further sweep adds, and the passes at which the fit's limits end it.
    tasks : int
        The most tiles in one pass. A task takes a run of them.
    tile : tuple of int
        The shape of the largest tile.
    workers, threads : int
        Worker processes, or 0 if the fit runs in this one; and the threads of each.
    worker_memory, client_memory : int
        Upper estimates for each worker, and for the calling process. Without workers, the
        calling process does their part too.
    upstream : tuple of str
        The lazy Dask operations that each pass repeats.
    notes : tuple of str
    kept : int
        The bytes of the data that stay in memory, here or on the workers, and are read only once.
    """

    model: str
    method: str
    nbytes: int
    passes: float
    passes_per_sweep: float
    most_passes: float
    tasks: int
    tile: tuple[int, ...]
    workers: int
    threads: int
    worker_memory: int
    client_memory: int
    upstream: tuple[str, ...]
    notes: tuple[str, ...]
    kept: int = 0

    def __repr__(self) -> str:
        passes = f"about {self.passes:.3g} of {format_bytes(self.nbytes)}"
        if self.passes_per_sweep:
            passes += f"; {self.passes_per_sweep:.3g} per sweep, up to {self.most_passes:.0f}"
        threads = f"{self.threads} thread{'s' * (self.threads != 1)}"
        rows = [
            ("fit", f"{self.model}, {self.method}"),
            ("passes", passes),
            *([("kept", f"{format_bytes(self.kept)} of the data")] if self.kept else []),
            ("tiles", f"{self.tasks:,} per pass, of {' x '.join(map(str, self.tile))}"),
            (
                "workers",
                f"{self.workers} with {threads} and up to {format_bytes(self.worker_memory)} each"
                if self.workers
                else f"none; {threads} in the client",
            ),
            ("client", f"up to {format_bytes(self.client_memory)}"),
            ("upstream", ", ".join(self.upstream) or "none"),
            *(("note", note) for note in self.notes),
        ]
        return "\n".join(f"{name:<11}{text}" for name, text in rows)


def plan(
    x: options.TensorLike,
    rank: options.Rank | None = None,
    *,
    model: Literal["tucker", "cp"] | None = None,
    workers: int | None = None,
    threads: int | None = None,
    worker_memory: int | str | None = None,
    **fit_options: Any,
) -> Plan:
    """Say what a fit would cost on the active scheduler, without reading any data.

    Parameters
    ----------
    x, rank, **fit_options
        As for `tucker` or `cp`.
    model : {"tucker", "cp"}, optional
        By default Tucker, unless `method` is one of CP's.
    workers, threads, worker_memory : optional
        Plan for a cluster of this many workers, with these threads and this memory each.

    Raises
    ------
    MemoryError
        If the fit would be refused.

    Examples
    --------
    >>> import dtensor as dt
    >>> x, _ = dt.synthetic.cp((2000, 2000, 2000), 5)
    >>> dt.plan(x, 5, method="one-pass", workers=16).passes
    1
    """
    method = fit_options.get("method", "auto")
    model = model or (
        "tucker" if getattr(method, "name", method) in methods.named("tucker") else "cp"
    )
    if model not in _MODELS:
        raise ValueError(f'model must be "tucker" or "cp", not {model!r}.')
    call, pose = _MODELS[model]
    given = inspect.signature(call).bind(x, rank, **fit_options)
    given.apply_defaults()
    fit = Fit(x, model, method, _with(options.Controls, given.arguments))
    name = fit.method.name
    problem = _with(pose, given.arguments | {"fit": fit})

    weighing = Weighing(fit.weighting, fit.tensor, problem)
    tensor, source, controls = weighing.absorbed(weighing.data), fit.tensor.source, fit.controls
    scheduler = _scheduler(source, workers, threads, worker_memory)
    remote = scheduler.remote
    sizing.require_chunk(source, tensor.budget, scheduler)
    extra = 0
    if fit.center or fit.scale:  # a pass for the means and scales, and perhaps one for the error
        tensor, extra = Preprocessing().apply(tensor), 1 + bool(fit.scale or name == "one-pass")
    fit.require_memory(problem, fit.tensor)
    fit.choose_precision(tensor)
    solver = fit.method.solver(tensor, problem)
    outline, most = solver.outline(), controls.max_sweeps or solver.max_sweeps
    passes = [footprint.of_pass(tensor, question, scheduler) for question in outline.questions]

    # During a pass the solver's workspace is free, and only its models remain.
    reading = max(p.answer + p.shares + (0 if remote else p.reading) for p in passes)
    peak = outline.peak(tensor)
    client = max(peak, outline.held // 2 + reading) + footprint.SCRATCH
    if remote:  # a cluster's messages leave holes in the heap
        client += outline.held
    if controls.checkpoint is not None:  # answers wait to be saved, and are packed for that
        client += 4 * max(p.answer for p in passes) + outline.held + footprint.SCRATCH

    again = extra or outline.passes > 1
    rooms = (keeping.capacity(tensor.source, tensor.budget, scheduler, peak, p) for p in passes)
    kept = min(rooms) if again else 0
    unkept = max(1 - kept * scheduler.workers / (origin(tensor.source).nbytes or 1), 0)

    def total(outline: Outline, sweeps: int | None = None) -> float:
        sweeps = sweeps or (most if controls.tol == 0 else min(outline.sweeps, most))
        count = min(extra + outline._replace(sweeps=sweeps).passes, controls.max_passes or math.inf)
        return min(count, 1 + (count - 1) * unkept)

    reads, notes = _reads(tensor, name, outline), _notes(source, problem)
    if reads is not outline and source.sparse and not (source.local or tensor.is_small):
        notes += (f"With too many nonzeros to keep, it takes about {total(outline):.0f} passes.",)
    if not (tensor.has_gaps or tensor.is_sparse) and fit.takes_gaps():
        tensor.has_gaps = True
        count = total(_reads(tensor, name, fit.method.solver(tensor, problem).outline()))
        if count > total(reads):
            notes += (f"With gaps, which only a read can show, it takes about {count:.0f} passes.",)
    return Plan(
        model,
        name,
        source.nbytes,
        passes=total(reads),
        passes_per_sweep=reads.each * unkept,
        most_passes=total(reads, most),
        tasks=max(p.tasks for p in passes),
        tile=max((p.tile for p in passes), key=math.prod),
        workers=scheduler.workers * remote,
        threads=scheduler.threads,
        worker_memory=max(footprint.of_worker(source, p) for p in passes) + kept if remote else 0,
        client_memory=client + (0 if remote else kept),
        kept=round((1 - unkept) * source.nbytes),
        upstream=_upstream(source),
        notes=notes,
    )


def _reads(tensor: BlockedTensor, method: str, outline: Outline) -> Outline:
    """The outline with the passes of a `load`, if the default would keep the tensor."""
    source = tensor.source
    chunks = math.prod(len(edges) - 1 for edges in source.edges)
    nbytes = source.nbytes if source.local else chunks * _CHUNK_BYTES
    few = source.sparse and tensor.keeps_nonzeros(nbytes)
    if method != "auto" or not (tensor.is_small or few):
        return outline
    passes = 1 + tensor.has_gaps if tensor.is_small else 1 if source.local else 3
    return outline._replace(first=passes, each=0)


def _with(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    return function(**{name: arguments[name] for name in inspect.signature(function).parameters})


def _scheduler(source: Source, workers: Any, threads: Any, memory: Any) -> Scheduler:
    """The active scheduler, changed as asked."""
    scheduler = Scheduler(source, wait=False)
    if not source.local and (workers is not None or memory is not None):
        scheduler.threads = scheduler.threads if scheduler.remote else 1
        scheduler.remote = True
        if workers is not None:
            scheduler.workers = options.integer(workers, "workers")
        scheduler.memory_limit = options.memory_bytes(memory) or scheduler.memory_limit
    if threads is not None:
        scheduler.threads = options.integer(threads, "threads")
    return scheduler


def _upstream(source: Source) -> tuple[str, ...]:
    if not isinstance(source, InGraph):
        return ()
    graph = source.array.__dask_graph__()
    layers = getattr(graph, "layers", {source.array.name: graph}).items()
    # Listing a Blockwise layer's tasks could take hours.
    lazy = (
        name
        for name, layer in layers
        if isinstance(layer, Blockwise) or any(map(computes, layer.values()))
    )
    return tuple(dict.fromkeys(map(key_split, lazy)))


def _notes(source: Source, problem: Any) -> tuple[str, ...]:
    notes = {
        "Chunks share upstream work, whose time and memory are not counted here. Write the array "
        "to a store or persist it first; to subtract a mean, use center.": source.entangled,
        "The figures are for a first guess at the ranks, which max_error may raise.": getattr(
            problem, "max_error", None
        ),
        "The memory of sparse chunks shows only when they are read, and is not counted.": (
            source.sparse and not source.local
        ),
    }
    return tuple(note for note, applies in notes.items() if applies)
