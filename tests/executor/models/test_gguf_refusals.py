"""A bad GGUF file is refused by name when it is opened."""

import random
import struct

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from executor import Checkpoint
from executor.engine.pretrained import open_pretrained
from phases import InvalidInputError
from tests.executor.models.families import build
from tests.executor.models.gguf_files import setting, write_gguf

SMALL = {
    "vocab_size": 340,
    "hidden_size": 32,
    "head_dim": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
}


@pytest.fixture
def write(tmp_path):
    def write(change=None, vocabulary="byte-level", **options):
        model = build("llama-biased", **SMALL)
        return write_gguf(
            tmp_path / "m.gguf", model, Type.Q8_0, vocabulary=vocabulary, change=change, **options
        )

    return write


def tensor(name, *shape, dtype=np.float32):
    return lambda keys, tensors: tensors.update({name: (np.zeros(shape, dtype), None)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (setting(general__architecture="mamba"), "architecture 'mamba', which is not supported; .*qwen3moe"),
        (setting(general__type="adapter"), "no whole model"),
        (setting(llama__block_count=None), "llama.block_count is missing"),
        (setting(llama__block_count=2), r"lacks 16 tensor\(s\), such as blk.1.attn_norm"),
        (setting(llama__block_count=10**9), "num_hidden_layers"),
        (setting(llama__attention__key_length=2**30), "head_dim"),
        (setting(llama__attention__head_count=[2, 2]), "llama.attention.head_count must be a whole number"),
        (setting(llama__feed_forward_length=64), r"blk.0.ffn_gate.weight .* needs \(64, 32\)"),
        (setting(llama__expert_count=8), "llama.expert_count=8 is not supported"),
        (setting(llama__rope__dimension_count=18), "rope.dimension_count .* from 1 to 16"),
        (setting(llama__nextn_predict_layers=1), "nextn_predict_layers .* from 0 to 0"),
        (tensor("blk.1.attn_norm.weight", 32), "such as blk.1.attn_norm.weight, which its config has no use"),
        (setting(llama__attention__causal=False), "causal=False is not supported"),
        (setting(llama__rope__scaling__type="longrope"), "'longrope' is not supported"),
        (setting(llama__rope__freq_base=float("nan")), "rope_theta"),
        (setting(split__count=2), "makes it part 1 of 1"),
        (setting(tokenizer__ggml__model="bert"), "the tokenizer 'bert'"),
        (setting(tokenizer__ggml__pre="bloom"), "the pre-tokenizer 'bloom'"),
        (setting(tokenizer__ggml__pre=None), "the pre-tokenizer None"),
        (setting(tokenizer__ggml__eos_token_id=340), "eos_token_id .* from 0 to 339"),
        (setting(tokenizer__ggml__tokens=["a", "b"]), "has 2 tokens, but embeds 340"),
        (setting(tokenizer__ggml__tokens=["a"] * 340), "lists a token twice"),
        (setting(tokenizer__ggml__token_type=[1]), "token_type .* an entry for each token"),
        (setting(tokenizer__ggml__merges=["no such"]), "did not load"),
        (setting(tokenizer__chat_template=3), "chat_template .* must be text"),
        (
            tensor("blk.0.attn_q_norm.weight", 16),
            "such as blk.0.attn_q_norm.weight, which its config has no use",
        ),
        (tensor("rope_freqs.weight", 8), "rope_freqs.weight must hold 8 floats above 0"),
        (tensor("output_norm.weight", 32, dtype=np.int32), "output_norm.weight has the ggml type I32"),
        (lambda keys, tensors: tensors.pop("token_embd.weight"), "token_embd.weight is missing"),
    ],
)
@pytest.mark.slow
def test_metadata_that_does_not_fit_is_named(write, change, message):
    with pytest.raises(InvalidInputError, match=message):
        open_pretrained(write(change), None)


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("lfm2", setting(lfm2__attention__head_count_kv=[0, 1]), "head_count_kv must have .* for each layer"),
        ("qwen3_5", setting(qwen35__ssm__inner_size=None), "ssm.inner_size must be a whole number"),
        ("gemma4-small", setting(gemma4__attention__key_length_swa="wide"), "head_dim"),
    ],
)
def test_a_familys_own_key_that_does_not_fit_is_named(tmp_path, family, change, message):
    with pytest.raises(InvalidInputError, match=message):
        Checkpoint.open(write_gguf(tmp_path / "m.gguf", build(family), change=change))


EMBEDDING, TOKENS = b"token_embd.weight", b"tokenizer.ggml.tokens"


@pytest.mark.parametrize(
    ("after", "skip", "value", "message"),
    [
        (b"", 0, b"vers", "not a GGUF file: it begins with b'vers'"),
        (b"GGUF", 0, struct.pack("<I", 9), "version 9"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), "tensors, and the limit is"),
        (b"GGUF", 12, struct.pack("<Q", 2**60), "keys, and the limit is"),
        (TOKENS, 8, struct.pack("<Q", 2**60), "truncated|damaged"),
        (TOKENS, 16, struct.pack("<Q", 2**63), "truncated|damaged"),
        (b"token_type", 8, struct.pack("<Q", 2**40), "truncated, within its header"),
        (EMBEDDING, 4, struct.pack("<Q", 33), "token_embd.weight is not made of whole"),
        (EMBEDDING, 12, struct.pack("<Q", 2**63), "truncated: token_embd.weight ends at byte"),
        (EMBEDDING, 12, struct.pack("<Q", 0), r"token_embd.weight has the sizes \[32, 0\]"),
        (
            EMBEDDING,
            20,
            struct.pack("<I", 99),
            "token_embd.weight has the ggml type 99, which is not supported",
        ),
        (EMBEDDING, 24, struct.pack("<Q", 64), "token_embd.weight overlaps"),
    ],
)
def test_a_damaged_header_is_named(write, after, skip, value, message):
    data = bytearray((path := write()).read_bytes())
    start = data.index(after) + len(after) + skip
    data[start : start + len(value)] = value
    path.write_bytes(data)
    with pytest.raises(InvalidInputError, match=message):
        Checkpoint.open(path)


def test_a_file_that_is_cut_anywhere_is_refused(write):
    data = (path := write()).read_bytes()
    for size in (*range(4, 60), *range(60, len(data) - 32, 499), len(data) - 32):
        path.write_bytes(data[:size])
        with pytest.raises(InvalidInputError, match=r"m\.gguf is truncated"):
            Checkpoint.open(path)


@pytest.mark.slow
def test_a_changed_byte_of_the_header_raises_nothing_else(write):
    data, rng, refused = (path := write()).read_bytes(), random.Random(0), 0
    places = [
        *range(data.index(TOKENS) + 60),
        *range(data.index(b"unknown_token_id"), data.index(b"output_norm")),
    ]
    for place in rng.sample(places, 150):
        path.write_bytes(data[:place] + bytes([rng.choice([0, 1, 8, 9, 255])]) + data[place + 1 :])
        try:
            open_pretrained(path, None)
        except InvalidInputError:
            refused += 1
    assert refused > 75


def test_a_big_endian_file_is_named(write):
    with pytest.raises(InvalidInputError, match="big-endian"):
        Checkpoint.open(write(endianess=gguf.GGUFEndian.BIG))


def test_a_file_that_changes_before_it_loads_is_refused(write):
    checkpoint = Checkpoint.open(write())
    write(vocabulary=None)
    with pytest.raises(InvalidInputError, match="has changed since it was opened"):
        checkpoint.open_weights().read(checkpoint.description.weights[0])
