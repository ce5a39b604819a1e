"""Text, stop strings and the tokens of logprobs, held to `tokenizer.decode`."""

import functools

import pytest
from fastapi.testclient import TestClient
from hypothesis import given, settings
from hypothesis import strategies as st

from executor import AsyncEngine, SamplingParams
from executor.models.vocabulary import TokenizerVocabulary
from executor.serve import create_app
from phases import InvalidInputError
from phases.host.text import TextStream
from tests.executor.sampling.small_tokenizers import (
    BOS,
    KINDS,
    SPECIAL,
    VISIBLE,
    engine_for,
    small_tokenizer,
    steered,
    written,
)

every_kind = pytest.mark.parametrize("kind", KINDS)
with_bytes = pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
PARTS = [*SPECIAL, *VISIBLE, "ok", " ", "  ", " done", "\n", "é", "€", "🎉", "🎊", "語", "話", "\ufffd"]


def decoded(tokenizer, ids):
    return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def encoded(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


@st.composite
def valid_ids(draw, tokenizer):
    """Whole characters in any grouping of tokens, with special tokens anywhere, even inside a character."""
    whole = [token for token in range(len(tokenizer)) if "\ufffd" not in decoded(tokenizer, [token])]
    texts = st.lists(st.sampled_from(PARTS), max_size=3).map(lambda parts: encoded(tokenizer, "".join(parts)))
    groups = draw(st.lists(texts | st.lists(st.sampled_from(whole), max_size=2), max_size=4))
    ids = [token for group in groups for token in group]
    for _ in range(draw(st.integers(0, 2))):
        ids.insert(draw(st.integers(0, len(ids))), BOS)
    return ids


def streamed(decode, prompt, output):
    stream = TextStream.after(prompt, decode, ())
    return "".join(stream.push(token, may_stop=True)[0] for token in output) + stream.rest()


@every_kind
@settings(max_examples=100, derandomize=True, deadline=None)
@given(data=st.data())
@pytest.mark.slow
def test_text_equals_the_tokenizers_wherever_the_prompt_ends(kind, data):
    tokenizer = small_tokenizer(kind)
    ids, vocabulary = data.draw(valid_ids(tokenizer)), TokenizerVocabulary(tokenizer)
    whole = decoded(tokenizer, ids)
    assert vocabulary(ids) == whole
    for cut in range(len(ids)):
        prompt, output = ids[:cut], ids[cut:]
        text = streamed(vocabulary, prompt, output)
        # The output has every character that its bytes finish.
        size = sum(len(vocabulary.token_bytes(token)) for token in output)
        before = whole.encode()[: max(0, len(whole.encode()) - size)].decode(errors="ignore")
        assert before + text == whole
        if before == decoded(tokenizer, prompt) and "\ufffd" not in whole:
            assert streamed(functools.partial(decoded, tokenizer), prompt, output) == text


def test_every_token_of_a_real_tokenizer_has_the_bytes_that_it_decodes_to():
    from tests.executor.test_real_model import opened

    tokenizer = opened()[2]
    vocabulary, ids = TokenizerVocabulary(tokenizer), range(len(tokenizer))
    expected = tokenizer.backend_tokenizer.decode_batch([[token] for token in ids])
    assert [vocabulary.token_bytes(token).decode(errors="replace") for token in ids] == expected


def test_an_added_token_that_the_byte_level_decoder_garbles_keeps_its_spelling():
    tokenizer = small_tokenizer("byte-level", "café")
    assert TokenizerVocabulary(tokenizer)(encoded(tokenizer, "a café")) == "a café"


@with_bytes
@pytest.mark.parametrize("prompt", ["ok", "🎉", "ok</s>"])
def test_an_engine_writes_emoji_and_added_tokens(kind, prompt):
    tokenizer = small_tokenizer(kind)
    ids, output = encoded(tokenizer, prompt), encoded(tokenizer, "ok 🎉🎉 done<think>[INST]ok")
    result = written(engine_for(tokenizer), ids, steered(output))
    assert "ok 🎉🎉 done" in result.text
    assert decoded(tokenizer, ids) + result.text == decoded(tokenizer, ids + output)


@every_kind
@pytest.mark.parametrize("stop", ["</think>", "<|im_end|>", "[INST]", "</s>"])
def test_an_added_or_special_token_works_as_a_stop_string(kind, stop):
    tokenizer = small_tokenizer(kind)
    before, token = encoded(tokenizer, "ok done"), tokenizer.convert_tokens_to_ids(stop)
    result = written(
        engine_for(tokenizer), [BOS], steered([*before, token, *before], stop=stop, ignore_eos=True)
    )
    assert (result.text, result.token_ids, result.finish_reason) == ("ok done", [*before, token], "stop")


def test_a_stop_string_that_joins_a_special_token_to_text_is_refused():
    with pytest.raises(InvalidInputError, match="stop string of its own"):
        engine_for(small_tokenizer("byte-level")).submit([BOS], SamplingParams(stop="<|im_end|>\n"))


def test_a_constraint_works_when_the_tokenizer_has_more_tokens_than_the_model():
    engine = engine_for(small_tokenizer("byte-level", "[PAD]"), -1)
    assert written(engine, [BOS], SamplingParams(regex=r"\[PAD\]")).text == "[PAD]"


def test_a_row_that_the_tokenizer_lacks_has_no_text():
    tokenizer = small_tokenizer("byte-fallback")
    ids = [len(tokenizer) + 2, *encoded(tokenizer, "ok"), len(tokenizer)]
    engine = engine_for(tokenizer, 3)
    assert written(engine, [BOS], steered(ids)).text == decoded(tokenizer, ids) == "ok"
    assert max(written(engine, [BOS], steered(ids, regex=".*")).token_ids) < len(tokenizer)


@with_bytes
@pytest.mark.parametrize("more_rows", [-1, 0, 5])
def test_a_server_shows_added_tokens_in_logprobs_whatever_the_models_size(kind, more_rows):
    tokenizer = small_tokenizer(kind, "[PAD]")
    think, pad = tokenizer.convert_tokens_to_ids(["<think>", "[PAD]"])
    app = create_app(AsyncEngine(engine_for(tokenizer, more_rows)), "tiny")
    with TestClient(app, base_url="http://localhost") as client:

        def complete(**options):
            return client.post(
                "/v1/completions", json={"model": "tiny", "prompt": "ok", "max_tokens": 3} | options
            )

        (choice,) = complete(logit_bias={think: 100}, logprobs=0).json()["choices"]
        assert choice["text"] == "<think>" * 3
        assert (choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]) == (
            ["<think>"] * 3,
            [0, 7, 14],
        )
        prediction = {"type": "content", "content": "<think>[PAD]</s>"}
        for options in ({"prompt": "[PAD]"}, {"logit_bias": {pad: 1}}, {"prediction": prediction}):
            assert complete(**options).status_code == (400 if more_rows < 0 else 200)


def test_the_choices_of_a_server_are_unseeded_only_for_a_seed_of_minus_1():
    app = create_app(AsyncEngine(engine_for(small_tokenizer("byte-level"))), "tiny")
    with TestClient(app, base_url="http://localhost") as client:
        for seed, different in ((-1, 6), (-2, 3)):
            body = {"model": "tiny", "prompt": "ok", "n": 3, "seed": seed, "ignore_eos": True}
            replies = [client.post("/v1/completions", json=body).json() for _ in range(2)]
            assert len({choice["text"] for reply in replies for choice in reply["choices"]}) == different
