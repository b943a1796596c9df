"""Times every feature on inputs unlike the headline ones, beside TensorLy and beside a floor.

TensorLy gets a float32 copy and sweeps until it reaches our error; ">" means that it had not by
`PATIENCE` times our time. The floor is the bare work: for a fit, two products of the data with as
many columns as the rank; for anything else, one such product or one copy of the result.
"""

import argparse
import math
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

import dtensor as dt
from benchmarks import peers
from benchmarks.measure import best_of, timed
from benchmarks.out_of_core import running_on, write
from dtensor.kernels.forms import Kruskal, Tucker
from dtensor.kernels.products import Array

PATIENCE = 3
ENTRIES = {"small": 1e5, "usual": 2.5e7, "large": 2.5e8}
LINE = "{:<22}{:>9}{:>8}{:>10}{:>10}{:>9}{:>9}"


class Input(NamedTuple):
    sides: tuple[int | None, ...]
    """`None` for the modes that grow with the size."""
    rank: int
    decay: float = 0.0
    """If not 0, the data have 150 components, the r-th of weight r to minus this power."""
    wrap: Callable[[Array], Any] = np.asarray


CUBE = (None,) * 3
INPUTS = {
    "order2": Input((None,) * 2, 20, 1),
    "order4": Input((None,) * 4, 6),
    "order5": Input((None,) * 5, 5),
    "order6": Input((None,) * 6, 3),
    "long-first": Input((None, 24, 20), 5),
    "long-middle": Input((24, None, 20), 5),
    "long-last": Input((24, 20, None), 5),
    "rank2": Input(CUBE, 2),
    "rank60": Input(CUBE, 60, 0.7),
    "rank200": Input(CUBE, 200, 0.5),
    "slow-decay": Input(CUBE, 12, 0.5),
    "fortran": Input(CUBE, 12, wrap=np.asfortranarray),
    "int16": Input(CUBE, 12, wrap=lambda x: (1000 * x).astype(np.int16)),
    "thin-chunks": Input(CUBE, 12, wrap=lambda x: da.from_array(x, (-1, 7, 50), name=False)),
}


def generate(case: Input, entries: float) -> Array:
    fixed = math.prod(n for n in case.sides if n)
    shape = [n or round((entries / fixed) ** (1 / case.sides.count(None))) for n in case.sides]
    rng, count = np.random.default_rng(0), 150 if case.decay else case.rank
    weights = np.arange(1.0, count + 1) ** -case.decay
    factors = [rng.standard_normal((n, count)) for n in shape]
    x = Kruskal(weights / np.linalg.norm(weights), factors).dense()
    for piece in np.array_split(x, min(len(x), 16)):
        piece += 0.05 * rng.standard_normal(piece.shape, np.float32)
    return x


def seconds(call: Callable[[], Any]) -> tuple[Any, float]:
    result, row = best_of(call, 0.25)
    return result, row["seconds"]


def product(x: Array, columns: int) -> float:
    """The time of one product along the longest mode, with all BLAS threads."""
    matrix = x.reshape(max(x.shape), -1)
    return seconds(partial(np.matmul, np.ones((columns, len(matrix))), matrix))[1]


def race(
    sweep: Callable[[Any], Any], error: Callable[[Any], float], goal: float, ours: float
) -> str:
    """The seconds that a peer's sweeps take to reach `goal`."""
    model, total = 0, 0.0
    while total < max(PATIENCE * ours, 0.02):
        model, spent = timed(partial(sweep, model))
        total += spent
        if error(model) <= goal * (1 + 1e-4):
            return f"{total:.4f}"
    return f">{total:.4f}"


def show(name: str, ours: float, passes: float | None, peer: str | None, floor: float) -> None:
    ratio = (
        "-"
        if peer is None
        else f"{peer[0].strip('0123456789')}{float(peer.lstrip('>')) / ours:.1f}"
    )
    read = "-" if passes is None else f"{passes:.1f}"
    cells = f"{ours:.4f}", read, peer or "-", f"{floor:.4f}", ratio, f"{ours / floor:.1f}"
    print(LINE.format(name, *cells), flush=True)


def fits(name: str, entries: float, compare: bool) -> None:
    case = INPUTS[name]
    x = generate(case, entries)
    source = case.wrap(x)
    ranks = tuple(min(case.rank, n) for n in x.shape)
    single = np.array(source, np.float32, order="C") if compare else x
    jobs: Any = [
        ("tucker", ranks, Tucker, peers.tensorly_tucker),
        ("cp", case.rank, Kruskal, partial(peers.tensorly_cp, init="random", search=False)),
    ]
    floor = 2 * product(x, case.rank)
    for call, rank, form, peer in jobs[: 1 if case.rank > 100 else 2]:
        model, ours = seconds(partial(getattr(dt, call), source, rank))

        def error(result: Any, form: Any = form) -> float:
            return float(np.sqrt(_squares(single - form(*result).dense()) / _squares(single)))

        sweep = partial(peer, single, rank, 1)
        time = race(sweep, error, error(model), ours) if compare else None
        show(f"{call} {name}", ours, model.report.passes, time, floor)


def _squares(x: Array) -> float:
    return float(np.vecdot(x, x).sum(dtype=np.float64))


def features(entries: float, folder: Path) -> Iterator[tuple[str, Callable[[], Any], Any, float]]:
    """A name, our call, TensorLy's if it has one, and the floor."""
    from tensorly import cp_to_tensor, tucker_to_tensor

    x = generate(INPUTS["fortran"], entries)
    one, fill = product(x, 12), seconds(partial(np.ones, x.shape))[1]
    tucker, cp = dt.tucker(x, 12), dt.cp(x, 12)
    yield "max_error", partial(dt.tucker, x, max_error=0.06), None, 2 * one
    for method in "hosvd", "hooi", "one-pass", "singleshot":
        yield method, partial(dt.tucker, x, 12, method=method), None, 2 * one
    for method in "als", "mwu":
        yield method, partial(dt.cp, x, 12, method=method), None, 2 * one
    yield "centred", partial(dt.tucker, x, 12, center=0), None, 4 * one
    for name, model, whole in ("tucker", tucker, tucker_to_tensor), ("cp", cp, cp_to_tensor):
        yield f"{name} to_numpy", model.to_numpy, partial(whole, tuple(model)), fill
        yield f"{name} slice", partial(model.__getitem__, np.s_[:, 5]), None, fill / len(x)
        yield f"{name} transform", partial(model.transform, x, 1), None, one
        yield f"{name} score", partial(model.score, x), None, one
    raw = seconds(partial(np.savez, folder / "model.npz", tucker.core, *tucker.factors))[1]
    yield "save", partial(tucker.save, folder / "model", overwrite=True), None, raw
    yield "load", partial(dt.load, folder / "model"), None, raw

    store = folder / "x.zarr"
    write(da.from_array(x, 128, name=False), store, (128,) * 3)
    read = seconds(lambda: dt.open(store).sum().compute())[1]
    command = [sys.executable, "-m", "dtensor"]
    for call in "tucker", "cp":
        yield f"{call} Zarr", partial(getattr(dt, call), store, 12), None, 2 * read
        words = [*command, call, store, "--rank=12", "--quiet", "--overwrite", "-o", folder / call]
        run = partial(subprocess.run, words, check=True, capture_output=True)
        yield f"{call} command", run, None, 2 * read
    with running_on("cluster"):
        dt.tucker(store, 2)  # the workers import their libraries
        for call in "tucker", "cp":
            yield f"{call} distributed", partial(getattr(dt, call), store, 12), None, 2 * read


def main(argv: list[str] | None = None) -> None:
    names = [*INPUTS, "features"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.survey", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(names)}")
    parser.add_argument("--size", choices=ENTRIES, default="usual", help="0.8 MB, 200 MB or 2 GB")
    parser.add_argument("--alone", action="store_true", help="leave TensorLy's fits out")
    args = parser.parse_args(argv)
    if unknown := set(args.cases) - set(names):
        parser.error(f"unknown case {unknown.pop()}")
    warnings.simplefilter("ignore")
    print(LINE.format("", "seconds", "passes", "TensorLy", "floor", "peer/us", "us/floor"))
    for name in args.cases or names:
        if name != "features":
            fits(name, ENTRIES[args.size], not args.alone)
            continue
        with tempfile.TemporaryDirectory() as folder:
            for title, call, peer, floor in features(ENTRIES[args.size], Path(folder)):
                result, ours = seconds(call)
                passes = result.report.passes if hasattr(result, "report") else None
                show(title, ours, passes, peer and f"{seconds(peer)[1]:.4f}", floor)


if __name__ == "__main__":
    main()
