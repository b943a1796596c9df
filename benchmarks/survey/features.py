"""All but the plain fits in memory, on one cube of rank 12, beside what a peer would do."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import zarr

import dtensor as dt
from benchmarks import peers, race
from benchmarks.measure import Row, best_of, product, seconds
from benchmarks.out_of_core import running_on, write
from benchmarks.sparse import skewed
from benchmarks.survey.fits import patience
from benchmarks.survey.inputs import CUBE, generate, with_gaps
from dtensor.io import as_dask
from dtensor.kernels.products import Array

RANK = 12
SKETCH = 6 * (RANK + 7)  # the columns of a one-pass sketch
Call = Callable[[], Any]
Peer = Callable[[Any], tuple[str, Call]]
"""From our result to a library's name, and its call for the same result."""


class Feature(NamedTuple):
    name: str
    ours: Call
    floor: float
    peer: Peer | None = None
    small: bool = False
    """Whether it touches little data at any size."""


class Data:
    """The cube, and the times of the bare work on it."""

    def __init__(self, entries: float, folder: Path) -> None:
        self.entries, self.folder, self.x = entries, folder, generate(CUBE, entries, RANK)
        self.product = product(self.x, RANK)
        self.models = {"tucker": dt.tucker(self.x, RANK), "cp": dt.cp(self.x, RANK)}

    @cached_property
    def single(self) -> Array:
        return self.x.astype(np.float32)

    @cached_property
    def store(self) -> Path:
        lazy = da.from_array(self.x, 128, name=False)
        write(lazy, self.folder / "x.zarr", lazy.chunksize)
        return self.folder / "x.zarr"

    @cached_property
    def read(self) -> float:
        """The faster of Zarr's own read and Dask's sum, through the reader that we use."""
        lazy = as_dask(self.store, 128)
        return min(seconds(lambda: zarr.open_array(self.store)[...]), seconds(lazy.sum().compute))


def tensorly_fit(job: str, load: Callable[[], Any], fit: Any = None) -> Peer:
    """TensorLy on `load()`, which is timed too, for as many sweeps as reach our error.

    `fit` takes the place of its plain fit for the job.
    """

    def peer(model: Any) -> tuple[str, Call]:
        setting, given = peers.PEERS[job]["tensorly:random"], load()
        x = np.where(given[1], given[0], np.nan) if isinstance(given, tuple) else given
        sweeps, rank = fit or setting.fit, RANK if job == "cp" else [RANK] * x.ndim
        norm = _squares(x)

        def score(result: Any) -> float:
            return float(np.sqrt(_squares(x - setting.form(result).dense()) / norm))

        goal, cap = score(model) * (1 + race.SLACK), patience(model.report.seconds)
        found = race.fewest_sweeps(setting, partial(sweeps, given, rank), score, 0, goal, cap)
        name = "tensorly" if found["reached"] else ">tensorly"
        return name, lambda: sweeps(load(), rank, found["sweeps"], 0)

    return peer


def same(call: Call, library: str = "tensorly") -> Peer:
    return lambda _: (library, call)


def _squares(x: Array) -> float:
    x = np.nan_to_num(x)
    return float(np.vecdot(x, x).sum(dtype=np.float64))


def other_fits(data: Data) -> Iterator[Feature]:
    x, one = data.x, data.product

    def hosvd(tol: float, ranks: Any) -> Peer:
        import pyttb

        return lambda _: ("pyttb", partial(pyttb.hosvd, peers.pyttb_tensor(x), tol, 0, ranks=ranks))

    tucker = partial(dt.tucker, x, RANK)
    yield Feature("max_error", partial(dt.tucker, x, max_error=0.06), 2 * one, hosvd(0.06, None))
    gram = seconds(lambda: (matrix := x.reshape(len(x), -1)) @ matrix.T)
    yield Feature("hosvd", partial(tucker, method="hosvd"), gram + one, hosvd(0, [RANK] * 3))
    yield Feature("one-pass", partial(tucker, method="one-pass"), 2 * product(x, SKETCH))
    plain = tensorly_fit("tucker", lambda: data.single)
    inexact = partial(tucker, method="singleshot-inexact")
    yield Feature("singleshot-inexact", inexact, 2 * one, plain)

    def centred() -> Array:
        return data.single - data.single.mean(0)

    def scaled() -> Array:
        values = centred()
        values /= np.sqrt(np.einsum("ijk,ijk->j", values, values) * len(x) / x.size)[:, None]
        return values

    yield Feature("centred", partial(tucker, center=0), 3 * one, tensorly_fit("tucker", centred))
    both = partial(tucker, center=0, scale=1)
    yield Feature("centred, scaled", both, 4 * one, tensorly_fit("tucker", scaled))

    def trials() -> None:
        """Only two sweeps of each of our fifteen fits, so a lower bound."""
        for rank, seed in np.ndindex(3, 5):
            peers.tensorly_cp(data.single, RANK - 1 + rank, 2, seed, init="random", search=False)

    select = partial(dt.select_rank, x, [RANK - 1, RANK, RANK + 1])
    yield Feature("select_rank", select, 4 * one, same(trials, ">tensorly"))

    def stream() -> Any:
        online = dt.OnlineTucker(RANK)
        for block in np.array_split(x, 4):
            online.partial_fit(block)
        return online.model

    yield Feature("online", stream, 2 * one, plain)
    y = with_gaps(x)
    peer = tensorly_fit("tucker", partial(peers.tensorly_masked, y), peers.tensorly_masked_tucker)
    yield Feature("tucker gaps", partial(dt.tucker, y, RANK), 2 * one, peer)
    y = generate(CUBE, data.entries, RANK, signed=False)
    peer = tensorly_fit("tucker", partial(y.astype, np.float32), peers.tensorly_tucker_hals)
    yield Feature(
        "tucker nonnegative", partial(dt.tucker, y, RANK, nonnegative=True), 2 * one, peer
    )


def sparse_fits(data: Data) -> Iterator[Feature]:
    """A nonzero takes four times a dense entry's bytes. `benchmarks.sparse` has the peers."""
    x = skewed([10 * n for n in data.x.shape], int(data.entries / 4))
    floor = 2 * seconds(lambda: (x.data.sum(), x.coords.sum()))
    for job in data.models:
        yield Feature(f"{job} sparse", partial(getattr(dt, job), x, 8), floor)


def models(data: Data) -> Iterator[Feature]:
    import tensorly as tl

    x, one, fill = data.x, data.product, seconds(partial(np.ones, data.x.shape))
    for job, model in data.models.items():
        head, factors = model
        whole = partial(getattr(tl, f"{job}_to_tensor"), (head, factors))
        part = partial(whole.func, (head, [factors[0], factors[1][5:6], factors[2]]))

        def error(whole: Call = whole) -> float:
            return np.linalg.norm(x - whole()) / np.linalg.norm(x)

        if job == "cp":
            rows = partial(tl.tenalg.unfolding_dot_khatri_rao, x, (head, factors), 1)
        else:
            rows = partial(tl.tenalg.multi_mode_dot, x, factors, skip=1, transpose=True)
        yield Feature(f"{job} to_numpy", model.to_numpy, fill, same(whole))
        yield Feature(
            f"{job} slice",
            partial(model.__getitem__, np.s_[:, 5]),
            fill / len(x),
            same(part),
            small=True,
        )
        yield Feature(
            f"{job} to_dask sum",
            model.to_dask().sum().compute,
            fill + seconds(x.sum) / 2,
            same(lambda w=whole: w().sum()),
        )
        yield Feature(f"{job} transform", partial(model.transform, x, 1), one, same(rows))
        yield Feature(f"{job} score", partial(model.score, x), one, same(error))
        yield Feature(f"{job} slice_errors", partial(model.slice_errors, x, 0), one, same(error))
    tucker, cp = data.models.values()
    core = partial(tl.tenalg.multi_mode_dot, x, tucker.factors, transpose=True)
    yield Feature("refit_core", partial(tucker.refit_core, x), one, same(core))
    core = partial(tl.tenalg.multi_mode_dot, x, [np.linalg.pinv(f) for f in cp.factors])
    yield Feature("core_consistency", partial(cp.core_consistency, x), one, same(core))
    raw = seconds(partial(np.savez, data.folder / "model.npz", tucker.core, *tucker.factors))
    yield Feature(
        "save", partial(tucker.save, data.folder / "model", overwrite=True), raw, small=True
    )
    yield Feature("load", partial(dt.load, data.folder / "model"), raw, small=True)


def stored(data: Data, where: str = "Zarr") -> Iterator[Feature]:
    """The floor is a read for each pass that the feature needs."""
    store, read, model = data.store, data.read, data.models["tucker"]
    for job in data.models:
        peer = tensorly_fit(job, lambda: zarr.open_array(store)[...].astype(np.float32))
        yield Feature(f"{job} {where}", partial(getattr(dt, job), store, RANK), 2 * read, peer)
    yield Feature(f"max_error {where}", partial(dt.tucker, store, max_error=0.06), 2 * read)
    yield Feature(f"one-pass {where}", partial(dt.tucker, store, RANK, method="one-pass"), read)
    yield Feature(f"centred {where}", partial(dt.tucker, store, RANK, center=0), 3 * read)
    yield Feature(f"transform {where}", partial(model.transform, store, 1), read)
    yield Feature(f"score {where}", partial(model.score, store), read)


def mapped(data: Data) -> Iterator[Feature]:
    np.save(path := data.folder / "x.npy", data.x)
    for job in data.models:
        peer = tensorly_fit(job, lambda: np.load(path, mmap_mode="r").astype(np.float32))
        yield Feature(f"{job} .npy", partial(getattr(dt, job), path, RANK), 2 * data.product, peer)


def distributed(data: Data) -> Iterator[Feature]:
    store, _ = data.store, data.read
    with running_on("cluster"):
        dt.tucker(store, 2)  # the workers import their libraries
        yield from (feature._replace(peer=None) for feature in stored(data, "distributed"))


def commands(data: Data) -> Iterator[Feature]:
    """The floor includes starting Python, and importing Dask and Zarr."""

    def python(*words: Any) -> Call:
        return partial(subprocess.run, [sys.executable, *words], check=True, capture_output=True)

    start, folder = seconds(python("-c", "import dask.array, zarr")), data.folder
    command = partial(python, "-m", "dtensor")
    for job in data.models:
        fit = job, data.store, f"--rank={RANK}", "--overwrite", "-qo", folder / job
        yield Feature(f"{job} command", command(*fit), start + 2 * data.read)
    yield Feature("info command", command("info", folder / "tucker"), start)
    yield Feature("plan command", command("plan", data.store, f"--rank={RANK}"), start)
    dense = command("reconstruct", folder / "tucker", "--overwrite", "-qo", folder / "dense.npy")
    yield Feature(
        "reconstruct command", dense, start + seconds(partial(np.save, folder / "x.npy", data.x))
    )


GROUPS = {
    group.__name__.replace("_", "-"): group
    for group in (other_fits, sparse_fits, models, stored, mapped, distributed, commands)
}


def measure(name: str, entries: float, peers: Callable[[str], bool]) -> Iterator[tuple[str, Row]]:
    """The row of each feature in a group. `peers` tells which libraries to run."""
    with TemporaryDirectory() as folder:
        data = Data(entries, Path(folder))
        for feature in GROUPS[name](data):
            result, row = best_of(feature.ours, 1, least=2)
            report = getattr(result, "report", result) if feature.name != "load" else None
            row |= {
                "floor": feature.floor,
                "passes": getattr(report, "passes", None),
                "peer": None,
                "small": feature.small,
            }
            if feature.peer is not None and peers("tensorly:random"):
                library, call = feature.peer(result)
                reached = not library.startswith(">")
                row["peer"] = {
                    "library": library.lstrip(">"),
                    "reached": reached,
                    "seconds": seconds(call),
                }
            del result
            yield feature.name, row
