"""The subcommands' arguments, and their help."""

import argparse
from typing import Any, NoReturn

import dtensor
from dtensor.cli import commands

_TUCKER_METHODS = "auto, hosvd, hooi, one-pass, singleshot or singleshot-inexact"
_LOSSES = "squared, poisson, bernoulli, gamma, negative-binomial or huber"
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
    data = "the file, store or series of files with the data"

    def command(name: str, summary: str, source: str, **defaults: Any) -> argparse.ArgumentParser:
        sub = group.add_parser(name, help=summary, description=summary)
        count = "+" if source == data else None
        sub.add_argument("source", metavar=source.split()[-1].upper(), help=source, nargs=count)
        sub.set_defaults(**defaults)
        return sub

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
        sub.add_argument(
            "--constraints", type=_constraints, help="by mode: time=unimodal,0=simplex"
        )
        sub.add_argument("--l1", type=float, help="a penalty on the CP factors' 1-norms")
    either = f"{_TUCKER_METHODS}; for CP, {_CP_METHODS}"
    for sub, methods in (tucker, _TUCKER_METHODS), (cp, _CP_METHODS), (plan, either):
        _add_fit_options(sub, methods)
        _add_table_options(sub)
        _add_cluster_options(sub, starts=sub is not plan)

    for sub in tucker, cp:
        sub.add_argument("--factors", metavar="FOLDER", help="also write the factors there, as CSV")

    compress = command("compress", "write a small store, to a bound", data, run=commands.compress)
    bounds = {
        "--max-error": "the relative error",
        "--rmse": "the root mean square error, in the data's units",
        "--max-abs-error": "every entry's error, in the data's units",
    }
    for flag, what in bounds.items():
        text = f"a bound on {what}; or one for each variable, as in sst=0.05,wind=0.2"
        compress.add_argument(flag, type=_bounds, action="extend", metavar="BOUND", help=text)
    _add_cluster_options(compress, starts=True)

    info = command("info", "describe data, a model or a checkpoint", "its path", run=commands.info)
    reconstruct = command(
        "reconstruct",
        "write the dense tensor of a model or a compressed store",
        "a compressed store or a saved model",
        run=commands.reconstruct,
    )
    add = reconstruct.add_argument
    add(
        "--fill", action="store_true", help="extrapolate where nothing was observed, instead of NaN"
    )
    add("--dtype", help="such as float32 or uint8; integers are rounded and clipped")
    add("--region", type=_region, help="positions to keep: time=0:10,lat=20:40, or 0:10,:,5")
    add("--residual", metavar="DATA", nargs="+", help="write this data minus the tensor instead")
    for sub in tucker, cp, plan, compress, info, reconstruct:
        sub.add_argument("--variable", help="the array to use, where the file holds several")
        if sub is not info:
            sub.add_argument("--along", type=_mode, help="the mode that several files continue")
    model = "the folder to save the model in"
    outputs = {
        tucker: model,
        cp: model,
        compress: "the Zarr store to write",
        reconstruct: "a .nc or .npy file, or a Zarr folder",
    }
    for sub, output in outputs.items():
        sub.add_argument("-o", "--output", required=True, help=output)
        sub.add_argument("--overwrite", action="store_true", help="replace an earlier output")
        sub.add_argument("-q", "--quiet", action="store_true", help="print only problems")
    return parser


def _add_table_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "long tables", "CSV or Parquet, a row to an entry."
    ).add_argument
    add("--modes", type=_names, metavar="COLUMNS", help="the columns of labels: sender,topic,day")
    add("--value", metavar="COLUMN", help="the column of values; by default, rows are counted")
    add("--absent", choices=["zero", "missing"], help="what has no row (default zero)")
    add("--duplicates", choices=["error", "sum", "mean"], help="rows with the same labels")
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark of a CSV file")


def _add_fit_options(parser: argparse.ArgumentParser, methods: str) -> None:
    add = parser.add_argument
    add("--method", help=f"{methods} (default auto)")
    modes: dict[str, Any] = {"type": _modes, "metavar": "MODES"}
    signs = "keep all factors, or these, at least 0"
    add("--nonnegative", nargs="?", const=True, help=signs, **modes)
    add("--center", help="subtract the mean across these modes, such as 0,2 or time", **modes)
    add("--scale", help="give each slice of these modes unit root mean square", **modes)
    add("--loss", help=f"{_LOSSES} (default squared)")
    add("--weight", metavar="PATH", help="an array of weights that broadcasts against the data")
    add("--weight-variable", metavar="NAME", help="its name, in that file or else in the data's")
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
        where("--cluster", choices=["local", "slurm", "pbs"], help="start a cluster for this run")
    add("--workers", type=int, help="how many worker processes, or batch jobs")
    add("--threads", type=int, help="of each worker (default 1)")
    add("--worker-memory", metavar="SIZE", help="of each worker (a batch job's default is 4GB)")
    if starts:
        add("--dashboard-port", type=int, metavar="PORT", help="on loopback (default any)")
        add("--walltime", metavar="HH:MM:SS", help="of each batch job (default 01:00:00)")
        add("--queue", help="the batch jobs' queue or partition")
        add("--account", help="the account that batch jobs are charged to")
        add("--interface", help="the network interface that batch jobs connect on, such as ib0")


def _names(text: str) -> list[str]:
    return [entry.strip() for entry in text.split(",")]


def _mode(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text


def _modes(text: str) -> list[int | str]:
    return [_mode(entry) for entry in _names(text)]


def _pairs(text: str) -> list[tuple[str, str]]:
    """Of a name, which may be empty, and what follows its equals sign."""
    entries = [entry.rpartition("=") for entry in _names(text)]
    return [(name.strip(), value.strip()) for name, _, value in entries]


def _bounds(text: str) -> list[tuple[str, float]]:
    return [(name, _number(size)) for name, size in _pairs(text)]


def _constraints(text: str) -> dict[int | str, str]:
    found = {_mode(mode): name for mode, name in _pairs(text)}
    if "" in found or len(found) < len(_pairs(text)):
        raise argparse.ArgumentTypeError(f"every entry of {text!r} needs a mode of its own")
    return found


def _region(text: str) -> list[tuple[int | str, slice]]:
    """A single position keeps its mode, at size 1."""
    region = []
    for place, (name, span) in enumerate(_pairs(text)):
        try:
            ends = [int(end) if end.strip() else None for end in span.split(":")]
            part = slice(*ends) if ":" in span else slice(int(span), int(span) + 1 or None)
        except (ValueError, TypeError):
            raise argparse.ArgumentTypeError(f"{span!r} is not like 5, 0:10 or 0:10:2") from None
        region.append((_mode(name) if name else place, part))
    return region


def _number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number") from None
    return int(number) if number.is_integer() else number


def _tucker_rank(text: str) -> int | tuple[int | None, ...] | dict[str, int | None]:
    entries = _pairs(text.strip(" ()[]"))
    names = [name for name, _ in entries]
    try:
        ranks = [None if rank.lower() == "none" else int(rank) for _, rank in entries]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not like 20, or 20,none,40, or time=20,lat=40"
        ) from None
    if not any(names):
        return ranks[0] if len(ranks) == 1 and ranks[0] is not None else tuple(ranks)
    if not all(names) or len(set(names)) < len(names):
        raise argparse.ArgumentTypeError(f"every entry of {text!r} needs a name of its own")
    return dict(zip(names, ranks))
