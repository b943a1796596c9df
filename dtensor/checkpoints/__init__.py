"""Saving a fit as it runs, so that the same call can carry on later."""

from dtensor.checkpoints.resuming import Checkpoint
from dtensor.checkpoints.store import CheckpointWarning, describe, is_checkpoint

__all__ = ["Checkpoint", "CheckpointWarning", "describe", "is_checkpoint"]
