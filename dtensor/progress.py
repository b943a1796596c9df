"""The progress bar, for a terminal or a notebook."""

import math
import sys
import time
import warnings
from typing import Any

_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| [{elapsed}<{remaining}{postfix}]"


def interactive() -> bool:
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


class Progress:
    """One bar, which fills once per pass and shows the latest sweep and error."""

    def __init__(self, title: str, delay: float) -> None:
        """Nothing shows for the first `delay` seconds, so that quick fits stay silent."""
        self.title = title
        self._due = time.monotonic() + delay
        self._bar: Any = None
        self._pass, self._status = 0, ""

    def reading(self, passes: float) -> None:
        if self._bar is None:
            if time.monotonic() < self._due:
                return
            with warnings.catch_warnings():  # without ipywidgets, it warns and draws text
                warnings.simplefilter("ignore")
                from tqdm.auto import tqdm

            self._bar = tqdm(total=1000, desc=self.title, bar_format=_FORMAT, miniters=0)
        number = max(math.ceil(passes - 1e-9), 1)
        if number != self._pass:
            # `reset` would redraw at every pass, which on small tensors floods a notebook.
            self._pass = number
            self._bar.n = self._bar.last_print_n = 0
            self._bar.set_description_str(f"{self.title} pass {number}", refresh=False)
        self._bar.set_postfix_str(self._status, refresh=False)
        self._bar.update(max(round(1000 * (passes - number + 1)) - self._bar.n, 0))

    def swept(self, sweeps: int, error: float, passes: float) -> None:
        self._status = f"sweep {sweeps}, error {error:.5g}"
        self.reading(passes)

    def close(self, finished: bool) -> None:
        if self._bar is not None:
            if finished:
                self._bar.n = self._bar.total
            self._bar.close()
