"""What the subcommands do. Each imports what it needs, so that `--help` is instant."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import dtensor
from dtensor.run.interrupts import Interrupted

_BATCH_OPTIONS = ("walltime", "queue", "account", "interface")
_CLUSTER_OPTIONS = ("workers", "threads", "worker_memory", "dashboard_port", *_BATCH_OPTIONS)


def say(level: str, message: object) -> None:
    words = str(message).split()
    if "://" in str(message):
        from dtensor.io.urls import redacted

        words = [redacted(word) if "://" in word else word for word in words]
    print(f"dtensor: {level}:", *words, file=sys.stderr)


def fit(
    call: str,
    source: str,
    output: str,
    variable: str | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    **options: Any,
) -> int:
    from dtensor.cli import describe
    from dtensor.models.saving import KIND
    from dtensor.storage import bundle

    _check_apart(source, output)
    if "checkpoint" in options:
        _check_apart(source, options["checkpoint"], "checkpoint")
        _check_apart(options["checkpoint"], output, "output", "checkpoint")
        _check_apart(output, options["checkpoint"], "checkpoint", "output")
    bundle.check_destination(bundle.Folder(output), KIND, overwrite=overwrite)
    x = _open(source, variable)
    with _scheduler(options) as client:
        if client is not None and not quiet:
            print("dashboard ", client.dashboard_link, flush=True)
        try:
            model = getattr(dtensor, call)(x, progress=not quiet, **options)
        except Interrupted as stop:
            say("error", f"interrupted by {stop.signal.name}; {_keep(stop.model, output)}")
            return 128 + stop.signal
        model.save(output, overwrite)
    if not quiet:
        describe.show(describe.of_model(model) | {"saved": output})
    return 0


def _keep(model: Any, output: str) -> str:
    """An unfinished model must not pass for the output, nor replace a finished one."""
    if model is None:
        return "there was no model yet"
    path = f"{output.rstrip('/')}.interrupted"
    model.save(path, overwrite=True)
    return f"the best model so far is in {path}"


def _scheduler(options: dict[str, Any]) -> AbstractContextManager[Any]:
    """The client that the options ask for, if any. They are taken out of `options`."""
    kind = options.pop("cluster", None)
    settings = {name: options.pop(name) for name in _CLUSTER_OPTIONS if name in options}
    for name in settings:
        if kind is None or (kind == "local" and name in _BATCH_OPTIONS):
            which = " slurm or pbs" if name in _BATCH_OPTIONS else ""
            raise ValueError(f"--{name.replace('_', '-')} needs --cluster{which}.")
    if kind is not None:
        from dtensor import clusters

        settings = {name.removeprefix("worker_"): value for name, value in settings.items()}
        return clusters.local(**settings) if kind == "local" else clusters.batch(kind, **settings)
    address, file = options.pop("scheduler", None), options.pop("scheduler_file", None)
    if address is None and file is None:
        return nullcontext()
    if file is not None and not os.path.isfile(file):  # Dask would wait for it forever
        raise FileNotFoundError(f"The scheduler file {file} does not exist.")
    if not (address or file):  # Dask would start a cluster of its own
        raise ValueError("The scheduler's address is empty.")
    from distributed import Client

    return Client(address, scheduler_file=file)


def plan(source: str, variable: str | None = None, **options: Any) -> None:
    where: dict[str, Any] = {n: options.pop(n, None) for n in ("scheduler", "scheduler_file")}
    x = _open(source, variable)
    with _scheduler(where):
        print(dtensor.plan(x, **options))


def info(source: str, variable: str | None = None) -> None:
    from dtensor import checkpoints
    from dtensor.cli import describe

    if not _is_model(source):
        describe.show(describe.of_data(_open(source, variable)))
    elif checkpoints.is_checkpoint(source):
        describe.show(checkpoints.describe(source))
    else:
        describe.show(describe.of_model(dtensor.load(source)))


def reconstruct(
    source: str, output: str, overwrite: bool = False, quiet: bool = False, fill: bool = False
) -> None:
    from dtensor.cli import describe
    from dtensor.models.export import export

    if "://" in output:
        raise ValueError(f"The output must be a local path, not the URL {output}.")
    _check_apart(source, output)
    model = dtensor.load(source)
    export(model.filled() if fill else model, Path(output).expanduser(), overwrite=overwrite)
    if not quiet:
        describe.show(describe.of_tensor(model) | {"saved": output})


def _is_model(path: str) -> bool:
    from dtensor.storage import bundle

    return bundle.is_bundle(bundle.Folder(path))


def _open(path: str, variable: str | None) -> Any:
    if _is_model(path):
        raise ValueError(f"{path} is a model, not data. `dtensor reconstruct` writes its tensor.")
    return dtensor.open(path) if variable is None else dtensor.open(path, variable=variable)


def _check_apart(source: str, output: str, inner: str = "output", outer: str = "input") -> None:
    from dtensor.storage.folder import Folder

    first, second = Folder(source), Folder(output)
    if type(first.fs) is type(second.fs) and Path(second.root).is_relative_to(first.root):
        raise ValueError(
            f"The {inner} {output} is the {outer} or lies inside it. Choose another path."
        )
