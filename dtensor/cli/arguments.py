"""The subcommands' arguments, and their help."""

import argparse
from typing import Any, NoReturn

import dtensor
from dtensor.cli import commands

_TUCKER_METHODS = "auto, hosvd, hooi, one-pass, singleshot or singleshot-inexact"
_CP_METHODS = "auto, als, sketched or mwu"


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


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="dtensor", description=dtensor.__doc__)
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    group = parser.add_subparsers(required=True, title="commands")

    def command(name: str, summary: str, source: str, **defaults: Any) -> argparse.ArgumentParser:
        sub = group.add_parser(name, help=summary, description=summary)
        sub.add_argument("source", metavar=source.split()[-1].upper(), help=source)
        sub.set_defaults(**defaults)
        return sub

    data = "the file or store with the data"
    tucker = command("tucker", "fit a Tucker model", data, run=commands.fit, call="tucker")
    cp = command("cp", "fit a CP model", data, run=commands.fit, call="cp")
    plan = command(
        "plan", "say what a fit would cost, without reading the data", data, run=commands.plan
    )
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

    info = command("info", "describe data, a model or a checkpoint", "its path", run=commands.info)
    reconstruct = command(
        "reconstruct", "write a model's dense tensor", "a saved model", run=commands.reconstruct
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
    signs = "keep all factors, or these, at least 0"
    add("--nonnegative", nargs="?", const=True, help=signs, **modes)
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
