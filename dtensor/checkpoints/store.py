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
from typing import Any, Self

from dtensor.blocked import BlockedTensor
from dtensor.blocked.fingerprint import OtherData
from dtensor.blocked.journal import Journal, Tally
from dtensor.blocked.ledger import Ledger
from dtensor.checkpoints import identity
from dtensor.checkpoints.packing import pack, unpack
from dtensor.formats.units import fitted_data
from dtensor.io.urls import redacted
from dtensor.storage import bundle
from dtensor.storage.folder import Folder, Location

KIND = "checkpoint"

_SEGMENT = re.compile(r"answers-[0-9a-f]{32}")
_SHARE = 0.05  # of a fit's time that saving may take
_LONGEST_WAIT = 60.0  # seconds between saves, unless they are slow
_FREE_SECONDS = 0.3  # of saving, for a fit's first sweeps


class CheckpointWarning(UserWarning):
    """A checkpoint could not be written. The one before it is still whole."""


class _InUse(ValueError):
    """Another fit holds the lock."""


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
        self.seconds = 0.0
        """That earlier runs spent on this fit."""
        self._spent = 0.0
        self._unsaved = self._failing = False
        self._claim: str | None = None
        """Marks the root that this run has tried to create, until the folder is known to be its."""
        self.journal = Journal(self._changed)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.callback(self._locks.close)
            try:
                self._open()
            except bundle.DamagedError as error:
                raise ValueError(
                    f"The checkpoint {error} It has been left as it is. Delete it to start again."
                ) from None
            stack.pop_all()
        self.tensor.meter.journal, self.tensor.meter.ledger = self.journal, self._ledger
        self._due = max(self._due, time.monotonic() + 0.1)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.tensor.meter.journal = self.tensor.meter.ledger = None
        with self._locks:
            try:
                if error is None:
                    self._ledger.settle(None if self.finished else self._changed, last=True)
                    self._unsaved, self.finished = self._unsaved or not self.finished, True
                elif isinstance(error, OtherData):
                    raise error
            except OtherData:
                if self.journal.current is not None:  # it holds sums of the wrong data
                    self.journal.current, self._unsaved = None, True
                raise self.refusal("other data: the values have changed") from None
            finally:
                if self._unsaved:
                    self.save()

    def refusal(self, difference: str) -> ValueError:
        return ValueError(
            f"The checkpoint {self.folder} is of {difference}. Repeat the call that made it, "
            "choose another path, or delete it."
        )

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
        except _InUse:
            raise
        except Exception as error:  # each storage library has exceptions of its own
            if self.journal.nbytes > self.tensor.budget.room:
                self.journal.drop_finished()
            if not self._failing:
                cause = redacted(str(error) or repr(error))
                message = f"The checkpoint {self.folder} could not be brought up to date: {cause}"
                warnings.warn(message, CheckpointWarning, stacklevel=2)
            self._failing = True
        now = time.monotonic()
        self._spent += now - began
        self._due = now + max((now - began) / _SHARE, min((now - self._began) / 10, _LONGEST_WAIT))

    def _write(self) -> None:
        journal = self.journal
        if self._claim is not None:
            self._create()
            if not self._unsaved:
                return
        if journal.finished:
            name = f"answers-{uuid.uuid4().hex}"
            try:
                bundle.write(self._inside(name), KIND, *pack(journal.finished), overwrite=False)
            except Exception:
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
        current = journal.current.packed() if journal.current and journal.current.done else None
        state = {"sweep": self.sweep, "pass": current, "ledger": self._ledger.saved()}
        self._write_root(state, segments=segments, finished=self.finished)
        for name in set(filter(_SEGMENT.fullmatch, self.folder.entries())) - dict(segments).keys():
            self._remove(name)

    def _write_root(self, state: dict[str, Any], **metadata: Any) -> None:
        arrays, metadata["state"] = pack(state)
        metadata["seconds"] = self.seconds + time.monotonic() - self._began
        metadata["identity"] = self._identity
        bundle.write(self.folder, KIND, arrays, metadata, overwrite=True)

    def _create(self) -> None:
        """The first write. If it is late, the folder may hold what a fault hid at the start."""
        folder = self.folder
        if not _unclaimed(folder) and self._claim != bundle.read(folder, KIND)[1].get("claim"):
            raise FileExistsError("it holds another run, which this one has not carried on from")
        state = {"sweep": None, "pass": None}
        self._write_root(state, segments=[], finished=False, claim=self._claim)
        self._lock()
        self._claim = None

    def _open(self) -> None:
        source, budget = self.tensor.source, self.tensor.budget
        try:
            with suppress(PermissionError):  # a checkpoint that cannot be written is still of use
                bundle.check_destination(self.folder, KIND, overwrite=True)
            new = _unclaimed(self.folder)
        except (FileExistsError, NotADirectoryError):
            raise
        except OSError:  # storage is out of reach, so the first write will fail, and warn
            new = True
        if new:
            self._identity = identity.identify(source, self.settings)
            self._ledger, self._claim = Ledger(source, budget, None), uuid.uuid4().hex
            return self.save()
        arrays, metadata = bundle.read(self.folder, KIND)
        self._lock()
        if difference := identity.difference(metadata["identity"], source, self.settings):
            raise self.refusal(difference)
        self._identity, self.finished = metadata["identity"], metadata["finished"]
        self.seconds, self._earlier = metadata["seconds"], metadata["segments"]
        state = unpack(arrays, metadata["state"])
        self.sweep, last = state["sweep"], state["pass"]
        self._ledger = Ledger(source, budget, state.get("ledger"))
        if last and last.checksum is None and not source.local:
            last = None  # from an earlier release, and nothing shows what it has read
        for name, _ in self._earlier:  # damage must show before the fit goes on
            self._read(name)
        self.journal = Journal(self._changed, self._tallies(list(self._earlier), last))

    def _tallies(self, segments: list[tuple[str, int]], last: Tally | None) -> Iterator[Tally]:
        for name, count in segments:
            tallies = unpack(*self._read(name))[:count]
            if name == segments[-1][0] and last is None and tallies[-1].gap:
                tallies.pop()  # a gap that ended the last run may have been filled since
            yield from tallies
        if last is not None:
            yield last.unpacked()

    def _read(self, name: str) -> tuple[dict[str, Any], dict[str, Any]]:
        if not _SEGMENT.fullmatch(name) or not self._inside(name).entries():
            raise bundle.DamagedError(self.folder, f"its part {name} is missing")
        return bundle.read(self._inside(name), KIND)

    def _inside(self, name: str) -> Folder:
        where = self.folder.root if self.folder.is_local else self.folder.name
        first, chained, rest = where.partition("::") if "://" in where else (where, "", "")
        return Folder(f"{first.rstrip('/')}/{name}{chained}{rest}")

    def _remove(self, name: str) -> None:
        with suppress(Exception):  # the next save tries again
            for file in self.folder.files(name):
                self.folder.remove(file)
            self.folder.prune(name)

    def _lock(self) -> None:
        """Two fits would delete each other's segments. The lock ends with the process."""
        if not self.folder.is_local or os.name != "posix":
            return
        import fcntl

        try:
            file = os.open(os.path.join(self.folder.root, "lock"), os.O_RDWR | os.O_CREAT, 0o666)
            self._locks.callback(os.close, file)
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._locks.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a forked child would keep it
        except BlockingIOError:
            raise _InUse(f"The checkpoint {self.folder} is in use by another fit.") from None
        except OSError:  # the folder is read-only, or a cluster file system has no locks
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
    units = sweep and sweep["preprocessing"]
    whose = f" of {fitted_data(units)}" if units else ""
    return {
        "progress": "finished" if metadata["finished"] else "under way",
        **{name: text.strip("'") for name, text in metadata["identity"]["layout"].items()},
        "fit": ", ".join(settings[name].strip("'") for name in ("model", "method", "rank")),
        "sweeps": len(history),
        "error": f"{history[-1]:.6g}{whose}" if history else None,
        "seconds": f"{metadata['seconds']:.1f}",
    }
