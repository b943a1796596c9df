"""A model as HTML, for notebooks. Every text that reaches the page goes through `table`."""

from collections.abc import Iterable, Sequence
from html import escape

import numpy as np
from dask.utils import format_bytes

from dtensor.formats.factored import Factored
from dtensor.formats.units import fitted_data

_LONGEST = 40  # characters of a label


def table(rows: Iterable[Sequence[object]], header: Sequence[object] = ()) -> str:
    """A table whose cells are escaped. Without a header, the first column heads the rows."""

    def line(cells: Sequence[object], heads: int) -> str:
        tags = ["th"] * heads + ["td"] * len(cells)
        style = "text-align:left;padding:2px 10px"
        parts = (f'<{t} style="{style}">{escape(str(c))}</{t}>' for t, c in zip(tags, cells))
        return f"<tr>{''.join(parts)}</tr>"

    head = f"<thead>{line(header, len(header))}</thead>" if header else ""
    body = "".join(line(row, not header) for row in rows)
    # The classes keep Jupyter from reading a label's dollar signs as mathematics.
    return (
        '<table class="tex2jax_ignore mathjax_ignore" style="margin:0;table-layout:auto">'
        f"{head}<tbody>{body}</tbody></table>"
    )


def error_text(model: Factored, digits: int) -> str:
    """The model's error. After centring or scaling there are two, and each is named."""
    report, units = model.report, model.preprocessing
    text = "not measured" if model.error is None else f"{model.error:.{digits}g}"
    if units is not None and report and report.history:
        fitted = f"{report.history[-1]:.{digits}g} of {fitted_data(units)}"
        return f"{text} in the data's units; {fitted}"
    if model.error is None and report and report.error_estimate is not None:
        return f"about {report.error_estimate:.3g} (an estimate)"
    return text


def parameters_text(model: Factored) -> str:
    """No ratio: only the input's bytes on disk could make one honest."""
    return f"{model.size:,} ({format_bytes(model.size * model.dtype.itemsize)})"


def size_text(nbytes: int, dense: int | None, files: int | None = None) -> str:
    """Bytes on disk, against the input as plain arrays and against its own files."""

    def against(other: int, name: str) -> str:
        ratio = max(other, nbytes) / max(min(other, nbytes), 1)
        side = "smaller" if nbytes <= other else "larger"
        return f"{ratio:,.{2 if ratio < 10 else 1}f}x {side} than {name} ({format_bytes(other)})"

    others = {"the input's files": files, "its values": dense}
    return ", ".join([format_bytes(nbytes), *(against(n, k) for k, n in others.items() if n)])


def summary(model: Factored) -> str:
    labels, report = model._labels_or_default(), model.report
    kind = type(model).__name__.removesuffix("Model")
    name = "" if labels.name is None else f" of {labels.name}"
    explained = model.explained_variance
    facts = {
        "Model": f"{kind}{name}, {model.dtype}",
        "Relative error": error_text(model, 4),
        "Explained variance": None if explained is None else f"{100 * explained:.5g}%",
        "Parameters": parameters_text(model),
        "Fit": report and f"{report.method}, {report.stop_reason}",
        "Cost": report
        and f"sweeps {report.sweeps}, passes {report.passes:.3g}, {report.seconds:.2g} s",
    }
    if model.unobserved:
        from dtensor.blocked.coverage import describe

        facts["Never observed"] = describe(model.unobserved, labels.dims)
    rows = [_mode_row(model, mode) for mode in range(model.ndim)]
    header = ["Mode", "Size", "Rank", "Labels", "Treatment"]
    used = [c for c in range(len(header)) if any(row[c] for row in rows)]
    return (
        '<div style="display:flex;flex-wrap:wrap;gap:8px 24px;align-items:flex-start">'
        + table(pair for pair in facts.items() if pair[1] is not None)
        + table(([row[c] for c in used] for row in rows), [header[c] for c in used])
        + "</div>"
    )


def _mode_row(model: Factored, mode: int) -> list[str]:
    labels, factor, units = model._labels_or_default(), model.factors[mode], model.preprocessing
    dim, span = labels.dims[mode], ""
    if dim in labels.coords:
        values = labels.coords[dim].values
        span = " … ".join(_short(values[i]) for i in sorted({0, len(values) - 1}))
    notes = {
        "centred across": units and mode in units.centered,
        "scaled within": units and mode in units.scaled,
        "non-negative": mode in model.nonnegative,
    }
    return [
        str(dim if model.labels else mode),
        f"{model.shape[mode]:,}",
        "uncompressed" if factor is None else str(factor.shape[1]),
        span,
        ", ".join(note for note, holds in notes.items() if holds),
    ]


def _short(label: object) -> str:
    if isinstance(label, np.datetime64):
        label = np.datetime_as_string(label, "auto")
    text = f"{label:.5g}" if isinstance(label, float | np.floating) else str(label)
    text = text.removesuffix(" 00:00:00")
    return text if len(text) <= _LONGEST else text[: _LONGEST - 1] + "…"
