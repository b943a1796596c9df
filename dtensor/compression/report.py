"""What `dtensor.compress` returns."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from dtensor.compression.bounds import Bound
from dtensor.models.summary import size_text


@dataclass(frozen=True)
class Variable:
    """One variable's chunks. The errors are measured on the values as they are read back."""

    bound: Bound
    nbytes: int
    dense_bytes: int
    rmse: float
    max_abs_error: float

    def __str__(self) -> str:
        errors = f"RMSE {self.rmse:.4g}, largest error {self.max_abs_error:.4g}"
        return f"{self.bound}: {errors}; {size_text(self.nbytes, self.dense_bytes)}"


@dataclass(frozen=True, repr=False)
class Compressed:
    """A compressed store.

    Attributes
    ----------
    path : str
    nbytes : int
        Of all its files, with labels and metadata.
    dense_bytes : int
        Of the input as plain arrays.
    input_bytes : int or None
        Of the input's files, if it was given by local paths.
    variables : mapping of name to Variable
        Each has its `bound`, `nbytes`, and the measured `rmse` and `max_abs_error`.
    passes : int
        How often the input was read.
    """

    path: str
    nbytes: int
    dense_bytes: int
    input_bytes: int | None
    variables: Mapping[Hashable, Variable]
    passes: int

    def __repr__(self) -> str:
        size = size_text(self.nbytes, self.dense_bytes, self.input_bytes)
        rows = (f"  {name}  {variable}" for name, variable in self.variables.items())
        return "\n".join([f"{self.path}: {size}", *rows])
