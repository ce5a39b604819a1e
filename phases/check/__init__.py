"""This package holds the model checker and the checker of machine files. Traces have `phases.check.trace`."""

from phases.check.bounds import Bounds
from phases.check.conversion import export_table
from phases.check.findings import MachineReport
from phases.check.model import ModelReport, check_table
from phases.check.properties import Property
from phases.check.static import check_machine
from phases.machine.reader import read_machine

__all__ = [
    "Bounds",
    "MachineReport",
    "ModelReport",
    "Property",
    "check_machine",
    "check_table",
    "export_table",
    "read_machine",
]
