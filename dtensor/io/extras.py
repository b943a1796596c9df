"""Optional libraries."""

import sys
from importlib import import_module
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import `module`, or say which extra brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This needs {error.name}, from the {extra!r} extra. "
            f'In dtensor\'s source folder, run: pip install ".[{extra}]"'
        ) from error


def is_from(x: Any, module: str, *classes: str) -> bool:
    """`isinstance` without the import: no object comes from a library that is not loaded."""
    return isinstance(x, tuple(getattr(sys.modules.get(module), name, ()) for name in classes))
