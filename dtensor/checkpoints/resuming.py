"""What a checkpoint keeps of a fit between sweeps, and how the fit carries on from that."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dtensor.blocked import BlockedTensor
from dtensor.checkpoints.store import Store
from dtensor.solvers.driver import Run, Solver

Choose = Callable[[Any], Solver]
"""From a model to start with, or `None`, to the solver."""


class Checkpoint(Store):
    """Reads change what is known of a tensor, and the choice of solver depends on that.

    So it keeps that knowledge twice: as of the choice, and as of the last sweep.
    """

    _start: Any = None

    def start(self, tensor: BlockedTensor, choose: Choose) -> tuple[Solver, Run]:
        solver, self._at_choice = choose(None), _knowledge(tensor)
        return solver, Run()

    def resume(self, tensor: BlockedTensor, choose: Choose) -> tuple[Solver, Run]:
        """The solver as it was first chosen, and its run as the last sweep left it.

        If another solver wrote the run, or a lower `max_passes` made it settle for an estimate,
        only its model is of use. That is the start of what follows.
        """
        assert self.sweep is not None
        self._at_choice, run = self.sweep["at_choice"], _copy(self.sweep["run"])
        with tensor.meter.unrecorded():
            _learn(tensor, self._at_choice)
            solver = choose(self.sweep.get("start"))
        _learn(tensor, self.sweep["now"])
        self._start, state = self.sweep.get("start"), run.state
        assert state is not None
        converged, final = run.stop_reason == "converged", state.exact or solver.direct
        raised = self.sweep.get("spent") and tensor.meter.allows(1)
        if solver.id == self.sweep["solver"] and not (raised and converged and not final):
            return solver, run
        if converged and final:
            return solver, replace(run, state=replace(state, carry={}))
        self._start, self._at_choice = state.form.times(1 / tensor.scale), _knowledge(tensor)
        return choose(self._start), replace(run, state=None, stop_reason=None)

    def keep(self, solver: Solver, run: Run, **findings: Any) -> None:
        """After a sweep. `findings` are what else the fit has read, and come back in `sweep`."""
        known = {"at_choice": self._at_choice, "now": _knowledge(solver.tensor)}
        findings["spent"] = not solver.tensor.meter.allows(1)
        self.swept(
            {"run": _copy(run), "solver": solver.id, "start": self._start, **known, **findings}
        )

    def confirm(self, tensor: BlockedTensor) -> None:
        """A rerun of a finished fit has read nothing, so it has yet to check the data."""
        if self.finished:
            with tensor.meter.unrecorded():
                tensor.confirm()


def _knowledge(tensor: BlockedTensor) -> dict[str, Any]:
    meter = tensor.meter
    return {"tensor": tensor.knowledge(), "passes": meter.passes, "spared": meter.spared}


def _learn(tensor: BlockedTensor, knowledge: dict[str, Any]) -> None:
    tensor.learn(knowledge["tensor"])
    tensor.meter.passes, tensor.meter.spared = knowledge["passes"], knowledge.get("spared", 0.0)


def _copy(run: Run) -> Run:
    return replace(
        run, history=list(run.history), records=list(run.records), decisions=list(run.decisions)
    )
