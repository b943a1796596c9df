"""Figures 1, 6 and 7 of the supplement, on sender x recipient x word tensors of Enron's e-mail."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

import dtensor as dt
from benchmarks.measure import Row, timed
from benchmarks.singleshot.batch import LITERAL, error
from dtensor.kernels.products import Array

WORDS = 200
SEEDS = range(3)
SHARES = (0.05, 0.1, 0.2, 0.5, 0.8)


def enron(folder: Path | None, seed: int | None = None) -> list[Array]:
    """Whether each sender wrote each frequent word to each recipient, as in section 4.1.

    With a seed, two such tensors: the occurrences are split at random into training and test.
    """
    path = Path(folder or ".", "enron_words", "sender_recipient_word.tns")
    if not path.is_file():
        raise FileNotFoundError(f"needs {path}, from the Enron data of the CRAN package Linkage")
    *index, counts = np.loadtxt(path, dtype=int).T
    x = np.zeros([i.max() for i in index], int)
    np.add.at(x, tuple(i - 1 for i in index), counts)
    x = x[..., np.sort(np.argsort(-x.sum(axis=(0, 1)), kind="stable")[:WORDS])]
    half = 0 if seed is None else np.random.default_rng(seed).binomial(x, 0.5)
    parts = [x] if seed is None else [half, x - half]
    return [np.ascontiguousarray(part > 0, np.float32) for part in parts]


def fit(x: Array, rank: int, **options: Any) -> dt.TuckerModel:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dt.ConvergenceWarning)
        return dt.tucker(x, rank, **options)


def shares(x: Array, axes: Any) -> list[Row]:
    """Figure 7: the error after 40 sampled sweeps, against the share of the slices in each."""
    rows = []
    for ax, nonnegative in zip(axes, (False, True)):
        for name, settings in ("one step, random start", LITERAL), ("defaults", {}):
            limits = {"tol": 0, "max_sweeps": 40} if settings else {}
            errors = np.empty((len(SHARES), len(SEEDS)))
            for i, seed in np.ndindex(errors.shape):
                method = dt.Singleshot(SHARES[i], mode=0, **settings)
                model = fit(x, 10, method=method, nonnegative=nonnegative, seed=seed, **limits)
                errors[i, seed] = error(x, model)
            ax.plot(SHARES, np.median(errors, axis=1), "o-", label=name)
            ax.fill_between(SHARES, errors.min(axis=1), errors.max(axis=1), alpha=0.2)
            row = {"figure": 7, "nonnegative": nonnegative, "settings": name}
            rows.append(row | dict(zip(map(str, SHARES), np.median(errors, axis=1))))
        title = "Figure 7: " + ("non-negative" if nonnegative else "unconstrained")
        ax.set(title=title, xlabel="share of the slices", ylabel="relative error")
    return rows


def gradients(x: Array, axes: Any, count: int = 150) -> list[Row]:
    """Figure 6, beside the rate of Theorem 2."""
    sweeps = np.arange(1, count + 1)

    def norms(fraction: float, step: str) -> Array:
        method = dt.Singleshot(fraction, mode=0, step=step, **LITERAL)
        model = fit(x, 10, method=method, tol=0, max_sweeps=count)
        return np.array(model.report.details["gradient_norms"])

    squares = norms(1, "paper").sum(axis=1) ** 2
    means = np.cumsum(squares) / sweeps
    axes[0].loglog(sweeps, squares, label="‖∇f‖² in sweep K")
    axes[0].loglog(sweeps, means, label="its mean up to K")
    axes[0].loglog(
        sweeps, means.max() * np.sqrt((means.argmax() + 1) / sweeps), "k--", label="1/√K"
    )
    axes[0].set(title="Figure 6: exact, equations (4) and (5)", xlabel="K")
    least = {}
    for fraction in (0.2, 0.8):
        last = norms(fraction, "line-search")[:, -1]
        axes[1].semilogy(sweeps, last, label=f"{fraction:.0%} of the slices", linewidth=1)
        least[f"least_sampled_norm_{fraction}"] = last.min()
    axes[1].set(title="Figure 6: inexact", xlabel="sweep", ylabel="sampled ‖∂f/∂A₃‖")
    slope = np.polyfit(np.log(sweeps[count // 2 :]), np.log(means[count // 2 :]), 1)[0]
    return [{"figure": 6, "slope_of_mean": slope} | least]


def held_out(folder: Path | None, axes: Any) -> list[Row]:
    """Figure 1: rank 5 factors from one half, scored on the other by equation (25)."""
    from benchmarks.singleshot.tucker_ts import TuckerTS, tucker_ts

    def online(x: Array, stream: Any) -> Any:
        ours = isinstance(stream, dt.OnlineTucker)
        for block in np.array_split(x, 4):
            model = stream.partial_fit(block).model if ours else stream.add(block).solve()
        return model

    ranks = (5, 5, 5)
    methods = {
        "Singleshot": lambda x: fit(x, 5, method="singleshot"),
        "inexact": lambda x: fit(x, 5, method="singleshot-inexact"),
        "non-negative": lambda x: fit(x, 5, method="singleshot", nonnegative=True),
        "as published": lambda x: fit(x, 5, method=dt.Singleshot(step="paper", **LITERAL)),
        "online": lambda x: online(x, dt.OnlineTucker(5)),
        "online Singleshot": lambda x: online(x, dt.OnlineTucker(5, method="singleshot")),
        "Tucker-TS": lambda x: tucker_ts(x, ranks),
        "Tucker-TS, K=100": lambda x: tucker_ts(x, ranks, 100),
        "online Tucker-TS": lambda x: online(x, TuckerTS(ranks)),
    }
    splits, rows = [enron(folder, seed) for seed in SEEDS], []
    tucker_ts(splits[0][0], ranks)  # compiles
    for name, method in methods.items():
        results = []
        for train, test in splits:
            model, seconds = timed(lambda: method(train))  # noqa: B023
            refitted = dt.TuckerModel(*model).refit_core(test, nonnegative=name == "non-negative")
            results.append((error(test, refitted), seconds))
        mean, seconds = np.mean(results, axis=0)
        rows.append({"figure": 1, "method": name, "test_error": mean, "seconds": seconds})
    for ax, key in zip(axes, ("test_error", "seconds")):
        ax.plot([row[key] for row in rows], list(methods), "o")
        ax.set(title="Figure 1: " + key.replace("_", " "), ylim=(len(rows) - 0.5, -0.5))
        ax.grid(axis="y", alpha=0.3)
    axes[1].set(xlim=0, yticklabels=[])
    return rows


def figures(folder: Path | None, output: Path) -> list[Row]:
    """All six panels, in one picture."""
    from matplotlib.figure import Figure

    (x,) = enron(folder)
    figure = Figure((9, 9), layout="constrained")
    axes = figure.subplots(3, 2)
    rows = [*shares(x, axes[0]), *gradients(x, axes[1]), *held_out(folder, axes[2])]
    for ax in axes[:2].flat:
        ax.legend()
    figure.savefig(output, dpi=80)
    return rows
