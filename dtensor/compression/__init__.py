"""Compression to a bound on the error, as a Zarr store whose chunks are quantised Tucker forms."""

from dtensor.compression.api import compress

__all__ = ["compress"]
