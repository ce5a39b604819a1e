"""A family is data, with one function that builds its decoder."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import attrs

from executor.models.decoder import Decoder
from phases.errors import InvalidInputError


@attrs.frozen
class GgufHeader:
    settings: Mapping[str, Any]  # These keys of `config.json` follow from the layout's tables alone.
    keys: Mapping[str, Any]  # This is the file's metadata, less the architecture's name.
    tensors: Collection[str]

    @property
    def layers(self) -> int:
        return int(self.settings["num_hidden_layers"])

    def for_each_layer(self, key: str) -> list[int]:
        """A key holds one number for all layers or a list, which may go on to layers that only draft."""
        values = self.keys.get(key)
        listed: list[Any] = values[: self.layers] if isinstance(values, list) else [values] * self.layers
        if len(listed) < self.layers or not all(isinstance(value, int) for value in listed):
            raise InvalidInputError(f"{key} must have a whole number for each layer, not {values!r:.60}")
        return listed

    def layer_types(self, key: str, kind: str) -> list[str]:
        """The layers that the key marks have this type, and the others have full attention."""
        return [kind if marked else "full_attention" for marked in self.for_each_layer(key)]


@attrs.frozen(kw_only=True)
class GgufLayout:
    """This says how llama.cpp's converter writes a family."""

    architecture: str
    keys: Mapping[str, str]  # Each setting of `config.json` has this key, after the architecture's name.
    optional_keys: Mapping[str, str] = attrs.field(factory=dict)
    # Each module, or else tensor, has this name. A layer's follow `blk.N`, and experts have no numbers.
    tensors: Mapping[str, str]
    interleaves_rope: bool = False  # Rows that turn together are neighbours in each query and key head.
    # This gives the settings that llama.cpp takes for granted, or spells in a way of its own.
    implied: Callable[[GgufHeader], Mapping[str, Any]] = lambda header: {}


@attrs.frozen(kw_only=True)
class Family:
    decoder: Callable[[Any], Decoder]
    defaults: Mapping[str, Any]  # These are transformers' values for the keys that a config leaves out.
    gguf: GgufLayout | None = None
    # Transformers renames some tensors as it loads them. This maps the ends of its names back to the files'.
    saved_names: Mapping[str, str] = attrs.field(factory=dict)
