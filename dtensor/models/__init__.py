"""What users hold: fitted models, with their methods and their saved form."""

from dtensor.models.base import Model
from dtensor.models.cp import CPModel
from dtensor.models.loading import load
from dtensor.models.tucker import TuckerModel

__all__ = ["CPModel", "Model", "TuckerModel", "load"]
