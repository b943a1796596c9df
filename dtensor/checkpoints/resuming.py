"""What a checkpoint keeps of a fit between sweeps, and how the fit carries on from that."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dtensor.blocked import BlockedTensor
from dtensor.checkpoints.store import Store
from dtensor.solvers.driver import Run, Solver

Choose = Callable[[BlockedTensor], Solver]


class Checkpoint(Store):
    """Reads change what is known of a tensor, and the choice of solver depends on that.

    So it keeps that knowledge twice: as of the choice, and as of the last sweep.
    """

    def start(self, tensor: BlockedTensor, choose: Choose) -> tuple[Solver, Run]:
        self._at_choice = _knowledge(tensor)
        return choose(tensor), Run()

    def resume(self, tensor: BlockedTensor, choose: Choose) -> tuple[Solver, Run]:
        """The solver as it was first chosen, and its run as the last sweep left it."""
        assert self.sweep is not None
        self._at_choice = self.sweep["at_choice"]
        with tensor.meter.unrecorded():
            _learn(tensor, self._at_choice)
        solver = choose(tensor)
        _learn(tensor, self.sweep["now"])
        if type(solver).__name__ != self.sweep["solver"]:
            raise self.refusal("other settings: its max_passes led to another method")
        return solver, _copy(self.sweep["run"])

    def keep(self, solver: Solver, run: Run, **findings: Any) -> None:
        """After a sweep. `findings` are what else the fit has read, and come back in `sweep`."""
        known = {"at_choice": self._at_choice, "now": _knowledge(solver.tensor)}
        self.swept({"run": _copy(run), "solver": type(solver).__name__, **known, **findings})

    def confirm(self, tensor: BlockedTensor) -> None:
        """A rerun of a finished fit has read nothing, so it has yet to check the data."""
        if self.finished:
            with tensor.meter.unrecorded():
                tensor.confirm()


def _knowledge(tensor: BlockedTensor) -> dict[str, Any]:
    return {"tensor": tensor.knowledge(), "passes": tensor.meter.passes}


def _learn(tensor: BlockedTensor, knowledge: dict[str, Any]) -> None:
    tensor.learn(knowledge["tensor"])
    tensor.meter.passes = knowledge["passes"]


def _copy(run: Run) -> Run:
    return replace(run, history=list(run.history), records=list(run.records))
