"""This module reads a checkpoint's quantisation from the configs of ModelOpt and compressed-tensors.

Their lists of excluded modules are not read. The tensors show which modules are quantised, while the lists
leave some out, and name others by classes that differ between versions of transformers.
"""

from collections.abc import Mapping
from typing import Any

import attrs

from executor.models.description import Precision
from executor.models.files import section
from executor.models.formats.nvfp4 import BLOCK
from phases.errors import InvalidInputError

_SUPPORTED = "only NVFP4 from ModelOpt or compressed-tensors is"
_MODELOPT_ALGORITHMS = {"NVFP4": Precision.NVFP4, "W4A16_NVFP4": Precision.NVFP4_WEIGHTS}


@attrs.frozen
class Quantization:
    """These name a quantised module's tensors. Both formats call the block scales `weight_scale`."""

    precision: Precision
    codes: str
    global_scale: str
    input_scale: str
    divides: bool  # The two global scales divide, or else they multiply.


def parse(config: Mapping[str, Any], hf_quant_config: Mapping[str, Any] | None) -> Quantization | None:
    """ModelOpt writes `hf_quant_config.json`, and its newer versions repeat it in `config.json`."""
    settings = section(config, "quantization_config")
    if hf_quant_config is not None and not settings:
        return _modelopt(section(hf_quant_config, "quantization"))
    if not settings:
        return None
    method = str(settings.get("quant_method")).lower()
    if method == "compressed-tensors":
        return _compressed_tensors(settings)
    if method == "modelopt" or "quant_algo" in settings:
        return _modelopt(settings)
    raise InvalidInputError(
        f"the quantization_config has quant_method {method!r:.40}; {_SUPPORTED} supported"
    )


def _modelopt(settings: Mapping[str, Any]) -> Quantization:
    algorithm = str(settings.get("quant_algo")).upper()
    if algorithm not in _MODELOPT_ALGORITHMS:
        raise InvalidInputError(f"quant_algo {algorithm!r:.40} is not supported; {_SUPPORTED}")
    _require(settings, "ModelOpt", group_size=(BLOCK, None), pre_quant_scale=(False, None))
    return Quantization(_MODELOPT_ALGORITHMS[algorithm], "weight", "weight_scale_2", "input_scale", False)


def _compressed_tensors(settings: Mapping[str, Any]) -> Quantization:
    if section(settings, "transform_config"):
        raise InvalidInputError("compressed-tensors with a transform_config is not supported")
    listed = section(settings, "config_groups")
    if not (groups := [section(listed, name) for name in listed]):
        raise InvalidInputError("the quantization_config has no config_groups")
    for group in groups:
        _require(
            group if group.get("format") else settings, "compressed-tensors", format=("nvfp4-pack-quantized",)
        )
        _require(
            section(group, "weights"), "weights", num_bits=(4,), group_size=(BLOCK,), symmetric=(True, None)
        )
    calibrated = all(section(group, "input_activations").get("num_bits") == 4 for group in groups)
    precision = Precision.NVFP4 if calibrated else Precision.NVFP4_WEIGHTS
    return Quantization(precision, "weight_packed", "weight_global_scale", "input_global_scale", True)


def _require(settings: Mapping[str, Any], what: str, **allowed: tuple[object, ...]) -> None:
    for name, values in allowed.items():
        if (value := settings.get(name)) not in values:
            raise InvalidInputError(f"{what} with {name}={value!r:.40} is not supported; {_SUPPORTED}")
