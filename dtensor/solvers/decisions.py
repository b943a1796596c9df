"""What a fit chose and why, for its report and for `logging`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_LOG = logging.getLogger("dtensor")
_MADE: ContextVar[list[str] | None] = ContextVar("decisions", default=None)


def decide(text: str) -> None:
    """Note a choice, unless the fit under way has noted it already."""
    made = _MADE.get()
    if made is not None and text not in made:
        made.append(text)
        _LOG.info("%s", text)


@contextmanager
def noting(made: list[str] | None) -> Iterator[None]:
    """Add the choices made inside to `made`. With `None`, they go unnoted."""
    token = _MADE.set(made)
    try:
        yield
    finally:
        _MADE.reset(token)
