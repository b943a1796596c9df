"""Real data sets, as arrays in C order. `folder` is the one given to `--data`."""

from pathlib import Path

import numpy as np

from dtensor.kernels.products import Array


def amino(folder: Path | str | None) -> Array:
    """Fluorescence of five samples of three amino acids, 5x201x61 (Bro 1997)."""
    source = "Tensor Toolbox's aminoacids.mat, saved with numpy.save"
    return np.ascontiguousarray(np.load(_find(folder, "amino/amino.npy", source)))


def indian_pines() -> Array:
    """A hyperspectral image, 145x145x200 (Baumgardner, Biehl and Landgrebe; CC BY 3.0)."""
    from tensorly.datasets import load_indian_pines

    return np.ascontiguousarray(load_indian_pines().tensor)


def video(folder: Path | str | None) -> Array:
    """Pedestrians before a fixed camera, 795x576x768 grey uint8 (OpenCV; Apache-2.0)."""
    path = _find(folder, "video/vtest.avi", "OpenCV's samples (Debian package opencv-doc)")
    import av

    with av.open(str(path)) as file:
        return np.stack([frame.to_ndarray(format="gray") for frame in file.decode(video=0)])


def _find(folder: Path | str | None, name: str, source: str) -> Path:
    if folder is None or not Path(folder, name).is_file():
        raise FileNotFoundError(f"needs {name} in the --data folder, from {source}")
    return Path(folder, name)
