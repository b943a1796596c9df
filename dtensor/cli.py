"""The `dtensor` command. Each subcommand imports what it needs, so that `--help` is instant."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NoReturn

import dtensor
from dtensor.interrupts import Interrupted

_BAD_INPUT = (ValueError, TypeError, OSError, MemoryError, ImportError)
_TUCKER_METHODS = "auto, hosvd, hooi, one-pass, singleshot or singleshot-inexact"
_CP_METHODS = "auto, als, sketched or mwu"
_BATCH_OPTIONS = ("walltime", "queue", "account", "interface")
_CLUSTER_OPTIONS = ("workers", "threads", "worker_memory", "dashboard_port", *_BATCH_OPTIONS)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    try:
        options = vars(_parser().parse_args(argv))
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            return options.pop("run")(**options) or 0
    except _BAD_INPUT as error:
        _say("error", str(error) or type(error).__name__)
        return 2
    except KeyboardInterrupt:
        _say("error", "interrupted")
        return 130


def _say(level: str, message: object) -> None:
    print(f"dtensor: {level}:", *str(message).split(), file=sys.stderr)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An option that is not given stays absent, so the library's defaults are the only ones.
        super().__init__(argument_default=argparse.SUPPRESS, allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print("dtensor", dtensor.__version__)
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="dtensor", description=dtensor.__doc__)
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(required=True, title="commands")

    def command(name: str, summary: str, source: str, **defaults: Any) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.add_argument("source", metavar=source.split()[-1].upper(), help=source)
        sub.set_defaults(**defaults)
        return sub

    data = "the file or store with the data"
    tucker = command("tucker", "fit a Tucker model", data, run=_fit, call="tucker")
    cp = command("cp", "fit a CP model", data, run=_fit, call="cp")
    plan = command("plan", "say what a fit would cost, without reading the data", data, run=_plan)
    plan.add_argument("--model", choices=["tucker", "cp"], help="by default, tucker")
    for sub in tucker, plan:
        size = sub.add_mutually_exclusive_group(required=True)
        size.add_argument(
            "--rank",
            type=_tucker_rank,
            help="20 for every mode, 20,40,40 or time=20,lat=40; none leaves a mode uncompressed",
        )
        size.add_argument("--max-error", type=float, help="the relative error to stay within")
    cp.add_argument("--rank", type=int, required=True, help="the number of components")
    for sub in cp, plan:
        sub.add_argument("--starts", type=int, help="the number of CP starting points to try")
        sub.add_argument("--l1", type=float, help="a penalty on the CP factors' 1-norms")
    either = f"{_TUCKER_METHODS}; for CP, {_CP_METHODS}"
    for sub, methods in (tucker, _TUCKER_METHODS), (cp, _CP_METHODS), (plan, either):
        _add_fit_options(sub, methods)
        _add_cluster_options(sub, starts=sub is not plan)

    info = command("info", "describe data, a model or a checkpoint", "its path", run=_info)
    reconstruct = command(
        "reconstruct", "write a model's dense tensor", "a saved model", run=_reconstruct
    )
    reconstruct.add_argument(
        "--fill", action="store_true", help="extrapolate where nothing was observed, instead of NaN"
    )
    for sub in tucker, cp, plan, info:
        sub.add_argument("--variable", help="the array to use, where the file holds several")
    model = "the folder to save the model in"
    for sub, output in (tucker, model), (cp, model), (reconstruct, "a .npy file or Zarr folder"):
        sub.add_argument("-o", "--output", required=True, help=output)
        sub.add_argument("--overwrite", action="store_true", help="replace an earlier output")
        sub.add_argument("-q", "--quiet", action="store_true", help="print only problems")
    return parser


def _add_fit_options(parser: argparse.ArgumentParser, methods: str) -> None:
    add = parser.add_argument
    add("--method", help=f"{methods} (default auto)")
    modes: dict[str, Any] = {"type": _modes, "metavar": "MODES"}
    add(
        "--nonnegative",
        nargs="?",
        const=True,
        help="keep all factors, or these, at least 0",
        **modes,
    )
    add("--center", help="subtract the mean across these modes, such as 0,2 or time", **modes)
    add("--scale", help="give each slice of these modes unit root mean square", **modes)
    add("--ridge", type=float, help="a penalty on the factors' squared norms")
    add("--tol", type=float, help="stop at this relative change in the error")
    add("--max-sweeps", type=int, help="stop after this many sweeps")
    add("--max-passes", type=_number, help="read the data at most this often")
    add("--memory", help="a memory budget, such as 4GB")
    add("--seed", type=int, help="the seed of all random draws (default 0)")
    add("--checkpoint", metavar="PATH", help="save progress here, and carry on from it")


def _add_cluster_options(parser: argparse.ArgumentParser, starts: bool) -> None:
    group = parser.add_argument_group("cluster", "By default, threads of this process do the work.")
    where, add = group.add_mutually_exclusive_group().add_argument, group.add_argument
    where("--scheduler", metavar="ADDRESS", help="use the Dask scheduler at this address")
    where("--scheduler-file", metavar="FILE", help="use the Dask scheduler that wrote this file")
    if starts:
        where("--cluster", choices=["local", "slurm", "pbs"], help="start a cluster for this fit")
    add("--workers", type=int, help="how many worker processes, or batch jobs")
    add("--threads", type=int, help="of each worker (default 1)")
    add("--worker-memory", metavar="SIZE", help="of each worker (a batch job's default is 4GB)")
    if starts:
        add("--dashboard-port", type=int, metavar="PORT", help="on loopback (default any)")
        add("--walltime", metavar="HH:MM:SS", help="of each batch job (default 01:00:00)")
        add("--queue", help="the batch jobs' queue or partition")
        add("--account", help="the account that batch jobs are charged to")
        add("--interface", help="the network interface that batch jobs connect on, such as ib0")


def _modes(text: str) -> list[int | str]:
    entries = [entry.strip() for entry in text.split(",")]
    return [int(entry) if entry.removeprefix("-").isdecimal() else entry for entry in entries]


def _number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number") from None
    return int(number) if number.is_integer() else number


def _tucker_rank(text: str) -> int | tuple[int | None, ...] | dict[str, int | None]:
    entries = [entry.rpartition("=") for entry in text.strip(" ()[]").split(",")]
    names = [name.strip() for name, _, _ in entries]
    try:
        ranks = [None if rank.strip().lower() == "none" else int(rank) for _, _, rank in entries]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not like 20, or 20,none,40, or time=20,lat=40"
        ) from None
    if not any(names):
        return ranks[0] if len(ranks) == 1 and ranks[0] is not None else tuple(ranks)
    if not all(names) or len(set(names)) < len(names):
        raise argparse.ArgumentTypeError(f"every entry of {text!r} needs a name of its own")
    return dict(zip(names, ranks))


def _fit(
    call: str,
    source: str,
    output: str,
    variable: str | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    **options: Any,
) -> int:
    from dtensor import describe
    from dtensor.models import bundle, folder, storage

    _check_apart(source, output)
    if "checkpoint" in options:
        _check_apart(source, options["checkpoint"], "checkpoint")
        _check_apart(options["checkpoint"], output, "output", "checkpoint")
        _check_apart(output, options["checkpoint"], "checkpoint", "output")
    bundle.check_destination(folder.Folder(output), storage.KIND, overwrite=overwrite)
    x = _open(source, variable)
    with _scheduler(options) as client:
        if client is not None and not quiet:
            print("dashboard ", client.dashboard_link, flush=True)
        try:
            model = getattr(dtensor, call)(x, progress=not quiet, **options)
        except Interrupted as stop:
            _say("error", f"interrupted by {stop.signal.name}; {_keep(stop.model, output)}")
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


def _plan(source: str, variable: str | None = None, **options: Any) -> None:
    from dtensor.planning import plan

    where: dict[str, Any] = {n: options.pop(n, None) for n in ("scheduler", "scheduler_file")}
    x = _open(source, variable)
    with _scheduler(where):
        print(plan(x, **options))


def _info(source: str, variable: str | None = None) -> None:
    from dtensor import checkpoints, describe

    if not _is_model(source):
        describe.show(describe.of_data(_open(source, variable)))
    elif checkpoints.is_checkpoint(source):
        describe.show(checkpoints.describe(source))
    else:
        describe.show(describe.of_model(dtensor.load(source)))


def _reconstruct(
    source: str, output: str, overwrite: bool = False, quiet: bool = False, fill: bool = False
) -> None:
    from dtensor import describe
    from dtensor.models.export import export

    if "://" in output:
        raise ValueError(f"The output must be a local path, not the URL {output}.")
    _check_apart(source, output)
    model = dtensor.load(source)
    export(model.filled() if fill else model, Path(output).expanduser(), overwrite=overwrite)
    if not quiet:
        describe.show(describe.of_tensor(model) | {"saved": output})


def _is_model(path: str) -> bool:
    from dtensor.models import bundle, folder

    return bundle.is_bundle(folder.Folder(path))


def _open(path: str, variable: str | None) -> Any:
    if _is_model(path):
        raise ValueError(f"{path} is a model, not data. `dtensor reconstruct` writes its tensor.")
    return dtensor.open(path) if variable is None else dtensor.open(path, variable=variable)


def _check_apart(source: str, output: str, inner: str = "output", outer: str = "input") -> None:
    from dtensor.models.folder import Folder

    first, second = Folder(source), Folder(output)
    if type(first.fs) is type(second.fs) and Path(second.root).is_relative_to(first.root):
        raise ValueError(
            f"The {inner} {output} is the {outer} or lies inside it. Choose another path."
        )
