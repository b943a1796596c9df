"""TuckerMPI's ST-HOSVD on two ranks, in single precision, by its own timer: files are not timed."""

import os
import re
import subprocess
import tempfile
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from dtensor.kernels.forms import Tucker


def fit(program: Path, x: np.ndarray, rank: Any = None, bound: float | None = None) -> Any:
    """Its model and seconds, for the faster of two mode orders and of two grids.

    It takes Fortran order, so it is given the modes in reverse.
    """
    modes = list(range(x.ndim))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        x.astype(np.float32).tofile(folder / "x.mpi")
        (folder / "raw.txt").write_text("x.mpi\n")
        runs = [
            _run(program, folder, x.shape[::-1], rank and rank[::-1], bound, order, split)
            for order, split in product((modes, modes[::-1]), (0, x.ndim - 1))
            if split != order[0]  # which would make the largest Gram matrix move data
        ]
    return min(runs, key=lambda run: run[1])


def _run(
    program: Path, folder: Path, shape: Any, rank: Any, bound: Any, order: list[int], split: int
) -> tuple[Tucker, float]:
    settings = {
        "Perform STHOSVD": ["true"],
        "Write core tensor and factor matrices": ["true"],
        "STHOSVD directory": ["."],
        "Global dims": shape,
        "Grid dims": [1 + (mode == split) for mode in range(len(shape))],
        "Decompose mode order": order,
    }
    if rank:
        settings["Ranks"] = rank
    else:
        settings |= {"Automatic rank determination": ["true"], "SV Threshold": [bound]}
    lines = (f"{name} = {' '.join(map(str, values))}\n" for name, values in settings.items())
    (folder / "settings.txt").write_text("".join(lines))
    for earlier in folder.glob("sthosvd_*"):  # it would write over their beginnings
        earlier.unlink()
    local = ["--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"]
    root = ["--allow-run-as-root"] * (os.geteuid() == 0)
    command = ["mpirun", "-n", "2", *local, *root, program.resolve(), "--parameter-file"]
    printed = subprocess.run(
        [*command, "settings.txt"],
        cwd=folder,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    factors = [
        np.fromfile(folder / f"sthosvd_mat_{mode}.mpi", np.float32).reshape(-1, size).T
        for mode, size in enumerate(shape)
    ][::-1]
    core = np.fromfile(folder / "sthosvd_core.mpi", np.float32)
    seconds = float(re.findall(r"Total\s*:\s*\S+\s+(\S+)", printed)[0])
    return Tucker(core.reshape([f.shape[1] for f in factors]), factors), seconds
