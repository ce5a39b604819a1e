"""Every family is a variant of this decoder, whose tensors have transformers' names."""

from collections.abc import Collection, Sequence
from typing import Any

import attrs
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from executor.models import operations as op
from executor.models.description import Description
from executor.models.weights import Stacked, Weight
from phases.contract.reports import AttentionSettings
from phases.errors import InvalidInputError

EMBEDDING, OUTPUT_HEAD = "model.embed_tokens.weight", "lm_head.weight"


@attrs.frozen(kw_only=True)
class Experts:
    count: int
    inner: int
    top_k: int
    normalized: bool
    layers: Collection[int]  # The others have a plain MLP.
    module: str
    router: str
    stacks: tuple[str, str]  # A stacked checkpoint has gates and ups in the first, and downs in the second.


@attrs.frozen(kw_only=True)
class Decoder:
    """The defaults are Llama's."""

    config: Any  # This is transformers' config object.
    biased: Collection[str] = ()  # These projections, of q, k, v, o, gate, up and down, have a bias.
    head_norms: bool = False
    windows: Sequence[int | None] = ()  # Each layer has its own sliding window, or none.
    without_rope: Collection[int] = ()  # These layers have no position encoding.
    attention_scale: float | None = None
    attention_cap: float | None = None
    gate: op.SiluGate | op.GeluGate = attrs.field(factory=op.SiluGate)
    experts: Experts | None = None
    norm_offset: float = 0.0
    output_norms: bool = False  # Each branch has a norm after it, as well as before it.
    embedding_scale: float = 1.0
    branch_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None

    def whole_model(self) -> Description:
        config = self.config
        table = Weight(EMBEDDING, (config.vocab_size, config.hidden_size))
        body = [op.Embed(table), *_scale(self.embedding_scale)]
        for index in range(config.num_hidden_layers):
            prefix = f"model.layers.{index}"
            body += [
                self.add_norm(f"{prefix}.input_layernorm", starts_layer=True),
                *self.layer(prefix, index),
            ]
        body += [self.add_norm("model.norm"), *_scale(self.logit_scale)]
        return self.around(body, table if config.tie_word_embeddings else Weight(OUTPUT_HEAD, table.shape))

    def around(self, body: Sequence[op.Operation], output_head: Weight) -> Description:
        config = self.config
        return Description(
            operations=(*body, op.KeepLogitRows(), op.Linear((output_head,))),
            vocab_size=output_head.shape[0],
            max_context=config.max_position_embeddings,
            logit_cap=self.logit_cap,
        )

    def add_norm(self, name: str, *, starts_layer: bool = False) -> op.AddNorm:
        weight = self._norm_weight(name, self.config.hidden_size)
        return op.AddNorm(weight, self.config.rms_norm_eps, starts_layer)

    def layer(self, prefix: str, index: int, input_size: int | None = None) -> list[op.Operation]:
        """Return the operations of a layer that follow its first norm."""
        has_experts = self.experts is not None and index in self.experts.layers
        second_norm = "pre_feedforward_layernorm" if self.output_norms else "post_attention_layernorm"
        return [
            *self._attention(f"{prefix}.self_attn", index, input_size or self.config.hidden_size),
            *self._end_of_branch(f"{prefix}.post_attention_layernorm"),
            self.add_norm(f"{prefix}.{second_norm}"),
            *([self._mixture(prefix)] if has_experts else self._mlp(f"{prefix}.mlp")),
            *self._end_of_branch(f"{prefix}.post_feedforward_layernorm"),
        ]

    def _attention(self, module: str, index: int, inputs: int) -> list[op.Operation]:
        config, head_dim = self.config, self.config.head_dim
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        queries, keys = heads * head_dim, kv_heads * head_dim
        norms = [self._norm_weight(f"{module}.{name}_norm", head_dim) for name in "qk"]
        runs = (heads, norms[0]), (kv_heads, norms[1])
        rope = None if index in self.without_rope else op.Rope(_rope_frequencies(config))
        window = self.windows[index] if self.windows else None
        settings = AttentionSettings(self.attention_scale or head_dim**-0.5, window, self.attention_cap)
        return [
            *self._linear(module, inputs, q=queries, k=keys, v=keys),
            *([op.HeadNorm(head_dim, runs, config.rms_norm_eps)] if self.head_norms else []),
            op.Attend(index, settings, heads, kv_heads, head_dim, rope),
            *self._linear(module, queries, o=config.hidden_size),
        ]

    def _mlp(self, module: str) -> list[op.Operation]:
        hidden, inner = self.config.hidden_size, self.config.intermediate_size
        first = self._linear(module, hidden, gate=inner, up=inner)
        return [*first, self.gate, *self._linear(module, inner, down=hidden)]

    def _mixture(self, prefix: str) -> op.Mixture:
        assert self.experts is not None
        own, hidden = self.experts, self.config.hidden_size
        module, inner = f"{prefix}.{own.module}", own.inner
        gate_up = f"{module}.{own.stacks[0]}", (own.count, 2 * inner, hidden)
        down = f"{module}.{own.stacks[1]}", (own.count, hidden, inner)

        def expert(number: int) -> op.Expert:
            name = f"{module}.experts.{number}"
            return op.Expert(
                Weight(f"{name}.gate_proj.weight", (inner, hidden), stacked=Stacked(*gate_up, number)),
                Weight(f"{name}.up_proj.weight", (inner, hidden), stacked=Stacked(*gate_up, number, inner)),
                Weight(f"{name}.down_proj.weight", (hidden, inner), stacked=Stacked(*down, number)),
            )

        router = Weight(f"{module}.{own.router}.weight", (own.count, hidden))
        return op.Mixture(router, tuple(map(expert, range(own.count))), own.top_k, own.normalized)

    def _linear(self, module: str, inputs: int, **outputs: int) -> list[op.Operation]:
        sizes = {f"{module}.{name}_proj": size for name, size in outputs.items()}
        linear = op.Linear(tuple(Weight(f"{name}.weight", (size, inputs)) for name, size in sizes.items()))
        bias = op.Bias(tuple(Weight(f"{name}.bias", (size,)) for name, size in sizes.items()))
        return [linear, bias] if outputs.keys() <= set(self.biased) else [linear]

    def _end_of_branch(self, norm: str) -> list[op.Operation]:
        weight = self._norm_weight(norm, self.config.hidden_size)
        return [
            *([op.Norm(weight, self.config.rms_norm_eps)] if self.output_norms else []),
            *_scale(self.branch_scale),
        ]

    def _norm_weight(self, name: str, size: int) -> Weight:
        return Weight(f"{name}.weight", (size,), plus=self.norm_offset)


def _scale(factor: float) -> list[op.Operation]:
    return [] if factor == 1 else [op.Scale(factor)]


def _rope_frequencies(config: Any) -> tuple[float, ...]:
    kind = config.rope_parameters["rope_type"]
    if kind == "default":
        exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
        frequencies = 1.0 / config.rope_parameters["rope_theta"] ** exponents
    elif kind in ("llama3", "linear"):
        frequencies, _ = ROPE_INIT_FUNCTIONS[kind](config)
    else:
        raise InvalidInputError(f"rope scaling {kind!r} is not supported; 'llama3' and 'linear' are")
    return tuple(frequencies.tolist())
