"""The `dtensor` command."""

import warnings
from collections.abc import Sequence

from dtensor.cli.arguments import build_parser
from dtensor.cli.commands import say

_BAD_INPUT = (ValueError, TypeError, OSError, MemoryError, ImportError)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    try:
        options = vars(build_parser().parse_args(argv))
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say("warning", message)
            return options.pop("run")(**options) or 0
    except _BAD_INPUT as error:
        say("error", str(error) or type(error).__name__)
        return 2
    except KeyboardInterrupt:
        say("error", "interrupted")
        return 130
