"""How much memory a fit aims to use, and how much it may."""

from dataclasses import dataclass
from functools import cache

from dask.utils import format_bytes

DEFAULT_AIM = 2**30
_TILE_BYTES = 2**26
_LEAST = 2**23  # a smaller budget is lost in the kernels' own pieces, and only steers the passes


@cache
def _machine_memory() -> int:
    """What this process may use, which under Slurm or in a container is not all there is."""
    from distributed.system import MEMORY_LIMIT

    return int(MEMORY_LIMIT)


@dataclass(frozen=True)
class Budget:
    """Bytes of working memory, apart from the input itself.

    Plans follow from `aim` alone, so that the model does not depend on the machine.
    """

    aim: int = DEFAULT_AIM
    strict: bool = False
    """Whether the user set `aim`. If not, a fit that needs more may take what the machine has."""

    @property
    def room(self) -> int:
        """For the answer to one pass. Its partial results and the tiles take the rest."""
        return self.aim // 4

    def tile(self, threads: int) -> int:
        """The most for one tile. Reading it can hold it twice: as chunks, and joined."""
        return min(_TILE_BYTES, self.aim // (8 * threads))

    @property
    def limit(self) -> int:
        return self.aim if self.strict else _machine_memory()

    def allows(self, nbytes: float) -> bool:
        """Whether the fit can hold an array of `nbytes` that it cannot do without."""
        return nbytes <= self.room or (not self.strict and nbytes <= _machine_memory() // 4)

    @property
    def workspace(self) -> int:
        """For a solver's own arrays. The answer to a pass and a copy of it take the rest."""
        return max(self.aim, _LEAST) // 2 if self.strict else self.aim

    def holds(self, nbytes: float) -> bool:
        """Whether a solver can have a workspace of `nbytes` that it would miss."""
        return nbytes <= self.workspace or self.allows(nbytes / 2)

    def require_total(self, nbytes: float) -> None:
        if nbytes > max(self.limit, _LEAST):
            need = f"Fitting a model of this rank needs about {format_bytes(int(nbytes))} of memory"
            raise self.refusal(need, "lower the rank")

    def require(self, nbytes: float, what: str, remedy: str = "lower the rank") -> None:
        if not self.allows(nbytes):
            size, needed = format_bytes(int(nbytes)), format_bytes(int(4 * nbytes))
            raise self.refusal(
                f"Working with {what} ({size}) needs about {needed} of memory", remedy
            )

    def refusal(self, need: str, remedy: str) -> MemoryError:
        has = "the memory budget is" if self.strict else "this machine has"
        limit = format_bytes(self.limit)
        return MemoryError(f"{need}, but {has} {limit}. Allow more memory, or {remedy}.")
