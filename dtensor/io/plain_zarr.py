"""Zarr chunks that are plain values, perhaps compressed, decoded straight into a tile.

That saves Zarr's copies and its fresh memory for every chunk. Whatever is irregular about a chunk
raises, and is then left to Zarr to judge.
"""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dtensor.io.stored import Region
from dtensor.kernels import buffers

_MARK = 0xA5  # in a buffer's last byte, where it stays if a codec gives too few


class Part(NamedTuple):
    """What one chunk holds of a region."""

    cell: tuple[int, ...]
    inside: Region
    """In the chunk."""
    place: Region
    """In the region."""


def parts(region: Region, chunks: Sequence[int]) -> Iterator[Part]:
    def along(rows: slice, size: int) -> Iterator[tuple[int, slice, slice]]:
        for cell in range(rows.start // size, -(-rows.stop // size)):
            low, high = max(rows.start, cell * size), min(rows.stop, (cell + 1) * size)
            inside = slice(low - cell * size, high - cell * size)
            yield cell, inside, slice(low - rows.start, high - rows.start)

    return (Part(*zip(*each)) for each in itertools.product(*map(along, region, chunks)))


class PlainChunks(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    codec: Any
    """Of numcodecs, or None."""

    @classmethod
    def of(cls, array: Any) -> "PlainChunks | None":
        import numcodecs

        metadata, dtype = array.metadata.to_dict(), array.dtype
        if dtype.kind not in "iuf" or not array.ndim:
            return None
        if array.metadata.zarr_format == 2:
            plain = not metadata.get("filters") and metadata["order"] == "C"
            names = [metadata["compressor"]["id"]] if metadata.get("compressor") else []
        else:
            first, *rest = metadata["codecs"]
            order = "<" if first.get("configuration", {}).get("endian") != "big" else ">"
            plain = first["name"] == "bytes" and dtype == dtype.newbyteorder(order)
            names = [codec["name"] for codec in rest]
        if not plain or names not in ([], ["zstd"], ["blosc"]):
            return None
        # Both formats say in each chunk's header how it was compressed.
        return cls(array.chunks, dtype, numcodecs.get_codec({"id": names[0]}) if names else None)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def load(self, path: str, part: Part, tile: np.ndarray) -> None:
        with open(path, "rb", buffering=0) as file:
            size, target = os.fstat(file.fileno()).st_size, tile[part.place]
            direct = self.codec is None and self._fills(target) and size == self.nbytes
            data = _bytes(target) if direct else buffers.empty([size], np.uint8)
            if file.readinto(data.data) != size:
                raise ValueError("The chunk was read in part.")
        if not direct:
            self.decode(data, part, tile)

    def decode(self, data: np.ndarray, part: Part, tile: np.ndarray) -> None:
        target = tile[part.place]
        if self.codec is None:
            target[...] = data.view(self.dtype).reshape(self.shape)[part.inside]
            return
        chunk = target if self._fills(target) else buffers.empty(self.shape, self.dtype)
        out = _bytes(chunk)
        out[-1] = _MARK
        self.codec.decode(data, out)
        if out[-1] == _MARK and len(self.codec.decode(data)) != self.nbytes:
            raise ValueError("The chunk is too short.")
        if chunk is not target:
            target[...] = chunk[part.inside]

    def _fills(self, target: np.ndarray) -> bool:
        return target.shape == self.shape and target.flags.c_contiguous


def _bytes(contiguous: np.ndarray) -> np.ndarray:
    return contiguous.reshape(-1).view(np.uint8)
