"""A model's factors as CSV files, one for each mode, with the labels in the first columns."""

import re
from pathlib import Path
from typing import Any

from dtensor.io.extras import require
from dtensor.models.base import Model
from dtensor.storage import staging

_WHAT = "just an earlier folder of factors"


def check_destination(folder: Path, overwrite: bool) -> None:
    require("pandas", "files")
    staging.check_replaceable(folder, _holds_factors, _WHAT, overwrite)


def write_factors(model: Model, folder: Path, overwrite: bool) -> None:
    """A CP model also gets weights.csv."""
    pd, labels = require("pandas", "files"), model._labels_or_default()
    tables = {}
    if hasattr(model, "weights"):
        tables["weights"] = pd.DataFrame([model.weights]).add_prefix("component_")
    for mode, (dim, factor) in enumerate(zip(labels.dims, model.factors)):
        if factor is not None:
            index = labels.index(mode) if model.labels else None
            index = pd.RangeIndex(len(factor), name=dim) if index is None else index
            rows = index.to_frame(index=False).astype(object).map(_as_text).rename(columns=_as_text)
            name = re.sub(r"[^\w-]", "_", str(dim))[:100]
            while name.lower() in map(str.lower, tables):
                name += "_"
            tables[name] = pd.concat(
                [rows.infer_objects(), pd.DataFrame(factor).add_prefix("component_")], axis=1
            )
    with staging.staged(folder, _holds_factors, _WHAT, overwrite) as scratch:
        scratch.mkdir()
        for name, table in tables.items():
            # Without the byte order mark, Excel garbles accents.
            table.to_csv(
                scratch / f"{name}.csv", index=False, encoding="utf-8-sig", lineterminator="\r\n"
            )


def _as_text(label: Any) -> Any:
    """A spreadsheet would run these as formulas, unless an apostrophe comes first."""
    label = label.decode(errors="replace") if isinstance(label, bytes) else label
    return f"'{label}" if isinstance(label, str) and re.match(r"\s*[=+@-]", label) else label


def _holds_factors(folder: Path) -> bool:
    def is_table(file: Path) -> bool:
        with file.open("rb") as stream:
            return file.suffix == ".csv" and b"component_0" in stream.readline(2**12)

    return folder.is_dir() and all(file.is_file() and is_table(file) for file in folder.iterdir())
