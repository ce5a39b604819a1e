"""This package holds the model checker. The trace checker is `phases.check.trace`."""

from phases.check.bounds import Bounds
from phases.check.model import ModelReport, check_table
from phases.check.properties import Property

__all__ = ["Bounds", "ModelReport", "Property", "check_table"]
