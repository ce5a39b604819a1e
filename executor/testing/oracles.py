"""transformers computes the same tiny models, with no pages, trees, chunks or state between calls."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP, LlamaRotaryEmbedding
from transformers.utils import logging

from executor.models.checkpoint import Checkpoint
from executor.models.head import Head
from executor.models.weights import as_floats


def _state_dict(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """transformers takes weights as a file holds them, with all of a layer's experts in one tensor."""
    source, tensors = checkpoint.open_weights(), dict[str, Tensor]()
    for weight in checkpoint.description.weights:
        values = as_floats(source.read(weight)).float() - weight.plus
        if place := weight.stacked:
            stack = tensors.setdefault(place.name, torch.zeros(place.shape))
            place.view(stack[place.expert], len(values)).copy_(values)
        else:
            tensors[weight.name] = values
    return tensors


class ModelOracle:
    def __init__(self, checkpoint: Checkpoint, settings: Mapping[str, Any], tolerance: float) -> None:
        """`settings` are the keys of the `config.json` that the checkpoint was drawn for."""
        config = AutoConfig.for_model(**{"model_type": "llama", **settings})
        self._tolerance, self._experts = tolerance, getattr(config, "num_experts_per_tok", 0)
        model_type: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        hook = logging.set_tqdm_hook(
            lambda bar, arguments, options: bar(*arguments, **options | {"disable": True})
        )
        try:
            self._model, loading = model_type.from_pretrained(
                None,
                config=config,
                state_dict=_state_dict(checkpoint),
                dtype=torch.float32,
                attn_implementation="eager",  # The others leave out a soft cap.
                output_loading_info=True,
            )
        finally:
            logging.set_tqdm_hook(hook)
        if missing := loading["missing_keys"]:
            raise ValueError(f"transformers finds no {sorted(missing)} among the weights")

    @torch.inference_mode()
    def run(self, tokens: Sequence[int]) -> tuple[Tensor, Sequence[Tensor]]:
        """Return the [rows, vocab] logits, and each layer's [1, tokens, hidden] input.

        Rounding may send a token to another expert, so the rows stop where a router first nearly ties.
        """
        routed = {"output_router_logits": True} if self._experts else {}
        outputs = self._model(torch.tensor([tokens]), use_cache=False, output_hidden_states=True, **routed)
        rows = len(tokens)
        for scores in outputs.router_logits if routed else ():
            edge = scores.sort(descending=True).values[:, self._experts - 1 : self._experts + 1]
            rows = min([rows, *(edge.diff().abs() < self._tolerance).nonzero()[:, 0].tolist()])
        return outputs.logits[0, :rows], outputs.hidden_states

    def next_logits(self, committed: Sequence[int], drafted: Sequence[int]) -> Tensor | None:
        logits, _ = self.run(tokens := [*committed, *drafted])
        return logits[-1] if len(logits) == len(tokens) else None


class HeadOracle:
    """An EAGLE-3 head is one Llama layer over each token's embedding and the state of the position before."""

    def __init__(self, head: Head, settings: Mapping[str, Any], target: ModelOracle) -> None:
        self._target, self._taps = target, settings["eagle_aux_hidden_state_layer_ids"]
        self._tensors = {name: tensor.float() for name, tensor in head.open_tensors().items()}
        config: Any = AutoConfig.for_model("llama", **settings, attn_implementation="eager")
        self._norm = functools.partial(
            torch.rms_norm, normalized_shape=[config.hidden_size], eps=config.rms_norm_eps
        )
        with torch.device("meta"):
            self._attention, self._mlp = LlamaAttention(config, 0), LlamaMLP(config)
        self._rope = LlamaRotaryEmbedding(config)
        # The head's q, k and v are twice as wide as a Llama's, so the tensors are assigned and not copied.
        for name, module in (("self_attn", self._attention), ("mlp", self._mlp)):
            for part, linear in module.named_children():
                if isinstance(linear, torch.nn.Linear):
                    linear.weight = torch.nn.Parameter(self._tensors[f"midlayer.{name}.{part}.weight"])

    @torch.inference_mode()
    def next_logits(self, committed: Sequence[int], drafted: Sequence[int]) -> Tensor | None:
        """Committed tokens pair with the target's features, and drafted ones with the head's own state."""
        logits, hidden = self._target.run(committed[:-1])
        if len(logits) < len(committed) - 1:
            return None
        states = torch.cat([hidden[tap][0] for tap in self._taps], 1) @ self._tensors["fc.weight"].T
        for depth in range(1 + len(drafted)):
            last = self._layer([*committed[1:], *drafted[:depth]], states)[-1:]
            states = torch.cat([states, last])
        return self._normed(last[0], "norm") @ self._tensors["lm_head.weight"].T

    def _layer(self, tokens: Sequence[int], states: Tensor) -> Tensor:
        """Map [rows] tokens and [rows, hidden] states to the next states."""
        rows, embedded = len(tokens), self._tensors["embed_tokens.weight"][list(tokens)]
        parts = (
            self._normed(embedded, "midlayer.input_layernorm"),
            self._normed(states, "midlayer.hidden_norm"),
        )
        joined, causal = torch.cat(parts, 1)[None], torch.full((rows, rows), -torch.inf).triu(1)
        attended, _ = self._attention(
            joined, self._rope(joined, torch.arange(rows)[None]), causal[None, None]
        )
        residual = states + attended[0]
        result: Tensor = residual + self._mlp(self._normed(residual, "midlayer.post_attention_layernorm"))
        return result

    def _normed(self, values: Tensor, name: str) -> Tensor:
        return self._norm(values, weight=self._tensors[f"{name}.weight"])
