"""Checkpoints with an MTP head, and transformers' `MtpModel` as their oracle.

A model is saved with one layer too many, in any format, and that layer is then renamed to be the head's.
"""

import functools
import json

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from tests.executor.models.families import build
from tests.executor.models.gguf_files import setting, write_gguf
from tests.executor.models.nvfp4_checkpoints import load, store

LAYERS = ["linear_attention", "full_attention"]
WITHOUT_HEAD = {"num_hidden_layers": 2, "layer_types": LAYERS}
WITH_HEAD = {"num_hidden_layers": 3, "layer_types": [*LAYERS, "full_attention"], "mlp_only_layers": []}
FOR_ORACLE = {"num_mtp_layers": 1, "mtp_layer_types": ["full_attention"]}
# Each tensor of a head has these names in transformers' module and in the `gguf` package.
NAMES = {
    "fc": ("eh_proj", gguf.MODEL_TENSOR.NEXTN_EH_PROJ),
    "pre_fc_norm_embedding": ("enorm", gguf.MODEL_TENSOR.NEXTN_ENORM),
    "pre_fc_norm_hidden": ("hnorm", gguf.MODEL_TENSOR.NEXTN_HNORM),
    "norm": ("post_norm", gguf.MODEL_TENSOR.NEXTN_SHARED_HEAD_NORM),
}


def own_tensors(hidden):
    generator = torch.Generator().manual_seed(4)
    norms = {name: torch.randn(hidden, generator=generator) / 3 for name in NAMES}
    fc = torch.randn(hidden, 2 * hidden, generator=generator) * (2 * hidden) ** -0.5
    return {name: tensor.bfloat16().float() for name, tensor in (norms | {"fc": fc}).items()}


def make_last_layer_a_head(directory):
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | WITHOUT_HEAD | {"mtp_num_hidden_layers": 1}))
    tensors = {name.replace("model.layers.2.", "mtp.layers.0."): t for name, t in load(directory).items()}
    store(directory, tensors | {f"mtp.{n}.weight": t for n, t in own_tensors(config["hidden_size"]).items()})
    return directory


def save_with_head(directory, family, **changes):
    build(family, **WITH_HEAD | changes).save_pretrained(directory)
    return make_last_layer_a_head(directory)


def read_by_transformers(directory):
    target = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32, attn_implementation="eager")
    target.config.update(FOR_ORACLE)
    return target, MtpModel.from_pretrained(target).eval()


def write_gguf_with_head(path, family, kind, change=None):
    """Return the target and the head that the file holds."""
    target = build(family, **WITH_HEAD)
    own = own_tensors(target.config.hidden_size)

    def add_head(keys, tensors):
        setting(**{f"{keys['general.architecture'].value}__nextn_predict_layers": 1})(keys, tensors)
        for name, (_, listed) in NAMES.items():
            # The converter adds 1 to each norm.
            own_kind, offset = (kind, 0) if name == "fc" else (Type.F32, 1)
            stored = gguf.quants.quantize((own[name] + offset).numpy(), own_kind)
            tensors[f"{gguf.TENSOR_NAMES[listed].format(bid=2)}.weight"] = stored, own_kind
            own[name] = torch.from_numpy(gguf.quants.dequantize(stored, own_kind)) - offset
        if change:
            change(keys, tensors)

    write_gguf(path, target, kind, change=add_head)
    target.config.update(FOR_ORACLE | WITHOUT_HEAD)
    layer = target.model.layers.pop(2)
    weights = {f"{NAMES[name][0]}.weight": tensor for name, tensor in own.items()}
    head = MtpModel(target, 1).eval()
    head.layers[0].load_state_dict(weights | layer.state_dict(prefix="mtp_block."))
    return target, head


def step(head, states, ids):
    """Both have a row for each position after the first."""
    return head.forward_layer(0, states, 1 + torch.arange(ids.shape[1])[None], None, input_ids=ids)


def oracle_of(target, head):
    @functools.cache
    def states_after(text, drafted):
        """Return the state that goes with each token, and the head's own after the last."""
        if drafted:
            states = states_after(text, drafted[:-1])
        else:
            states = target.model(torch.tensor([text[:-1]]), use_cache=False).last_hidden_state
        return torch.cat([states, step(head, states, torch.tensor([text[1:] + drafted]))[:, -1:]], 1)

    return lambda text, drafted: head.shared_head(states_after(text, drafted)[0, -1])
