"""Area-weighted EOFs of a stored field with land, by dtensor and by xeofs.

python -m benchmarks.eofs --gigabytes 2
"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

import dtensor as dt
from benchmarks.isolate import isolated
from benchmarks.measure import peak_mb

COUNT = 10
LAT, LON = np.arange(-89.75, 90, 0.5), np.arange(0.25, 360, 0.5)
LIBRARIES = ("dtensor", "xeofs in memory", "xeofs on Dask")


def write(path: Path, gigabytes: float) -> None:
    """Thirty waves of falling size around a mean, with noise, and a third of the grid as land."""
    rng, days = np.random.default_rng(0), round(gigabytes * 1e9 / (4 * LAT.size * LON.size))
    y, x = np.meshgrid(np.deg2rad(LAT), np.deg2rad(LON), indexing="ij")
    waves = [np.cos((k % 5 + 1) * y + k) * np.sin((k // 5 + 1) * x + k) for k in range(30)]
    series = rng.normal(size=(days, 30)) * 0.85 ** np.arange(30)
    mean = np.where(np.sin(3 * x) * np.cos(2 * y + 1) > 0.25, np.nan, 275 + 25 * np.cos(y))
    signal = da.tensordot(da.from_array(series, (16, -1)), da.from_array(np.array(waves), -1), 1)
    noise = da.random.default_rng(0).standard_normal(signal.shape, chunks=signal.chunks)
    values = (mean + signal + 0.2 * noise).astype(np.float32)
    field = xr.DataArray(values, {"time": np.arange(days), "lat": LAT, "lon": LON}, name="sst")
    field.to_zarr(path, consolidated=False)


def measure(library: str, path: str) -> dict[str, Any]:
    """From opening the store to having the maps, which come back at every fifth point."""
    import xeofs

    warnings.simplefilter("ignore")
    began, cpu = time.perf_counter(), time.process_time()
    field = xr.open_zarr(path, consolidated=False)["sst"]
    area = np.cos(np.deg2rad(field.lat))
    if library == "dtensor":
        model = dt.tucker(field, {"time": COUNT}, center="time", weight=area, progress=False)
        maps = model.patterns("time")
        shares = maps.share
    else:
        peer = xeofs.single.EOF(COUNT, use_coslat=True, random_state=0)
        peer.fit(field.load() if library == "xeofs in memory" else field, "time")
        maps = (peer.components(normalized=False) / np.sqrt(area)).compute()
        maps, shares = maps.transpose("mode", "lat", "lon"), peer.explained_variance_ratio()
    return {
        "seconds": time.perf_counter() - began,
        "cpu": time.process_time() - cpu,
        "mb": peak_mb(),
        "shares": shares.values.tolist(),
        "maps": np.nan_to_num(maps.values[:, ::5, ::5]).reshape(COUNT, -1).tolist(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2.0)
    parser.add_argument("--folder", type=Path, help="where to put the store for a while")
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    arguments = parser.parse_args()
    print("The last two columns are the largest relative differences from the first row.")
    print(f"{'':<16}{'seconds':>9}{'CPU s':>9}{'peak MB':>9}{'shares':>10}{'maps':>10}")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        write(path := Path(scratch, "sst.zarr"), arguments.gigabytes)
        first = None
        for library in arguments.libraries:
            row = isolated(measure, library, str(path))
            first = first or row
            ours, theirs = np.array(first["maps"]), np.array(row["maps"])
            theirs *= np.sign(np.vecdot(ours, theirs))[:, None]
            maps = np.linalg.norm(theirs - ours, axis=1) / np.linalg.norm(ours, axis=1)
            shares = np.abs(np.divide(row["shares"], first["shares"]) - 1)
            print(
                f"{library:<16}{row['seconds']:9.1f}{row['cpu']:9.1f}{row['mb']:9.0f}"
                f"{shares.max():10.1e}{maps.max():10.1e}",
                flush=True,
            )


if __name__ == "__main__":
    main()
