"""The methods that can be named, and which kinds of input and which options each takes."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

from dtensor.blocked import BlockedTensor
from dtensor.solvers.cp.constrained import ConstrainedCp
from dtensor.solvers.cp.mwu import MWU
from dtensor.solvers.cp.plain import plain_als
from dtensor.solvers.cp.sketched import SketchedALS
from dtensor.solvers.driver import Solver
from dtensor.solvers.generalized import GeneralizedCp, GeneralizedTucker
from dtensor.solvers.problem import CpProblem, TuckerProblem
from dtensor.solvers.tucker import choice
from dtensor.solvers.tucker.singleshot import Singleshot


@runtime_checkable
class Method(Protocol):
    """What `method=` takes, besides a name."""

    @property
    def name(self) -> str:
        """For the report, and for checkpoints."""

    @property
    def supports(self) -> Collection[str]:
        """The model, "tucker" or "cp", and the options and kinds of input that it takes."""

    def solver(self, tensor: BlockedTensor, problem: Any) -> Solver:
        """Without reading anything."""


class _Plain(NamedTuple):
    """A method without settings."""

    name: str
    solver: Callable[[BlockedTensor, Any], Solver]
    supports: Collection[str]


def _default_tucker(tensor: BlockedTensor, problem: TuckerProblem) -> Solver:
    return (GeneralizedTucker if problem.loss else choice.default)(tensor, problem)


def _default_cp(tensor: BlockedTensor, problem: CpProblem) -> Solver:
    return (GeneralizedCp if problem.loss else ConstrainedCp)(tensor, problem)


_WEIGHTS = "weights that are not a product along modes"
_TUCKER = {"tucker", "sparse input"}
_CP = {
    "cp",
    "sparse input",
    "gaps",
    "init",
    "nonnegative",
    "constraints",
    "ridge",
    "l1",
    "fixed",
    _WEIGHTS,
}
_ANY_TUCKER = _TUCKER | {"gaps", "nonnegative", "max_error", "init", "ridge", "loss", _WEIGHTS}
METHODS: list[Any] = [
    _Plain("auto", _default_tucker, _ANY_TUCKER),
    _Plain("hosvd", choice.hosvd, _TUCKER | {"max_error"}),
    _Plain("hooi", choice.hooi, _TUCKER | {"max_error", "init"}),
    _Plain("one-pass", choice.one_pass, _TUCKER),
    Singleshot(),
    Singleshot(fraction=0.2),
    _Plain("auto", _default_cp, _CP | {"loss"}),
    _Plain("als", plain_als, _CP),
    SketchedALS(),
    MWU(),
]

_EXCLUSIVE = [
    ("tucker", "nonnegative", "max_error"),
    ("tucker", "nonnegative", "ridge"),
    ("tucker", "max_error", "scale"),
    ("tucker", "max_error", "loss"),
    ("tucker", "loss", "ridge"),
]


def named(kind: str) -> Mapping[str, Method]:
    return {method.name: method for method in METHODS if kind in method.supports}


def find(kind: str, value: Any) -> Method:
    """The method that `value` is, or names."""
    known = named(kind)
    if isinstance(value, str) and value in known:
        return known[value]
    if isinstance(value, Method) and not isinstance(value, type) and kind in value.supports:
        return value
    raise ValueError(f"method must be one of {', '.join(map(repr, known))}, not {value!r}.")


def refusal(kind: str, method: Method, needs: Iterable[str]) -> str | None:
    """Why the method cannot do what is needed, if it cannot."""
    needs = set(needs)
    for need in sorted(needs - {"scale", *method.supports}):
        able = [repr(name) for name, other in named(kind).items() if need in other.supports]
        return f"method={method.name!r} does not support {need}. Use {' or '.join(able)}."
    for model, first, second in _EXCLUSIVE:
        if model == kind and {first, second} <= needs:
            return f"dt.{kind} does not support {first} together with {second}."
    return None
