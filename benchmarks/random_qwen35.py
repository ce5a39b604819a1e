"""This writes random weights in the shape of Qwen3.5-2B, as a GGUF file that llama.cpp also runs.

Matrices are Q4_K, and Q6_K where a Q4_K_M file spends more bits. Their blocks are drawn and not quantised,
so writing takes seconds. The tokens are bytes and numbers, and the output means nothing. llama.cpp does not
run the form that has attention in every layer.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import gguf
import numpy as np
import typer
from gguf import GGMLQuantizationType as Type
from tokenizers import pre_tokenizers

DELTA_HEAD_DIM, TAPS = 128, 4
HEAD_DIM, TURNED = 256, 64


class Sizes(NamedTuple):
    vocab: int = 248320
    layers: int = 24
    hidden: int = 2048
    inner: int = 6144
    heads: int = 8
    kv_heads: int = 2
    delta_heads: int = 16


TINY = Sizes(vocab=1024, layers=4, hidden=256, inner=512, heads=2, kv_heads=1, delta_heads=2)


def write(path: Path, attention_only: bool = False, tiny: bool = False, mtp: bool = False) -> Path:
    sizes, interval = TINY if tiny else Sizes(), 1 if attention_only else 4
    writer, tensors = gguf.GGUFWriter(path, "qwen35"), list(_tensors(sizes, interval, mtp))
    _add_settings(writer, sizes, interval, mtp)
    _add_tokenizer(writer, sizes.vocab)
    for name, shape, kind in tensors:
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    generator = np.random.default_rng(0)
    for name, shape, kind in tensors:
        drawn = _floats(generator, name, shape) if kind is Type.F32 else _blocks(generator, shape, kind)
        writer.write_tensor_data(drawn)
    writer.close()
    return path


def _tensors(sizes: Sizes, interval: int, mtp: bool) -> Iterator[tuple[str, tuple[int, ...], Type]]:
    hidden, queries, keys = sizes.hidden, sizes.heads * HEAD_DIM, sizes.kv_heads * HEAD_DIM
    values = sizes.delta_heads * DELTA_HEAD_DIM
    attention = {
        "attn_q.weight": (2 * queries, hidden),
        "attn_k.weight": (keys, hidden),
        "attn_v.weight": (keys, hidden),
        "attn_q_norm.weight": (HEAD_DIM,),
        "attn_k_norm.weight": (HEAD_DIM,),
        "attn_output.weight": (hidden, queries),
    }
    delta_net = {
        "attn_qkv.weight": (3 * values, hidden),
        "attn_gate.weight": (values, hidden),
        "ssm_beta.weight": (sizes.delta_heads, hidden),
        "ssm_alpha.weight": (sizes.delta_heads, hidden),
        "ssm_conv1d.weight": (3 * values, TAPS),
        "ssm_a": (sizes.delta_heads,),
        "ssm_dt.bias": (sizes.delta_heads,),
        "ssm_norm.weight": (DELTA_HEAD_DIM,),
        "ssm_out.weight": (hidden, values),
    }
    others = {
        "attn_norm.weight": (hidden,),
        "post_attention_norm.weight": (hidden,),
        "ffn_gate.weight": (sizes.inner, hidden),
        "ffn_up.weight": (sizes.inner, hidden),
        "ffn_down.weight": (hidden, sizes.inner),
    }
    head = {f"nextn.{name}.weight": (hidden,) for name in ("enorm", "hnorm", "shared_head_norm")}
    blocks = [delta_net if (layer + 1) % interval else attention for layer in range(sizes.layers)]
    blocks += [{**attention, **head, "nextn.eh_proj.weight": (hidden, 2 * hidden)}] * mtp
    yield "token_embd.weight", (sizes.vocab, hidden), Type.Q6_K  # It is the output head too.
    for layer, block in enumerate(blocks):
        for name, shape in (block | others).items():
            is_wider = layer % 2 and name in ("attn_v.weight", "ffn_down.weight")
            is_float = len(shape) == 1 or shape[1] == TAPS
            yield f"blk.{layer}.{name}", shape, Type.F32 if is_float else Type.Q6_K if is_wider else Type.Q4_K
    yield "output_norm.weight", (hidden,), Type.F32


def _floats(generator: np.random.Generator, name: str, shape: tuple[int, ...]) -> Any:
    noise = generator.standard_normal(shape, np.float32)
    if name.endswith("ssm_a"):
        return -np.exp(noise - 3)
    return 1 + noise / 10 if len(shape) == 1 else noise / 2


def _blocks(generator: np.random.Generator, shape: tuple[int, ...], kind: Type) -> Any:
    """The codes are random, and the scales make a matrix keep the size of its input."""
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = generator.integers(0, 256, (math.prod(shape) // block, block_bytes), np.uint8)
    spread = shape[1] ** -0.5
    if kind is Type.Q4_K:  # Codes from 0 to 15 have a spread of 4.6. Each 6-bit scale and minimum is 15.
        scale = spread / (15 * 4.6)
        blocks[:, :4] = np.array([scale, 7.5 * scale], np.float16).view(np.uint8)
        blocks[:, 4:12], blocks[:, 12:16] = 0x0F, 0xFF
    else:  # Codes from -32 to 31 have a spread of 18.5.
        blocks[:, -18:-2] = 8
        blocks[:, -2:] = np.array([spread / (8 * 18.5)], np.float16).view(np.uint8)
    return blocks


def _add_settings(writer: gguf.GGUFWriter, sizes: Sizes, interval: int, mtp: bool) -> None:
    writer.add_name("random weights")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_block_count(sizes.layers + mtp)
    if mtp:
        writer.add_nextn_predict_layers(1)
    writer.add_context_length(262144)
    writer.add_embedding_length(sizes.hidden)
    writer.add_feed_forward_length(sizes.inner)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_head_count(sizes.heads)
    writer.add_head_count_kv(sizes.kv_heads)
    writer.add_key_length(HEAD_DIM)
    writer.add_value_length(HEAD_DIM)
    writer.add_rope_freq_base(1e7)
    writer.add_rope_dimension_count(TURNED)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_full_attention_interval(interval)
    writer.add_ssm_conv_kernel(TAPS)
    writer.add_ssm_state_size(DELTA_HEAD_DIM)
    writer.add_ssm_group_count(sizes.delta_heads)
    writer.add_ssm_time_step_rank(sizes.delta_heads)
    writer.add_ssm_inner_size(sizes.delta_heads * DELTA_HEAD_DIM)


def _add_tokenizer(writer: gguf.GGUFWriter, size: int) -> None:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    numbers = [f"Ġ{number}" for number in range(size - len(alphabet) - 1)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35")
    writer.add_token_list([*alphabet, *numbers, "<|endoftext|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * (size - 1) + [gguf.TokenType.CONTROL])
    writer.add_token_merges(["Ġ 0"])  # llama.cpp needs at least one.
    writer.add_eos_token_id(size - 1)


def main(
    path: Annotated[Path, typer.Argument(dir_okay=False, help="The file to write.")],
    attention_only: Annotated[bool, typer.Option(help="Put attention in place of each delta net.")] = False,
    tiny: Annotated[bool, typer.Option(help="Write four narrow layers, to try a benchmark out.")] = False,
    mtp: Annotated[bool, typer.Option(help="Add an MTP head.")] = False,
) -> None:
    print(f"{write(path, attention_only, tiny, mtp)}: {path.stat().st_size:,} bytes")


if __name__ == "__main__":
    typer.run(main)
