"""How a fit went."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Start(NamedTuple):
    """Where one start ended: its objective, and its factor match score with the best."""

    objective: float
    match: float


@dataclass(frozen=True)
class Report:
    """How a fit went, and why it ended.

    Attributes
    ----------
    method : str
        The method that ran.
    stop_reason : str
        "converged", "max_sweeps", "max_passes", "callback" or "interrupted".
    history : tuple of float
        The relative error after each sweep.
    passes : float
        The data read, divided by the data's size.
    seconds : float
        Wall-clock time.
    error_estimate : float or None
        An estimate of the relative error, where the true one would need a forbidden read.
    details : mapping of str to tuple
        Records that belong to one method, with an entry per sweep.
    norm : float or None
        ‖X‖ over the observed entries, in the data's own units.
    projection : bool
        Whether the model is the orthogonal projection of complete data onto its factors.
    objective : float or None
        The loss, with the penalties that were asked for. With `center` or `scale`, it is of the
        preprocessed data.
    starts : tuple of Start
        Each start that was compared. All but the best are measured where the comparison was made,
        which may be on a compressed copy.
    decisions : tuple of str
        What the defaults chose, and why. The logger "dtensor" gets the same at level INFO.
    """

    method: str
    stop_reason: str
    history: tuple[float, ...]
    passes: float
    seconds: float
    error_estimate: float | None = None
    details: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    norm: float | None = None
    projection: bool = False
    objective: float | None = None
    starts: tuple[Start, ...] = ()
    decisions: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "starts", tuple(Start(*start) for start in self.starts))

    @property
    def sweeps(self) -> int:
        """The number of sweeps that ran."""
        return len(self.history)

    @property
    def converged(self) -> bool:
        """Whether the fit ended because it had its answer."""
        return self.stop_reason == "converged"

    def __repr__(self) -> str:
        estimate = self.error_estimate
        return (
            f"Report(method={self.method!r}, stop_reason={self.stop_reason!r}, "
            f"sweeps={self.sweeps}, passes={self.passes:.3g}, seconds={self.seconds:.3g}"
            + (")" if estimate is None else f", error_estimate={estimate:.4g})")
        )
