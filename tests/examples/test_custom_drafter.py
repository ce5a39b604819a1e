import runpy

import pytest
import torch

from examples.custom_drafter import ExpectedText
from executor import Drafter, Drafts, SamplingParams
from phases import Chain
from tests.executor.tiny import PROMPTS, tiny_engine, tokens

PARAMS = SamplingParams(max_tokens=16, temperature=5, seed=0)


def test_a_right_guess_saves_passes_and_a_wrong_one_changes_nothing():
    (plain,) = tokens(tiny_engine().generate(PROMPTS[:1], PARAMS))
    right, wrong = (
        tiny_engine(draft=ExpectedText(PROMPTS[0] + guess), shape=Chain(4)).generate(PROMPTS[:1], PARAMS)[0]
        for guess in (plain, [plain[0], *[60] * 9])
    )
    assert right.token_ids == wrong.token_ids == plain
    assert (right.stats.target_passes, wrong.stats.target_passes) == (4, 16)
    assert wrong.stats.drafted > 0


class Block(Drafter):
    """Proposes every request's whole block in one tensor operation, as a diffusion drafter would."""

    def __init__(self, answers):
        self.answers = torch.tensor(answers)

    def propose(self, plan):
        rows, starts = torch.tensor([(e.request, len(e.tokens) - e.prompt_len) for e in plan.entries]).T
        columns = (starts[:, None] + torch.arange(plan.budget)).clamp(max=self.answers.shape[1] - 1)
        return Drafts(self.answers[rows[:, None], columns])


def test_a_drafter_may_propose_a_whole_block_as_a_tensor():
    plain = tokens(tiny_engine().generate(PROMPTS, PARAMS))
    results = tiny_engine(draft=Block(plain), shape=Chain(4)).generate(PROMPTS, PARAMS)
    assert tokens(results) == plain
    assert [result.stats.target_passes for result in results] == [4, 4, 4]


@pytest.mark.slow
def test_the_script_runs(capsys):
    runpy.run_path(ExpectedText.propose.__code__.co_filename, run_name="__main__")
    text, _, counts = capsys.readouterr().out.partition(": ")
    assert text.startswith("' Thursday, Friday")
    assert int(counts.split()[0]) > 0
