"""Reads and peak memory on an array of any size, whose values are made as they are read."""

import argparse
import math
import resource
import tempfile
import threading
import time

import numpy as np

import dtensor as dt
from dtensor.io import Stored


class Waves(Stored):
    """Hourly maps of travelling waves under fixed noise, stored a map to a chunk."""

    def __init__(self, hours: int) -> None:
        super().__init__("waves", (hours, 720, 1440), np.float64, (1, 720, 1440))
        rng, (lat, lon) = np.random.default_rng(0), np.ogrid[:720, :1440]
        self.maps = np.array([np.sin(lat * a + lon * b) for a, b in rng.random((4, 2)) / 20])
        self.maps += 0.002 * rng.normal(size=self.maps.shape)
        self.courses = np.sin(np.outer(np.arange(hours), rng.random(4)))
        self.chunks_read, self._lock = 0, threading.Lock()

    def _read(self, region: tuple[slice, ...]) -> np.ndarray:
        with self._lock:
            self.chunks_read += len(courses := self.courses[region[0]])
        return np.tensordot(courses, self.maps[:, region[1], region[2]], 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=30)
    x = Waves(math.ceil(parser.parse_args().gigabytes * 1e9 / (720 * 1440 * 8)))
    with tempfile.TemporaryDirectory() as folder:
        print(dt.compress(x, f"{folder}/x.zarr", max_error=0.01))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    reads, seconds = x.chunks_read / x.shape[0], time.process_time()
    print(f"{reads:g} reads, {peak / 1e9:.2f} GB at the peak, {seconds:.0f} CPU seconds")


if __name__ == "__main__":
    main()
