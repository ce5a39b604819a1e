"""This module describes a GGUF file's model, by way of the `config.json` that its metadata stands for."""

import math
from collections.abc import Mapping
from typing import Any

import attrs
import torch

from executor.models.description import Description, Precision
from executor.models.families import FAMILIES, decoder_of
from executor.models.families.base import GgufLayout
from executor.models.gguf.container import FLOATS, GgufFile
from executor.models.gguf.weights import EMBEDDING, OUTPUT_HEAD, ROPE_DIVISORS
from phases.errors import InvalidInputError
from phases.host.validation import real_number, whole_number

# Unless the family reads one of these keys, any other value would need an operation that it lacks.
_NEUTRAL = {
    "expert_count": (0,),
    "expert_shared_feed_forward_length": (0,),
    "expert_weights_scale": (0, 1),
    "attention.causal": (True,),
    "attention.scale": (0,),
    "rope.scaling.attn_factor": (1,),
}


def family_of(file: GgufFile) -> tuple[str, GgufLayout]:
    """Return the `model_type`, and how the converter writes that family."""
    known = {f.gguf.architecture: (name, f.gguf) for name, f in FAMILIES.items() if f.gguf}
    if (kind := file.metadata.get("general.type", "model")) != "model":
        raise InvalidInputError(f"{file.name} holds no whole model: its general.type is {kind!r:.40}")
    architecture = file.metadata.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in known:
        raise InvalidInputError(
            f"{file.name} has the architecture {architecture!r:.40}, which is not supported; "
            f"these are: {', '.join(known)}"
        )
    return known[architecture]


def describe(file: GgufFile) -> Description:
    family, layout = family_of(file)
    try:
        description = decoder_of({"model_type": family, **_settings(file, layout)}).whole_model()
        if ROPE_DIVISORS in file.tensors:
            description = attrs.evolve(description, rope_frequencies=_scaled_rope(file, description))
    except InvalidInputError as error:
        raise InvalidInputError(f"{file.name}: {error}") from error
    tensors = file.tensors.values()
    if all(tensor.kind in FLOATS for tensor in tensors):
        return description
    bits = 8 * sum(tensor.size for tensor in tensors) / sum(math.prod(tensor.shape) for tensor in tensors)
    return attrs.evolve(description, precision=Precision.GGML, stored_bits=bits)


def _settings(file: GgufFile, layout: GgufLayout) -> dict[str, Any]:
    prefix = f"{layout.architecture}."
    own = {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}
    if missing := [key for key in layout.keys.values() if key not in own]:
        raise InvalidInputError(f"the key {prefix}{missing[0]} is missing")
    if EMBEDDING not in file.tensors:
        raise InvalidInputError(f"the tensor {EMBEDDING} is missing")
    hidden, heads = (
        whole_number(prefix + k, own[k], 1) for k in ("embedding_length", "attention.head_count")
    )
    head_dim = own.get("attention.key_length", hidden // heads)

    neutral = _NEUTRAL | {"attention.value_length": (head_dim,), "rope.dimension_count": (head_dim,)}
    for key, values in neutral.items():
        if key in own and key not in layout.keys.values() and own[key] not in values:
            raise InvalidInputError(f"{prefix}{key}={own[key]!r:.40} is not supported")
    settings = {name: own[key] for name, key in layout.keys.items()} | {
        "vocab_size": file.tensors[EMBEDDING].shape[0],
        "num_key_value_heads": own.get("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rope_parameters": _rope(own),
        # These have no keys, and only the tensors show them.
        "tie_word_embeddings": OUTPUT_HEAD not in file.tensors,
        "attention_bias": "blk.0.attn_q.bias" in file.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in file.tensors,
    }
    return {**settings, **layout.implied(settings)}


def _rope(own: Mapping[str, Any]) -> dict[str, Any]:
    """Older files have only `scale_linear`, and a factor of 0 stands for none."""
    kind, plain = own.get("rope.scaling.type", "linear"), {"rope_theta": own.get("rope.freq_base", 1e4)}
    if kind not in ("none", "linear"):
        raise InvalidInputError(f"rope scaling {kind!r:.40} is not supported; 'llama3' and 'linear' are")
    factor = real_number(
        "the rope factor", own.get("rope.scaling.factor", own.get("rope.scale_linear", 0)), 0, 1e9
    )
    return plain if kind == "none" or not factor else {**plain, "rope_type": "linear", "factor": factor}


def _scaled_rope(file: GgufFile, description: Description) -> tuple[float, ...]:
    """The converter turns Llama 3's scaling into a divisor for each frequency."""
    tensor, frequencies = file.tensors[ROPE_DIVISORS], torch.tensor(description.rope_frequencies)
    if tensor.kind not in FLOATS or tensor.shape != frequencies.shape or not (tensor.rows() > 0).all():
        raise InvalidInputError(f"{ROPE_DIVISORS} must hold {len(frequencies)} floats above 0")
    return tuple((frequencies / tensor.rows()).tolist())
