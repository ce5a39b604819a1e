"""An engine's plain iterator, its progress bar and its checkpoint's sampling defaults."""

import json
import sys

import pytest

from executor import Checkpoint, SamplingParams
from executor.engine import progress
from phases import InvalidInputError
from tests.executor.models.test_checkpoints import save
from tests.executor.tiny import PROMPTS, drain, tiny_engine, tokens

PARAMS = SamplingParams(max_tokens=12)


@pytest.fixture(scope="module")
def engine():
    with tiny_engine() as engine:
        yield engine


def test_streams_that_are_read_in_turns_give_what_generate_gives(engine):
    submitted = engine.submit(PROMPTS[2], PARAMS)
    pairs = list(zip(*(engine.stream(prompt, PARAMS) for prompt in PROMPTS[:2]), strict=True))
    streamed = [[token for event in own for token in event.token_ids] for own in zip(*pairs, strict=True)]
    assert {event.request_id for event in drain(engine)} == {submitted}
    assert streamed == tokens(engine.generate(PROMPTS[:2], PARAMS))


def test_a_stream_refuses_at_once_and_leaves_nothing_behind(engine):
    with pytest.raises(InvalidInputError, match="empty"):
        engine.stream([])
    engine.stream(PROMPTS[0])
    assert not engine.busy
    for _ in engine.stream(PROMPTS[0], PARAMS):
        assert engine.pool.held
        break
    assert (engine.busy, engine.pool.held) == (False, 0)


@pytest.mark.parametrize(
    ("asked", "is_terminal", "quiet_seconds", "shown"),
    [
        (True, False, 9e9, True),
        (False, True, 0, False),
        (None, True, 0, True),
        (None, False, 0, False),
        (None, True, 9e9, False),
    ],
)
def test_a_bar_shows_if_asked_for_or_for_a_long_batch_in_a_terminal(
    engine, capsys, monkeypatch, asked, is_terminal, quiet_seconds, shown
):
    monkeypatch.setattr(progress, "QUIET_SECONDS", quiet_seconds)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    engine.generate(PROMPTS, PARAMS, progress=asked)
    out, error = capsys.readouterr()
    assert (out, "3/3" in error, "36 tokens" in error, bool(error)) == ("", shown, shown, shown)


def test_sampling_defaults_are_the_valid_ones_of_the_generation_config(tmp_path, caplog):
    save(tmp_path)
    settings = {
        "temperature": 0.6,
        "top_k": 20,
        "top_p": 7,
        "min_p": None,
        "max_new_tokens": 9,
        "num_beams": 4,
    }
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    assert Checkpoint.open(tmp_path).sampling_defaults == {"temperature": 0.6, "top_k": 20, "max_tokens": 9}
    assert "top_p must be" in caplog.text
