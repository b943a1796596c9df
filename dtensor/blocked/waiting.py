"""Waiting for a cluster's results, but never in silence and never in a worker's own slot."""

import asyncio
import concurrent.futures
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

_PATIENCE = 2.0  # seconds without a result, before the scheduler is asked why
_log = logging.getLogger("dtensor")


class Vigil:
    """Logs, ever more rarely, why no worker can make the result that a client waits for."""

    def __init__(self, client: Any) -> None:
        self.client = client
        self._since, self._due = time.monotonic(), _PATIENCE

    def keep(self, advanced: bool) -> None:
        """To be called now and then, with whether anything has come of the wait."""
        client = self.client
        if advanced:
            self._since, self._due = time.monotonic(), _PATIENCE
        if (waited := time.monotonic() - self._since) < _PATIENCE:
            return
        if failure := getattr(client.cluster, "failure", None):  # set by `clusters.batch`
            raise OSError(failure)
        if waited >= self._due:
            self._due = waited + min(max(waited / 2, _PATIENCE), 30)
            if reason := _ask(client):
                message = "dtensor is waiting for workers (%.0f s so far): the cluster at %s %s."
                _log.warning(message, waited, client.scheduler.address, reason)
                self._due = waited + min(max(waited, 30), 600)


def result(future: Any) -> Any:
    client, vigil = future.client, Vigil(future.client)
    gathering = client.gather([future], errors="skip", asynchronous=True)
    fetch = asyncio.run_coroutine_threadsafe(gathering, client.loop.asyncio_loop)
    # It is never cancelled, which could leave the client unable to gather anything again.
    while not concurrent.futures.wait([fetch], _PATIENCE).done:
        vigil.keep(False)
    return found[0] if (found := fetch.result()) else future.result()  # which raises its error


def _ask(client: Any) -> str | None:
    try:
        return client.run_on_scheduler(_obstacle)
    except OSError:
        if client.status != "running":
            raise
        return "does not answer"


def _obstacle(dask_scheduler: Any) -> str | None:
    if not dask_scheduler.workers:
        return "has none. If none are queued or starting, restart it or close its Client"
    if not (running := dask_scheduler.running):
        return "has only workers that are leaving, or paused for lack of memory"
    if dask_scheduler.unrunnable and all(len(w.processing) <= len(w.long_running) for w in running):
        return "has none that the annotations (workers, resources) allow"
    return None


@contextmanager
def seceded() -> Iterator[None]:
    """A fit that is itself a task gives up its worker's thread, which its tiles may need."""
    from distributed import rejoin, secede

    with ExitStack() as stack:
        with suppress(ValueError, KeyError, AttributeError):  # not in a task, or seceded already
            secede()
            stack.callback(rejoin)
        yield
