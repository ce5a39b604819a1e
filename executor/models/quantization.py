"""This module reads from a checkpoint's configs which schemes its quantised modules may be stored in.

The lists of excluded modules, and of each group's targets, are not read. The tensors show how each module is
stored, while the lists leave some out, and name others by classes that change with transformers' version.
"""

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from executor.models.description import Description, Precision
from executor.models.files import section
from executor.models.formats.awq import AwqScheme
from executor.models.formats.compressed_integers import PackedScheme, SignedScheme
from executor.models.formats.fp8 import Fp8Scheme
from executor.models.formats.mxfp4 import BLOCK as MX_BLOCK
from executor.models.formats.mxfp4 import Mxfp4Scheme
from executor.models.formats.nvfp4 import BLOCK, Nvfp4Scheme
from executor.models.formats.scheme import Scaling, Scheme
from phases.errors import InvalidInputError
from phases.host.validation import whole_number

Settings = Mapping[str, Any]

_MAX_BLOCK = 1 << 20
_MAX_SCHEMES = 64  # Every module is held against each.
_NVFP4_FORMAT = "nvfp4-pack-quantized"
_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", _NVFP4_FORMAT)


@attrs.frozen
class Quantization:
    schemes: tuple[Scheme, ...]

    def describe(self, description: Description) -> Description:
        """The narrowest scheme stands for the model, so that estimates of its memory err low."""
        size = description.hidden_size
        scheme = min(self.schemes, key=lambda scheme: scheme.stored_bits(size))
        bits = scheme.stored_bits(size)
        return attrs.evolve(
            description, precision=_precision(scheme), stored_bits=bits, scaling=scheme.scaling
        )


def parse(config: Settings, hf_quant_config: Settings | None) -> Quantization | None:
    """ModelOpt writes `hf_quant_config.json`, and its newer versions repeat it in `config.json`."""
    settings = section(config, "quantization_config")
    if hf_quant_config is not None and not settings:
        return Quantization(_modelopt(section(hf_quant_config, "quantization")))
    if not settings:
        return None
    if "quant_algo" in settings and _word(settings, "quant_method") not in tuple(_METHODS):
        return Quantization(_modelopt(settings))
    _require(settings, "a quantization_config", quant_method=tuple(_METHODS))
    return Quantization(_METHODS[_word(settings, "quant_method")](settings))


def _precision(scheme: Scheme) -> Precision:
    if isinstance(scheme, Nvfp4Scheme):
        return Precision.NVFP4 if scheme.scaling.rounds_inputs else Precision.NVFP4_WEIGHTS
    if isinstance(scheme, Mxfp4Scheme):
        return Precision.MXFP4
    if isinstance(scheme, Fp8Scheme):
        return Precision.FP8
    return Precision.INT4 if scheme.bits == 4 else Precision.INT8


def _modelopt(settings: Settings) -> tuple[Scheme, ...]:
    algorithms = "nvfp4", "w4a16_nvfp4"
    _require(
        settings, "ModelOpt", quant_algo=algorithms, group_size=(BLOCK, None), pre_quant_scale=(False, None)
    )
    scaling = Scaling(1, BLOCK, rounds_inputs=_word(settings, "quant_algo") == "nvfp4")
    return (Nvfp4Scheme(scaling, 4, "weight", "weight_scale_2", "input_scale", divides=False),)


def _fp8(settings: Settings) -> tuple[Scheme, ...]:
    _require(settings, "FP8", fmt=("e4m3", None), activation_scheme=("dynamic", "static", None))
    if settings.get("weight_block_size") is not None:
        scaling = Scaling(*_block(settings, "weight_block_size"), rounds_inputs=True)
        return (Fp8Scheme(scaling, 8, "weight", "weight_scale_inv"),)
    scaling = Scaling(None, None, rounds_inputs=True)
    return tuple(Fp8Scheme(scaling, 8, "weight", name) for name in ("weight_scale", "weight_scale_inv"))


def _awq(settings: Settings) -> tuple[Scheme, ...]:
    gemm, flag = ("gemm", None), (True, False, None)
    _require(settings, "AWQ", bits=(4, None), version=gemm, format=gemm, zero_point=flag)
    group = _group(settings.get("group_size", 128))
    # Without `zero_point`, some writers store the zero points all the same.
    symmetries = (False, True) if settings.get("zero_point") is False else (False,)
    return tuple(AwqScheme(Scaling(1, group, symmetric), 4, "qweight") for symmetric in symmetries)


def _compressed_tensors(settings: Settings) -> tuple[Scheme, ...]:
    if section(settings, "transform_config"):
        raise InvalidInputError("compressed-tensors with a transform_config is not supported")
    _require(section(settings, "sparsity_config"), "a sparsity_config", format=("dense", None))
    listed = section(settings, "config_groups")
    if not (groups := [{"format": settings.get("format")} | _given(section(listed, n)) for n in listed]):
        raise InvalidInputError("the quantization_config has no config_groups")
    # The FP4 kernels need input scales for every expert.
    calibrated = all(_input_bits(group) == 4 for group in groups if _word(group, "format") == _NVFP4_FORMAT)
    schemes = tuple(dict.fromkeys(_config_group(group, calibrated) for group in groups))
    if len(schemes) > _MAX_SCHEMES:
        raise InvalidInputError(
            f"config_groups has {len(schemes)} different schemes; the limit is {_MAX_SCHEMES}"
        )
    return schemes


def _config_group(group: Settings, calibrated: bool) -> Scheme:
    _require(group, "compressed-tensors", format=_FORMATS)
    form, weights = _word(group, "format"), section(group, "weights")
    what = f"the format {form}"
    if not weights:
        raise InvalidInputError(f"a config group in {what} has no settings for its weights")
    # The other orders put the inputs of a group apart, as `weight_g_idx` lists them.
    _require(weights, what, actorder=("weight", "static", False, None), symmetric=(True, False, None))
    if form == _NVFP4_FORMAT:
        _require(weights, what, num_bits=(4,), group_size=(BLOCK,), symmetric=(True, None))
        names = "weight_packed", "weight_global_scale", "input_global_scale"
        return Nvfp4Scheme(Scaling(1, BLOCK, rounds_inputs=calibrated), 4, *names, divides=True)
    scaling = Scaling(
        *_strategy(weights, what), weights.get("symmetric") is not False, _input_bits(group) == 8
    )
    if form == "float-quantized" or (form == "naive-quantized" and _word(weights, "type") == "float"):
        _require(weights, what, type=("float",), num_bits=(8,), symmetric=(True, None))
        return Fp8Scheme(scaling, 8, "weight", "weight_scale")
    _require(weights, what, type=("int", None), num_bits=(4, 8))
    if form == "pack-quantized":
        return PackedScheme(scaling, int(weights["num_bits"]), "weight_packed")
    return SignedScheme(scaling, int(weights["num_bits"]), "weight")


def _strategy(weights: Settings, what: str) -> tuple[int | None, int | None]:
    """Give the outputs and inputs that share a scale. A strategy that is left out follows from the group."""
    _require(weights, what, strategy=("tensor", "channel", "group", "block", None))
    size = weights.get("group_size")
    match _word(weights, "strategy") or ("tensor" if size is None else "group"):
        case "tensor":
            return None, None
        case "channel":
            return 1, None
        case "group":
            return 1, _group(size)
    return _block(weights, "block_structure")


def _group(size: Any) -> int | None:
    return None if size == -1 else whole_number("group_size", size, 1, _MAX_BLOCK)


def _block(settings: Settings, name: str) -> tuple[int, int]:
    if not isinstance(sizes := settings.get(name), list) or len(sizes) != 2:
        raise InvalidInputError(f"{name} must be a list of two sizes, not {sizes!r:.40}")
    return whole_number(name, sizes[0], 1, _MAX_BLOCK), whole_number(name, sizes[1], 1, _MAX_BLOCK)


def _input_bits(group: Settings) -> Any:
    return section(group, "input_activations").get("num_bits")


def _given(settings: Settings) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _word(settings: Settings, name: str) -> Any:
    """Writers differ in their letter case."""
    value = settings.get(name)
    return value.lower() if isinstance(value, str) else value


def _require(settings: Settings, what: str, **allowed: tuple[object, ...]) -> None:
    for name, values in allowed.items():
        if _word(settings, name) not in values:
            choices = " or ".join(repr(value) for value in values if value is not None)
            raise InvalidInputError(
                f"{what} with {name}={settings.get(name)!r:.40} is not supported; it must be {choices}"
            )


_METHODS: Mapping[str, Callable[[Settings], tuple[Scheme, ...]]] = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "awq": _awq,
    "modelopt": _modelopt,
    "mxfp4": lambda settings: (Mxfp4Scheme(Scaling(1, MX_BLOCK), 4, "blocks"),),
}
