"""A PEFT adapter is merged into a model's weights as they are read, so it costs a forward nothing."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor
from torch.nn import Module

from executor.models import hub
from executor.models.decoder import EMBEDDING, OUTPUT_HEAD
from executor.models.files import read_json_object, section
from executor.models.tensor_weights import Naming, saved_name
from executor.models.weights import Stored, Weight, WeightSource, as_floats
from phases.errors import InvalidInputError
from phases.host.validation import real_number

Lora = str | os.PathLike[str] | Module  # It is a directory, a hub id or a `PeftModel`.

_CONFIG, _TENSORS = "adapter_config.json", "adapter_model.safetensors"
_PART = re.compile(r"(.*)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
# Any other setting that is switched on is refused, since PEFT keeps adding variants that merge otherwise.
_UNDERSTOOD = {
    "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "bias", "modules_to_save",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying",
    "lora_dropout", "init_lora_weights", "eva_config", "megatron_core", "qalora_group_size", "runtime_config",
    "peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision",
    "inference_mode",
}  # fmt: skip
_KEEPS_BASE = (True, False, "gaussian", "eva", "orthogonal")  # Other initialisations change the base model.


class _Change(NamedTuple):
    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float
    magnitudes: Tensor | None  # [outputs]. DoRA gives each row this length.


class Adapter:
    """It is checked against the model whole, before any of it is merged."""

    def __init__(self, lora: Lora, naming: Naming) -> None:
        self._name, self._settings, tensors = _of_model(lora) if isinstance(lora, Module) else _of_files(lora)
        self._check_settings()
        parts, whole = defaultdict[str, dict[str, Tensor]](dict), {}
        for key, tensor in tensors.items():
            key = key.removeprefix("base_model.model.")
            if match := _PART.fullmatch(key):
                parts[match[1]][match[2]] = tensor.detach()
            else:  # Biases and whole modules may be trained beside the low-rank parts.
                whole[key.replace(".base_layer.", ".")] = tensor
        names = {module: saved_name(f"{module}.weight", naming.family) for module in parts}
        touched = {*names.values(), *(saved_name(key, naming.family) for key in whole)}
        if naming.is_tied and (tables := touched & {EMBEDDING, OUTPUT_HEAD}):
            raise InvalidInputError(
                f"{self._name} changes {min(tables)}, but the model ties embedding and head"
            )
        self._whole = naming.match(self._name, whole)
        self.replaced = frozenset(self._whole.weights)
        known = {weight.name: weight for weight in naming.description.weights if len(weight.shape) == 2}
        self._changes: dict[Weight, _Change] = {}
        for module, name in names.items():
            if name in known:
                self._changes[known[name]] = self._change(module, parts[module], known[name])
            elif module not in naming.idle_modules:
                raise InvalidInputError(f"{self._name} adapts {module}, which is no matrix of the text model")
        naming.check_order(self._changes)
        self.weights = self.replaced.union(self._changes)
        if not self.weights:
            raise InvalidInputError(f"{self._name} has no tensors")

    def merge(self, weight: Weight, base: WeightSource) -> Stored:
        """The sum is rounded to the base's type, as PEFT does. A quantised base becomes floats."""
        stored = (self._whole if weight in self.replaced else base).read(weight)
        if (change := self._changes.get(weight)) is None:
            return stored
        floats = as_floats(stored)
        down, up = (part.to(floats.device, torch.float32) for part in (change.down, change.up))
        merged = (up @ down).mul_(change.scale).add_(floats)
        if change.magnitudes is not None:
            merged *= (change.magnitudes.to(merged) / merged.norm(dim=1))[:, None]
        return merged.to(floats.dtype)

    def _check_settings(self) -> None:
        unknown = [name for name, value in self._settings.items() if value and name not in _UNDERSTOOD]
        if self._settings.get("init_lora_weights", True) not in _KEEPS_BASE:
            unknown.append("init_lora_weights")
        if self._settings.get("peft_type") != "LORA":
            unknown = ["peft_type"]
        for name in unknown:
            raise InvalidInputError(
                f"{self._name} has {name}={self._settings.get(name)!r:.60}, which cannot be merged"
            )

    def _change(self, module: str, parts: dict[str, Tensor], weight: Weight) -> _Change:
        shapes = {part: tuple(tensor.shape) for part, tensor in parts.items()}
        (outputs, inputs), rank = weight.shape, int(self._setting("r", "rank_pattern", module, 1))
        expected: dict[str, tuple[int, ...]] = {"A": (rank, inputs), "B": (outputs, rank)}
        if is_table := "embedding_A" in parts:
            expected = {"embedding_A": (rank, outputs), "embedding_B": (inputs, rank)}
        if self._settings.get("use_dora"):
            if is_table:
                raise InvalidInputError(f"{self._name} has use_dora on {module}, which cannot be merged")
            expected["magnitude_vector"] = (outputs,)
        if shapes != expected:
            raise InvalidInputError(f"{module} in {self._name} has {shapes}; the model needs {expected}")
        if any(tensor.is_meta or not tensor.is_floating_point() for tensor in parts.values()):
            raise InvalidInputError(f"{module} in {self._name} must hold floats")
        down, up = (parts["embedding_B"].T, parts["embedding_A"].T) if is_table else (parts["A"], parts["B"])
        divisor = math.sqrt(rank) if self._settings.get("use_rslora") else rank
        alpha = self._setting("lora_alpha", "alpha_pattern", module, -1e9)
        return _Change(down, up, alpha / divisor, parts.get("magnitude_vector"))

    def _setting(self, name: str, patterns: str, module: str, low: float) -> float:
        """The first pattern that matches the module's last words overrides the setting."""
        own = section(self._settings, patterns)
        try:
            values = (value for key, value in own.items() if re.fullmatch(rf"(.*\.)?({key})", module))
            return real_number(name, next(values, self._settings.get(name)), low, 1e9)
        except re.error as error:
            raise InvalidInputError(f"{patterns} of {self._name} has a bad pattern: {error}") from None


def adapter_folder(lora: str | os.PathLike[str], options: hub.HubOptions = hub.DEFAULT_OPTIONS) -> Path:
    if os.path.isdir(name := os.fspath(lora)):
        return Path(name)
    snapshot = hub.download(name, _CONFIG, None, options).parent
    return hub.download(name, _TENSORS, snapshot, options).parent


def _of_files(lora: str | os.PathLike[str]) -> tuple[str, Mapping[str, Any], Mapping[str, Tensor]]:
    if not isinstance(lora, str | os.PathLike):
        raise InvalidInputError(f"lora must be a directory, a hub id or a PeftModel, not {lora!r:.60}")
    name = os.fspath(lora)
    folder = adapter_folder(name)
    settings, path = read_json_object(folder / _CONFIG), folder / _TENSORS
    try:
        return f"the adapter {name}", settings, safetensors.torch.load_file(path)
    except (safetensors.SafetensorError, OSError) as error:
        raise InvalidInputError(f"{path} is missing or damaged: {error}") from error


def _of_model(model: Any) -> tuple[str, Mapping[str, Any], Mapping[str, Tensor]]:
    if not hasattr(model, "active_peft_config"):
        raise InvalidInputError(
            f"lora must be a directory, a hub id or a PeftModel, not {type(model).__name__}"
        )
    from peft import get_peft_model_state_dict  # Whoever has such a model has the library.

    if len(active := model.active_adapters) != 1:
        raise InvalidInputError(f"the model has the active adapters {active}; one can be merged")
    if any(getattr(module, "merged_adapters", None) for module in model.modules()):
        raise InvalidInputError("the adapter is merged into its model already: call unmerge_adapter first")
    tensors = get_peft_model_state_dict(model, adapter_name=active[0], save_embedding_layers=False)
    return f"the adapter {active[0]!r}", model.peft_config[active[0]].to_dict(), tensors
