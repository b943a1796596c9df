"""The Zarr codec "dtensor.tucker". An entry point names it, so readers need not import dtensor."""

import asyncio
import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from zarr.abc.codec import (
    ArrayBytesCodec,
    ArrayBytesCodecPartialDecodeMixin,
    ArrayBytesCodecPartialEncodeMixin,
)

from dtensor.compression.wire import VERSION, Damaged
from dtensor.io.extras import require
from dtensor.io.urls import redacted
from dtensor.kernels.products import Array, whole_box

NAME = "dtensor.tucker"
MOST_ENTRIES = 2**24  # in a chunk, which bounds what a decoder allocates


@dataclass(frozen=True)
class TuckerCodec(
    ArrayBytesCodec, ArrayBytesCodecPartialDecodeMixin, ArrayBytesCodecPartialEncodeMixin
):
    """Reads the chunks that `dtensor.compress` writes.

    What is written through Zarr is stored exactly. Zarr rewrites a whole chunk to change a part of
    it, and xarray carries codecs along to copies, so a lossy writer would pile error on error.
    """

    is_fixed_size = False

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        if (settings := data.get("configuration")) != {"version": VERSION}:
            raise ValueError(
                f"The codec {NAME} has the settings {settings}, but this dtensor reads version "
                f"{VERSION}. The store is damaged, or needs a newer dtensor."
            )
        return cls()

    def to_dict(self) -> dict[str, Any]:
        return {"name": NAME, "configuration": {"version": VERSION}}

    def validate(self, *, shape: tuple[int, ...], dtype: Any, chunk_grid: Any) -> None:
        kind = dtype.to_native_dtype()
        if kind.kind not in "iuf" or not shape:
            raise ValueError(f"The codec {NAME} holds arrays of real numbers, not of {kind}.")

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        raise NotImplementedError

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        values = await asyncio.to_thread(_decode, chunk_data, chunk_spec, "A chunk")
        return chunk_spec.prototype.nd_buffer.from_numpy_array(values)

    async def _encode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        return await asyncio.to_thread(_encode, chunk_data.as_numpy_array(), chunk_spec)

    async def _decode_partial_single(
        self, byte_getter: Any, selection: Any, chunk_spec: Any
    ) -> Any:
        """Zarr would read an absent chunk as fill values. Here, every chunk has been written."""
        name = f"The chunk {redacted(byte_getter)}"
        if (content := await byte_getter.get(prototype=chunk_spec.prototype)) is None:
            raise FileNotFoundError(f"{name} is absent, so the compressed store is incomplete.")
        values = await asyncio.to_thread(_decode, content, chunk_spec, name)
        return chunk_spec.prototype.nd_buffer.from_numpy_array(values)[selection]

    async def _encode_partial_single(
        self, byte_setter: Any, chunk_array: Any, selection: Any, chunk_spec: Any
    ) -> None:
        """Unlike Zarr, this stores a chunk of fill values too."""
        content = await byte_setter.get(prototype=chunk_spec.prototype)
        name = f"The chunk {redacted(byte_setter)}"
        values = await asyncio.to_thread(_decode, content, chunk_spec, name)
        values[selection] = chunk_array.as_numpy_array()
        await byte_setter.set(await asyncio.to_thread(_encode, values, chunk_spec))


def load_coder() -> Any:
    """The module that codes chunks, once its libraries are known to be there."""
    return require("dtensor.compression.chunks", "compress")


def _check_size(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MOST_ENTRIES:
        raise ValueError(f"A chunk of {NAME} has at most {MOST_ENTRIES} entries, not {shape}.")


def _encode(values: Array, spec: Any) -> Any:
    _check_size(spec.shape)
    return spec.prototype.buffer.from_bytes(load_coder().encode_exactly(values))


def _decode(content: Any, spec: Any, name: str) -> Array:
    """At an array's edge, only the part inside is stored."""
    _check_size(spec.shape)
    dtype = spec.dtype.to_native_dtype()
    if content is None:
        return np.full(spec.shape, spec.fill_value, dtype)
    try:
        values: Array = load_coder().decode(content.to_bytes(), spec.shape, dtype)
    except Damaged as error:
        raise Damaged(f"{name} is damaged: {error}.") from error
    if values.shape == spec.shape:
        return values
    padded = np.full(spec.shape, spec.fill_value, dtype)
    padded[whole_box(values.shape)] = values
    return padded
