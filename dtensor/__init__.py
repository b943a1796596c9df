"""Tucker and CP decomposition, on Dask, of tensors too large for memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dtensor import clusters as clusters
    from dtensor import synthetic as synthetic
    from dtensor.analysis import plot as plot
    from dtensor.analysis.diagnostics import factor_match_score as factor_match_score
    from dtensor.api import cp as cp
    from dtensor.api import tucker as tucker
    from dtensor.checkpoints import CheckpointWarning as CheckpointWarning
    from dtensor.compression import compress as compress
    from dtensor.formats.report import Report as Report
    from dtensor.formats.units import Preprocessing as Preprocessing
    from dtensor.io import from_frame as from_frame
    from dtensor.io import open as open
    from dtensor.models import CPModel as CPModel
    from dtensor.models import TuckerModel as TuckerModel
    from dtensor.models import load as load
    from dtensor.objectives import Huber as Huber
    from dtensor.objectives import NegativeBinomial as NegativeBinomial
    from dtensor.objectives import Smooth as Smooth
    from dtensor.objectives.constraints import Constraint as Constraint
    from dtensor.objectives.losses import Loss as Loss
    from dtensor.online import OnlineCP as OnlineCP
    from dtensor.online import OnlineTucker as OnlineTucker
    from dtensor.planning import Plan as Plan
    from dtensor.planning import plan as plan
    from dtensor.resampling import Bootstrap as Bootstrap
    from dtensor.resampling import SplitHalf as SplitHalf
    from dtensor.resampling import bootstrap as bootstrap
    from dtensor.resampling import split_half as split_half
    from dtensor.run.cautions import ConvergenceWarning as ConvergenceWarning
    from dtensor.run.cautions import DegeneracyWarning as DegeneracyWarning
    from dtensor.run.cautions import OverfitWarning as OverfitWarning
    from dtensor.run.cautions import UnobservedWarning as UnobservedWarning
    from dtensor.run.interrupts import Interrupted as Interrupted
    from dtensor.selection import RankSelection as RankSelection
    from dtensor.selection import select_rank as select_rank
    from dtensor.solvers.cp.mwu import MWU as MWU
    from dtensor.solvers.cp.sketched import SketchedALS as SketchedALS
    from dtensor.solvers.methods import Method as Method
    from dtensor.solvers.tucker.singleshot import Singleshot as Singleshot

# Names load on first use, so that `dtensor --help` does not wait for Dask.
_MODULES = {"clusters": "clusters", "plot": "analysis.plot", "synthetic": "synthetic"}
_NAMES = {
    "analysis.diagnostics": ["factor_match_score"],
    "api": ["cp", "tucker"],
    "checkpoints": ["CheckpointWarning"],
    "compression": ["compress"],
    "formats.report": ["Report"],
    "formats.units": ["Preprocessing"],
    "io": ["from_frame", "open"],
    "models": ["CPModel", "TuckerModel", "load"],
    "objectives": ["Huber", "NegativeBinomial", "Smooth"],
    "objectives.constraints": ["Constraint"],
    "objectives.losses": ["Loss"],
    "online": ["OnlineCP", "OnlineTucker"],
    "planning": ["Plan", "plan"],
    "run.cautions": [
        "ConvergenceWarning",
        "DegeneracyWarning",
        "OverfitWarning",
        "UnobservedWarning",
    ],
    "run.interrupts": ["Interrupted"],
    "resampling": ["Bootstrap", "SplitHalf", "bootstrap", "split_half"],
    "selection": ["RankSelection", "select_rank"],
    "solvers.cp.mwu": ["MWU"],
    "solvers.cp.sketched": ["SketchedALS"],
    "solvers.methods": ["Method"],
    "solvers.tucker.singleshot": ["Singleshot"],
}
_HOMES = _MODULES | {name: home for home, names in _NAMES.items() for name in names}
__all__ = [name for name in _HOMES if name != "open"]  # `import *` must not hide the builtin


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("dask-dtensor")
    if name not in _HOMES:
        raise AttributeError(f"module 'dtensor' has no attribute {name!r}")
    home = import_module(f"dtensor.{_HOMES[name]}")
    return home if name in _MODULES else getattr(home, name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
