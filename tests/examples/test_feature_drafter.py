import runpy

import attrs
import pytest
import torch

from examples.feature_drafter import NearestState
from executor import Checkpoint, SamplingParams
from phases import Chain, InvalidInputError
from tests.executor.models.families import SIZES, build
from tests.executor.tiny import PROMPTS, tiny_engine, tokens

PARAMS = SamplingParams(max_tokens=16, temperature=0.7, seed=0, ignore_eos=True)
HIDDEN, LAYERS = SIZES["hidden_size"], SIZES["num_hidden_layers"]


class Recording(NearestState):
    def __init__(self, layers):
        super().__init__(0, HIDDEN * len(layers))
        self.capabilities, self.seen = attrs.evolve(self.capabilities, feature_layers=layers), []

    def propose(self, plan):
        self.seen += [(entry.tokens[:], self.states[entry.request]) for entry in plan.entries]
        return super().propose(plan)


@pytest.mark.slow
def test_it_gets_transformers_hidden_states_of_the_committed_tokens_alone(tmp_path):
    (theirs := build("llama-biased")).save_pretrained(tmp_path)
    target, drafter = Checkpoint.open(tmp_path), Recording((0, 1, LAYERS))
    engine = tiny_engine("reference", target, draft=drafter, shape=Chain(3), chunk_tokens=5, kv_tokens=48)
    results = engine.generate(PROMPTS, PARAMS) + engine.generate(PROMPTS[2:], PARAMS)
    assert tokens(results[:3]) == tokens(tiny_engine("reference", target).generate(PROMPTS, PARAMS))
    assert any(result.stats.drafted > result.stats.accepted for result in results)
    assert any(result.stats.preemptions for result in results)
    assert not drafter.states
    for text, states in drafter.seen[::4]:
        with torch.no_grad():
            hidden = theirs(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        expected = torch.cat([hidden[layer][0] for layer in (0, 1, LAYERS)], 1)
        torch.testing.assert_close(states, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("layers", "width", "message"),
    [((3,), 64, "feature layer"), ((1, 0), 128, "rising order"), ((0, 1), 64, "give 128 features")],
)
def test_features_that_the_target_cannot_give_are_refused(layers, width, message):
    drafter = NearestState(0, width)
    drafter.capabilities = attrs.evolve(drafter.capabilities, feature_layers=layers)
    with pytest.raises(InvalidInputError, match=message):
        tiny_engine(draft=drafter)


@pytest.mark.slow
def test_the_script_runs(capsys):
    runpy.run_path(NearestState.propose.__code__.co_filename, run_name="__main__")
    text, _, counts = capsys.readouterr().out.rpartition(": ")
    assert "lay by the door" in text
    assert int(counts.split()[0]) > 3
