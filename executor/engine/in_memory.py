"""A transformers model in memory becomes a checkpoint, without being saved."""

import json
import re
from typing import Any

from torch.nn import Module

from executor.drafters.base import Drafter
from executor.engine.drafters import Draft
from executor.engine.pretrained import NamedDraft, open_drafts
from executor.models.checkpoint import Checkpoint, checkpoint_from
from executor.models.families import decoder_of
from executor.models.lora import Lora
from executor.models.tensor_weights import WatchedTensors, by_saved_name
from executor.models.tokenization import Tokenizer
from phases import InvalidInputError

# PEFT wraps each module that it adapts, and puts its own tensors beside it.
_WRAPPED = re.compile(r"\.(base_layer|original_module)(?=\.)")
_ADDED = re.compile(r"\.(lora_\w+|modules_to_save)\.")


def open_in_memory(
    model: Module, draft: NamedDraft | Module, tokenizer: Tokenizer | None, lora: Lora | None
) -> tuple[Checkpoint, Draft, Lora | None]:
    """A `PeftModel` gives its base model, and is itself the adapter."""

    def opened(member: Any) -> Any:
        if not isinstance(member, Module) or isinstance(member, Drafter):
            return member
        if hasattr(member, "peft_config"):
            raise InvalidInputError("an adapter merges only into the target")
        return checkpoint_in_memory(member)

    base: Any = model
    if hasattr(base, "active_peft_config"):
        base, lora = base.get_base_model(), lora or model
    elif getattr(base, "peft_config", None):
        raise InvalidInputError("the model has an adapter: give the PeftModel that wraps it")
    target = checkpoint_in_memory(base)
    drafts = list(map(opened, draft)) if isinstance(draft, list | tuple) else opened(draft)
    return target, open_drafts(drafts, target, tokenizer), lora


def checkpoint_in_memory(model: Any) -> Checkpoint:
    if not isinstance(model, Module) or not hasattr(getattr(model, "config", None), "to_json_string"):
        raise InvalidInputError(f"from_model takes a transformers model, not {type(model).__name__}")
    source: Any = model
    name, config = (
        source.config.name_or_path or type(model).__name__,
        json.loads(source.config.to_json_string()),
    )
    decoder_of(config)  # An unknown family is refused before its names are looked up.
    generation = getattr(model, "generation_config", None)
    files = {"generation_config.json": generation and generation.to_diff_dict()}
    state = model.state_dict(keep_vars=True)
    own = ((_WRAPPED.sub("", key), tensor) for key, tensor in state.items() if not _ADDED.search(key))
    tensors = WatchedTensors(name, by_saved_name(own, config["model_type"]))
    return checkpoint_from(name, config, files.get, tensors.open)
