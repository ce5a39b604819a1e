"""Encoding, against the `tokenizers` library reading the same file."""

import io
import json
import random

import pytest
from transformers import AutoTokenizer

from executor import Checkpoint, Engine, Head, SamplingParams
from executor.engine.pretrained import open_pretrained
from executor.models import tokenization
from executor.models.tokenization import encode
from phases import InvalidInputError
from tests.executor.heads import HEAD_CONFIG
from tests.executor.models.small_tokenizers import CHATML, KINDS, load, save_tokenizer, save_with_tokenizer
from tests.executor.models.test_checkpoints import edit, save
from tests.executor.tiny import tiny_engine

PIECES = [*"a 1\n<|>é🎉", "  ", "12345", " the", "<|im_end|>", "<think>", "<s>", "e\u0301"]
HELLO = [{"role": "user", "content": "hello"}]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("label", ["GPT2Tokenizer", "LlamaTokenizerFast", "Qwen2Tokenizer"])
def test_raw_text_is_encoded_as_tokenizer_json_says_whatever_class_is_named(tmp_path, kind, label):
    theirs, draw = save_tokenizer(tmp_path, kind, tokenizer_class=label), random.Random(0)
    ours = load(tmp_path)
    for _ in range(100):
        text = "".join(draw.choices(PIECES, k=8))
        assert encode(text, ours, 999) == theirs.encode(text).ids, text


def test_truncation_that_a_file_kept_from_training_cuts_no_prompt(tmp_path):
    library = save_tokenizer(tmp_path)
    expected = library.encode("count 12345 things").ids
    library.enable_truncation(3)
    library.enable_padding(length=50)
    library.save(str(tmp_path / "tokenizer.json"))
    ours = load(tmp_path)
    assert ours.backend_tokenizer.encode("count 12345 things").ids == expected
    assert encode("count 12345 things", ours, 99) == expected


def test_files_that_notepad_saved_give_the_same_ids(tmp_path):
    save_tokenizer(tmp_path, chat_template=None)
    (tmp_path / "chat_template.jinja").write_text(CHATML)
    expected = encode(HELLO, load(tmp_path), 99)
    for path in tmp_path.iterdir():
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert encode(HELLO, load(tmp_path), 99) == expected


def as_older_files(directory):
    save_tokenizer(directory, tokenizer_class="GPT2Tokenizer").model.save(str(directory))
    (directory / "tokenizer.json").unlink()


def test_older_vocabulary_files_are_read_as_transformers_reads_them(tmp_path):
    as_older_files(tmp_path)
    text = "the user 12345<|im_end|>"
    assert encode(text, load(tmp_path), 99) == AutoTokenizer.from_pretrained(tmp_path).encode(text)


@pytest.mark.parametrize("has_tokenizer_json", [True, False])
def test_a_checkpoints_own_code_never_runs(tmp_path, monkeypatch, has_tokenizer_json):
    model, head, trace = save_with_tokenizer(tmp_path / "model"), tmp_path / "head", tmp_path / "ran"
    if not has_tokenizer_json:
        as_older_files(model)
    head.mkdir()
    (head / "config.json").write_text(json.dumps(HEAD_CONFIG | {"model_type": "llama"}))
    classes = {"AutoConfig": "own.Own", "AutoModelForCausalLM": "own.Own", "AutoTokenizer": ["own.Own", None]}
    for path in (model / "config.json", model / "tokenizer_config.json", head / "config.json"):
        (path.parent / "own.py").write_text(f"open({str(trace)!r}, 'w').close()")
        edit(path, auto_map=classes, tokenizer_class="Own")
    edit(model / "tokenizer_config.json", trust_remote_code=True)
    monkeypatch.setattr("sys.stdin", answers := io.StringIO("yes\n" * 9))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    Head.open(head)
    if has_tokenizer_json:
        assert open_pretrained(model, [model, head])[2].encode("<|im_end|>") == [3]
    else:
        with pytest.raises(InvalidInputError, match=r"own code \(auto_map\), which is never run"):
            open_pretrained(model, None)
    edit(model / "config.json", model_type="own")
    with pytest.raises(InvalidInputError, match="architecture 'own' is not supported"):
        open_pretrained(model, None)
    assert (trace.exists(), answers.tell()) == (False, 0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("unit", ["word ", "7", " ", "x", "🎉", "<|im_end|>"])
@pytest.mark.parametrize("as_chat", [False, True])
@pytest.mark.slow
def test_refusing_a_huge_prompt_tokenizes_only_its_beginning(tmp_path, monkeypatch, kind, unit, as_chat):
    save_tokenizer(tmp_path, kind)
    tokenizer, counts = load(tmp_path), []
    real = tokenizer.encode

    def counting(text, **options):
        counts.append(len(ids := real(text, **options)))
        return ids

    monkeypatch.setattr(tokenization, "PIECE_CHARS", 500)
    monkeypatch.setattr(type(tokenizer), "encode", staticmethod(counting))
    text = unit * (1_900_000 // len(unit))
    with pytest.raises(InvalidInputError, match="the context holds 100,"):
        encode([{"role": "user", "content": text}] if as_chat else text, tokenizer, 100)
    assert sum(counts) < 5000


def swallowing(settings):
    settings["added_tokens"][2]["lstrip"] = settings["added_tokens"][3]["rstrip"] = True


def without_bytes(settings):
    settings["model"]["byte_fallback"] = False


@pytest.mark.parametrize(
    ("kind", "change", "text"),
    [
        ("byte-level", None, "x" * 90_000),
        ("byte-level", None, "the user " * 2000),
        ("byte-level", swallowing, "a" + " " * 40_000 + "<|im_start|>b"),
        ("byte-level", swallowing, "a<|im_end|>" + " " * 40_000 + "b"),
        ("metaspace", without_bytes, "🎉" * 40_000),
    ],
    ids=["long tokens", "words", "lstrip", "rstrip", "one unknown token"],
)
def test_a_prompt_that_just_fits_is_never_refused(tmp_path, monkeypatch, kind, change, text):
    expected = save_tokenizer(tmp_path, kind, change).encode(text).ids
    monkeypatch.setattr(tokenization, "PIECE_CHARS", 61)
    assert encode(text, load(tmp_path), len(expected) + 1) == expected


@pytest.mark.parametrize("by_name", [True, False])
def test_the_tokenizers_eos_ends_a_request_when_the_configs_name_another(tmp_path, by_name):
    save_with_tokenizer(tmp_path, eos_token_id=9)
    if by_name:
        engine = Engine.from_pretrained(tmp_path, backend="reference")
    else:
        engine = tiny_engine("reference", Checkpoint.open(tmp_path), tokenizer=load(tmp_path))
    for eos in (3, 9):
        (result,) = engine.generate([[5]], SamplingParams(max_tokens=4, logit_bias={eos: 100}))
        assert (result.token_ids, result.finish_reason) == ([eos], "stop")


def test_an_eos_that_the_model_cannot_give_is_left_out(tmp_path):
    save(tmp_path, vocab_size=315, eos_token_id=9)
    save_tokenizer(tmp_path, eos_token="[END]")
    assert load(tmp_path).eos_token_id == 315
    assert Checkpoint.open(tmp_path).with_eos_of(load(tmp_path)).eos_token_ids == {9}


@pytest.mark.parametrize(
    ("name", "is_reserved"),
    [
        ("<|reserved_special_token_3|>", True),
        ("<unused12>", True),
        ("[PAD339]", True),
        ("<tool_call>", False),
    ],
)
def test_a_drafter_may_only_reserve_an_id_that_the_target_uses(tmp_path, name, is_reserved):
    def rename(settings):
        settings["added_tokens"][-1]["content"] = name

    target, drafter = (save_with_tokenizer(tmp_path / part) for part in ("target", "drafter"))
    save_tokenizer(drafter, change=rename)
    for one, other in ((target, drafter), (drafter, target)):
        if is_reserved:
            assert open_pretrained(one, other)[1][0].name == str(other)
        else:
            with pytest.raises(InvalidInputError, match=r"1 ids differ.*<think>"):
                open_pretrained(one, other)
