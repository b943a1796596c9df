"""Fits in memory, each library in a process of its own, at equal error."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import race
from benchmarks.measure import Row, product
from benchmarks.survey.inputs import CUBE, generate, with_gaps
from dtensor.kernels.products import Array

PEERS = {
    "tucker": "tensorly:random pyttb:random pyttb:hosvd",
    "cp": "tensorly:compressed tensorly:svd+search pyttb:random pygenten:random",
    "masked-cp": "tensorly:random tensorly:svd+search",
    "nonnegative-cp": "tensorly:random tensorly:svd",
}


class Input(NamedTuple):
    sides: tuple[int | None, ...]
    rank: int
    decay: float = 0.0
    change: Callable[[Array], Array] = np.asarray
    jobs: str = "tucker cp"
    wrap: str = "numpy"
    """A key of `race.WRAPS`."""
    method: str = "auto"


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
    "rank200": Input(CUBE, 200, 0.5, jobs="tucker"),
    "slow-decay": Input(CUBE, 12, 0.5),
    "fortran": Input(CUBE, 12, change=np.asfortranarray),
    "int16": Input(CUBE, 12, change=lambda x: (1000 * x).astype(np.int16)),
    "thin-chunks": Input(CUBE, 12, wrap="chunks"),
    "persisted": Input(CUBE, 12, wrap="persisted"),
    "gaps": Input(CUBE, 8, change=with_gaps, jobs="masked-cp"),
    "nonnegative": Input(CUBE, 8, jobs="nonnegative-cp"),
    **{m: Input(CUBE, 12, jobs="tucker", method=m) for m in ("hooi", "singleshot")},
    **{m: Input(CUBE, 12, jobs="cp", method=m) for m in ("als", "sketched", "mwu")},
}


def measure(name: str, entries: float, peers: Callable[[str], bool]) -> Iterator[tuple[str, Row]]:
    """Each job's row. `peers` tells which of their settings to run."""
    case = INPUTS[name]
    x = generate(case.sides, entries, case.rank, case.decay, signed=name != "nonnegative")
    floor, x = 2 * product(x, case.rank), case.change(x)
    ranks: Any = [min(case.rank, n) for n in x.shape]
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "x.npy"))
        np.save(path, x)
        del x
        for job in case.jobs.split():
            rank, names = ranks if job == "tucker" else case.rank, PEERS[job].split()
            entry = race.Entry(job, path, rank, case.method, case.wrap)
            ours, *rows = race.contest(entry, [*filter(peers, names)], patience, budget=1)
            ran = [row for row in rows if "missing" not in row]
            peer = min(ran, key=lambda row: row["seconds"], default=None)
            yield f"{job.rpartition('-')[2]} {name}", ours | {"floor": floor, "peer": peer}


def patience(ours: float) -> float:
    """The seconds after which a peer is stopped. Its figure is then past any goal."""
    return max(10 * ours, 0.3)
