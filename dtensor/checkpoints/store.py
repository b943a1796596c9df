"""A checkpoint on disk, and when to write it.

The folder is a bundle with the fit's identity, its state after the last sweep, and the pass under
way. The answers of the passes in between are bundles inside it, *segments*, each written once.
Nothing counts until the root names it, so every write is all or nothing.
"""

import os
import re
import time
import uuid
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.blocked.fingerprint import OtherData
from dtensor.blocked.journal import Journal, Tally
from dtensor.checkpoints import identity
from dtensor.checkpoints.packing import pack, unpack
from dtensor.models import bundle
from dtensor.models.folder import Folder, Location

KIND = "checkpoint"

_SEGMENT = re.compile(r"answers-[0-9a-f]{32}")
_SHARE = 0.05  # of a fit's time that saving may take
_LONGEST_WAIT = 60.0  # seconds between saves, unless they are slow
_FREE_SECONDS = 0.3  # of saving, for a fit's first sweeps


class CheckpointWarning(UserWarning):
    """A checkpoint could not be written. The one before it is still whole."""


class Store:
    """A fit's checkpoint. As a context manager, it records the tensor's passes."""

    def __init__(self, path: Location, tensor: BlockedTensor, settings: Mapping[str, Any]) -> None:
        self.folder, self.tensor, self.settings = Folder(path), tensor, settings
        self.sweep: dict[str, Any] | None = None
        """What the fit knew after its last sweep."""
        self.finished = False
        """Whether the run that wrote it reached the end."""
        self._earlier: list[tuple[str, int]] = []
        self._written: list[tuple[str, int]] = []
        """Segments, with how many answers each holds: other runs', and this run's."""
        self._locks = ExitStack()
        self._began = self._due = time.monotonic()
        self._spent = self._before = 0.0
        self._unsaved = self._failing = False
        self.journal = Journal(self._changed)

    def __enter__(self) -> Self:
        bundle.check_destination(self.folder, KIND, overwrite=True)
        with ExitStack() as stack:
            stack.callback(self._locks.close)
            try:
                self._open()
            except bundle.DamagedError as error:
                raise ValueError(
                    f"The checkpoint {error} It has been left as it is. Delete it to start again."
                ) from None
            stack.pop_all()
        self.tensor.meter.journal = self.journal
        self._due = time.monotonic() + 0.1
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.tensor.meter.journal = None
        with self._locks:
            if isinstance(error, OtherData):
                if self.journal.current is not None:  # it holds sums of the wrong data
                    self.journal.current = None
                    self.save()
                raise self.refusal("other data: the tensor's norm has changed") from None
            if self._unsaved or (error is None and not self.finished):
                self.finished = error is None
                self.save()

    def refusal(self, difference: str) -> ValueError:
        return ValueError(
            f"The checkpoint {self.folder} is of {difference}. Repeat the call that made it, "
            "choose another path, or delete it."
        )

    @property
    def seconds(self) -> float:
        """That earlier runs spent on this fit."""
        return self._before

    def swept(self, sweep: dict[str, Any]) -> None:
        """A sweep has ended, which makes its passes' answers needless."""
        self.sweep, self._earlier, self._written = sweep, [], []
        self.journal.clear()
        self._changed(eager=self._spent < _FREE_SECONDS)

    def _changed(self, eager: bool = False) -> None:
        self._unsaved, self.finished = True, False
        if eager or time.monotonic() >= self._due or self.journal.nbytes > self.tensor.budget.room:
            self.save()

    def save(self) -> None:
        """Write what is new. A failure costs the fit only its protection, so it is a warning."""
        began, current = time.monotonic(), self.journal.current
        if current is not None and not current.sound:
            return
        try:
            self._write()
            self._unsaved = self._failing = False
        except OSError as error:
            if self.journal.nbytes > self.tensor.budget.room:
                self.journal.drop_finished()
            if not self._failing:
                message = f"The checkpoint {self.folder} could not be brought up to date: {error}"
                warnings.warn(message, CheckpointWarning, stacklevel=2)
            self._failing = True
        now = time.monotonic()
        self._spent += now - began
        self._due = now + max((now - began) / _SHARE, min((now - self._began) / 10, _LONGEST_WAIT))

    def _write(self) -> None:
        journal = self.journal
        if journal.finished:
            name = f"answers-{uuid.uuid4().hex}"
            try:
                bundle.write(self._inside(name), KIND, *pack(journal.finished), overwrite=False)
            except OSError:
                self._remove(name)
                raise
            self._written.append((name, len(journal.finished)))
            journal.drop_finished()
        # Only the earlier answers that this run has asked for again are still of use.
        segments, left = [], journal.replayed
        for name, count in self._earlier:
            segments += [(name, min(count, left))] if left > 0 else []
            left -= count
        segments += self._written
        current = journal.current if journal.current and journal.current.done else None
        if current is not None:
            bounds = [[(rows.start, rows.stop) for rows in box] for box in current.boxes]
            current = replace(current, boxes=np.array(bounds))  # type: ignore[arg-type]
        arrays, packed = pack({"sweep": self.sweep, "pass": current})
        metadata = {
            "identity": self._identity,
            "finished": self.finished,
            "seconds": self._before + time.monotonic() - self._began,
            "segments": segments,
            "state": packed,
        }
        bundle.write(self.folder, KIND, arrays, metadata, overwrite=True)
        for name in set(filter(_SEGMENT.fullmatch, self.folder.entries())) - dict(segments).keys():
            self._remove(name)

    def _open(self) -> None:
        source = self.tensor.source
        if _unclaimed(self.folder):
            self._identity = identity.identify(source, self.settings)
            self._write()
            self._lock()
            return
        arrays, metadata = bundle.read(self.folder, KIND)
        self._lock()
        if difference := identity.difference(metadata["identity"], source, self.settings):
            raise self.refusal(difference)
        self._identity, self.finished = metadata["identity"], metadata["finished"]
        self._before, self._earlier = metadata["seconds"], metadata["segments"]
        state = unpack(arrays, metadata["state"])
        self.sweep = state["sweep"]
        for name, _ in self._earlier:  # damage must show before the fit goes on
            self._read(name)
        self.journal = Journal(self._changed, self._tallies(list(self._earlier), state["pass"]))

    def _tallies(self, segments: list[tuple[str, int]], last: Any) -> Iterator[Tally]:
        for name, count in segments:
            yield from unpack(*self._read(name))[:count]
        if last is not None:
            yield replace(
                last, boxes=[tuple(slice(*b) for b in box) for box in last.boxes.tolist()]
            )

    def _read(self, name: str) -> tuple[dict[str, Any], dict[str, Any]]:
        if not _SEGMENT.fullmatch(name) or not self._inside(name).entries():
            raise bundle.DamagedError(self.folder, f"its part {name} is missing")
        return bundle.read(self._inside(name), KIND)

    def _inside(self, name: str) -> Folder:
        where = self.folder.root if self.folder.is_local else self.folder.name
        first, chained, rest = where.partition("::") if "://" in where else (where, "", "")
        return Folder(f"{first.rstrip('/')}/{name}{chained}{rest}")

    def _remove(self, name: str) -> None:
        with suppress(OSError):  # the next save tries again
            for file in self.folder.files(name):
                self.folder.remove(file)
            self.folder.prune(name)

    def _lock(self) -> None:
        """Two fits would delete each other's segments. The lock ends with the process."""
        if not self.folder.is_local or os.name != "posix":
            return
        import fcntl

        descriptor = os.open(os.path.join(self.folder.root, "lock"), os.O_RDWR | os.O_CREAT, 0o666)
        self._locks.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"The checkpoint {self.folder} is in use by another fit.") from None
        except OSError:  # some cluster file systems have no locks
            pass


def _unclaimed(folder: Folder) -> bool:
    """Whether it is empty, or holds only the start of a first write, which has no arrays."""
    names = folder.entries()
    if not all(name.startswith("arrays-") for name in names):
        return False
    return all(file.count("/") == 1 for name in names for file in folder.files(name))


def is_checkpoint(path: Location) -> bool:
    return bundle.kind_of(Folder(path)) == KIND


def describe(path: Location) -> dict[str, Any]:
    """How far the fit in a checkpoint has come."""
    arrays, metadata = bundle.read(Folder(path), KIND)
    sweep = unpack(arrays, metadata["state"])["sweep"]
    history = sweep["run"].history if sweep else []
    settings = metadata["identity"]["settings"]
    return {
        "progress": "finished" if metadata["finished"] else "under way",
        **{name: text.strip("'") for name, text in metadata["identity"]["layout"].items()},
        "fit": ", ".join(settings[name].strip("'") for name in ("model", "method", "rank")),
        "sweeps": len(history),
        "error": f"{history[-1]:.6g}" if history else None,
        "seconds": f"{metadata['seconds']:.1f}",
    }
