"""What a worker does with one chunk, in each of the two passes."""

import math
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dtensor.compression import chunks, wavelet
from dtensor.compression.bounds import OCTAVES, Survey
from dtensor.compression.scaling import Errors
from dtensor.compression.spectrum import Spectrum
from dtensor.io.faults import retried
from dtensor.kernels.products import Array, energy
from dtensor.storage.folder import Folder


class Written(NamedTuple):
    nbytes: int
    entries: int
    errors: Errors


def survey(
    values: Array,
    index: tuple[int, ...],
    _: float,
    *,
    fills: Sequence[float],
    relative: bool,
    alone: bool,
) -> Survey:
    """Only a `relative` bound needs the norm, and a chunk that is `alone` needs no forecast."""
    chunk = chunks.observe(values, fills)[0]
    rms, forecast = 0.0, np.zeros(len(OCTAVES), np.float32)
    if relative and (largest := max(-chunk.span.low, chunk.span.high)):
        squares = energy(np.divide(chunk.observed, largest, dtype=float))
        rms = largest * math.sqrt(squares / chunk.count)
    if not alone and chunks.is_smooth(chunk):
        spectrum = Spectrum(wavelet.split(chunk.scaled(np.float32), range(values.ndim)))
        forecast[:] = [math.sqrt(spectrum.error(2.0**n) / values.size) for n in OCTAVES]
    return Survey(chunk.count, rms, chunk.span.radius, forecast)


def write(
    values: Array,
    index: tuple[int, ...],
    bound: float,
    *,
    fills: Sequence[float],
    pointwise: bool,
    folder: Folder,
    name: str,
) -> Written:
    content, count, errors = chunks.encode(values, pointwise, bound, fills)
    put(folder, "/".join([name, "c", *map(str, index)]), content)
    return Written(len(content), count, errors)


def put(folder: Folder, key: str, content: bytes) -> None:
    path = f"{folder.root}/{key}"
    if folder.is_local:
        if not os.path.isdir(folder.root):
            raise FileNotFoundError(f"Cannot see {folder}. All workers must share that storage.")
        os.makedirs(os.path.dirname(path), exist_ok=True)
    retried(lambda: folder.fs.pipe_file(path, content), f"Cannot write {folder}")
