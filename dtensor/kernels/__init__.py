"""NumPy on one block. Nothing here imports Dask."""
