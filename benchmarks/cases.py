"""The jobs that are timed."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import datasets
from dtensor.kernels.forms import Kruskal
from dtensor.kernels.products import Array

Loader = Callable[[Path | None, bool], Array]
"""Takes the `--data` folder and whether the run is quick."""


@dataclass(frozen=True)
class Case:
    job: str  # a key of `peers.PEERS` and of `race.JOBS`
    load: Loader
    rank: Any
    peers: str  # the settings that can win here, and one of every other library; likeliest first


def planted(kind: str, shape: tuple[int, ...], rank: int, **options: Any) -> Loader:
    def load(folder: Path | None, quick: bool) -> Array:
        from dtensor import synthetic

        sizes = [max(n // 8, rank + 2) for n in shape] if quick else shape
        return getattr(synthetic, kind)(sizes, rank, **options)[0].compute()

    return load


def with_gaps(load: Loader, share: float) -> Loader:
    def hide(folder: Path | None, quick: bool) -> Array:
        x = load(folder, quick)
        return np.where(np.random.default_rng(0).random(x.shape) < share, np.nan, x)

    return hide


def mixtures(folder: Path | None, quick: bool) -> Array:
    """Ten components with uniform non-negative factors, and 10% Gaussian noise."""
    rng = np.random.default_rng(0)
    x = Kruskal(np.ones(10), list(rng.random((3, 37 if quick else 300, 10)))).dense()
    return x + 0.1 * np.sqrt(np.mean(x**2)) * rng.standard_normal(x.shape)


def amino(folder: Path | None, quick: bool) -> Array:
    return datasets.amino(folder)


def pines(folder: Path | None, quick: bool) -> Array:
    return datasets.indian_pines()[:: 4 if quick else 1, :: 4 if quick else 1]


def video(folder: Path | None, quick: bool) -> Array:
    return datasets.video(folder)[(slice(None, None, 8 if quick else 1),) * 3]


def collinear(cosine: float) -> Loader:
    return planted("cp", (300,) * 3, 10, noise=0.01, collinearity=cosine)


def cored(shape: tuple[int, ...], rank: int, dtype: str = "float64") -> Case:
    load = planted("tucker", shape, rank, noise=0.1, dtype=dtype)
    return Case("tucker", load, (rank,) * len(shape), TUCKER)


def masked(share: float) -> Case:
    load = with_gaps(planted("cp", (200,) * 3, 10, noise=0.1), share)
    return Case("masked-cp", load, 10, f"{PLAIN} tensorly:random+search tensorly:svd+search")


def masked_tucker(share: float) -> Case:
    load = with_gaps(planted("tucker", (200,) * 3, 10, noise=0.1), share)
    return Case("masked-tucker", load, (10,) * 3, "tensorly:random")


PLAIN = "tensorly:svd tensorly:random"
TUCKER = "tensorly:random pyttb:random pyttb:hosvd"  # GenTen has no Tucker
COMPRESSED = "tensorly:compressed tensorly:compressed-wide"
CP = f"{COMPRESSED} tensorly:svd+search pyttb:nvecs pygenten:random"
CP_RANDOM = f"{COMPRESSED} tensorly:random+search tensorly:random pyttb:random pygenten:random"

CASES = {
    "tucker-float64": cored((400, 400, 400), 20),
    "tucker-float32": cored((1000, 400, 300), 20, "float32"),
    "tucker-order4": cored((80, 80, 80, 80), 8),
    "tucker-video": Case("tucker", video, (20, 40, 40), "tensorly:random pyttb:random"),
    "tucker-pines": Case("tucker", pines, (30, 30, 10), TUCKER),
    "tucker-amino": Case("tucker", amino, (3, 3, 3), TUCKER),
    "cp-0.5": Case("cp", collinear(0.5), 10, CP_RANDOM),
    "cp-0.9": Case("cp", collinear(0.9), 10, CP),
    "cp-pines": Case("cp", pines, 20, f"tensorly:svd {CP}"),
    "cp-amino": Case("cp", amino, 3, CP_RANDOM),
    "masked-tucker-20": masked_tucker(0.2),
    "masked-tucker-80": masked_tucker(0.8),
    "masked-30": masked(0.3),
    "masked-80": masked(0.8),
    "nonnegative-cp": Case("nonnegative-cp", mixtures, 10, PLAIN),
    "nonnegative-cp-pines": Case("nonnegative-cp", pines, 10, PLAIN),
}
