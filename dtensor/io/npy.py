"""NumPy's .npy files."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from dtensor.io.chunking import chunked
from dtensor.io.pinned import Pinned
from dtensor.io.stored import Mapped, Reversed


def open_npy(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            old = npy.read_magic(file) == (1, 0)
            header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
            shape, fortran, dtype = header(file)
        except ValueError as error:
            raise ValueError(f"{path} has a truncated or damaged .npy header: {error}") from error
        offset = file.tell()
        file.seek(0)
        pinned, head = Pinned(path, file.fileno()), file.read(offset)
    if dtype.hasobject:
        raise TypeError(
            f"{path} holds pickled Python objects, which are never loaded because they can "
            "run code. Save a numeric array instead."
        )
    size, needed = pinned.size, offset + dtype.itemsize * np.prod(shape, dtype=object)
    if size < needed:
        raise ValueError(
            f"{path} is truncated: shape {shape} of {dtype} needs {needed:,} bytes, "
            f"but the file has {size:,}."
        )
    stored = Mapped.contiguous(pinned, shape[::-1] if fortran else shape, dtype, offset)
    stored.header = head
    return chunked(Reversed(stored) if fortran else stored)
