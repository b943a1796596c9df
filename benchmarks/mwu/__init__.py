"""CPD-MWU: its timings, and the figures of its paper."""

NOISY = {"noise": 9**-0.5, "heteroscedastic": 19**-0.5}
"""The paper's highest levels: 10% homoscedastic and 5% heteroscedastic."""
TENSORS = {"noisy": NOISY, "collinear": {"collinearity": 0.9}, "localised": NOISY | {"bumps": 0.05}}
RANK = 5
