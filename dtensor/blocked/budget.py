"""How much memory a fit aims to use, and how much it may."""

from dataclasses import dataclass
from functools import cache

from dask.utils import format_bytes

DEFAULT_AIM = 2**30
_TILE_BYTES = 2**26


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
