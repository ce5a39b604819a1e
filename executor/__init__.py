"""Carries plans out on tensors. Names load on first use, so that the torch-free commands start quickly."""

import importlib
from typing import TYPE_CHECKING

from phases import Event, Result, SamplingParams

if TYPE_CHECKING:
    from executor.drafters.base import Backlog, Drafter, Drafts
    from executor.drafters.lookup import LookupDrafter
    from executor.engine import Engine
    from executor.models.checkpoint import Checkpoint
    from executor.models.head import Head

__all__ = [
    "Backlog",
    "Checkpoint",
    "Drafter",
    "Drafts",
    "Engine",
    "Event",
    "Head",
    "LookupDrafter",
    "Result",
    "SamplingParams",
]

_MODULES = {
    "Backlog": "drafters.base",
    "Checkpoint": "models.checkpoint",
    "Drafter": "drafters.base",
    "Drafts": "drafters.base",
    "Engine": "engine",
    "Head": "models.head",
    "LookupDrafter": "drafters.lookup",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'executor' has no attribute {name!r}")
    return getattr(importlib.import_module(f"executor.{_MODULES[name]}"), name)
