import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from examples import fit_eagle_head as example
from executor import Engine
from phases import Chain
from tests.executor.heads import TARGET_CONFIG


@pytest.mark.slow
def test_the_engine_accepts_exactly_what_teacher_forcing_predicts(tmp_path, monkeypatch):
    monkeypatch.setattr(example, "DRAFT_VOCAB_SIZE", 48)
    monkeypatch.setattr(example, "LENGTH", 24)
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**TARGET_CONFIG, initializer_range=0.1))
    model.save_pretrained(tmp_path)
    prompts, settings = torch.randint(61, (8, 4)).tolist(), example.head_settings(model)
    texts, _ = example.complete(Engine.from_pretrained(tmp_path, backend="reference"), prompts)

    head = example.Head(LlamaConfig.from_dict(dict(settings)))
    example.fit(head, model.model, texts, epochs=12)
    example.save(head, settings, tmp_path / "head")
    right = example.right_guesses(head, model.model, texts)

    accepted = []
    for depth in (1, 3):
        options = {"backend": "reference", "draft": tmp_path / "head", "shape": Chain(depth)}
        accepted.append(example.complete(Engine.from_pretrained(tmp_path, **options), prompts)[1])
        assert accepted[-1] == example.predicted_acceptance(right, prompts, depth)
    assert 20 < accepted[0] < accepted[1]
