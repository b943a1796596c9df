"""Plots of models, with matplotlib from the `plot` extra. Each returns its axes."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dtensor.formats.factored import Factored
from dtensor.io.extras import require
from dtensor.kernels.forms import Kruskal

__all__ = ["convergence", "factors", "mwu_weights", "patterns", "spectra"]

_COLOURS = 10  # in matplotlib's cycle
_TUCKER_COLUMNS = 4
_FEW = 25  # points that still get markers, and names that still all get ticks
_MANY = 100  # sweeps; past them, a linear axis hides the early ones
_VERBATIM = {"parse_math": False}  # a label's dollar signs are not mathematics


def factors(
    model: Factored,
    modes: Iterable[Hashable] | None = None,
    components: int | Iterable[int] | None = None,
    axes: Any = None,
) -> Any:
    """One panel per compressed mode, with its factor's columns against the mode's labels.

    Parameters
    ----------
    model : TuckerModel or CPModel
    modes : iterable of int or str, optional
    components : int or iterable of int, optional
        How many of the leading columns, or which. By default up to 10 for CP and 4 for Tucker.
    axes : sequence of matplotlib Axes, optional
    """
    if modes is None:
        modes = [mode for mode, f in enumerate(model.factors) if f is not None]
    numbers = [model._mode(m) for m in ([modes] if isinstance(modes, str | int) else modes)]
    if whole := [mode for mode in numbers if model.factors[mode] is None]:
        raise ValueError(f"Mode {whole[0]} is uncompressed, so it has no factor.")
    if components is None:
        components = _COLOURS if isinstance(model.form, Kruskal) else _TUCKER_COLUMNS
    wanted = _chosen(components)
    panels, lines = _panels(len(numbers), axes), {}
    for ax, mode in zip(panels, numbers):
        factor = model._observed_factor(mode)
        places, ordered = _places(ax.xaxis, model, mode)
        order = np.argsort(places, kind="stable")
        style = {"marker": "o" if len(places) <= _FEW else "", "markersize": 4}
        if not ordered:
            style = {"marker": "o" if len(places) <= _FEW else ".", "linestyle": ""}
        drawn = [r for r in wanted if r < factor.shape[1]]
        for n, r in enumerate(drawn):
            # Points of one name stand side by side, and leading components lie on top.
            along = places if ordered else places + 0.4 * ((n + 0.5) / len(drawn) - 0.5)
            own = {"color": f"C{r}", "label": str(r), "zorder": 2 + 1 / (2 + n)}
            (lines[r],) = ax.plot(along[order], factor[order, r], **own, **style)
        ax.axhline(0, color="0.8", linewidth=0.8, zorder=0)
    panels[0].set_ylabel("loading")
    _legend(panels[-1], handles=list(lines.values()), title="component")
    return panels


def patterns(
    model: Factored,
    mode: Hashable,
    components: int | Iterable[int] = 3,
    *,
    at: Mapping[Any, Any] | None = None,
    weight: Any = None,
    axes: Any = None,
) -> Any:
    """A row for each component: its standardized pattern, as a map or a curve, and its series.

    Parameters
    ----------
    model : TuckerModel or CPModel
    mode : int or str
    components : int or iterable of int
        How many of the leading ones, or which.
    at : mapping of dimension name to label, optional
        Where to cut patterns that have more than two dimensions, such as ``{"depth": 0}``.
    weight : array, optional
        As for `Model.patterns`.
    axes : array of matplotlib Axes, optional
        Two for each component.
    """
    from dtensor.analysis.patterns import labelled

    mode, labels = model._mode(mode), model._labels_or_default()
    series, maps = labelled(model, mode, True, weight)
    shares, maps = maps[labels.unused("share")].values, maps.sel(at or {})
    maps = maps.squeeze([dim for dim in maps.dims[1:] if maps.sizes[dim] == 1])
    if maps.ndim not in (2, 3):
        raise ValueError(
            f"A pattern is drawn over one or two dimensions, and these have {maps.dims[1:]}. "
            "Choose labels of the others with at={name: label}."
        )
    drawn = [r for r in _chosen(components) if r < len(maps)]
    if not drawn:
        raise ValueError(f"There is nothing to draw: the mode has {len(maps)} components.")
    if axes is None:
        figure = _pyplot().figure(figsize=(10.5, 0.3 + 2.4 * len(drawn)), layout="constrained")
        axes = figure.subplots(len(drawn), 2, width_ratios=(1.15, 1))
    panels = _panels(2 * len(drawn), axes).reshape(-1, 2)
    over, units = [model._mode(dim) for dim in maps.dims[1:]], str(maps.attrs.get("units", ""))
    for r, (left, right) in zip(drawn, panels):
        if len(over) == 2:
            _map(left, model, over, maps.values[r], units)
        else:
            _curve(left, model, over[0], maps.values[r], units)
        _curve(right, model, mode, series.values[:, r], "amplitude")
        left.set_title(f"component {r}: {100 * shares[r]:.3g}% of the variance", loc="left")
    return panels


def _curve(ax: Any, model: Factored, mode: int, values: Any, label: str) -> None:
    places, ordered = _places(ax.xaxis, model, mode)
    order = np.argsort(places, kind="stable")
    ax.plot(places[order], values[order], "-" if ordered else "o", markersize=4)
    ax.axhline(0, color="0.8", linewidth=0.8, zorder=0)
    ax.set_ylabel(label, **_VERBATIM)


def _map(ax: Any, model: Factored, modes: list[int], values: Any, units: str) -> None:
    """The first mode runs upwards. Grey shows through where nothing was observed."""
    y, x = _places(ax.yaxis, model, modes[0])[0], _places(ax.xaxis, model, modes[1])[0]
    rows, columns = np.argsort(y, kind="stable"), np.argsort(x, kind="stable")
    peak = np.abs(np.nan_to_num(values)).max() or 1.0
    style = {"cmap": "RdBu_r", "vmin": -peak, "vmax": peak, "rasterized": True}
    mesh = ax.pcolormesh(x[columns], y[rows], values[np.ix_(rows, columns)], **style)
    ax.set_facecolor("0.7")
    ax.figure.colorbar(mesh, ax=ax, pad=0.02).set_label(units, **_VERBATIM)


def convergence(*models: Factored, ax: Any = None) -> Any:
    """The relative error after each sweep, with a line for each model.

    Parameters
    ----------
    *models : TuckerModel or CPModel
    ax : matplotlib Axes, optional
    """
    if not models or any(model.report is None for model in models):
        raise ValueError("This needs fitted models: one made from arrays has no history.")
    (ax,) = _panels(1, ax)
    for report in (model.report for model in models if model.report):
        marker = "o" if report.sweeps <= _FEW else ""
        label = f"{report.method} ({report.stop_reason})"
        ax.plot(range(1, report.sweeps + 1), report.history, marker=marker, label=label)
    _count_along(ax.xaxis, "sweep")
    if max(len(line.get_xdata()) for line in ax.lines) > _MANY:
        ax.set_xscale("log")
    _errors_along_y(ax, "relative error")
    ax.legend(frameon=False)
    return ax


def mwu_weights(model: Factored, ax: Any = None) -> Any:
    """How CPD-MWU's weight was shared among the sketching rates at each sweep.

    Parameters
    ----------
    model : CPModel
        Fitted with ``method="mwu"``.
    ax : matplotlib Axes, optional
    """
    details = {} if model.report is None else model.report.details
    records = [(n, w) for n, w in enumerate(details.get("weights", ()), 1) if w is not None]
    if not records:
        raise ValueError('This model has no weights of rates. Fit it with method="mwu".')
    (ax,) = _panels(1, ax)
    rates = next(rates for rates in details["rates"] if rates is not None)
    sweeps, weights = map(np.array, zip(*records))
    shares = weights / weights.sum(axis=1, keepdims=True)
    ax.stackplot(
        np.append(sweeps, sweeps[-1] + 1) - 0.5,
        np.vstack([shares, shares[-1]]).T,
        step="post",
        labels=[f"{rate:.2g}" for rate in rates],
        colors=_pyplot().colormaps["viridis"](np.linspace(0, 1, len(rates))),
    )
    ax.margins(0)
    ax.set_ylabel("share of the weight")
    _count_along(ax.xaxis, "sweep")
    _legend(ax, title="rate", reverse=True)
    return ax


def spectra(model: Factored, ax: Any = None) -> Any:
    """Each mode's singular values. A mode's rank belongs where its curve levels off.

    Parameters
    ----------
    model : TuckerModel
    ax : matplotlib Axes, optional
    """
    if not hasattr(model, "spectra"):
        raise TypeError("Spectra belong to Tucker models. For CP, see select_rank.")
    (ax,) = _panels(1, ax)
    for mode, values in enumerate(model.spectra()):
        ax.plot(range(1, len(values) + 1), values, marker=".", label=_name(model, mode))
    _count_along(ax.xaxis, "rank")
    _errors_along_y(ax, "singular value")
    for text in ax.legend(frameon=False).get_texts():
        text.set(**_VERBATIM)
    return ax


def selection(found: Any) -> Any:
    """The measures of a `RankSelection` against the rank."""
    errors, consistency, agreement = panels = _panels(3, None)
    fitted, held, measure = found.error, found.held_out_error, "relative error"
    if found.loss is not None:
        fitted, held, measure = found.loss, found.held_out_loss, "mean loss"
    errors.plot(found.ranks, fitted, "o-", label="all entries")
    errors.plot(found.ranks, held, "s--", markersize=4, label="held out")
    _errors_along_y(errors, measure)
    consistency.plot(found.ranks, np.maximum(found.core_consistency, 0), "o-")
    consistency.set(ylabel="core consistency (%), cut off at 0", ylim=(-5, 105))
    agreement.plot(found.ranks, found.agreement, "o-")
    agreement.set(ylabel="agreement between starts", ylim=(-0.05, 1.05))
    for ax in panels:
        ax.axvline(found.rank, color="0.88", linewidth=8, zorder=0, label="suggested")
        _count_along(ax.xaxis, "rank")
    errors.legend(frameon=False)
    return panels


def intervals(model: Factored, limits: Mapping[int, tuple[Any, Any]]) -> Any:
    """Some factors, each with bands or bars between its lower and upper limits."""
    panels = factors(model, list(limits))
    for ax, (mode, pair) in zip(panels, limits.items()):
        places, ordered = _places(ax.xaxis, model, mode)
        order = np.argsort(places, kind="stable")
        low, high = (np.asarray(limit)[order] for limit in pair)
        for r, line in enumerate(ax.lines[: min(low.shape[1], _COLOURS)]):
            band = line.get_xdata(), low[:, r], high[:, r]
            if ordered:
                ax.fill_between(*band, color=line.get_color(), alpha=0.3, linewidth=0)
            else:
                ax.vlines(*band, color=line.get_color(), linewidth=1)
    return panels


def halves(models: Sequence[Factored], mode: int) -> Any:
    """The factors of all modes but one, for each of several models with aligned components."""
    modes = [m for m in range(models[0].ndim) if m != mode]
    panels = None
    for model in models:
        panels = factors(model, modes, axes=panels)
    return panels


def _chosen(components: int | Iterable[int]) -> list[int]:
    return list(components if isinstance(components, Iterable) else range(components))


def _pyplot() -> Any:
    return require("matplotlib.pyplot", "plot")


def _panels(count: int, given: Any) -> Any:
    if given is not None:
        if np.size(given) != count:
            raise ValueError(f"This plot needs {count} axes, but got {np.size(given)}.")
        return np.ravel(given)
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    size = (max(3.7 * columns, 6), 3.2 * rows)
    figure = _pyplot().figure(figsize=size, layout="constrained")
    return np.array([figure.add_subplot(rows, columns, n + 1) for n in range(count)])


def _legend(ax: Any, **options: Any) -> None:
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, **options)


def _count_along(axis: Any, label: str) -> None:
    axis.set_label_text(label, **_VERBATIM)
    axis.get_major_locator().set_params(integer=True, min_n_ticks=1)


def _errors_along_y(ax: Any, label: str) -> None:
    values = np.concatenate([line.get_ydata() for line in ax.lines])
    positive = values[values > 0]
    if positive.size and positive.max() > 10 * positive.min():
        ax.set_yscale("log")
        ax.yaxis.set_major_formatter("{x:g}")
        if positive.max() < 100 * positive.min():
            ax.yaxis.get_major_locator().set_params(subs=(1, 2, 5))
        ax.tick_params(axis="y", which="minor", labelleft=False)
    ax.set_ylabel(label)


def _name(model: Factored, mode: int) -> str:
    return f"mode {mode}" if model.labels is None else str(model.labels.dims[mode])


def _places(axis: Any, model: Factored, mode: int) -> tuple[Any, bool]:
    """Label an axis. Returns each index's place on it, and whether neighbours are related."""
    positions, name = np.arange(model.shape[mode]), _name(model, mode)
    index = model.labels.index(mode) if model.labels else None
    if model.labels is None or index is None:
        _count_along(axis, name)
        return positions, True
    coordinate = model.labels.coords.get(model.labels.dims[mode])
    units = coordinate and coordinate.attrs.get("units")
    axis.set_label_text(f"{name} ({units})" if units else name, **_VERBATIM)
    pandas = require("pandas", "files")
    if index.inferred_type == "period":
        index = pandas.PeriodIndex(index).to_timestamp()
    elif index.inferred_type in ("datetime", "date"):
        index = pandas.to_datetime([moment.isoformat()[:19] for moment in index])  # local time
    if index.dtype.kind in "iuf":
        axis.get_major_locator().set_params(integer=index.dtype.kind != "f")
        return np.asarray(index), True
    if index.dtype.kind == "M":
        dates = require("matplotlib.dates", "plot")
        locator = dates.AutoDateLocator(minticks=3, maxticks=7)
        axis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
        return np.asarray(index.tz_localize(None)), True
    if hasattr(index, "calendar"):  # a climate model's dates, which matplotlib does not know
        return np.asarray(index.year + _year_fraction(index)), True
    shown = positions[:: math.ceil(len(positions) / _FEW)]
    names = [str(index[i]) for i in shown]
    upright = axis.axis_name == "x" and sum(map(len, names)) > 30
    axis.set_ticks(shown, names, rotation=90 * upright, **_VERBATIM)
    return positions, False


def _year_fraction(index: Any) -> Any:
    days = {"360_day": 360, "noleap": 365}.get(index.calendar, 366)
    return (index.dayofyear - 1 + (index.hour + index.minute / 60) / 24) / days
