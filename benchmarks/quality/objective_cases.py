"""Fits under other losses and constraints, with objectives that share no code with dtensor."""

import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray as Array
from scipy.special import huber, xlogy

import dtensor as dt
from benchmarks import datasets
from benchmarks.quality import algebra
from benchmarks.quality.algebra import Entries, Model, Tensor

SHAPE, DISPERSION, DELTA, SMOOTHNESS = (90, 70, 60), 0.25, 0.3, 10.0
DEVIANCES = {
    "squared": lambda x, m: (x - m) ** 2,
    "poisson": lambda x, m: 2 * (m - x + xlogy(x, x / m)),
    "bernoulli": lambda x, m: 2 * (np.log1p(m) - xlogy(x, m)),
    "gamma": lambda x, m: 2 * (x / m - 1 - np.log(x / m)),
    "negative-binomial": lambda x, m: (
        2 * xlogy(x, x / m)
        - 2 * (x + 1 / DISPERSION) * np.log((1 + DISPERSION * x) / (1 + DISPERSION * m))
    ),
    "huber": lambda x, m: 2 * huber(DELTA, x - m),
}


class Case(NamedTuple):
    data: str
    rank: int
    loss: str = "squared"
    constraint: str = ""
    """On the last mode."""
    form: str = "numpy"
    """Or "dask", "gaps" or "tucker"."""

    @property
    def name(self) -> str:
        return f"{self.data} {self.constraint or self.loss} {self.rank} {self.form}"

    @property
    def options(self) -> dict[str, Any]:
        settled = {"huber": dt.Huber(DELTA), "negative-binomial": dt.NegativeBinomial(DISPERSION)}
        if not self.constraint:
            return {"loss": settled.get(self.loss, self.loss)}
        constraint = dt.Smooth(SMOOTHNESS) if self.constraint == "smooth" else self.constraint
        return {"constraints": {2: constraint}, "nonnegative": self.constraint == "unimodal"}

    def load(self, folder: Path | None) -> Tensor:
        rng = np.random.default_rng(zlib.crc32(f"{self.constraint or self.loss}".encode()))
        if self.data.startswith("enron"):
            indices, counts = datasets.coordinates(folder, self.data)
            return Entries(indices, counts, tuple((indices.max(axis=1) + 1).tolist()), False)
        if self.data == "amino":  # real data is put in units that suit `DELTA`
            x = np.ascontiguousarray(datasets.amino(folder).transpose(0, 2, 1))
            return x if self.constraint else x / 10
        if self.data == "covid":
            return datasets.serology() / 2
        if self.data == "pines3":
            return np.ascontiguousarray(datasets.indian_pines()[::3, ::3, ::3]) / 1000
        x = _planted(self, rng)
        return np.where(rng.random(SHAPE) < 0.3, np.nan, x) if self.form == "gaps" else x

    def objective(self, x: Tensor, model: Model) -> float:
        deviance = DEVIANCES[self.loss]
        least = -np.inf if self.loss in ("squared", "huber") else 1e-10
        if isinstance(x, Entries):
            rates = model.at(x.indices)
            total = np.prod([f.sum(axis=0) for f in model.factors], axis=0) @ model.core
            return float(deviance(x.values, rates.clip(least)).sum() + 2 * (total - rates.sum()))
        value = np.nansum(deviance(x, model.dense().clip(least)))
        if self.constraint == "smooth":
            unit = algebra.normalized(model)
            value += SMOOTHNESS * np.square(np.diff(unit.factors[2] * unit.core, 2, axis=0)).sum()
        return float(value)


def _planted(case: Case, rng: np.random.Generator) -> Array:
    rank, size = case.rank, SHAPE[2]
    factors = [rng.gamma(0.7, 1, (n, rank)) + 0.02 for n in SHAPE]
    if case.loss == "huber":
        factors = [rng.normal(size=(n, rank)) for n in SHAPE]
    elif case.constraint == "simplex":
        factors[2] = rng.dirichlet(np.full(rank, 0.5), size)
    elif case.constraint == "orthogonal":
        factors[2] = np.linalg.qr(rng.normal(size=(size, rank)))[0]
    elif case.constraint:
        peaks = np.linspace(0.2, 0.8, rank)
        factors[2] = np.exp(-np.square((np.linspace(0, 1, size)[:, None] - peaks) / 0.15))
    mean = np.einsum("ir,jr,kr->ijk", *factors)
    if case.loss == "poisson":
        return rng.poisson(mean).astype(float)
    if case.loss == "bernoulli":
        return (rng.random(SHAPE) < mean / (4 + mean)).astype(float)
    if case.loss == "gamma":
        return rng.gamma(4, mean / 4)
    if case.loss == "negative-binomial":
        return rng.negative_binomial(1 / DISPERSION, 1 / (1 + DISPERSION * mean)).astype(float)
    if case.loss == "huber":
        spikes = (rng.random(SHAPE) < 0.05) * rng.uniform(-100, 100, SHAPE)
        return mean + mean.std() * (0.1 * rng.normal(size=SHAPE) + spikes)
    return mean + 0.5 * mean.std() * rng.normal(size=SHAPE)


_LOSSES = [name for name in DEVIANCES if name != "squared"]
_SHAPES = ["unimodal", "simplex", "orthogonal", "smooth"]
CASES = [
    *(Case(f"enron-{name}", 10, "poisson", form="coo") for name in ("month", "words", "days")),
    *(Case("planted", 5, loss, form=form) for loss in _LOSSES for form in ("numpy", "gaps")),
    *(
        Case("planted", 5, loss, form=f)
        for loss in ("poisson", "huber")
        for f in ("dask", "tucker")
    ),
    *(Case("planted", 5, constraint=each, form=f) for each in _SHAPES for f in ("numpy", "gaps")),
    Case("amino", 3, "huber"),
    Case("covid", 3, "huber"),
    Case("pines3", 3, "gamma"),
    *(Case("amino", 3, constraint=each) for each in _SHAPES),
]
