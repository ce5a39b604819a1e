"""An MTP head lies in its target's own checkpoint. It is one more layer, after the target's last norm."""

from collections.abc import Mapping
from typing import Any

import attrs

from executor.models import operations as op
from executor.models.decoder import Decoder
from executor.models.description import Description
from executor.models.families.qwen3_5 import GatedDecoder
from executor.models.weights import Weight
from phases.errors import InvalidInputError

PREFIX = "mtp."


def listed_layers(settings: Mapping[str, Any]) -> Any:
    """Return None if the config does not say, as Qwen3-Next's does not. Then only the tensors tell."""
    return settings.get("mtp_num_hidden_layers", settings.get("num_nextn_predict_layers"))


def describe(name: str, decoder: Decoder, target: Description) -> Description:
    """The embedding and the output head are the target's, and so is the format of the weights."""
    layers = listed_layers(vars(decoder.config))
    if not isinstance(decoder, GatedDecoder):
        raise InvalidInputError(f"{name} has no MTP head")
    if layers == 0:
        raise InvalidInputError(f"{name} was saved without its MTP head")
    if layers not in (None, 1):
        raise InvalidInputError(f"the MTP head of {name} has {layers!r:.40} layers; one is supported")

    hidden, layer = target.hidden_size, f"{PREFIX}layers.0"
    embedding_norm = decoder.norm(f"{PREFIX}pre_fc_norm_embedding")
    operations = [
        op.TakeStates(hidden),
        decoder.norm(f"{PREFIX}pre_fc_norm_hidden"),
        op.JoinEmbedding(target.embedding, embedding_norm.weight, embedding_norm.eps),
        op.Linear((Weight(f"{PREFIX}fc.weight", (hidden, 2 * hidden)),)),
        decoder.add_norm(f"{layer}.input_layernorm", starts_layer=True),
        *attrs.evolve(decoder, recurrent=set()).layer(layer, 0),
        decoder.add_norm(f"{PREFIX}norm"),
        op.Tap(),  # The next step takes the state after its norm, as the first takes the target's.
    ]
    return attrs.evolve(
        target,
        operations=decoder.around(operations, target.output_head).operations,
        borrowed={weight: weight for weight in (target.embedding, target.output_head)},
    )
