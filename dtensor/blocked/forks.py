"""A forked process has its parent's pools and clients, but not the threads that serve them."""

import multiprocessing
import os
import sys
import threading
from typing import Any

import dask.threaded

inherited: list[Any] = []
"""The parent's clients, which would never answer here."""


def _forget_pools() -> None:
    dask.threaded.default_pool = None
    dask.threaded.pools.clear()
    dask.threaded.pools_lock = threading.Lock()


def _after_fork() -> None:
    _forget_pools()
    if client := getattr(sys.modules.get("distributed"), "Client", None):
        inherited.extend(client._instances)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
    if multiprocessing.parent_process():  # the fork may have come before this import
        _forget_pools()
