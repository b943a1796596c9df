"""Times the default CP with and without CPD-MWU as its first stage, where no core fits."""

from functools import partial
from unittest.mock import patch

import dtensor as dt
from benchmarks.measure import timed

CASES = [((30,) * 5, 50, None), ((70,) * 4, 60, None), ((70,) * 4, 60, 0.5)]


def main() -> None:
    for shape, rank, collinearity in CASES:
        x = dt.synthetic.cp(shape, rank, noise=0.1, collinearity=collinearity)[0].compute()
        fit = partial(dt.cp, x, rank, progress=False)
        with patch("dtensor.solvers.cp.compressed.sketching_pays", return_value=False):
            without = timed(fit)
        for name, (model, seconds) in {"without": without, "with": timed(fit)}.items():
            print(
                f"{shape}, rank {rank}, {collinearity=}, {name}: {seconds:.2f} s, {model.error:.4f}"
            )


if __name__ == "__main__":
    main()
