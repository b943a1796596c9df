"""Functions of a factored tensor and data: new samples, diagnostics, truncation and plots."""
