"""The example's loop, on a tiny model."""

import pytest
from transformers import AutoModelForCausalLM

from examples import reinforce
from executor import Engine
from tests.executor.models.small_tokenizers import load, save_with_tokenizer
from tests.executor.training.changing import fresh_output, output


@pytest.mark.slow
def test_the_reward_rises_and_every_update_equals_a_fresh_engine(tmp_path, monkeypatch):
    save_with_tokenizer(tmp_path)
    model, update, matches = AutoModelForCausalLM.from_pretrained(tmp_path).float(), Engine.update_weights, []

    def checked_update(engine, tensors):
        update(engine, tensors)
        matches.append(output(engine) == fresh_output(model, tmp_path / "saved"))

    def letters(text):
        return sum(character.isascii() and character.isalpha() for character in text)

    monkeypatch.setattr("executor.backends.cpu.backend.usable_cores", lambda: 1)
    monkeypatch.setattr(reinforce, "HELD_OUT", reinforce.HELD_OUT[:2])
    monkeypatch.setattr(Engine, "update_weights", checked_update)
    before, after = reinforce.train(model, load(tmp_path), letters, steps=4, rate=0.02)
    assert matches == [True] * 4
    assert after > 1.3 * before
