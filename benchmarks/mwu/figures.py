"""Draws figures 1 to 3 of the CPD-MWU supplement, and plots against its Theorems 2 and 3."""

import argparse
import math
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np

import dtensor as dt
from benchmarks.mwu import NOISY, RANK, TENSORS
from dtensor.blocked import as_blocked
from dtensor.solvers.cp.rates import default_rates
from dtensor.solvers.problem import CpProblem

COLOURS = {"ALS": "0.3", "fixed rate": "C1", "RDyn": "C2", "guarded RDyn": "C4", "MWU": "C0"}


def race(axes: Any, x: np.ndarray, rates: Any, seconds: float, title: str) -> dict[str, Any]:
    """Plots each method's error against time, and returns its models, sweep by sweep."""
    methods = {
        "ALS": "als",
        "fixed rate": dt.SketchedALS(rate=rates[-1]),
        "RDyn": dt.MWU(rates=rates, learn=False, guarded=False),
        "guarded RDyn": dt.MWU(rates=rates, learn=False),
        "MWU": dt.MWU(rates=rates),
    }
    reports = {}
    for name, method in methods.items():
        times: list[float] = []

        def stop(model: Any, times: list[float] = times) -> bool:
            times.append(model.report.seconds)
            return times[-1] > seconds

        model = dt.cp(x, RANK, method=method, tol=0, max_sweeps=10**5, callback=stop)
        axes.semilogy(times, model.report.history, color=COLOURS[name], label=name, linewidth=1)
        print(f"{title}: {name} {model.error:.4g}")
        reports[name] = times, model.report
    axes.set(title=title, xlabel="seconds", ylabel="relative error", xlim=(0, seconds))
    return reports


def weights(axes: Any, times: list[float], report: Any, title: str) -> None:
    labels = [f"{rate:g}" for rate in report.details["rates"][0]]
    axes.stackplot(times, np.transpose(report.details["weights"]), labels=labels, step="pre")
    axes.set(title=title, xlabel="seconds", ylabel="weight", ylim=(0, 1), xlim=(0, times[-1]))
    axes.legend(title="rate", loc="lower right", fontsize="small")


def races(figure: Any, shape: tuple[int, ...], seconds: float) -> None:
    usual, aggressive = default_rates(shape, RANK)[:-1], np.linspace(1e-9, 1e-6, 4)
    for row, kind in zip(figure.subplots(2, 3), ("collinear", "noisy")):
        x = dt.synthetic.cp(shape, RANK, **TENSORS[kind])[0].compute()
        limit = seconds if kind == "collinear" else seconds / 4
        reports = race(row[0], x, usual, limit, f"{kind}, default rates")
        weights(row[1], *reports["MWU"], f"{kind}, MWU's weights")
        race(row[2], x, aggressive, limit, f"{kind}, far too aggressive")
        if kind == "noisy":
            for axes in row[::2]:
                axes.set(yscale="linear", ylim=(0.36, 0.7))
    figure.axes[0].legend(fontsize="small")


def gradient_norm(x: np.ndarray, model: Any) -> float:
    """Of ‖X − model‖², with each weight shared equally among the three modes."""
    a, b, c = (f * np.cbrt(model.weights) for f in model.factors)
    residual = x - model.to_numpy()
    parts = [("ijk,jr,kr->ir", b, c), ("ijk,ir,kr->jr", a, c), ("ijk,ir,jr->kr", a, b)]
    return 2 * math.hypot(
        *(np.linalg.norm(np.einsum(s, residual, f, g, optimize=True)) for s, f, g in parts)
    )


def gradients(axes: Any, x: np.ndarray, sweeps: int) -> None:
    """The constant of Theorem 2 is unknown, so its rate is drawn through the first sweep."""
    steps = np.arange(1, sweeps + 1)
    for name, method in {"ALS": "als", "fixed rate": "sketched", "MWU": "mwu"}.items():
        models: list[Any] = []
        dt.cp(x, RANK, method=method, tol=0, max_sweeps=sweeps, callback=models.append)
        least = np.minimum.accumulate([gradient_norm(x, model) for model in models])
        axes.loglog(steps, least / least[0], color=COLOURS[name], label=name)
    axes.loglog(steps, steps**-0.5, "k--", label="1 / √T")
    axes.set(title="Theorem 2", xlabel="sweeps T", ylabel="least gradient norm, over the first")
    axes.legend(fontsize="small")


def regrets(axes: Any, x: np.ndarray, sweeps: int) -> None:
    """Every rate is also played at every sweep, to know all losses. They lie in [−1, 1]."""
    epsilon, count, steps = 0.15, len(default_rates(x.shape, RANK)), np.arange(1, sweeps + 1)
    eta = math.sqrt(2 * epsilon * math.log(count) / sweeps)
    methods = {
        "MWU": dt.MWU(),
        "MWU, the theorem's η": dt.MWU(epsilon=epsilon, eta=eta, patience=1),
        "guarded RDyn": dt.MWU(learn=False),
    }
    for name, method in methods.items():
        solver: Any = method.solver(as_blocked(x), CpProblem(RANK))
        state, losses = solver.sweep(None, 0), []
        for number in steps.tolist():
            carry = dict(state.carry)
            facts = state.form, carry["sampled"], solver.gauge(carry, 1), number, carry["spent"]
            plays = [solver.play(*facts, arm, trial=True) for arm in range(count)]
            state = solver.sweep(state, number)
            loss = solver.losses(plays, carry["sampled"])
            losses.append([loss @ state.record["weights"], *loss])
        totals = np.cumsum(losses, axis=0)
        regret = totals[:, 0] - totals[:, 1:].min(axis=1)
        axes.plot(steps, regret, color=COLOURS.get(name, "C9"), label=name)
        print(f"regret: {name} {regret[-1]:.1f}")
    axes.plot(steps, 2 * np.sqrt(2 * steps * math.log(count) / epsilon), "k--", label="bound")
    axes.set(title="Theorem 3", xlabel="sweeps T", ylabel="regret")
    axes.legend(fontsize="small")


def main(arguments: list[str] | None = None) -> None:
    from matplotlib.figure import Figure

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("figures"))
    parser.add_argument("--video", help="for figure 3; see examples/video_background.py")
    parser.add_argument("--shape", type=int, nargs=3, default=[366, 366, 500])
    parser.add_argument("--seconds", type=float, default=2.0, help="for each collinear fit")
    parser.add_argument("--sweeps", type=int, default=150, help="for the theorems")
    args = parser.parse_args(arguments)
    args.output.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # fits are cut short, and some are meant to fail
        figure = Figure((11, 6), layout="constrained")
        races(figure, tuple(args.shape), args.seconds)
        figure.savefig(args.output / "mwu-races.png", dpi=80)

        figure = Figure((9, 3.4), layout="constrained")
        left, right = figure.subplots(1, 2)
        x = dt.synthetic.cp((60, 60, 60), RANK, collinearity=0.7, **NOISY)[0].compute()
        gradients(left, x, args.sweeps)
        regrets(right, x, args.sweeps)
        figure.savefig(args.output / "mwu-theorems.png", dpi=80)
    if args.video:
        example = Path(__file__).parents[2] / "examples" / "video_background.py"
        picture = args.output / "mwu-video.png"
        options = ["--fits", "als", "mwu", "--output", picture]
        subprocess.run([sys.executable, example, args.video, *options], check=True)
    else:
        print("Figure 3 needs --video.")


if __name__ == "__main__":
    main()
