"""`dtensor.compress`."""

import math
import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dtensor.compression import bounds, metadata, passes
from dtensor.compression.bounds import Bound, Limit
from dtensor.compression.codec import load_coder
from dtensor.compression.layout import layout_of
from dtensor.compression.passes import Pass
from dtensor.compression.report import Compressed, Variable
from dtensor.io import as_array, as_dask, opened
from dtensor.io.datasets import open_dataset
from dtensor.io.extras import is_from, require
from dtensor.io.series import Paths, bytes_on_disk, is_paths, paths_of
from dtensor.io.variables import data_variables
from dtensor.options import Location, TensorLike
from dtensor.run.progress import Progress, interactive
from dtensor.storage import staging
from dtensor.storage.folder import Folder


def compress(
    x: TensorLike | Mapping[Hashable, Any] | Paths,
    path: Location,
    *,
    max_error: Limit = None,
    rmse: Limit = None,
    max_abs_error: Limit = None,
    overwrite: bool = False,
    progress: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Compressed:
    """Write `x` as a small Zarr store, within a bound on the error.

    Each chunk becomes a quantised, entropy-coded Tucker form. `dtensor.open` and
    `xarray.open_zarr` read the store lazily, with the input's dtype, labels and gaps. A pointwise
    bound takes one read of `x`, and the others at most two.

    Parameters
    ----------
    x : array, Dataset, path, list of paths or glob
        Any dense input that a fit accepts, or an `xarray.Dataset`. All of a file's variables
        are taken.
    path : str or path
        A folder, or an fsspec URL. On a cluster, the workers write to it.
    max_error : float or mapping, optional
        The bound on ‖x - result‖ / ‖x‖.
    rmse : float or mapping, optional
        The bound on the root mean square error, in the data's units.
    max_abs_error : float or mapping, optional
        The bound on every entry's error, in the data's units.

        A mapping gives bounds by variable name, and one number may stand for the other
        variables of two or more modes. What has no bound, or a bound of 0, is kept exactly.
    overwrite : bool
        Whether to replace a compressed store at a local `path`. Nothing else is ever replaced.
    progress : bool, optional
        Whether to show a bar. By default it shows in a terminal or a notebook.
    storage_options : mapping, optional
        Passed to the file system of `path`.

    Returns
    -------
    Compressed
        The bytes on disk, and each variable's measured errors.
    """
    load_coder()
    target = Folder(path, storage_options)
    inputs = paths_of(x) if is_paths(x) else []
    for source in inputs:
        staging.check_apart(source, target)
    dataset, whole = _as_dataset(x)
    numeric = {
        n: v for n, v in dataset.data_vars.items() if v.dtype.kind in "iuf" and v.ndim and v.size
    }
    fields = data_variables({str(n): v for n, v in dataset.variables.items()}) if whole else numeric
    limits = {"max_error": max_error, "rmse": rmse, "max_abs_error": max_abs_error}
    wanted = bounds.assign(limits, numeric, [name for name in fields if name in numeric])
    if not wanted:
        raise ValueError(
            "There is no variable of real numbers, with two or more modes, to compress."
        )
    sources = {name: _dense(dataset[name]) for name in wanted}
    with _destination(target, overwrite) as folder, _bar(progress) as advance:
        variables, nbytes, reads = _write(dataset, sources, wanted, folder, advance)
    return Compressed(str(target), nbytes, dataset.nbytes, bytes_on_disk(inputs), variables, reads)


def _as_dataset(x: Any) -> tuple[Any, bool]:
    """And whether it came as one."""
    xr = require("xarray", "compress")
    x = open_dataset(x) if is_paths(x) else opened(x)
    if isinstance(x, xr.Dataset):
        return x, True
    if not isinstance(x, xr.DataArray):
        array = _dense(x)
        lazy = array if isinstance(array, np.ndarray) else as_dask(array)
        x = xr.DataArray(lazy, name="data")
    if x.dtype.kind not in "iuf":
        raise TypeError(f"compress takes integers and real numbers, not {x.dtype}.")
    if not x.ndim or not x.size:
        raise ValueError(f"An array of shape {x.shape} has nothing to compress.")
    # xarray names an array after its dask graph, if it has no other name.
    unnamed = x.name is None or x.name == getattr(x.variable._data, "name", None)
    return x.to_dataset(name="data" if unnamed else str(x.name)), False


def _dense(x: Any) -> Any:
    array = as_array(x)
    if is_from(getattr(array, "_meta", array), "sparse", "SparseArray"):
        raise TypeError("compress takes dense arrays. Store a sparse one's entries, or densify it.")
    if any(map(math.isnan, array.shape)):
        raise ValueError("The array's chunk sizes are unknown. Call x.compute_chunk_sizes() first.")
    return array


def _write(
    dataset: Any,
    sources: Mapping[Hashable, Any],
    wanted: Mapping[Hashable, Bound],
    folder: Folder,
    advance: Callable[[float], None],
) -> tuple[dict[Hashable, Variable], int, int]:
    """The variables' reports, the store's bytes, and the number of reads."""
    from dtensor.compression import tasks  # it needs the extra

    layouts = {name: layout_of(source) for name, source in sources.items()}
    fills = {name: metadata.fills_of(dataset[name]) for name in sources}
    files = metadata.files_of(dataset, wanted, {n: each.chunk for n, each in layouts.items()})

    surveys = {}
    for name, bound in wanted.items():
        alone = layouts[name].chunk == sources[name].shape
        relative = bound.kind == "max_error"
        if bound.size and (relative or (bound.kind == "rmse" and not alone)):
            survey = partial(tasks.survey, fills=fills[name], relative=relative, alone=alone)
            surveys[name] = Pass(sources[name], layouts[name], survey)
    found = passes.run(list(surveys.values()), "survey", advance) if surveys else []
    shares = {name: bounds.share_out(wanted[name], each) for name, each in zip(surveys, found)}

    writes = []
    for name, (kind, size) in wanted.items():
        pointwise = kind == "max_abs_error"
        write = partial(
            tasks.write, fills=fills[name], pointwise=pointwise, folder=folder, name=str(name)
        )
        writes.append(Pass(sources[name], layouts[name], write, shares.get(name, size)))
    written = passes.run(writes, "compress", lambda share: advance(bool(surveys) + share))
    for key, content in files.items():
        tasks.put(folder, key, content)

    variables = {}
    for (name, bound), results in zip(wanted.items(), written):
        sizes, counts, errors = zip(*results)
        rmses, worsts = zip(*errors)
        measured = bounds.pooled(rmses, counts), max(worsts)
        variables[name] = Variable(bound, sum(sizes), dataset[name].nbytes, *measured)
    nbytes = sum(map(len, files.values())) + sum(each.nbytes for each in variables.values())
    return variables, nbytes, 1 + bool(surveys)


@contextmanager
def _destination(target: Folder, overwrite: bool) -> Iterator[Folder]:
    if not target.is_local:  # nothing can be renamed there, but the metadata comes last
        if target.kind() == "file" or target.entries():
            raise FileExistsError(f"{target} is not empty. At a URL, delete the old store first.")
        yield target
        return
    ours = partial(staging.is_marked_store, mark=metadata.MARK)
    with staging.staged(Path(target.root), ours, "just a compressed store", overwrite) as scratch:
        os.mkdir(scratch)
        yield Folder(scratch)


@contextmanager
def _bar(wanted: bool | None) -> Iterator[Callable[[float], None]]:
    if not (wanted or (wanted is None and interactive())):
        yield lambda _: None
        return
    bar, finished = Progress("compress", 0 if wanted else 1), False
    try:
        bar.reading(0)
        yield bar.reading
        finished = True
    finally:
        bar.close(finished)
