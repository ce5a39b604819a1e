"""The text model of Gemma 4 12B is Gemma 4's with other defaults. Its GGUF files have that architecture."""

from executor.models.families import gemma4
from executor.models.families.base import Family

_DEFAULTS = gemma4.DEFAULTS | {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}

FAMILY = Family(decoder=gemma4.decoder, defaults=_DEFAULTS)
