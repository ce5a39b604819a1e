"""The fuzzer drives the production loop over any executor, drafter or table."""

from phases.fuzz import strategies
from phases.fuzz.cases import Abort, Advance, Case, DrafterKind, DrafterSetup, Fail, Setup, Submit
from phases.fuzz.failures import FuzzFailureError
from phases.fuzz.files import load_case, save_case
from phases.fuzz.machine import Findings, machine_for, search
from phases.fuzz.properties import Property
from phases.fuzz.shrinking import shrink
from phases.fuzz.simulation import Tally, replay
from phases.fuzz.targets import Target, ToyTarget

__all__ = [
    "Abort", "Advance", "Case", "DrafterKind", "DrafterSetup", "Fail", "Findings", "FuzzFailureError",
    "Property", "Setup", "Submit", "Tally", "Target", "ToyTarget", "load_case", "machine_for", "replay",
    "save_case", "search", "shrink", "strategies",
]  # fmt: skip
