"""`dtensor.plan`."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from dask.blockwise import Blockwise
from dask.utils import format_bytes, key_split

from dtensor import api, options
from dtensor.blocked import sizing
from dtensor.blocked.graph import Scheduler
from dtensor.blocked.sources import InGraph, Source
from dtensor.formats.units import Preprocessing
from dtensor.planning import footprint
from dtensor.planning.outline import cp_outline, tucker_outline
from dtensor.run.fitting import Fit
from dtensor.run.problems import cp_problem, tucker_problem
from dtensor.solvers import methods

_MODELS: dict[str, tuple[Any, ...]] = {
    "tucker": (api.tucker, tucker_problem, tucker_outline),
    "cp": (api.cp, cp_problem, cp_outline),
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
        For data close to the model. Harder data takes more sweeps.
    passes_per_sweep, most_passes : float
        What each further sweep adds, and the passes at which the fit's limits end it.
    tasks : int
        The most tiles in one pass. Each is a task, though a cluster takes small ones in batches.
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

    def __repr__(self) -> str:
        passes = f"about {self.passes:.3g} of {format_bytes(self.nbytes)}"
        if self.passes_per_sweep:
            passes += f"; {self.passes_per_sweep:.3g} per sweep, up to {self.most_passes:.0f}"
        threads = f"{self.threads} thread{'s' * (self.threads != 1)}"
        rows = [
            ("fit", f"{self.model}, {self.method}"),
            ("passes", passes),
            ("tasks", f"{self.tasks:,} per pass, on tiles of {' x '.join(map(str, self.tile))}"),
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
    call, pose, outline_of = _MODELS[model]
    given = inspect.signature(call).bind(x, rank, **fit_options)
    given.apply_defaults()
    fit = Fit(x, model, method, _with(options.Controls, given.arguments))
    name = fit.method.name
    problem = _with(pose, given.arguments | {"fit": fit})

    tensor, source, controls = fit.tensor, fit.tensor.source, fit.controls
    scheduler = _scheduler(source, workers, threads, worker_memory)
    remote = scheduler.remote
    sizing.require_chunk(source, tensor.budget, scheduler)
    extra = 0
    if fit.center or fit.scale:  # a pass for the means and scales, and perhaps one for the error
        tensor, extra = Preprocessing().apply(tensor), 1 + bool(fit.scale or name == "one-pass")
    fit.choose_precision(tensor)
    solver = fit.method.solver(tensor, problem)
    outline = outline_of(tensor, problem, name, solver)
    passes = [footprint.of_pass(tensor, question, scheduler) for question in outline.questions]

    answer = max(p.answer for p in passes)
    client = footprint.of_solver(tensor, outline, answer, remote)
    if controls.checkpoint is not None:  # answers wait to be saved, and are packed for that
        client += 4 * answer + footprint.of_solver(tensor, outline, 0, remote)
    client += max(p.shares + (0 if remote else p.reading) for p in passes)

    def total(sweeps: int) -> float:
        count = extra + outline.first + outline.each * (min(sweeps, most) - 1)
        return min(count, controls.max_passes or math.inf)

    most = controls.max_sweeps or solver.max_sweeps
    return Plan(
        model,
        name,
        source.nbytes,
        passes=total(most if controls.tol == 0 else outline.sweeps),
        passes_per_sweep=outline.each,
        most_passes=total(most),
        tasks=max(p.tasks for p in passes),
        tile=max((p.tile for p in passes), key=math.prod),
        workers=scheduler.workers * remote,
        threads=scheduler.threads,
        worker_memory=max(footprint.of_worker(tensor, p) for p in passes) if remote else 0,
        client_memory=client,
        upstream=_upstream(source),
        notes=_notes(source, problem),
    )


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
        if isinstance(layer, Blockwise) or any(map(_computes, layer.values()))
    )
    return tuple(dict.fromkeys(map(key_split, lazy)))


def _computes(node: Any) -> bool:
    """Whether a graph's node is a task, rather than data or a future."""
    return hasattr(node, "func") or (type(node) is tuple and bool(node) and callable(node[0]))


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
