"""SmolLM3 is Llama with no rope in some layers, which may have a window instead."""

from typing import Any

import attrs

from executor.models.decoder import Decoder
from executor.models.families import llama
from executor.models.families.base import Family, GgufLayout
from executor.models.families.config import whole_numbers, windows
from phases.errors import InvalidInputError
from phases.host.validation import whole_number

_DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
    "use_sliding_window": False,
    "sliding_window": None,
    "no_rope_layers": None,
    "no_rope_layer_interval": 4,
}


def _decoder(config: Any) -> Decoder:
    layers = range(config.num_hidden_layers)
    # Despite its name, this list has a 1 for each layer with rope.
    if (rotates := whole_numbers(config, "no_rope_layers")) is None:
        interval = whole_number("no_rope_layer_interval", config.no_rope_layer_interval, 1)
        rotates = [(layer + 1) % interval for layer in layers]
    if len(rotates) < len(layers):
        raise InvalidInputError(f"no_rope_layers must have an entry for each of {len(layers)} layers")
    plain = llama.decoder(config)
    return attrs.evolve(
        plain,
        ropes=[plain.ropes[layer] if rotates[layer] else None for layer in layers],
        windows=windows(config, lambda layer: config.use_sliding_window and not rotates[layer]),
    )


FAMILY = Family(
    decoder=_decoder,
    defaults=_DEFAULTS,
    # As in llama.cpp, every fourth layer of a GGUF file has no rope.
    gguf=GgufLayout(architecture="smollm3", keys=llama.KEYS, tensors=llama.TENSORS, interleaves_rope=True),
)
