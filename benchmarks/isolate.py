"""Calls a function in a fresh process, so that libraries share no threads, caches or crashes."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any


def isolated(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`; the arguments and the result travel as JSON."""
    module = sys.modules[function.__module__].__spec__  # `__module__` may be "__main__"
    assert module is not None
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        request = json.dumps([module.name, function.__name__, args, str(result)])
        process = subprocess.run(
            [sys.executable, "-m", "benchmarks.isolate", request],
            cwd=Path(__file__).parents[1],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        if not result.exists():
            raise RuntimeError(f"exit status {process.returncode}\n{process.stderr[-2000:]}")
        return json.loads(result.read_text())


if __name__ == "__main__":
    home, name, arguments, output = json.loads(sys.argv[1])
    Path(output).write_text(json.dumps(getattr(import_module(home), name)(*arguments)))
    if "pygenten" in sys.modules:
        os._exit(0)  # GenTen's exit handler can abort
