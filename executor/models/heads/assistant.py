"""Gemma 4's assistant is a few narrow Gemma layers that have only queries, and read the target's KV."""

from collections.abc import Collection, Mapping
from typing import Any, Self

import attrs
import torch
from torch import Tensor

from executor.models import operations as op
from executor.models.description import Description
from executor.models.families import decoder_of
from executor.models.families.gemma4 import Gemma4Decoder
from executor.models.files import section
from executor.models.heads.base import EMBEDDING, OUTPUT_HEAD, HeadConfig, check_sizes
from executor.models.weights import Weight
from phases.errors import InvalidInputError
from phases.host.validation import whole_number

TOKEN_ORDER = "masked_embedding.token_ordering"  # It lists the tokens of each cluster in turn.

# Each `model_type` has this family of layers, and by default a target of this width.
_TYPES = {"gemma4_assistant": ("gemma4", 1536), "gemma4_unified_assistant": ("gemma4_unified", 3840)}
_OWN_TABLE = "model.embed_tokens.weight"  # This only serves as the output head.
_HIDDEN = 1  # This buffer holds the hidden state for the output head.


@attrs.frozen
class AssistantConfig(HeadConfig):
    decoder: Gemma4Decoder
    draft_vocab_size: int
    target_hidden_size: int
    output_head: str
    clusters: int  # The vocabulary falls into this many, or it is 0. Their scores follow each state.
    top_clusters: int  # Only the tokens of so many clusters are proposed.

    unused_tensors = (_OWN_TABLE, OUTPUT_HEAD)
    usually_borrowed = (EMBEDDING,)

    @staticmethod
    def recognises(settings: Mapping[str, Any]) -> bool:
        return str(settings.get("model_type")) in _TYPES

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> Self:
        family, usual_width = _TYPES[settings["model_type"]]
        text = section(settings, "text_config")
        for name in ("hidden_size_per_layer_input", "enable_moe_block", "use_double_wide_mlp"):
            if text.get(name):
                raise InvalidInputError(f"an assistant with {name} is not supported")
        # Each layer is described as if it wrote its KV, since that gives the sizes of the cache to read.
        alone = {"model_type": family, "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
        decoder = decoder_of({**text, **alone})
        assert isinstance(decoder, Gemma4Decoder)
        readers = [attrs.evolve(attend, writes=False) for attend in decoder.attends]

        def size(name: str, default: int, high: int | None = None) -> int:
            return whole_number(name, settings.get(name, default), 1, high)

        vocab_size, clusters, top_clusters = decoder.config.vocab_size, 0, 0
        if settings.get("use_ordered_embeddings"):
            clusters = size("num_centroids", 2048)
            top_clusters = size("centroid_intermediate_top_k", 32, clusters)
            if vocab_size % clusters:
                raise InvalidInputError("num_centroids must divide vocab_size")
        return cls(
            decoder=attrs.evolve(decoder, attends=readers, logit_cap=None),
            draft_vocab_size=vocab_size,
            target_hidden_size=size("backbone_hidden_size", usual_width),
            output_head=_OWN_TABLE if settings.get("tie_word_embeddings", True) else OUTPUT_HEAD,
            clusters=clusters,
            top_clusters=top_clusters,
        )

    def tap(self, target: Description) -> Description:
        check_sizes(target, self.target_hidden_size, self.draft_vocab_size)
        for attend in self.decoder.attends:
            _cache_for(attend, target)
        return target.tapped_at_the_end()

    def fitted_to(self, target: Description, tensors: Collection[str]) -> Self:
        attends = [attrs.evolve(own, cache=_cache_for(own, target)) for own in self.decoder.attends]
        return attrs.evolve(self, decoder=attrs.evolve(self.decoder, attends=attends))

    def describe(self) -> Description:
        decoder, outer, vocab_size = self.decoder, self.target_hidden_size, self.draft_vocab_size
        hidden = decoder.config.hidden_size
        operations: list[op.Operation] = [
            op.TakeStates(outer),
            op.JoinEmbedding(Weight(EMBEDDING, (vocab_size, outer)), scale=outer**0.5),
            op.Linear((Weight("pre_projection.weight", (hidden, 2 * outer)),)),
            op.Save(op.RESIDUAL),
        ]
        for index in range(decoder.config.num_hidden_layers):
            prefix = f"model.layers.{index}"
            norm = decoder.add_norm if index else decoder.norm
            operations += [norm(f"{prefix}.input_layernorm"), *decoder.layer(prefix, index)]
        outputs = {"post_projection": outer, "masked_embedding.centroids": self.clusters}
        operations += [
            decoder.add_norm("model.norm"),
            op.Save(_HIDDEN),
            op.Linear(tuple(Weight(f"{name}.weight", (n, hidden)) for name, n in outputs.items() if n)),
            op.Tap(width=outer + self.clusters),
            op.Restore(_HIDDEN),
            op.KeepLogitRows(),
            op.Linear((Weight(self.output_head, (vocab_size, hidden)),)),
        ]
        return Description(tuple(operations), vocab_size, decoder.config.max_position_embeddings)

    def index_tensors(self) -> dict[str, Tensor]:
        return {TOKEN_ORDER: torch.arange(self.draft_vocab_size)} if self.clusters else {}


def _cache_for(reader: op.Attend, target: Description) -> int:
    """A layer reads the target's last cache that has a window, or its last without one."""

    def sizes(attend: op.Attend) -> str:
        return f"{attend.kv_heads} KV head(s) of {attend.head_dim} with window {attend.settings.window}"

    alike = [c for c in target.caches if (c.settings.window is None) == (reader.settings.window is None)]
    if not alike or sizes(alike[-1]) != sizes(reader):
        theirs = sizes(alike[-1]) if alike else "no such layer"
        raise InvalidInputError(f"the assistant reads {sizes(reader)}, and the target has {theirs}")
    return alike[-1].cache
