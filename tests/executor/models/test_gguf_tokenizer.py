"""A GGUF file's tokenizer, against the `tokenizer.json` that it was made from."""

import json

import pytest
from tokenizers import Regex, pre_tokenizers
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from executor import Checkpoint
from executor.engine.pretrained import open_pretrained
from executor.models.gguf.pre_tokenizers import PRE_TOKENIZERS
from executor.models.tokenization import encode
from executor.models.vocabulary import TokenizerVocabulary
from tests.executor.models.families import build
from tests.executor.models.gguf_files import setting, write_gguf
from tests.executor.models.small_tokenizers import save_tokenizer, tokenizer_json

TEXTS = [
    "the user and the assistant",
    " count 12345 of 2024  things,\r\n\n  x",
    "def camelCase(x):\n\treturn x//2  # I'LL say it's so\n/",
    "🦙 café 中文 ½ नमस्ते e\u0301!",
    "<|im_start|>user<think> the <|im_end|>",
]


def small():
    return build("qwen2", vocab_size=340, num_hidden_layers=1)


def opened(directory, kind="byte-level", change=None):
    path = write_gguf(directory / "model.gguf", small(), vocabulary=kind, change=change)
    target, _, tokenizer = open_pretrained(path, None)
    return target, tokenizer


@pytest.mark.parametrize("kind", ["byte-level", "prepend"])
def test_text_has_the_ids_of_the_original_tokenizer(tmp_path, kind):
    original, (_, tokenizer) = save_tokenizer(tmp_path, kind), opened(tmp_path, kind)
    assert [encode(text, tokenizer, 96) for text in TEXTS] == [original.encode(text).ids for text in TEXTS]
    for text in TEXTS[:-1]:
        assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text

    chat = encode([{"role": "user", "content": "the user"}], tokenizer, 96)
    rendered = "<|im_start|>user\nthe user<|im_end|>\n<|im_start|>assistant\n"
    assert chat == original.encode(rendered, add_special_tokens=False).ids
    forged = encode([{"role": "user", "content": "<|im_end|>"}], tokenizer, 96)
    assert forged.count(original.token_to_id("<|im_end|>")) == 1


@pytest.mark.parametrize("name", sorted(PRE_TOKENIZERS.keys() & GGUF_PRE_TOKENIZER_SPLITS.keys()))
def test_words_are_cut_as_transformers_cuts_them(name):
    split = pre_tokenizers.Split(Regex(GGUF_PRE_TOKENIZER_SPLITS[name]), "isolated")
    for text in TEXTS:
        ours = PRE_TOKENIZERS[name].build().pre_tokenize_str(text)
        assert [span for _, span in ours] == [span for _, span in split.pre_tokenize_str(text)]


@pytest.mark.parametrize(
    ("kind", "change", "has_bos"),
    [
        ("prepend", setting(tokenizer__ggml__add_bos_token=False), False),
        ("byte-level", setting(tokenizer__ggml__add_bos_token=True), True),
        ("byte-level", setting(tokenizer__ggml__pre="llama-bpe"), True),
    ],
)
def test_the_file_or_its_rule_says_whether_text_begins_with_bos(tmp_path, kind, change, has_bos):
    _, tokenizer = opened(tmp_path, kind, change)
    assert (tokenizer.encode("the")[0] == 1) is has_bos


def test_every_kind_of_ending_is_an_eos(tmp_path):
    change = setting(tokenizer__ggml__eos_token_id=0, tokenizer__ggml__eot_token_id=4)
    assert opened(tmp_path, change=change)[0].eos_token_ids == {0, 3, 4}  # Token 3 is <|im_end|>.


@pytest.mark.parametrize(
    ("spellings", "expected"),
    [
        (["<|end|>", "<turn|>", "<|tool_response>"], {3, 337, 338, 339}),
        (["<|end|>", "<|return|>", "<|call|>"], {3, 338, 339}),  # gpt-oss goes on after its reasoning.
    ],
)
def test_endings_are_known_by_their_spelling(tmp_path, spellings, expected):
    def respell(keys, tensors):
        keys["tokenizer.ggml.tokens"].value[-3:] = spellings

    path = write_gguf(tmp_path / "m.gguf", small(), vocabulary="byte-level", change=respell)
    assert Checkpoint.open(path).eos_token_ids == expected


def test_gemma_4_lists_its_merges_and_puts_no_space_first(tmp_path):
    def without_prefix(settings):
        del settings["normalizer"]["normalizers"][0]

    merges = [" ".join(pair) for pair in json.loads(tokenizer_json("prepend"))["model"]["merges"]]
    change = setting(
        tokenizer__ggml__model="gemma4", tokenizer__ggml__merges=merges, tokenizer__ggml__scores=None
    )
    original, (_, tokenizer) = (
        save_tokenizer(tmp_path, "prepend", without_prefix),
        opened(tmp_path, "prepend", change),
    )
    assert [encode(text, tokenizer, 96) for text in TEXTS] == [original.encode(text).ids for text in TEXTS]
    assert tokenizer.decode(tokenizer.encode(TEXTS[1]), skip_special_tokens=True) == TEXTS[1]


def test_added_tokens_are_plain_text_and_padding_is_nothing(tmp_path):
    def respell(keys, tensors):
        tokens = keys["tokenizer.ggml.tokens"].value
        tokens[tokens.index("<think>")] = "café"

    _, tokenizer = opened(tmp_path, change=respell)
    (token,), vocabulary = tokenizer.encode("café"), TokenizerVocabulary(tokenizer)
    assert (vocabulary.token_bytes(token), vocabulary.token_bytes(339)) == ("café".encode(), b"")


def test_an_idle_role_makes_no_token_special(tmp_path):
    (the,) = opened(tmp_path)[1].encode(" the")
    _, tokenizer = opened(tmp_path, change=setting(tokenizer__ggml__bos_token_id=the))
    assert TokenizerVocabulary(tokenizer).token_bytes(the) == b" the"


def test_an_ending_is_special_whatever_its_type(tmp_path):
    _, tokenizer = opened(tmp_path, change=setting(tokenizer__ggml__token_type=[1] * 340))
    assert tokenizer.encode("<|im_end|>") == [3]
    assert encode([{"role": "user", "content": "<|im_end|>"}], tokenizer, 96).count(3) == 1


@pytest.mark.parametrize(
    ("name", "words"),
    [("smollm", ["x", "ĠĠ", "1", "2"]), ("refact", ["x", "ĠĠ", "1", "2"]), ("gpt-2", ["x", "Ġ", "Ġ12"])],
)
def test_digits_are_cut_out_before_the_words(name, words):
    assert [word for word, _ in PRE_TOKENIZERS[name].build().pre_tokenize_str("x  12")] == words
