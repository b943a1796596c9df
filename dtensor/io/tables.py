"""Long tables in CSV or Parquet: one row for each entry of a tensor."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dtensor.io.extras import require

_SEPARATORS = ",;\t|"
_NO_VALUE = ("", "na", "n/a", "nan", "null", "#n/a")
_NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_ISO_DATE = r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[ T][0-9:.]+)?"
_DATE_FORMS = "%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y"
_OTHER_DATE = r"[0-9]{1,4}[./ -]+(?:[0-9]{1,2}|[A-Za-z]{3,9})[./ -]+[0-9]{1,4}\b.*"


def read_table(
    path: str, modes: Sequence[str], value: str | None = None, decimal: str | None = None
) -> Any:
    """These columns as a DataFrame. A CSV file's index holds its line numbers.

    Labels stay as they are written, so "NA" and "007" survive. Only a column that is all plain
    numbers or all dates is converted, so that it sorts properly.
    """
    pd, file = require("pandas", "sparse"), Path(path).expanduser()
    with file.open("rb") as stream:
        parquet = stream.read(4) == b"PAR1"
    if parquet:
        require("pyarrow", "files")
        return pd.read_parquet(file)
    wanted = [*modes] if value is None else [*modes, value]
    try:
        separator = _separator(pd, file, wanted)
        rows = _read(pd, file, separator)
    except UnicodeError:
        raise ValueError(f"{file} is not UTF-8 text. Save it as CSV UTF-8, or Parquet.") from None
    except pd.errors.ParserError as error:
        raise ValueError(f"Cannot read {file}: {str(error).rpartition('error: ')[2]}") from None
    rows.index += 1
    rows = rows[(rows != "").any(axis=1)]
    header, rows = _spelled_as(wanted, list(rows.iloc[0])), rows.iloc[1:]
    if twice := [name for name in wanted if header.count(name) > 1]:
        raise ValueError(f"{file} has several columns named {twice[0]!r}.")
    table = pd.DataFrame({name: rows[header.index(name)] for name in wanted})
    repeats = [table[name].str.casefold() == name.casefold() for name in table]
    _refuse(file, table[modes[0]], np.all(repeats, axis=0), "The header is repeated")
    for mode in modes:
        _refuse(file, table[mode], table[mode] == "", "Every row needs a label")
        table[mode] = _labels(pd, file, table[mode], decimal)
    if value is not None:
        table[value] = _values(file, table[value], separator, decimal)
    return table


def _read(pd: Any, file: Path, separator: str, **more: Any) -> Any:
    """Text, with the header as a row: pandas would take a longer row's first field for an index."""
    rows = pd.read_csv(
        file,
        sep=separator,
        header=None,
        dtype=str,
        keep_default_na=False,
        skip_blank_lines=False,
        skipinitialspace=True,
        encoding="utf-8-sig",
        **more,
    )
    return rows.fillna("").apply(lambda column: column.str.strip().str.normalize("NFC"))


def _separator(pd: Any, file: Path, wanted: Sequence[str]) -> str:
    """The one that splits the first line into the columns that are asked for."""
    try:
        firsts = {s: list(_read(pd, file, s, nrows=1).iloc[0]) for s in _SEPARATORS}
    except pd.errors.EmptyDataError:
        raise ValueError(f"The first line of {file} is empty. It must name the columns.") from None
    headers = {s: _spelled_as(wanted, first) for s, first in firsts.items()}
    separator = max(headers, key=lambda s: (len({*wanted} & {*headers[s]}), len(headers[s])))
    if absent := [name for name in wanted if name not in headers[separator]]:
        raise ValueError(
            f"{file} has no column {absent[0]!r}. Its first line must name the columns, and has: "
            f"{str(headers[separator])[:300]}."
        )
    return separator


def _spelled_as(wanted: Sequence[str], header: list[str]) -> list[str]:
    """A name that the header lacks may be there in other capitals."""
    absent = {name.casefold(): name for name in wanted if name not in header}
    return [name if name in wanted else absent.get(name.casefold(), name) for name in header]


def _refuse(file: Path, column: Any, bad: Any, advice: str) -> None:
    if bad.any():
        line = column.index[np.argmax(bad)]
        raise ValueError(f"Line {line} of {file} has {column[line]!r} as {column.name}. {advice}.")


def _labels(pd: Any, file: Path, column: Any, decimal: str | None) -> Any:
    if column.empty:
        return column
    codes, names = pd.factorize(column)
    text = pd.Series(names)
    numbers = text.str.replace(",", ".") if decimal == "," else text
    if numbers.str.fullmatch(_NUMBER).all():
        if numbers.str.contains(r"[0-9]{16}").any() and not numbers.str.contains(r"\.").any():
            return column  # codes, which a float would run together
        meant = pd.to_numeric(numbers)
        if re.search("(?i)date|day|time", column.name) and meant.between(30_000, 60_000).all():
            warnings.warn(
                f"The labels of {column.name!r} stay numbers, though they look like a "
                "spreadsheet's dates. For dates, write them as 2024-01-31.",
                stacklevel=2,
            )
        if numbers.str.contains(r"^0[0-9]").any():
            _distinct(file, column, codes, meant)
            return column
    elif text.str.fullmatch(_ISO_DATE).all():
        meant = pd.to_datetime(text, format="ISO8601", errors="coerce")
        _refuse(file, column, meant.isna().to_numpy()[codes], "It is no date")
    elif (meant := _dates(pd, text)) is None:
        _warn_of_doubts(column.name, text)
        return column
    return _distinct(file, column, codes, meant)


def _dates(pd: Any, labels: Any) -> Any:
    """If all are dates in one form, and no other form reads them differently."""
    if not labels.str.fullmatch(r"[0-9A-Za-z]{1,9}([./ ,-]+[0-9A-Za-z]{1,9}){2}").all():
        return None
    spaced = labels.str.replace(r"[./ ,-]+", " ", regex=True)
    readings = (pd.to_datetime(spaced, format=form, errors="coerce") for form in _DATE_FORMS)
    whole = [dates for dates in readings if dates.notna().all()]
    return whole[0] if whole and all(whole[0].equals(dates) for dates in whole) else None


def _warn_of_doubts(name: str, labels: Any) -> None:
    if labels.str.fullmatch(_OTHER_DATE).any():
        advice = "As dates they are ambiguous or mixed; write them all as 2024-01-31."
        warnings.warn(f"The labels of {name!r} are sorted as text. {advice}", stacklevel=2)
    plain = labels.str.normalize("NFKC").str.casefold().str.replace(r"[\s\x00]|\.$", "", regex=True)
    if (again := plain.duplicated()).any():
        first, second, *_ = labels[plain == plain[again.idxmax()]]
        warnings.warn(
            f"{name!r} has labels that look alike, such as {first!r} and {second!r}. They are "
            "kept apart.",
            stacklevel=2,
        )


def _distinct(file: Path, column: Any, codes: Any, meant: Any) -> Any:
    """Each row's label, unless one label is spelled in two ways."""
    again = meant.duplicated().to_numpy()[codes]
    _refuse(file, column, again, "An earlier line spells that label another way; use one spelling")
    return meant.to_numpy()[codes]


def _values(file: Path, column: Any, separator: str, decimal: str | None) -> Any:
    text = column.mask(column.str.lower().isin(_NO_VALUE), "nan")
    if decimal == ",":
        _refuse(file, column, text.str.contains(".", regex=False), "Remove thousands separators")
        text = text.str.replace(",", ".")
    elif decimal is None and separator != ",":
        # Where a comma is no separator it may be the decimal mark, and a point may group digits.
        pointed, grouped = (
            text.str.contains(".", regex=False),
            text.str.fullmatch(r"-?[1-9][0-9]{0,2}\.[0-9]{3}"),
        )
        if (grouped == pointed).all():
            _refuse(file, column, grouped, "If that point is a decimal mark, pass --decimal '.'")
    advice = "Values must be plain numbers; for a decimal comma, pass --decimal ','"
    _refuse(file, column, ~text.str.fullmatch(f"{_NUMBER}|nan"), advice)
    return text.to_numpy(object).astype(np.float64)
