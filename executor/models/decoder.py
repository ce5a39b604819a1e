"""Every family is a variant of this decoder, whose tensors have transformers' names.

A family sets its fields, and overrides the methods for any part of a layer that the fields cannot describe.
"""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from executor.models import operations as op
from executor.models.description import Description
from executor.models.rope import rope_of
from executor.models.weights import Stacked, Weight
from phases.contract.reports import AttentionSettings

EMBEDDING, OUTPUT_HEAD = "model.embed_tokens.weight", "lm_head.weight"


@attrs.frozen(kw_only=True)
class Experts:
    count: int
    inner: int
    top_k: int
    normalized: bool = True
    layers: Collection[int]  # The others have a plain MLP.
    # These are modules of a layer. The experts are numbered after the first.
    module: str = "mlp.experts"
    router: str = "mlp.gate"
    # A stacked checkpoint has gates and ups in the first of these tensors, and downs in the second.
    stacks: tuple[str, str] = ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")


@attrs.frozen(kw_only=True)
class Decoder:
    """The defaults are Llama's."""

    config: Any  # This has the keys of `config.json` as attributes.
    renamed: Mapping[str, str] = attrs.field(factory=dict)  # These replace words of Llama's tensor names.
    biased: Collection[str] = ()  # These projections, such as q, o and down, have a bias.
    head_norms: bool = False
    windows: Sequence[int | None] = ()  # Each layer has its own sliding window, or none.
    ropes: Sequence[op.Rope | None] = attrs.field()  # Likewise, each has its own position encoding, or none.
    attention_scale: float | None = None
    attention_cap: float | None = None
    gate: op.Gate = attrs.field(factory=op.SiluGate)
    experts: Experts | None = None
    norm_offset: float = 0.0
    output_norms: bool = False  # Each branch has a norm after it, as well as before it.
    embedding_scale: float = 1.0
    branch_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    idle_modules: Collection[str] = ()  # Checkpoints may hold these, though nothing reads them.

    @ropes.default
    def _one_rope(self) -> list[op.Rope]:
        count: int = self.config.num_hidden_layers
        return [rope_of(self.config)] * count

    def whole_model(self) -> Description:
        config = self.config
        table = Weight(EMBEDDING, (config.vocab_size, config.hidden_size))
        body = self.embedding(table)
        for index in range(config.num_hidden_layers):
            prefix = f"model.layers.{index}"
            body += [
                self.add_norm(f"{prefix}.input_layernorm", starts_layer=True),
                *self.layer(prefix, index),
            ]
        body += [self.add_norm("model.norm"), *_scale(self.logit_scale)]
        return self.around(body, table if config.tie_word_embeddings else Weight(OUTPUT_HEAD, table.shape))

    def around(self, body: Iterable[op.Operation], output_head: Weight) -> Description:
        return Description(
            operations=(*numbered(body), op.KeepLogitRows(), op.Linear((output_head,))),
            vocab_size=output_head.shape[0],
            max_context=self.config.max_position_embeddings,
            logit_cap=self.logit_cap,
        )

    def embedding(self, table: Weight) -> list[op.Operation]:
        return [op.Embed(table), *_scale(self.embedding_scale)]

    def layer(self, prefix: str, index: int, input_size: int | None = None) -> list[op.Operation]:
        """Return the operations of a layer that follow its first norm."""
        second_norm = "pre_feedforward_layernorm" if self.output_norms else "post_attention_layernorm"
        return [
            *self.mixer(prefix, index, input_size or self.config.hidden_size),
            *self._end_of_branch(f"{prefix}.post_attention_layernorm"),
            self.add_norm(f"{prefix}.{second_norm}"),
            *self.feed_forward(prefix, index),
            *self._end_of_branch(f"{prefix}.post_feedforward_layernorm"),
        ]

    def mixer(self, prefix: str, index: int, inputs: int) -> list[op.Operation]:
        """Return the branch that mixes tokens, which is attention unless the layer is recurrent."""
        module, attend = f"{prefix}.self_attn", self.attend(prefix, index)
        queries, keys = attend.heads * attend.head_dim, attend.kv_heads * attend.head_dim
        return [
            *self.linear(module, inputs, q=queries, k=keys, v=keys),
            *([self.head_norm(module, attend)] if self.head_norms else []),
            attend,
            *self.linear(module, queries, o=self.config.hidden_size),
        ]

    def attend(self, prefix: str, index: int) -> op.Attend:
        config, window = self.config, self.windows[index] if self.windows else None
        settings = AttentionSettings(
            self.attention_scale or config.head_dim**-0.5, window, self.attention_cap
        )
        sizes = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        return op.Attend(index, settings, *sizes, self.ropes[index])

    def head_norm(self, module: str, attend: op.Attend) -> op.HeadNorm:
        queries, keys = (self.norm_weight(f"{module}.{name}_norm", attend.head_dim) for name in "qk")
        runs = (attend.heads, queries), (attend.kv_heads, keys)
        return op.HeadNorm(attend.head_dim, runs, self.config.rms_norm_eps)

    def feed_forward(self, prefix: str, index: int) -> list[op.Operation]:
        if self.experts is not None and index in self.experts.layers:
            return [self.mixture(prefix, self.experts)]
        return self.mlp(f"{prefix}.mlp", self.config.intermediate_size)

    def mlp(self, module: str, inner: int) -> list[op.Operation]:
        hidden = self.config.hidden_size
        first = self.linear(module, hidden, gate=inner, up=inner)
        assert not isinstance(self.gate, op.ClampedGate)
        return [*first, self.gate, *self.linear(module, inner, down=hidden)]

    def mixture(self, prefix: str, own: Experts) -> op.Mixture:
        router = self.weight(f"{prefix}.{own.router}.weight", own.count, self.config.hidden_size)
        experts = tuple(self.expert(prefix, own, number) for number in range(own.count))
        return op.Mixture(router, experts, own.top_k, own.normalized, gate=self.gate)

    def expert(self, prefix: str, own: Experts, number: int) -> op.Expert:
        name, inner, hidden = f"{prefix}.{own.module}.{number}", own.inner, self.config.hidden_size
        gate_up = f"{prefix}.{own.stacks[0]}", (own.count, 2 * inner, hidden), number
        down = f"{prefix}.{own.stacks[1]}", (own.count, hidden, inner), number
        return op.Expert(
            Weight(f"{name}.gate_proj.weight", (inner, hidden), stacked=Stacked(*gate_up)),
            Weight(f"{name}.up_proj.weight", (inner, hidden), stacked=Stacked(*gate_up, inner)),
            Weight(f"{name}.down_proj.weight", (hidden, inner), stacked=Stacked(*down)),
        )

    def linear(self, module: str, inputs: int, **outputs: int) -> list[op.Operation]:
        """The projections, such as `q` for `q_proj`, are computed as one."""
        sizes = {f"{module}.{name}_proj": size for name, size in outputs.items()}
        linear = op.Linear(tuple(self.weight(f"{name}.weight", size, inputs) for name, size in sizes.items()))
        bias = op.Bias(tuple(self.weight(f"{name}.bias", size) for name, size in sizes.items()))
        return [linear, bias] if outputs.keys() <= set(self.biased) else [linear]

    def add_norm(self, module: str, *, starts_layer: bool = False) -> op.AddNorm:
        weight = self.norm_weight(module, self.config.hidden_size)
        return op.AddNorm(weight, self.config.rms_norm_eps, starts_layer)

    def norm(self, module: str) -> op.Norm:
        return op.Norm(self.norm_weight(module, self.config.hidden_size), self.config.rms_norm_eps)

    def norm_weight(self, module: str, size: int) -> Weight:
        return attrs.evolve(self.weight(f"{module}.weight", size), plus=self.norm_offset)

    def weight(self, name: str, *shape: int) -> Weight:
        return Weight(".".join(self.renamed.get(word, word) for word in name.split(".")), shape)

    def _end_of_branch(self, norm: str) -> list[op.Operation]:
        return [*([self.norm(norm)] if self.output_norms else []), *_scale(self.branch_scale)]


def _scale(factor: float) -> list[op.Operation]:
    return [] if factor == 1 else [op.Scale(factor)]


def numbered(operations: Iterable[op.Operation]) -> Iterator[op.Operation]:
    """Families name caches and states by their layers, and back ends want them numbered without gaps."""
    caches: dict[int, int] = {}
    states = itertools.count()
    for operation in operations:
        if isinstance(operation, op.Attend):
            yield attrs.evolve(operation, cache=caches.setdefault(operation.cache, len(caches)))
        elif isinstance(operation, op.Recurrence):
            yield attrs.evolve(operation, state=next(states))
        else:
            yield operation
