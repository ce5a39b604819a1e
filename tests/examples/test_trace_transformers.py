import copy

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from examples.trace_transformers import generate_traced
from phases.check.trace import check_trace
from tests.phases.check.trace.runs import read_lines

PROMPT = torch.tensor([[3, 9, 4, 7]])


@pytest.fixture
def models():
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    target = LlamaForCausalLM(config).eval()
    drafter = copy.deepcopy(target)
    # Near enough to the target for some drafts to be accepted, and not all.
    drafter.lm_head.weight.data += 0.012 * torch.randn_like(drafter.lm_head.weight)
    drafter.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
    return target, drafter


def trace(path, models, **options):
    with path.open("w") as file:
        return generate_traced(*models, PROMPT, file, eos_token_id=None, **options)


@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize("tokens", [1, 2, 9, 30])
def test_assisted_generation_passes(tmp_path, models, tokens, do_sample):
    output = trace(tmp_path / "run.jsonl", models, max_new_tokens=tokens, do_sample=do_sample)
    report, steps = check_trace(tmp_path / "run.jsonl"), read_lines(tmp_path / "run.jsonl")[1:]
    assert report.ok, str(report)
    assert sum(step.get("picked", [0])[0] for step in steps) == output.shape[1] - PROMPT.shape[1] == tokens


def test_the_hooks_see_real_speculation_and_change_nothing(tmp_path, models):
    output = trace(tmp_path / "run.jsonl", models, max_new_tokens=30)
    assert torch.equal(output, models[0].generate(PROMPT, max_new_tokens=30, eos_token_id=None))
    assert len({len(s["accepted"][0]) for s in read_lines(tmp_path / "run.jsonl") if "accepted" in s}) > 2
    checked = {"legal-transition", "draft-len", "buffer-shape", "caught-up", "one-commit"}
    assert set(check_trace(tmp_path / "run.jsonl").checked) == checked


def test_a_drafter_cache_that_loses_a_token_is_caught(tmp_path, models):
    def lose_a_token(_model, _args, inputs):
        cache = next(value for value in inputs.values() if hasattr(value, "crop"))
        if cache.get_seq_length() == 6:
            cache.crop(-1)

    models[1].register_forward_pre_hook(lose_a_token, with_kwargs=True)
    trace(tmp_path / "run.jsonl", models, max_new_tokens=9)
    assert "caught-up" in check_trace(tmp_path / "run.jsonl").broken
