"""Replacing the batch jobs of a cluster as they end, which dask-jobqueue does not notice."""

import asyncio
import logging
import re
import subprocess
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

_ATTEMPTS = 3  # of each job in a row, before a cluster without workers has failed
_TICK, _LONGEST_PAUSE = 0.5, 60.0  # seconds
_NO_SUCH_JOB = re.compile("invalid job id|unknown job|has finished", re.IGNORECASE)
_log = logging.getLogger("dtensor")


class Keeper:
    """Sets the cluster's `failure` to a message, if it gives up."""

    def __init__(self, cluster: Any, system: str, logs: str | Path) -> None:
        self.cluster, self.system, self.logs = cluster, system, Path(logs)
        self._connected: set[str] = set()
        """The numbers of the jobs whose workers have been seen."""
        self._deaths = Counter[str]()
        """For each worker's name, the jobs in a row that ended before it connected."""

    async def run(self) -> None:
        cluster, changed, asked = self.cluster, time.monotonic(), 0.0
        while True:
            await asyncio.sleep(_TICK)
            absent, now = self._absent(), time.monotonic()
            if not absent and cluster.worker_spec.keys() <= cluster.workers.keys():
                changed = now
            # The queue is shared by a whole site, so it is asked ever more rarely.
            elif now - asked >= min(max(2, (now - changed) / 4), _LONGEST_PAUSE):
                asked, cause = now, ""
                ended = await asyncio.to_thread(_ended, self.system, {*absent.values()})
                for name, number in self._absent().items():
                    if number is None or number in ended:
                        cause = self._bury(name, number) or cause
                if cause and min(self._deaths[name] for name in cluster.worker_spec) >= _ATTEMPTS:
                    cluster.failure = f"No worker has started in {_ATTEMPTS} attempts. {cause}"
                    return _log.error(cluster.failure)
                try:
                    await asyncio.shield(cluster)  # submits the jobs that it lacks
                except (RuntimeError, OSError, ValueError) as error:
                    _log.warning("Cannot submit a %s job: %s", self.system, error)

    def _absent(self) -> dict[str, Any]:
        """The job's number, if it has one, for each worker that is not connected."""
        present = {worker["name"] for worker in self.cluster.scheduler_info["workers"].values()}
        for name in present & self.cluster.workers.keys():
            self._connected.add(self.cluster.workers[name].job_id)
            self._deaths[name] = 0
        return {n: job.job_id for n, job in self.cluster.workers.items() if n not in present}

    def _bury(self, name: str, number: str | None) -> str | None:
        """Make room for another job. Returns what went wrong, unless this one did its work."""
        job, specs = self.cluster.workers.pop(name), self.cluster.worker_spec
        job.status = type(job.status).closed
        if name not in specs:  # the cluster has been scaled down
            return None
        # Under the old name, Dask would cancel the new job as it clears up after the old one.
        specs.update(successor := self.cluster.new_worker_spec())
        del specs[name]
        if number in self._connected:
            return None
        self._deaths.update(dict.fromkeys(successor, self._deaths[name] + 1))
        if number is None:
            return f"The {self.system} job could not be submitted."
        cause = f"The {self.system} job {number} ended before its worker connected."
        with suppress(OSError, ValueError):
            endings = f"-{number}.out", f"-{number}.err", f".[eo]{number}"
            logs = (file for ending in endings for file in self.logs.glob(f"*{ending}"))
            log = max(logs, key=lambda file: file.stat().st_size)
            last = "\n".join(log.read_text(errors="replace").splitlines()[-5:])
            cause += f" Its log, {log}, ends:\n{last}"
        _log.warning(cause)
        return cause


def _ended(system: str, numbers: set[str | None]) -> set[str]:
    """The jobs that are surely neither queued nor running. An outage of the queue ends none."""
    asked = sorted(filter(None, numbers))
    command = ["qstat", *asked]
    if system == "slurm":
        command = ["squeue", "--all", "--noheader", "--format=%i", f"--jobs={','.join(asked)}"]
    with suppress(OSError, subprocess.TimeoutExpired):
        reply = asked and subprocess.run(command, capture_output=True, text=True, timeout=30)
        if reply and (not reply.returncode or _NO_SUCH_JOB.search(reply.stderr)):
            # Torque goes on listing a job for a while, in the state C.
            return set(asked) - set(re.findall(r"^\s*(\d+)(?!.* C )", reply.stdout, re.MULTILINE))
    return set()
