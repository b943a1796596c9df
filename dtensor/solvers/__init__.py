"""The mathematics. Solvers ask a tensor questions, and know nothing of Dask."""
