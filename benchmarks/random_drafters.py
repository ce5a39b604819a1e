"""Each kind of drafter gets random weights in a published shape, and a target of about 2B weights."""

from enum import StrEnum
from pathlib import Path
from typing import Any

from benchmarks import random_qwen35
from executor import Checkpoint, Head


class Kind(StrEnum):
    MTP = "mtp"
    DFLASH = "dflash"
    DFLASH_2 = "dflash2"
    DSPARK = "dspark"
    ASSISTANT = "assistant"


_BLOCKS: dict[Kind, dict[str, Any]] = {
    Kind.DFLASH: {"architectures": ["DFlashDraftModel"], "block_size": 16},
    Kind.DFLASH_2: {
        "architectures": ["DFlash2DraftModel"], "block_size": 8, "conv_kernel_size": 2, "conv_group_size": 16,
        "selector_rank": 256, "selector_top_k": 16,
    },
    Kind.DSPARK: {
        "architectures": ["Qwen3DSparkModel"], "block_size": 7, "markov_rank": 256,
        "enable_confidence_head": True, "confidence_head_with_markov": True,
    },
}  # fmt: skip


def random_pair(kind: Kind, folder: Path, *, tiny: bool) -> tuple[Checkpoint, Head | str, str | None]:
    """Return the target, its drafter, and how to quantise the target."""
    if kind is Kind.ASSISTANT:
        return *_gemma_and_assistant(tiny=tiny), "q4_k"
    target = Checkpoint.open(random_qwen35.write(folder / "target.gguf", tiny=tiny, mtp=kind is Kind.MTP))
    if kind is Kind.MTP:
        return target, "mtp", None
    sizes = random_qwen35.TINY if tiny else random_qwen35.Sizes()
    backbone = {
        "model_type": "qwen3", "vocab_size": sizes.vocab, "hidden_size": sizes.hidden,
        "intermediate_size": sizes.inner, "num_hidden_layers": 5, "head_dim": 128,
        "num_attention_heads": 2 * sizes.heads, "num_key_value_heads": sizes.heads,
        "mask_token_id": sizes.vocab - 2, "target_layer_ids": [0, 2] if tiny else [1, 6, 11, 16, 21],
    }  # fmt: skip
    return target, Head.random(backbone | _BLOCKS[kind]), None


def _gemma_and_assistant(*, tiny: bool) -> tuple[Checkpoint, Head]:
    """The target is sized like Gemma 4 E2B, but has no second embedding, which would take minutes to draw."""
    hidden, groups, vocab = (256, 1, 4096) if tiny else (1536, 7, 262144)
    target = {
        "model_type": "gemma4_text", "vocab_size": vocab, "hidden_size": hidden,
        "intermediate_size": 4 * hidden, "num_hidden_layers": 5 * groups, "num_attention_heads": 8,
        "num_key_value_heads": 1, "head_dim": 256, "global_head_dim": 512, "sliding_window": 512,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * groups,
        "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0 if tiny else 20,
        "use_double_wide_mlp": not tiny,
    }  # fmt: skip
    layers = {
        "hidden_size": 256, "intermediate_size": 2048, "num_attention_heads": 4, "num_hidden_layers": 4,
        "layer_types": ["sliding_attention"] * 3 + ["full_attention"], "num_kv_shared_layers": 0,
        "use_double_wide_mlp": False, "vocab_size_per_layer_input": 0,
    }  # fmt: skip
    assistant = {
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": hidden,
        "text_config": target | layers,
    }
    return Checkpoint.random(target), Head.random(assistant | {"use_ordered_embeddings": True})
