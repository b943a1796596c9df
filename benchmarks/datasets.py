"""Real data sets, as arrays in C order. `folder` is the one given to `--data`."""

import gzip
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.typing import NDArray as Array

# name -> file, and where to get it
CLIMATE = {
    "sst": ("sst.mnmean.nc", "NOAA ERSSTv5"),
    "packed": ("ersst_packed_int16.nc", "NOAA ERSSTv5, packed as int16"),
    "levitus": ("levitus_climatology.cdf", "Debian's ferret-datasets"),
    "esku": ("esku_heat_budget.cdf", "Debian's ferret-datasets"),
}
COORDINATES = {
    "enron-month": ("enron/sender_recipient_month.tns", "counts of igraphdata's enron"),
    "enron-days": ("enron/sender_recipient_topic_day.tns", "counts of igraphdata's enron"),
    "enron-words": ("enron_words/sender_recipient_word.tns", "counts from CRAN's Linkage"),
    "movielens": ("movielens/user_movie_month.tns", "GroupLens's latest-small"),
}


def amino(folder: Path | str | None) -> Array:
    """Fluorescence of five samples of three amino acids, 5x201x61 (Bro 1997)."""
    source = "Tensor Toolbox's aminoacids.mat, saved with numpy.save"
    return np.ascontiguousarray(np.load(_find(folder, "amino/amino.npy", source)))


def indian_pines() -> Array:
    """A hyperspectral image, 145x145x200 (Baumgardner, Biehl and Landgrebe; CC BY 3.0)."""
    return _packaged("Indian_pines_corrected.npy").astype(np.float64)


def serology() -> Array:
    """Antibodies to COVID-19, by sample, antigen and receptor: 438x6x11."""
    return _packaged("COVID19_data.npy")


def il2() -> Array:
    """Responses of cells to variants of interleukin 2: 13x4x12x8, with 4% missing."""
    return _packaged("IL2_Response_Tensor.npy")


def video(folder: Path | str | None) -> Array:
    """Pedestrians before a fixed camera, 795x576x768 grey uint8 (OpenCV; Apache-2.0)."""
    path = _find(folder, "video/vtest.avi", "OpenCV's samples (Debian package opencv-doc)")
    import av

    with av.open(str(path)) as file:
        return np.stack([frame.to_ndarray(format="gray") for frame in file.decode(video=0)])


def mri(folder: Path | str | None) -> Array:
    """A macaque brain template, 168x206x128 float32 (Rohlfing et al. 2012)."""
    path = _find(folder, "mri/inia19-t1-brain.nii.gz", "Debian's mricron-data")
    raw = gzip.decompress(path.read_bytes())
    # A NIfTI-1 header has the shape at byte 42, and the offset of the values at byte 108.
    shape, start = np.frombuffer(raw, "<i2", 3, 42), np.frombuffer(raw, "<f4", 1, 108)[0]
    return np.ascontiguousarray(np.frombuffer(raw, "<f4", offset=int(start)).reshape(shape[::-1]).T)


def climate(folder: Path | str | None, name: str, *variables: str) -> Array:
    """A variable of one of the `CLIMATE` files, or several stacked, with NaN over land."""
    import xarray

    file, source = CLIMATE[name]
    with xarray.open_dataset(_find(folder, f"climate/{file}", source), decode_times=False) as data:
        fields = [data[variable].values for variable in variables]
    return np.stack(fields) if len(fields) > 1 else fields[0]


def coordinates(folder: Path | str | None, name: str) -> tuple[Array, Array]:
    """The indices, one row per mode, and the values of one of the `COORDINATES` files."""
    table = np.loadtxt(_find(folder, *COORDINATES[name])).T
    return table[:-1].astype(np.int64) - 1, table[-1].copy()


def _packaged(name: str) -> Array:
    """A file of the tensorly wheel."""
    spec = find_spec("tensorly")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError('needs tensorly; pip install ".[benchmarks]"')
    return np.ascontiguousarray(np.load(Path(spec.origin).parent / "datasets" / "data" / name))


def _find(folder: Path | str | None, name: str, source: str) -> Path:
    if folder is None or not Path(folder, name).is_file():
        raise FileNotFoundError(f"needs {name} in the --data folder, from {source}")
    return Path(folder, name)
