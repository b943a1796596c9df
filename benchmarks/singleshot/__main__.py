"""Run the experiments of the Singleshot paper, and print one line per result."""

import argparse
from pathlib import Path

from benchmarks.measure import machine
from benchmarks.singleshot import batch, figures, online


def main() -> None:
    experiments = {
        "pines": batch.pines,
        "nonnegative": batch.nonnegative,
        "figures": lambda: figures.figures(args.data, args.plot),
        "toy-lazy": lambda: online.toy_lazy(args.shrink),
        "toy-race": lambda: online.toy_race(args.shrink),
        "pines-online": online.pines_online,
        "long-stream": online.long_stream,
    }
    parser = argparse.ArgumentParser("python -m benchmarks.singleshot", description=__doc__)
    parser.add_argument("experiments", nargs="+", choices=experiments)
    parser.add_argument("--data", type=Path, help="the folder that holds enron_words/")
    parser.add_argument("--plot", type=Path, default=Path("singleshot.png"), help="for figures")
    parser.add_argument(
        "--shrink", type=int, default=1, choices=[1, 2, 5, 10], help="shortens the toy tensor"
    )
    args = parser.parse_args()
    print(machine())
    for name in args.experiments:
        print(f"\n{name}")
        try:
            rows = experiments[name]()
        except FileNotFoundError as missing:
            parser.error(f"{name} {missing}")
        for row in rows:
            cells = (f"{k}={v:.5g}" if isinstance(v, float) else f"{k}={v}" for k, v in row.items())
            print("  " + "  ".join(cells), flush=True)


if __name__ == "__main__":
    main()
