"""Models of a tensor that grows."""

from dtensor.online.cp import OnlineCP
from dtensor.online.tucker import OnlineTucker

__all__ = ["OnlineCP", "OnlineTucker"]
