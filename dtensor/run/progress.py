"""The progress bar, for a terminal or a notebook."""

import math
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from dtensor.blocked import Meter

_QUIET_SECONDS = 1.0
_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| [{elapsed}{postfix}]"


def interactive() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel") or bool(sys.stderr and sys.stderr.isatty())


class Progress:
    """One bar, which fills once per pass and shows the sweep, the error and the time left."""

    def __init__(self, title: str, delay: float) -> None:
        """Nothing shows for the first `delay` seconds, so that quick fits stay silent."""
        self.title = title
        self._due = time.monotonic() + delay
        self._bar: Any = None
        self._pass, self._status = 0, ""
        self._pass_began = time.monotonic(), 0.0
        self._sweep_ended, self._end = time.monotonic(), -math.inf

    def reading(self, passes: float) -> None:
        now, number = time.monotonic(), max(math.ceil(passes - 1e-9), 1)
        fresh = number != self._pass or self._bar is None
        if number != self._pass:
            self._pass, self._pass_began = number, (now, passes)
        if self._bar is None:
            if now < self._due:
                return
            with warnings.catch_warnings():  # without ipywidgets, it warns and draws text
                warnings.simplefilter("ignore")
                from tqdm.auto import tqdm

            # A log file gets a line now and then, not ten a second.
            pause = 0.1 if interactive() else 10
            self._bar = tqdm(
                total=1000, desc=self.title, bar_format=_FORMAT, miniters=0, mininterval=pause
            )
        if fresh:  # `reset` would redraw at every pass, which on small tensors floods a notebook
            self._bar.n = self._bar.last_print_n = 0
            self._bar.set_description_str(f"{self.title} pass {number}", refresh=False)
        status = filter(None, [self._status, self._left(now, passes)])
        self._bar.set_postfix_str(", ".join(status), refresh=False)
        self._bar.update(max(round(1000 * (passes - number + 1)) - self._bar.n, 0))

    def swept(self, sweeps: int, error: float, passes: float, left: int | None, name: str) -> None:
        """`left` is the number of sweeps that are likely to follow, if that can be told."""
        now = time.monotonic()
        self._end = -math.inf if left is None else now + left * (now - self._sweep_ended)
        self._sweep_ended = now
        self._status = f"sweep {sweeps}, {name} {error:.5g}"
        self.reading(passes)

    def _left(self, now: float, passes: float) -> str:
        began, first = self._pass_began
        rest = (self._pass - passes) * (now - began) / (passes - first) if passes > first else None
        if self._end >= now:
            return f"about {timedelta(seconds=round(max(self._end - now, rest or 0)))} left"
        return "" if rest is None else f"{timedelta(seconds=round(abs(rest)))} left in this pass"

    def close(self, finished: bool) -> None:
        if self._bar is not None:
            if finished:
                self._bar.n = self._bar.total
                self._bar.set_postfix_str(self._status, refresh=False)
            self._bar.close()


@contextmanager
def watching(
    meter: Meter, title: str, wanted: bool | None, quick: bool
) -> Iterator[Progress | None]:
    """A bar for a meter's passes. If the job may be `quick`, it waits unless `wanted`."""
    if not (wanted or (wanted is None and interactive())):
        yield None
        return
    progress, finished = Progress(title, _QUIET_SECONDS if quick and not wanted else 0), False
    meter.watcher = progress.reading
    try:
        yield progress
        finished = True
    finally:
        progress.close(finished)


def sweeps_left(history: list[float], tol: float, most: int) -> int | None:
    """Until the fall in error is below `tol`, if it goes on shrinking as it has, or `most`."""
    if not tol or most <= 0:
        return max(most, 0)
    if len(history) < 3 or not history[-3] > history[-2] > history[-1] > 0:
        return None
    before, last = 1 - history[-2] / history[-3], 1 - history[-1] / history[-2]
    if not 0 < last < before:
        return None
    return min(max(math.ceil(math.log(tol / last) / math.log(last / before)), 0), most)
