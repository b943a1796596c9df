"""What the subcommands do. Each imports what it needs, so that `--help` is instant."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import dtensor
from dtensor.run.interrupts import Interrupted

_BOUNDS = ("max_error", "rmse", "max_abs_error")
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
    source: list[str],
    output: str,
    factors: str | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    **options: Any,
) -> int:
    from dtensor.cli import describe, inputs
    from dtensor.io.series import paths_of
    from dtensor.models import tables
    from dtensor.models.saving import KIND
    from dtensor.storage import bundle, staging

    paths = paths_of(source)
    roles = {"output": output, "checkpoint": options.get("checkpoint"), "factors": factors}
    written = {role: path for role, path in roles.items() if path is not None}
    for role, path in written.items():
        for other in paths:
            staging.check_apart(other, path, role)
        for name, other in written.items():
            if name != role:
                staging.check_apart(other, path, role, name)
    bundle.check_destination(bundle.Folder(output), KIND, overwrite=overwrite)
    if factors is not None:
        tables.check_destination(_local(factors), overwrite)
    x = inputs.of_fit(paths, options)
    with _scheduler(options, quiet):
        try:
            model = getattr(dtensor, call)(x, progress=not quiet, **options)
        except Interrupted as stop:
            say("error", f"interrupted by {stop.signal.name}; {_keep(stop.model, output)}")
            return 128 + stop.signal
        model.save(output, overwrite)
    if factors is not None:
        tables.write_factors(model, _local(factors), overwrite)
    if not quiet:
        saved = {"saved": output, **describe.of_files(output, paths, x), "factors": factors}
        describe.show(describe.of_model(model) | saved)
    return 0


def compress(
    source: list[str],
    output: str,
    variable: str | None = None,
    along: int | str | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    **options: Any,
) -> None:
    from dataclasses import replace

    from dtensor.cli import inputs
    from dtensor.io.series import bytes_on_disk, paths_of
    from dtensor.storage import staging

    paths = paths_of(source)
    for path in paths:
        staging.check_apart(path, output)
    x = inputs.array(paths, variable, along, whole=True)
    limits = _limits(options, x)
    with _scheduler(options, quiet):
        done = dtensor.compress(x, output, overwrite=overwrite, progress=not quiet, **limits)
    if not quiet:
        print(replace(done, input_bytes=bytes_on_disk(paths)))


def _limits(options: dict[str, Any], x: Any) -> dict[str, Any]:
    """The bounds, taken out of `options`. A plain number is for the variables that none names."""
    from dtensor.io.variables import data_variables

    given = {kind: options.pop(kind) for kind in _BOUNDS if kind in options}
    names = [name for pairs in given.values() for name, _ in pairs]
    if not names:
        raise ValueError("Give a bound: --max-error, --rmse or --max-abs-error.")
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"There are two bounds for {twice[0] or 'all variables'}.")
    limits: dict[str, Any] = {kind: dict(pairs) for kind, pairs in given.items()}
    for kind, sizes in limits.items():
        if (size := sizes.pop("", None)) is not None:
            fields = data_variables(x.variables) if hasattr(x, "data_vars") else ()
            limits[kind] = {n: size for n in fields if n not in names} | sizes if sizes else size
    return limits


def _keep(model: Any, output: str) -> str:
    """An unfinished model must not pass for the output, nor replace a finished one."""
    if model is None:
        return "there was no model yet"
    path = f"{output.rstrip('/')}.interrupted"
    model.save(path, overwrite=True)
    return f"the best model so far is in {path}"


@contextmanager
def _scheduler(options: dict[str, Any], quiet: bool) -> Iterator[None]:
    with _client(options) as client:
        if client is not None and not quiet:
            print("dashboard ", client.dashboard_link, flush=True)
        yield


def _client(options: dict[str, Any]) -> AbstractContextManager[Any]:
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


def plan(source: list[str], **options: Any) -> None:
    from dtensor.cli import inputs
    from dtensor.io.series import paths_of

    where: dict[str, Any] = {n: options.pop(n, None) for n in ("scheduler", "scheduler_file")}
    x = inputs.of_fit(paths_of(source), options)
    with _client(where):
        print(dtensor.plan(x, **options))


def info(source: str, variable: str | None = None) -> None:
    from dtensor import checkpoints
    from dtensor.cli import describe, inputs
    from dtensor.io.series import paths_of
    from dtensor.io.variables import SeveralArrays

    if not inputs.is_model(source):
        try:
            arrays = {variable: inputs.array(paths_of(source), variable)}
        except SeveralArrays as several:
            arrays = {name: dtensor.open(source, name) for name in several.names}
        describe.show(describe.of_arrays(arrays, source))
    elif checkpoints.is_checkpoint(source):
        describe.show(checkpoints.describe(source))
    else:
        describe.show(describe.of_model(dtensor.load(source)) | describe.of_files(source))


def reconstruct(
    source: str,
    output: str,
    overwrite: bool = False,
    quiet: bool = False,
    dtype: str | None = None,
    **options: Any,
) -> None:
    from dtensor.cli import describe, reconstruction
    from dtensor.io.series import paths_of
    from dtensor.models.export import export
    from dtensor.storage import staging

    target = _local(output)
    for path in paths_of([source, *options.get("residual", ())]):
        staging.check_apart(path, output)
    kind = reconstruction.dtype_named(dtype)
    x = reconstruction.tensor(source, **options)
    export(x, target, overwrite=overwrite, dtype=kind)
    if not quiet:
        rows = {} if hasattr(x, "data_vars") else describe.of_tensor(x.astype(kind or x.dtype))
        describe.show(rows | {"saved": output} | describe.of_files(output))


def _local(path: str) -> Path:
    if "://" in path:
        raise ValueError(f"The output must be a local path, not the URL {path}.")
    return Path(path).expanduser()
