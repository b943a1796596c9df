"""The `dtensor` command. Each subcommand imports what it needs, so that `--help` is instant."""

import argparse
import math
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import dtensor

if TYPE_CHECKING:
    from dtensor.models import Model

_BAD_INPUT = (ValueError, TypeError, OSError, MemoryError, ImportError)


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
    size = tucker.add_mutually_exclusive_group(required=True)
    size.add_argument(
        "--rank",
        type=_tucker_rank,
        help="20 for every mode, 20,40,40 or time=20,lat=40; none leaves a mode uncompressed",
    )
    size.add_argument("--max-error", type=float, help="the relative error to stay within")

    cp = command("cp", "fit a CP model", data, run=_fit, call="cp")
    cp.add_argument("--rank", type=int, required=True, help="the number of components")
    cp.add_argument("--starts", type=int, help="the number of starting points to try")

    for fit, methods in (tucker, "auto, hosvd, hooi or one-pass"), (cp, "auto or als"):
        fit.add_argument("--method", help=f"{methods} (default auto)")
        fit.add_argument("--tol", type=float, help="stop at this relative change in the error")
        fit.add_argument("--max-sweeps", type=int, help="stop after this many sweeps")
        fit.add_argument("--max-passes", type=_number, help="read the data at most this often")
        fit.add_argument("--memory", help="a memory budget, such as 4GB")
        fit.add_argument("--seed", type=int, help="the seed of all random draws (default 0)")

    info = command("info", "describe a model or data", "a model's or data's path", run=_info)
    reconstruct = command(
        "reconstruct", "write a model's dense tensor", "a saved model", run=_reconstruct
    )
    reconstruct.add_argument(
        "--fill", action="store_true", help="extrapolate where nothing was observed, instead of NaN"
    )
    for sub in tucker, cp, info:
        sub.add_argument("--variable", help="the array to use, where the file holds several")
    model = "the folder to save the model in"
    for sub, output in (tucker, model), (cp, model), (reconstruct, "a .npy file or Zarr folder"):
        sub.add_argument("-o", "--output", required=True, help=output)
        sub.add_argument("--overwrite", action="store_true", help="replace an earlier output")
        sub.add_argument("-q", "--quiet", action="store_true", help="print only problems")
    return parser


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
    from dtensor.models import bundle, folder, storage

    _check_apart(source, output)
    bundle.check_destination(folder.Folder(output), storage.KIND, overwrite=overwrite)
    model = getattr(dtensor, call)(_open(source, variable), progress=not quiet, **options)
    model.save(output, overwrite)
    if not quiet:
        _show(_describe_model(model) | {"saved": output})
    return 130 if model.report.stop_reason == "interrupted" else 0


def _info(source: str, variable: str | None = None) -> None:
    _show(
        _describe_model(dtensor.load(source))
        if _is_model(source)
        else _describe_data(_open(source, variable))
    )


def _reconstruct(
    source: str, output: str, overwrite: bool = False, quiet: bool = False, fill: bool = False
) -> None:
    from dtensor.models.export import export

    if "://" in output:
        raise ValueError(f"The output must be a local path, not the URL {output}.")
    _check_apart(source, output)
    model = dtensor.load(source)
    export(model.filled() if fill else model, Path(output).expanduser(), overwrite=overwrite)
    if not quiet:
        _show(_describe_tensor(model) | {"saved": output})


def _is_model(path: str) -> bool:
    from dtensor.models import bundle, folder

    return bundle.is_bundle(folder.Folder(path))


def _open(path: str, variable: str | None) -> Any:
    if _is_model(path):
        raise ValueError(f"{path} is a model, not data. `dtensor reconstruct` writes its tensor.")
    return dtensor.open(path) if variable is None else dtensor.open(path, variable=variable)


def _check_apart(source: str, output: str) -> None:
    from dtensor.models.folder import Folder

    first, second = Folder(source), Folder(output)
    if type(first.fs) is type(second.fs) and Path(second.root).is_relative_to(first.root):
        raise ValueError(
            f"The output {output} is the input or lies inside it. Choose another path."
        )


def _describe_tensor(x: Any) -> dict[str, object]:
    from dask.utils import format_bytes

    dims = getattr(x if hasattr(x, "dims") else getattr(x, "labels", None), "dims", None)
    return {
        "shape": _by(x.shape),
        "dims": dims and ", ".join(map(str, dims)),
        "dtype": x.dtype,
        "dense": format_bytes(math.prod(x.shape) * x.dtype.itemsize),
    }


def _describe_data(x: Any) -> dict[str, object]:
    chunks = getattr(x, "chunks", None)
    if chunks:
        chunks = _by([max(sizes) if isinstance(sizes, tuple) else sizes for sizes in chunks])
    return _describe_tensor(x) | {"chunks": chunks}


def _describe_model(model: "Model") -> dict[str, object]:
    report, rank = model.report, model.rank
    error = "not measured" if model.error is None else f"{model.error:.6g}"
    if model.error is None and report and report.error_estimate is not None:
        error = f"about {report.error_estimate:.3g} (an estimate)"
    return {
        "model": type(model).__name__.removesuffix("Model"),
        **_describe_tensor(model),
        "rank": rank if isinstance(rank, int) else ",".join(map(str, rank)).lower(),
        "parameters": f"{model.size:,} (compression {model.compression_ratio:,.1f}x)",
        "error": error,
        "fit": report
        and f"{report.method}, {report.stop_reason}; sweeps {report.sweeps}, "
        f"passes {report.passes:.3g}, {report.seconds:.2f} s",
    }


def _by(sizes: Sequence[int]) -> str:
    return " x ".join(map(str, sizes))


def _show(rows: Mapping[str, object]) -> None:
    for name, value in rows.items():
        if value is not None:
            print(f"{name:<11}{value}")
