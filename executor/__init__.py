"""The executor carries plans out on tensors.

Names load on first use, so that the torch-free commands start quickly.
"""

import importlib
from typing import TYPE_CHECKING

from phases import Event, Result, SamplingParams, ToolCall

if TYPE_CHECKING:
    from executor.chat.conversation import Conversation
    from executor.drafters.base import Backlog, Drafter, Drafts
    from executor.drafters.logits import LogitsDrafter, Node
    from executor.drafters.lookup import LookupDrafter
    from executor.drafters.prediction import PredictionDrafter
    from executor.engine.async_engine import AsyncEngine, Stream
    from executor.engine.engine import Engine
    from executor.engine.engine_thread import QueueFullError
    from executor.models.checkpoint import Checkpoint
    from executor.models.head import Head

__all__ = [
    "AsyncEngine", "Backlog", "Checkpoint", "Conversation", "Drafter", "Drafts", "Engine", "Event", "Head",
    "LogitsDrafter", "LookupDrafter", "Node", "PredictionDrafter", "QueueFullError", "Result",
    "SamplingParams", "Stream", "ToolCall",
]  # fmt: skip

_MODULES = {
    **dict.fromkeys(("AsyncEngine", "Stream"), "engine.async_engine"),
    **dict.fromkeys(("Backlog", "Drafter", "Drafts"), "drafters.base"),
    **dict.fromkeys(("LogitsDrafter", "Node"), "drafters.logits"),
    "Checkpoint": "models.checkpoint",
    "Conversation": "chat.conversation",
    "Engine": "engine.engine",
    "Head": "models.head",
    "LookupDrafter": "drafters.lookup",
    "PredictionDrafter": "drafters.prediction",
    "QueueFullError": "engine.engine_thread",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'executor' has no attribute {name!r}")
    return getattr(importlib.import_module(f"executor.{_MODULES[name]}"), name)
