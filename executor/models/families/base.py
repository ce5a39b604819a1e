"""A family is data, with one function that builds its decoder."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from executor.models.decoder import Decoder


@attrs.frozen(kw_only=True)
class GgufLayout:
    """This says how llama.cpp's converter writes a family."""

    architecture: str
    keys: Mapping[str, str]  # Each setting of `config.json` has this key, after the architecture's name.
    # Each module of a layer has this name, after `blk.N`. An expert's is given without its number.
    tensors: Mapping[str, str]
    interleaves_rope: bool = False  # Rows that turn together are neighbours in each query and key head.
    # From the settings that a file holds, this gives those that llama.cpp takes for granted.
    implied: Callable[[Mapping[str, Any]], Mapping[str, Any]] = lambda settings: {}


@attrs.frozen(kw_only=True)
class Family:
    decoder: Callable[[Any], Decoder]
    defaults: Mapping[str, Any]  # These are transformers' values for the keys that a config leaves out.
    gguf: GgufLayout | None = None
