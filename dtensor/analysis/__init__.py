"""After the fit: choosing a rank, new samples, diagnostics and plots."""

from dtensor.analysis.diagnostics import factor_match_score
from dtensor.analysis.selection import RankSelection, select_rank

__all__ = ["RankSelection", "factor_match_score", "select_rank"]
