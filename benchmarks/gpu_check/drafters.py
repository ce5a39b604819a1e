"""Each kind of drafter has a small random case. A kind without one fails the part, and a test."""

import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from benchmarks.gpu_check import families
from benchmarks.gpu_check.checks import ROUND
from benchmarks.gpu_check.rig import Rig
from executor import Checkpoint, Head
from executor.engine.drafters import Draft, Unloaded
from executor.models import heads
from executor.models.heads import block_dialects
from executor.models.heads.block import BlockConfig
from phases import Phase

NAMES = (
    *(kind.__name__ for kind in typing.get_args(Unloaded) if kind is not Head),
    *(kind.__name__ for kind in heads.KINDS if kind is not BlockConfig),
    *block_dialects.KINDS,
    "lookup",
)


class Case(NamedTuple):
    target: Checkpoint
    draft: Draft
    phases: Collection[str] = ROUND  # These must run forwards, and from graphs.


def _eagle(rig: Rig) -> Case:
    settings = {**families.SIZES, "num_hidden_layers": 1, "draft_vocab_size": 32000}
    target = rig.model({**families.SIZES, "num_hidden_layers": 8})
    return Case(target, rig.head(settings | {"tie_word_embeddings": False}))


def _assistant(rig: Rig) -> Case:
    text = rig.sized(families.settings("gemma4_unified"))
    settings = {"model_type": "gemma4_unified_assistant", "backbone_hidden_size": text["hidden_size"]}
    head = families.tempered_head(Head.random(settings | {"text_config": text}))
    return Case(families.model(rig, "gemma4_unified"), head, (Phase.DECODE, Phase.DRAFT, Phase.VERIFY))


def _block(architecture: str, **more: Any) -> Callable[[Rig], Case]:
    settings = {**families.settings("qwen3"), "architectures": [architecture], "block_size": 8, **more}
    settings |= {"mask_token_id": 60, "target_layer_ids": [0, 1]}
    return lambda rig: Case(families.model(rig, "qwen3"), rig.head(settings))


CASES: Mapping[str, Callable[[Rig], Case]] = {
    "Checkpoint": lambda rig: Case(families.model(rig, "llama"), families.model(rig, "qwen3")),
    "MtpHead": lambda rig: Case(families.model(rig, "qwen3_5"), "mtp"),
    "SelfDraft": lambda rig: Case(families.model(rig, "llama"), "self:0"),
    "AssistantConfig": _assistant,
    "EagleConfig": _eagle,
    "dflash": _block("DFlashDraftModel"),
    "dflash2": _block("DFlash2DraftModel", selector_rank=8),
    "dspark": _block("Qwen3DSparkModel", markov_rank=8, markov_head_type="rnn", enable_confidence_head=True),
    "lookup": lambda rig: Case(families.model(rig, "llama"), "lookup", (Phase.DECODE, Phase.VERIFY)),
}
