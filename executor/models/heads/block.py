"""DFlash, DFlash 2 and DSpark share a backbone of Qwen3 layers, which drafts a whole block in one forward.

Each layer's cache holds keys and values that it makes from the target's features. The block is the newest
token followed by mask tokens, and attends to that cache and to itself.
"""

from collections.abc import Collection, Mapping
from typing import Any, Self

import attrs

from executor.models import operations as op
from executor.models.decoder import Decoder
from executor.models.description import Description
from executor.models.families import decoder_of
from executor.models.families.config import (
    MAX_LAYERS,
    changed,
    factor,
    layers_of_type,
    optional_factor,
    size,
    whole_numbers,
)
from executor.models.heads import block_dialects
from executor.models.heads.base import EMBEDDING, OUTPUT_HEAD, HeadConfig, check_sizes
from executor.models.heads.block_parts import Confidence, Convolutions, Markov, Selector
from executor.models.weights import Weight
from phases.errors import InvalidInputError
from phases.host.shapes import MAX_DRAFT_TOKENS
from phases.host.validation import whole_number

_KEYS_AND_VALUES = 1  # This buffer holds those of all layers.


@attrs.frozen(kw_only=True)
class BlockConfig(HeadConfig):
    unused_tensors = ("t2d", "verifier_norm.weight", "verifier_lm_head.weight")

    kind: str
    decoder: Decoder
    causal_layers: Collection[int]
    draft_vocab_size: int
    target_hidden_size: int
    taps: tuple[int, ...]  # It takes the inputs of these target layers.
    normed_last_tap: bool  # A tap behind the last layer comes after the final norm, as in transformers.
    block_size: int
    mask_token: int
    first_slot: int  # This row of the block drafts the first token.
    convolutions: Convolutions | None
    transitions: Selector | Markov | None
    confidence: Confidence | None

    @property
    def usually_borrowed(self) -> Collection[str]:  # type: ignore[override]
        is_whole = self.draft_vocab_size == self.decoder.config.vocab_size
        return (EMBEDDING, OUTPUT_HEAD) if is_whole else (EMBEDDING,)

    @staticmethod
    def recognises(settings: Mapping[str, Any]) -> bool:
        return block_dialects.kind_of(settings) is not None

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> Self:
        decoder = decoder_of(block_dialects.in_one_dialect(settings))
        config = decoder.config
        config = changed(
            config,
            draft_vocab_size=config.draft_vocab_size or config.vocab_size,
            target_hidden_size=config.target_hidden_size or config.hidden_size,
            final_logit_softcapping=config.final_logit_softcapping or None,
        )
        first_slot = 0 if config.sample_from_anchor else 1
        block_size = whole_number("block_size", config.block_size, 2, MAX_DRAFT_TOKENS + first_slot)
        causal_layers = _causal_layers(decoder)
        if any(w and w < block_size and n not in causal_layers for n, w in enumerate(decoder.windows)):
            raise InvalidInputError("sliding_window must hold a whole block, unless its layers are causal")
        is_second = config.kind == block_dialects.DFLASH2
        return cls(
            kind=config.kind,
            draft_vocab_size=size(config, "draft_vocab_size", config.vocab_size),
            decoder=attrs.evolve(
                decoder,
                embedding_scale=factor(config, "input_embedding_scale"),
                logit_scale=factor(config, "output_multiplier"),
                logit_cap=optional_factor(config, "final_logit_softcapping"),
            ),
            causal_layers=causal_layers,
            target_hidden_size=size(config, "target_hidden_size"),
            taps=_taps(config),
            normed_last_tap=config.aux_hidden_state_layer_ids is None,
            block_size=block_size,
            mask_token=whole_number("mask_token_id", config.mask_token_id, 0, config.vocab_size - 1),
            first_slot=first_slot,
            convolutions=Convolutions.of(config) if is_second else None,
            transitions=Selector.of(config)
            if is_second
            else Markov.of(config)
            if config.markov_rank
            else None,
            confidence=Confidence.of(config) if config.enable_confidence_head else None,
        )

    def fitted_to(self, target: Description, tensors: Collection[str]) -> Self:
        if not isinstance(self.transitions, Selector):
            return self
        return attrs.evolve(self, transitions=self.transitions.named_as_in(tensors))

    def small_weights(self) -> tuple[Weight, ...]:
        return tuple(
            weight for part in (self.transitions, self.confidence) if part for weight in part.weights
        )

    def tap(self, target: Description) -> Description:
        check_sizes(target, self.target_hidden_size, self.decoder.config.vocab_size)
        if self.taps[-1] > target.layers:
            raise InvalidInputError(
                f"the drafter takes the output of layer {self.taps[-1] - 1}, counting from 0, "
                f"and the target has {target.layers} layers"
            )
        if self.normed_last_tap and self.taps[-1] == target.layers:
            return target.tapped(self.taps[:-1]).tapped_at_the_end()
        return target.tapped(self.taps)

    def describe(self) -> Description:
        decoder, config = self.decoder, self.decoder.config
        layers = [self._attend(index) for index in range(config.num_hidden_layers)]
        operations = [
            *self._context(layers),
            op.StartBlock(self.block_size),
            *decoder.embedding(Weight(EMBEDDING, (config.vocab_size, config.hidden_size))),
            *(operation for attend in layers for operation in self._layer(attend)),
            decoder.add_norm("norm"),
            *([op.Tap()] if self.small_weights() else []),
            *([] if decoder.logit_scale == 1 else [op.Scale(decoder.logit_scale)]),
        ]
        return decoder.around(operations, Weight(OUTPUT_HEAD, (self.draft_vocab_size, config.hidden_size)))

    def _attend(self, index: int) -> op.Attend:
        attend = self.decoder.attend(f"layers.{index}", index)
        return attrs.evolve(
            attend, settings=attrs.evolve(attend.settings, causal=index in self.causal_layers)
        )

    def _context(self, layers: list[op.Attend]) -> list[op.Operation]:
        """All layers project the same input, so one product gives all their keys and values."""
        decoder, hidden = self.decoder, self.decoder.config.hidden_size
        width = layers[0].kv_heads * layers[0].head_dim
        modules = [f"layers.{attend.cache}.self_attn" for attend in layers]
        names = [f"{module}.{name}_proj" for module in modules for name in "kv"]
        bias = op.Bias(tuple(Weight(f"{name}.bias", (width,)) for name in names))
        operations: list[op.Operation] = [
            op.TakeStates(hidden, Weight("fc.weight", (hidden, len(self.taps) * self.target_hidden_size))),
            decoder.norm("hidden_norm"),
            op.Linear(tuple(Weight(f"{name}.weight", (width, hidden)) for name in names)),
            *([bias] if decoder.biased else []),
            op.Save(_KEYS_AND_VALUES),
        ]
        for index, (module, attend) in enumerate(zip(modules, layers, strict=True)):
            norm = decoder.head_norm(module, attend)
            operations += [
                op.Restore(_KEYS_AND_VALUES, (range(2 * index * width, 2 * (index + 1) * width),)),
                attrs.evolve(norm, runs=norm.runs[1:]),
                op.Append(attend),
            ]
        return operations

    def _layer(self, attend: op.Attend) -> list[op.Operation]:
        decoder, index, prefix = self.decoder, attend.cache, f"layers.{attend.cache}"
        mixer = decoder.mixer(prefix, index, decoder.config.hidden_size)
        attention = [attend if isinstance(operation, op.Attend) else operation for operation in mixer]
        feed_forward = decoder.feed_forward(prefix, index)
        if self.convolutions:
            attention = self.convolutions.around(f"{prefix}.attention_conv", attention)
            feed_forward = self.convolutions.around(f"{prefix}.mlp_conv", feed_forward)
        return [
            decoder.add_norm(f"{prefix}.input_layernorm", starts_layer=True),
            *attention,
            decoder.add_norm(f"{prefix}.post_attention_layernorm"),
            *feed_forward,
        ]


def _causal_layers(decoder: Decoder) -> frozenset[int]:
    config = decoder.config
    if config.is_causal is not None:
        return frozenset(range(config.num_hidden_layers) if config.is_causal else ())
    return frozenset(layers_of_type(config, "sliding_attention", lambda n: decoder.windows[n] is not None))


def _taps(config: Any) -> tuple[int, ...]:
    taps = whole_numbers(config, "aux_hidden_state_layer_ids")
    if taps is None:
        outputs = whole_numbers(config, "target_layer_ids")
        taps = [layer + 1 for layer in (_spread_layers(config) if outputs is None else outputs)]
    if not 1 <= len(taps) <= MAX_LAYERS or taps != sorted(set(taps)) or taps[0] < 0:
        raise InvalidInputError("the drafter must take some of the target's layers, in ascending order")
    return tuple(taps)


def _spread_layers(config: Any) -> list[int]:
    """A config that lists no layers takes one for each of its own, spread evenly over the target's."""
    count, layers = config.num_hidden_layers, size(config, "num_target_layers", MAX_LAYERS)
    return [layers // 2] if count == 1 else [round(1 + n * (layers - 4) / (count - 1)) for n in range(count)]
