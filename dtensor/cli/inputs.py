"""Opening what the command line names."""

import re
from typing import Any

import dtensor
from dtensor.io.datasets import open_dataset
from dtensor.io.extras import require
from dtensor.io.tables import read_table
from dtensor.storage import bundle

_TABLE_OPTIONS = ("value", "absent", "duplicates", "decimal")


def is_model(path: str) -> bool:
    return bundle.is_bundle(bundle.Folder(path))


def array(
    paths: list[str], variable: str | None, along: int | str | None = None, whole: bool = False
) -> Any:
    """If `whole`, all variables unless one is named."""
    if is_model(paths[0]):
        raise ValueError(
            f"{paths[0]} is a model, not data. `dtensor reconstruct` writes its tensor."
        )
    if whole and variable is None:
        return open_dataset(paths, along)
    return dtensor.open(paths, variable, along=along)


def of_fit(paths: list[str], options: dict[str, Any]) -> Any:
    """The data. Its own options are taken out of `options`, and the weights are opened."""
    variable, along = options.pop("variable", None), options.pop("along", None)
    table = {name: options.pop(name) for name in _TABLE_OPTIONS if name in options}
    if (modes := options.pop("modes", None)) is None:
        if table:
            raise ValueError(f"--{next(iter(table))} needs --modes.")
        x = array(paths, variable, along)
    elif variable is not None or along is not None:
        raise ValueError(
            "--variable and --along are for arrays. For a table's column, use --value."
        )
    else:
        x = _table(paths, modes, **table)
    if "weight" in options or "weight_variable" in options:
        where = options.get("weight", paths[0])
        options["weight"] = dtensor.open(where, options.pop("weight_variable", None))
    return x


def _table(
    paths: list[str],
    modes: list[str],
    value: str | None = None,
    decimal: str | None = None,
    **options: Any,
) -> Any:
    parts = [read_table(path, modes, value, decimal) for path in paths]
    for mode in modes:
        kinds = [part[mode].dtype.kind in "OUT" for part in parts if mode in part]
        if len(set(kinds)) > 1:
            raise ValueError(f"The labels of {mode!r} are text in only some of the files.")
    table = require("pandas", "sparse").concat(parts)
    try:
        return dtensor.from_frame(table, modes, value, **options)
    except ValueError as error:
        flags = re.sub(r"(absent|duplicates)='(\w+)'", r"--\1 \2", str(error))
        raise ValueError(flags) from error
