"""Fitted models, their labels, and their saved form."""

from dtensor.formats.labels import Labels, labels_of
from dtensor.formats.report import Report
from dtensor.formats.units import Preprocessing
from dtensor.models.base import Model
from dtensor.models.canonical import from_form
from dtensor.models.cp import CPModel
from dtensor.models.storage import load
from dtensor.models.tucker import TuckerModel

__all__ = [
    "CPModel",
    "Labels",
    "Model",
    "Preprocessing",
    "Report",
    "TuckerModel",
    "from_form",
    "labels_of",
    "load",
]
