"""Writing an output beside its place, and moving it there once it is whole."""

import json
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from dtensor.options import Location
from dtensor.storage.folder import Folder, check_writable

_ZARR_FILE = re.compile(r"([^/]+/)?(zarr\.json|c(/\d+)*)")


@contextmanager
def staged(
    path: Path, is_ours: Callable[[Path], bool], what: str, overwrite: bool
) -> Iterator[Path]:
    """A name to write a file or a folder under. It replaces only what `is_ours`."""
    path = path.resolve()
    check_replaceable(path, is_ours, what, overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        ".partial", f"{path.name}.", path.parent, ignore_cleanup_errors=True
    ) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        yield new
        check_replaceable(path, is_ours, what, overwrite)  # writing may have taken hours
        try:
            if path.is_dir():
                path.rename(old)
            new.replace(path)
        finally:
            if old.exists() and not path.exists():
                old.rename(path)


def check_replaceable(
    path: Path, is_ours: Callable[[Path], bool], what: str, overwrite: bool
) -> None:
    check_writable(path.resolve().parent)
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if not is_ours(path):
        raise FileExistsError(
            f"{path} exists and is not {what}, so it is never overwritten. Choose another path."
        )
    if not overwrite:
        raise FileExistsError(f"{path} exists. To replace it, pass overwrite=True or --overwrite.")


def is_marked_store(path: Path, mark: str) -> bool:
    """Whether this is a Zarr array or flat group with that attribute, and nothing added."""
    try:
        root = json.loads((path / "zarr.json").read_bytes())
        marked = root["attributes"][mark]
        members = (root.get("consolidated_metadata") or {}).get("metadata", ())
    except (OSError, ValueError, KeyError, TypeError):
        return False
    own = {"zarr.json", "c"} if root.get("node_type") == "array" else {"zarr.json", *members}
    files = (entry.relative_to(path).as_posix() for entry in path.rglob("*") if entry.is_file())
    listed = all(entry.name in own for entry in path.iterdir())
    return bool(marked) and listed and all(map(_ZARR_FILE.fullmatch, files))


def check_apart(
    source: Location, output: Location | Folder, inner: str = "output", outer: str = "input"
) -> None:
    second = output if isinstance(output, Folder) else Folder(output)
    first = Folder(source)
    if type(first.fs) is type(second.fs) and Path(second.root).is_relative_to(first.root):
        raise ValueError(
            f"The {inner} {second} is the {outer} or lies inside it. Choose another path."
        )
