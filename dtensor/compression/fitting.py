"""Finding a small quantised Tucker form of a chunk that keeps a bound."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dtensor.compression import bases, choice, contexts, trellis
from dtensor.compression.bases import Basis
from dtensor.compression.form import COARSE, Form, walking_order
from dtensor.compression.jit import exact
from dtensor.compression.scaling import Chunk, Errors
from dtensor.compression.spectrum import Spectrum
from dtensor.kernels.compiled import jit
from dtensor.kernels.products import Array

_SLACK = 32  # roundings by which another machine's products may differ from ours
_FINEST = 1e-13  # of the values' radius
_CLOSE_ENOUGH = 0.988  # of the RMSE that is allowed
_MOST_TRIES = 12


class Fit(NamedTuple):
    form: Form
    errors: Errors


def pointwise(chunk: Chunk, bound: float) -> Fit | None:
    """A form that is within `bound` everywhere, or `None` if that is beyond the arithmetic."""
    precision, allowed = _arithmetic(chunk.span.allowance(bound, chunk.dtype), _SLACK)
    if allowed < _FINEST:
        return None
    # Core and corrections trade bits evenly over a wide range of steps, so none is searched for.
    step, x = 2 * allowed, chunk.scaled(precision)
    form = _quantised(chunk, *_decompose(chunk, x, lambda _: step), step, None)
    smooth, corrections = form.smooth(), np.empty(chunk.shape, np.int32)
    if _correct(x.ravel(), smooth.ravel(), chunk.skipped, step, corrections.reshape(-1)):
        form.correction_step, form.corrections = step, corrections
    errors = chunk.errors(form.values(chunk.dtype, smooth))
    return Fit(form, errors) if errors.worst <= bound else None


def average(chunk: Chunk, rmse: float) -> Fit | None:
    """A form whose RMSE, measured on the decoded values, is at most `rmse` and near it."""
    radius = chunk.span.radius
    precision, allowed = _arithmetic(min(rmse / radius, 4.0), _SLACK / 8)
    if allowed < _FINEST:
        return None
    budget = allowed**2 * chunk.count
    # A spectrum's error includes the gaps', which is less than the others' but not nothing.
    forecast = budget * math.sqrt(chunk.values.size / chunk.count)
    factors, core = _decompose(chunk, chunk.scaled(precision), lambda s: s.step_for(forecast))
    spectrum, aim = Spectrum(core), 0.994 * budget
    step, best, model = spectrum.step_for(forecast), None, None
    tried: list[tuple[float, float]] = []
    for attempt in range(_MOST_TRIES):
        form = _quantised(chunk, factors, core, step, model)
        errors, model = chunk.errors(form.values(chunk.dtype)), form.model
        share = errors.rmse / radius / allowed
        if share <= 1 and (best is None or step > best.form.step):
            best = Fit(form, errors)
            if share >= _CLOSE_ENOUGH or not form.levels.any():
                break
        near = best and best.errors.rmse > 0.97 * rmse and core.size > choice.LARGE
        if best and attempt >= (1 if near else 5):
            break
        if attempt and not best:
            aim *= 1 - 2**attempt / 3000
        tried.append((step, share**2 * budget))
        step = max(_next_step(spectrum, tried, aim), _FINEST)
    return best


def _arithmetic(allowed: float, slack: float) -> tuple[type, float]:
    """The precision to compute in, and what its rounding leaves of the allowance."""
    precision = np.float32 if allowed > 64 * _SLACK * np.finfo(np.float32).eps else np.float64
    return precision, allowed - slack * float(np.finfo(precision).eps)


def _next_step(spectrum: Spectrum, tried: list[tuple[float, float]], aim: float) -> float:
    """Between the steps whose errors bracket the aim; or else the forecast, corrected."""
    over = [pair for pair in tried if pair[1] > aim]
    under = [pair for pair in tried if 0 < pair[1] <= aim]
    if over and under:
        (high, above), (low, below) = min(over), max(under)
        return float(low * (high / low) ** (math.log(aim / below) / math.log(above / below)))
    step, error = tried[-1]
    return spectrum.step_for(spectrum.error(step) * (min(aim / error, 4) if error else 2))


def _decompose(
    chunk: Chunk, x: Array, step_of: Callable[[Spectrum], float]
) -> tuple[list[Basis], Array]:
    """The bases and the core, with the entries that are free moved to where they cost less.

    Gaps are free. So are entries at the least value, downwards, since decoding clips.
    """
    factors, core, step = choice.choose(x, step_of)
    lowest = (chunk.values == chunk.span.low).ravel()
    if chunk.gaps is None and np.count_nonzero(lowest) < 0.1 * lowest.size:
        return factors, core
    moved = x.copy()
    rounds = [(2.5, 2.5)] if x.size > choice.LARGE else [(3, 2.5), (2, 1.8), (1.5, 1.8)]
    for level, stride in rounds:
        core = core.copy() if core is x or core is moved else core
        _shrink(core.reshape(-1), core.dtype.type(level * step))
        smooth = bases.synthesise(core, factors)
        _move(moved.reshape(-1), smooth.ravel(), chunk.skipped, lowest, stride)
        core = bases.analyse(moved, factors)
    return factors, core


def _quantised(
    chunk: Chunk, factors: list[Basis], core: Array, step: float, model: contexts.Model | None
) -> Form:
    core, coarse = _trimmed(core, factors, step), None
    if math.sqrt(math.prod(chunk.shape)) > 2**24 * step and np.abs(core).max() > 2**30 * step:
        coarse = np.trunc(core / (COARSE * step)).astype(np.int32)
        core = core - coarse * (COARSE * step)
    order = walking_order(core.shape, factors)
    walked = contexts.as_three_modes(np.ascontiguousarray(core.transpose(order)))
    model = model or contexts.fitted(walked, True, step)
    levels = trellis.quantise(walked, step, model).reshape([core.shape[m] for m in order])
    levels = levels.transpose(np.argsort(order))
    return Form(chunk.span, core.dtype, factors, step, levels, coarse, model)


def _trimmed(core: Array, factors: list[Basis], step: float) -> Array:
    """Without the last slices, along modes that have a matrix, that hold nothing worth keeping."""
    if not any(basis.is_matrix for basis in factors):
        return core
    large, kept = (core > 1.8 * step) | (core < -1.8 * step), []
    for mode, basis in enumerate(factors):
        used = np.flatnonzero(large.reshape(len(large), -1).any(axis=1))
        kept.append(slice(max(used, default=0) + 1 if basis.is_matrix else core.shape[mode]))
        large = np.asarray(large.any(axis=0))
    return core[tuple(kept)]


@jit
def _shrink(core: Array, level: float) -> None:
    for at in range(len(core)):
        square = core[at] * core[at]
        core[at] *= square / (square + level * level)


@jit
def _move(x: Array, smooth: Array, skipped: Array, lowest: Array, stride: float) -> None:
    """Towards `smooth` and past it, since plain steps would need many more rounds."""
    for at in range(len(x)):
        new = x[at] + stride * (smooth[at] - x[at])
        if len(skipped) and skipped[at]:
            x[at] = new
        elif lowest[at]:
            x[at] = min(new, -1)


@exact
def _correct(x: Array, smooth: Array, skipped: Array, step: float, out: Array) -> int:
    count, scale = 0, 1 / step
    for at in range(len(x)):
        steps = np.rint((x[at] - min(max(np.float64(smooth[at]), -1.0), 1.0)) * scale)
        out[at] = 0 if len(skipped) and skipped[at] else steps
        count += out[at] != 0
    return count
