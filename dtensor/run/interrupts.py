"""Ctrl-C and SIGTERM during a fit."""

import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_fitting: int | None = None  # the process whose main thread is in a fit


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM ended a fit. At a prompt or in a notebook, it is ``sys.last_value``.

    Attributes
    ----------
    model : TuckerModel, CPModel or None
        The best model so far. There is none until the first sweep has ended.
    signal : signal.Signals
        `SIGINT` or `SIGTERM`.
    """

    model: Any = None
    signal = signal.SIGINT

    def __str__(self) -> str:
        if self.model is None:
            return f"{self.signal.name} ended the fit before it had a model."
        return (
            f"{self.signal.name} ended the fit after {self.model.report.sweeps} sweeps. The best "
            "model so far is this exception's .model (sys.last_value.model at a prompt)."
        )


def _terminate(number: int, frame: Any) -> None:
    if _fitting != os.getpid():  # a forked child has inherited this, or a program has put it back
        signal.signal(number, signal.SIG_DFL)
        return signal.raise_signal(number)
    stop = Interrupted()
    stop.signal = signal.Signals(number)
    raise stop


@contextmanager
def interruptible(best: Callable[[], Any]) -> Iterator[None]:
    """Turn either signal into `Interrupted`, with `best()`. A program's own handler is kept."""
    global _fitting
    ours = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGTERM) in (signal.SIG_DFL, _terminate)
        and _fitting != os.getpid()
    )
    if ours:
        _fitting = os.getpid()
        signal.signal(signal.SIGTERM, _terminate)
    try:
        yield
    except KeyboardInterrupt as error:
        # A notebook keeps the traceback, whose frames would keep tiles and futures alive.
        traceback.clear_frames(error.__traceback__)
        stop = error if isinstance(error, Interrupted) else Interrupted()
        stop.model = best() or stop.model
        raise stop from None
    finally:
        if ours:
            _fitting = None
            if signal.getsignal(signal.SIGTERM) is _terminate:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
