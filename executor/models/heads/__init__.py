"""Each kind of draft head is a small module, and a head's `config.json` tells which kind it is."""

from collections.abc import Mapping
from typing import Any

from executor.models.heads.assistant import AssistantConfig
from executor.models.heads.base import HeadConfig
from executor.models.heads.block import BlockConfig
from executor.models.heads.eagle import EagleConfig

# The first that recognises a config reads it. EAGLE-3's signs are the loosest, so it comes last.
KINDS: tuple[type[HeadConfig], ...] = (AssistantConfig, BlockConfig, EagleConfig)


def kind_of(settings: Mapping[str, Any]) -> type[HeadConfig] | None:
    """Return None for the config of a whole model."""
    return next((kind for kind in KINDS if kind.recognises(settings)), None)
