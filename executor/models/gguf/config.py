"""This module describes a GGUF file's model, by way of the `config.json` that its metadata stands for."""

import math
from collections.abc import Mapping
from typing import Any

import attrs
import torch

from executor.models.decoder import Decoder
from executor.models.description import Description, Precision
from executor.models.families import FAMILIES, decoder_of
from executor.models.families.base import GgufHeader, GgufLayout
from executor.models.families.config import MAX_HEAD_DIM, MAX_LAYERS
from executor.models.gguf.container import FLOATS, FileTensor, GgufFile
from executor.models.gguf.weights import EMBEDDING, OUTPUT_HEAD, ROPE_DIVISORS
from executor.models.operations import Attend, Operation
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
    "rope.scaling.yarn_ext_factor": (1,),
    "rope.scaling.yarn_log_multiplier": (0,),
}
_YARN_KEYS = {
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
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


def describe(file: GgufFile) -> tuple[Decoder, Description]:
    family, layout = family_of(file)
    try:
        decoder = decoder_of({"model_type": family, **_settings(file, layout)})
        description = decoder.whole_model()
        if divisors := file.tensors.get(ROPE_DIVISORS):
            operations = tuple(_with_scaled_rope(operation, divisors) for operation in description.operations)
            description = attrs.evolve(description, operations=operations)
    except InvalidInputError as error:
        raise InvalidInputError(f"{file.name}: {error}") from error
    tensors = file.tensors.values()
    if all(tensor.kind in FLOATS for tensor in tensors):
        return decoder, description
    bits = 8 * sum(tensor.size for tensor in tensors) / sum(math.prod(tensor.shape) for tensor in tensors)
    return decoder, attrs.evolve(description, precision=Precision.GGML, stored_bits=bits)


def _settings(file: GgufFile, layout: GgufLayout) -> dict[str, Any]:
    prefix = f"{layout.architecture}."
    own = {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}
    if missing := [key for key in layout.keys.values() if key not in own]:
        raise InvalidInputError(f"the key {prefix}{missing[0]} is missing")
    if EMBEDDING not in file.tensors:
        raise InvalidInputError(f"the tensor {EMBEDDING} is missing")
    hidden, heads, blocks = (
        whole_number(prefix + k, own[k], 1)
        for k in ("embedding_length", "attention.head_count", "block_count")
    )
    drafting = whole_number(
        f"{prefix}nextn_predict_layers", own.get("nextn_predict_layers", 0), 0, blocks - 1
    )
    head_dim = whole_number("head_dim", own.get("attention.key_length", hidden // heads), 1, MAX_HEAD_DIM)

    read = {**layout.keys, **layout.optional_keys}
    for key, values in (_NEUTRAL | {"attention.value_length": (head_dim,)}).items():
        if key in own and key not in read.values() and own[key] not in values:
            raise InvalidInputError(f"{prefix}{key}={own[key]!r:.40} is not supported")
    settings = {name: own[key] for name, key in read.items() if key in own} | {
        "num_hidden_layers": whole_number("num_hidden_layers", blocks - drafting, 1, MAX_LAYERS),
        "num_nextn_predict_layers": drafting,
        "vocab_size": file.tensors[EMBEDDING].shape[0],
        "num_key_value_heads": own.get("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rope_parameters": _rope(own, head_dim),
        # These have no keys, and only the tensors show them.
        "tie_word_embeddings": OUTPUT_HEAD not in file.tensors,
        "attention_bias": any(name.endswith((".attn_q.bias", ".attn_qkv.bias")) for name in file.tensors),
        "mlp_bias": "blk.0.ffn_up.bias" in file.tensors,
    }
    return {**settings, **layout.implied(GgufHeader(settings, own, file.tensors.keys()))}


def _rope(own: Mapping[str, Any], head_dim: int) -> dict[str, Any]:
    """Older files have only `scale_linear`, and a factor of 0 stands for none."""
    turned = whole_number("rope.dimension_count", own.get("rope.dimension_count", head_dim), 1, head_dim)
    # The share is multiplied out and rounded down, so the half keeps a dimension from being lost.
    plain = {
        "rope_theta": own.get("rope.freq_base", 1e4),
        "partial_rotary_factor": min(1, (turned + 0.5) / head_dim),
    }
    if (kind := own.get("rope.scaling.type", "linear")) not in ("none", "linear", "yarn"):
        raise InvalidInputError(f"rope scaling {kind!r:.40} is not supported; 'linear' and 'yarn' are")
    factor = real_number(
        "the rope factor", own.get("rope.scaling.factor", own.get("rope.scale_linear", 0)), 0, 1e9
    )
    if kind == "none" or not factor:
        return plain
    yarn = {name: own[key] for name, key in _YARN_KEYS.items() if key in own and kind == "yarn"}
    return {**plain, "rope_type": kind, "factor": factor, **yarn}


def _with_scaled_rope(operation: Operation, divisors: FileTensor) -> Operation:
    """The converter turns Llama 3's scaling, and that of Gemma 4's global layers, into these divisors."""
    if not isinstance(operation, Attend) or operation.rope is None or operation.settings.window is not None:
        return operation
    frequencies = torch.tensor(operation.rope.frequencies)
    if divisors.kind not in FLOATS or divisors.shape != frequencies.shape or not (divisors.rows() > 0).all():
        raise InvalidInputError(f"{ROPE_DIVISORS} must hold {len(frequencies)} floats above 0")
    scaled = tuple((frequencies / divisors.rows()).tolist())
    return attrs.evolve(operation, rope=attrs.evolve(operation.rope, frequencies=scaled))
