"""Outlasting a passing fault of storage, and naming one that stays."""

import errno
from collections.abc import Callable, Iterator, Sequence
from time import sleep
from typing import TypeVar

from dtensor.io.urls import redacted

T = TypeVar("T")

PAUSES = (0.1, 0.4, 1.5, 4.0)  # seconds before each further attempt

# Their exceptions for a lost connection do not derive from OSError.
_DRIVERS = {"aiobotocore", "aiohttp", "azure", "botocore", "gcsfs", "google", "http", "urllib3"}
_LASTING = (FileNotFoundError, FileExistsError, PermissionError)
_LASTING_CODES = (errno.EISDIR, errno.ENOTDIR, errno.ENOSPC, errno.EROFS)


def retried(
    action: Callable[[], T],
    failure: str,
    *,
    naming: type[Exception] = OSError,
    pauses: Sequence[float] | None = None,
) -> T:
    """`action()`, tried again after a growing pause while storage or the network fails.

    Such a fault, and any exception of the type `naming`, ends as an `OSError` whose message
    begins with `failure`. Neither it nor its chain holds the credentials of a URL.
    """
    for pause in (*(PAUSES if pauses is None else pauses), None):
        try:
            return action()
        except Exception as caught:
            if isinstance(caught, MemoryError):
                raise
            error = caught
        if pause is None or not _may_pass(error):
            break
        sleep(pause)
    # Raised out here, where Python does not attach the original to it.
    private = any(_of_driver(e) or redacted(t := f"{e} {e!r}") != t for e in _chain(error))
    if not (isinstance(error, OSError | naming) or _of_driver(error)):
        raise ValueError(redacted(error)) if private else error
    kind = next((k for k in _LASTING if isinstance(error, k) and not _may_pass(error)), OSError)
    message = redacted(f"{failure}: {str(error) or type(error).__name__}")
    raise kind(message) from (None if private else error)


def _may_pass(error: BaseException) -> bool:
    if isinstance(status := getattr(error, "status", None), int):  # of an HTTP reply
        return status >= 500 or status in (408, 429)
    if isinstance(error, FileNotFoundError):  # fsspec says this of any failed HTTP request
        cause = error.__cause__
        return cause is not None and _home(cause) == "aiohttp" and _may_pass(cause)
    if isinstance(error, _LASTING) or getattr(error, "errno", None) in _LASTING_CODES:
        return False
    misused = isinstance(error, ValueError) or "Credentials" in type(error).__name__
    return (isinstance(error, OSError) or _of_driver(error)) and not misused


def _home(error: BaseException) -> str:
    return type(error).__module__.partition(".")[0]


def _of_driver(error: BaseException) -> bool:
    return _home(error) in _DRIVERS


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
