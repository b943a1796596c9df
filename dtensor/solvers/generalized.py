"""CP and Tucker under any loss: good starts, and then `QuasiNewton` on the data."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import count, islice
from typing import Any

import numpy as np

from dtensor.blocked import BlockedTensor, OutOfPasses, coverage, nonzeros
from dtensor.kernels.forms import Form, Kruskal, Tucker
from dtensor.kernels.matching import match
from dtensor.kernels.products import Array
from dtensor.kernels.slopes import CAN_LIST, part_modes, parts, with_parts
from dtensor.kernels.sparse import Entries
from dtensor.objectives import settled
from dtensor.objectives.constraints import NonNegative
from dtensor.objectives.losses import Loss
from dtensor.objectives.penalties import Penalties
from dtensor.solvers import slopes
from dtensor.solvers.cp.als import Als, normalized
from dtensor.solvers.cp.constrained import ConstrainedCp
from dtensor.solvers.cp.starts import numbered_start
from dtensor.solvers.cp.topics import Topics, most_nonzeros
from dtensor.solvers.decisions import decide, noting
from dtensor.solvers.driver import Solver, State, iterate
from dtensor.solvers.outline import Outline, blank, blanks, held
from dtensor.solvers.problem import CpProblem, TuckerProblem
from dtensor.solvers.quasi_newton import MEMORY, Path, Point, QuasiNewton
from dtensor.solvers.target import Target
from dtensor.solvers.tucker import choice, nonnegative
from dtensor.solvers.tucker.blocks import orthonormalized
from dtensor.solvers.tucker.truncation import core_shape

_ROUND = 2**25  # entries that a sweep visits before it reports back; some tenths of a second
_NONZERO = 8  # dense entries that cost as much as a stored one
_SAMPLE = 2**13  # entries that a loss's settings are estimated from
_MOST_STARTS = 6
_TRIAL, _TRIAL_STEPS = 1e-4, 150  # starts are compared once they gain less, or have taken so many
_SAME = 3e-4  # of the objective
_DRIFT = 0.02  # of an estimated setting; a smaller change is not worth a new objective


class Generalized(Solver):
    """The first sweep finds the best start. Each sweep then takes a few steps, of one pass each.

    A subclass supplies the model. Here it is in the data's own units, as the loss needs.
    """

    max_sweeps = 200
    starts: int | None = None

    def __init__(self, tensor: BlockedTensor, problem: Any, penalties: Penalties) -> None:
        super().__init__(tensor, problem.seed)
        self.problem, self.loss, self.penalties = problem, problem.loss, penalties
        slopes.require_affordable(tensor, self.loss)
        tensor.require_double()

    def blank(self) -> Form:
        """A model of the right shape that takes no memory."""
        raise NotImplementedError

    def candidates(self, survey: "Survey") -> Iterator[Form]:
        """Starts that meet the constraints, the most promising first, and `init` before all."""
        raise NotImplementedError

    def presented(self, form: Form) -> Form:
        """As a state has it."""
        raise NotImplementedError

    def outline(self) -> Outline:
        form = self.blank()
        ranks = [None if f is None else f.shape[1] for f in form.factors]
        copies = 4 * MEMORY + 20
        rows = 0 if self.penalties.scales_freely(range(len(ranks))) else 4 * form.rank(0)
        nbytes = held(self.tensor.shape, ranks, copies + rows, copies * isinstance(form, Tucker))
        return Outline([slopes.Slopes(form, self.loss)], nbytes, 8, self._steps(0), 10)

    def sweep(self, state: State | None, number: int) -> State:
        if state is None:
            return self._start()
        carry, loss = state.carry, settled(self.loss, state.record)
        path, sample = Path(Point(*carry["point"]), *carry["path"]), Entries(*carry["sample"])
        steps = self._steps(carry["nonzeros"]) if self.tol else 1
        return self._state(*self._descend(path, loss, sample, steps, self.tol), carry)

    def _start(self) -> State:
        survey = Survey(self.tensor, self.loss, self.blank(), self.seed)
        sample, loss, paths = survey.small, None, list[Path]()
        affordable = min(_ROUND // (100 * self._visits(survey.totals.nonzeros)), _MOST_STARTS)
        alone = self.problem.init is not None or survey.has_topics(self.penalties)
        most = self.starts or (1 if alone else max(affordable, 1))
        try:
            for form in islice(self.candidates(survey), most):
                form = slopes.unweighted(form)
                loss = loss or self.loss.calibrated(sample.data, sample.evaluate(form))
                path = self._descent(loss).start(form)
                if most > 1 and self.tensor.meter.allows(3):
                    # All starts are compared under the settings that the first arrives at.
                    known = None if paths else sample
                    path, loss = self._descend(path, loss, known, _TRIAL_STEPS, _TRIAL)
                paths.append(path)
                ends = sorted(each.point.objective for each in paths)
                same = _SAME * abs(ends[0]) + 1e-9 * (paths[0].objectives or ends)[0]
                twice = len(ends) > 1 and ends[1] - ends[0] <= same
                if not self.starts and (twice or self._descent(loss).is_exact(path.point)):
                    break
        except OutOfPasses:
            if not paths:
                raise
        if len(paths) > 1:
            decide(f"{len(paths)} starts were compared on the data.")
        best = min(paths, key=lambda path: path.point.objective)
        carry = {"sample": list(sample), "nonzeros": survey.totals.nonzeros}
        state, scale = self._state(best, loss, carry), self.tensor.scale
        starts = [(p.point.objective * scale * scale, self._match(p, best)) for p in paths]
        return replace(state, starts=starts)

    def _descend(
        self, path: Path, loss: Any, sample: Entries | None, steps: int, tol: float
    ) -> tuple[Path, Loss]:
        """With a `sample`, the settings that were left open follow the model."""
        for done in range(steps):
            try:
                new, now = self._descent(loss).step(path), loss
                due = new.change < tol or len(new.objectives) % 8 == 4
                if due and sample is not None and None in self.loss.settings().values():
                    now = self.loss.calibrated(sample.data, sample.evaluate(new.point.form))
                    pairs = zip(now.settings().values(), loss.settings().values())
                    now = (
                        loss if all(math.isclose(*pair, rel_tol=_DRIFT) for pair in pairs) else now
                    )
                if now is not loss:
                    point = self._descent(now).at(new.point.form)
                    new = new._replace(point=point, objectives=(), stuck=False)
            except OutOfPasses:
                if not done:
                    raise
                break
            path, loss = new, now
            if path.change < tol or path.stuck:
                break
        return path, loss

    def _descent(self, loss: Loss) -> QuasiNewton:
        moving = [mode for mode in part_modes(self.blank()) if mode not in self.penalties.fixed]
        return QuasiNewton(self.tensor, loss, self.penalties, moving)

    def _visits(self, nonzeros: int) -> int:
        """What a pass costs, in dense entries."""
        tensor = self.tensor
        listed = tensor.is_sparse and not slopes.visits_zeros(tensor, self.loss)
        return 2**15 + (
            _NONZERO * max(nonzeros, tensor.has_gaps * tensor.count) if listed else tensor.size
        )

    def _steps(self, nonzeros: int) -> int:
        """Of a sweep: few, if each reads from storage."""
        affordable = _ROUND // self._visits(nonzeros) if self.tensor.source.local else 0
        return min(max(affordable, 3), 20)

    def _match(self, path: Path, best: Path) -> float:
        a, b = (self.presented(each.point.form) for each in (path, best))
        return (
            match(a, b)
            if isinstance(a, Kruskal) and isinstance(b, Kruskal)
            else float(path is best)
        )

    def _state(self, path: Path, loss: Any, carry: Any) -> State:
        point, scale, total = path.point, self.tensor.scale, self.tensor.energy
        return State(
            self.presented(point.form).times(scale),
            math.sqrt(point.distance / total) if total else 0.0,
            change=path.change,
            carry={**carry, "point": list(point), "path": list(path[1:])},
            record=loss.settings(),
            objective=point.objective * scale * scale,
        )

    def finish(self, state: State) -> State:
        if self.tensor.known_energy == 0:  # steps only come near a model of zeros
            return replace(state, form=state.form.times(0.0), objective=0.0)
        return state


class Survey:
    """What is learnt of the data before there is a model, and the CP starts that follow."""

    def __init__(self, tensor: BlockedTensor, loss: Loss, form: Form, seed: int) -> None:
        self.tensor, self.loss, self.seed = tensor, loss, seed
        self.rank = max(f.shape[1] for f in form.factors if f is not None)
        self.totals = slopes.census(tensor, loss)

    @property
    def is_thin(self) -> bool:
        """Whether these are counts of which most are zero."""
        complete = not self.tensor.has_gaps and self.loss.nonnegative
        return CAN_LIST and complete and 0 < 5 * self.totals.nonzeros < self.tensor.size

    def has_topics(self, penalties: Penalties) -> bool:
        return self.is_thin and not penalties.ordered

    @cached_property
    def sample(self) -> Entries:
        tensor, most = self.tensor, _SAMPLE
        if self.is_thin:
            most = most_nonzeros(tensor.shape, self.rank, tensor.budget.room)
        return nonzeros.sample(tensor, most / max(self.totals.nonzeros, 1), self.seed)

    @property
    def small(self) -> Entries:
        """The sample for the loss's settings. It is empty if none is left open."""
        if None not in self.loss.settings().values():
            nowhere = [np.zeros(0, int)] * self.tensor.ndim
            return Entries(nowhere, np.zeros(0), self.tensor.shape, False)
        sample = self.sample
        spaced = slice(None, None, max(len(sample.data) // _SAMPLE, 1))
        return sample._replace(coords=[c[spaced] for c in sample.coords], data=sample.data[spaced])

    @cached_property
    def tamed(self) -> BlockedTensor:
        """The data without its extremes, which least squares would spend components on."""
        if self.loss.nonnegative or not len(self.sample.data):
            return self.tensor
        low, high = np.quantile(self.sample.data, [0.1, 0.9])
        tensor = self.tensor.mapped(
            _clipped, lambda _: (1.5 * low - high / 2, 1.5 * high - low / 2)
        )
        tensor.scale = self.tensor.scale
        tensor.allow_single()
        return tensor

    def least_squares(self, tensor: BlockedTensor, make: Any, problem: Any) -> Form:
        """A rough fit by the solver that `make` gives."""

        def fit() -> Form:
            tensor.load()
            if tensor.has_gaps:
                coverage.survey(tensor)
            solver = make(tensor, problem)
            solver.tol = 1e-2
            return iterate(solver, solver.tol, 1).form.times(1 / tensor.scale)

        with noting(None):
            return tensor.attempt(fit)

    def cp_starts(self, penalties: Penalties) -> Iterator[Kruskal]:
        tensor, plain = self.tensor, Penalties(penalties.constraints, penalties.fixed)
        problem = CpProblem(self.rank, self.seed, penalties=plain)
        if self.has_topics(penalties) and len(self.sample.data):
            topics, found = Topics(self.sample), len(self.sample.data)
            decide(f"The start is the best of a search by EM on {found:,} nonzeros.")
            # Rows that a sample has missed must not start at zero.
            lift = 1e-9 if found == self.totals.nonzeros else 0.05
            for number in count():
                rng = np.random.default_rng([self.seed, 3, number])
                yield self.admitted(topics.search(self.rank, self.totals.sum, rng), plain, lift)
        clipped = "" if self.tamed is tensor else ", with its extremes clipped"
        decide(f"The first start is a least-squares fit of the data{clipped}.")
        few = replace(problem, starts=1 if tensor.size < 2**22 else None)
        first: Any = self.least_squares(self.tamed, ConstrainedCp, few)
        yield self.admitted(first, plain)
        size = math.sqrt(max(first.energy(), 0)) / self.rank
        for number in count():
            factors = numbered_start(tensor.shape, problem, number).factors
            yield self.admitted(Kruskal(np.full(self.rank, size), factors), plain)

    def admitted(self, model: Kruskal, penalties: Penalties, lift: float = 0.02) -> Kruskal:
        """With no dead component, and lifted off zero if the loss needs that."""
        weights = np.maximum(model.weights, 1e-3 * lift * model.weights.max())
        if not weights.any():  # nothing of the data suits the constraints
            weights = weights + math.sqrt(self.tensor.energy) / self.tensor.scale * 1e-3
        factors = [lifted(f, lift) if self.loss.nonnegative else f for f in model.factors]
        return Als(Target.of(self.tensor), penalties).admit(Kruskal(weights, factors))


def lifted(part: Array, share: float) -> Array:
    """Positive, since a logarithm has no useful slope at zero."""
    part = np.maximum(part, 0)
    return part + share * (part.mean(axis=0) + share * part.mean())


def _clipped(block: Array | Entries, low: float, high: float) -> Array | Entries:
    """Zeros stay, as in a sparse tensor."""
    values = block.data if isinstance(block, Entries) else block
    clipped = np.clip(values.astype(np.float64), low, high)
    clipped *= values != 0
    return block._replace(data=clipped) if isinstance(block, Entries) else clipped


class GeneralizedCp(Generalized):
    id = "cp-loss-1"

    def __init__(self, tensor: BlockedTensor, problem: CpProblem) -> None:
        super().__init__(tensor, problem, replace(problem.penalties, shrinkage=0.0))
        self.starts = problem.starts

    def blank(self) -> Kruskal:
        rank = self.problem.rank
        return Kruskal(blank(rank), blanks(self.tensor.shape, [rank] * self.tensor.ndim))

    def candidates(self, survey: Survey) -> Iterator[Form]:
        if self.problem.init is not None:
            decide("The fit starts from init.")
            yield survey.admitted(self.problem.init, self.penalties, 1e-9)
        yield from survey.cp_starts(self.penalties)

    def presented(self, form: Form) -> Form:
        return normalized(parts(form))


class GeneralizedTucker(Generalized):
    id = "tucker-loss-1"
    tol = 1e-4  # it has no components that must be unique

    def __init__(self, tensor: BlockedTensor, problem: TuckerProblem) -> None:
        super().__init__(
            tensor, problem, Penalties(dict.fromkeys(problem.nonnegative, NonNegative()))
        )
        self.orthonormal = not problem.nonnegative

    def blank(self) -> Tucker:
        shape, ranks = self.tensor.shape, self.problem.ranks
        return Tucker(blank(*core_shape(ranks, shape)), blanks(shape, ranks))

    def candidates(self, survey: Survey) -> Iterator[Form]:
        tensor, problem = self.tensor, replace(self.problem, loss=None)
        if problem.init is not None:
            decide("The fit starts from init.")
            start = nonnegative.given_start(tensor, problem).form.times(1 / tensor.scale)
            yield self._lifted(start, 1e-9)
        elif problem.nonnegative:  # the minimum of CP is easier to find, since it is unique
            for weights, factors in survey.cp_starts(self.penalties):
                start = nonnegative.from_cp(weights, factors, problem.ranks, problem.nonnegative)
                yield self._lifted(start, 0.02)
        else:
            decide("The start is a least-squares fit of the data, with its extremes clipped.")
            yield survey.least_squares(survey.tamed, choice.default, problem)

    def _lifted(self, form: Tucker, share: float) -> Form:
        if not self.loss.nonnegative:
            return form
        return with_parts(form, [lifted(part, share) for part in parts(form)])

    def presented(self, form: Any) -> Form:
        return orthonormalized(form, self.problem.nonnegative)
