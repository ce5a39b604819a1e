import asyncio

import torch

from examples import async_streaming, host_loop, transformers_executor
from executor import AsyncEngine
from tests.executor.models.test_checkpoints import save
from tests.executor.test_real_model import build


def test_a_hosts_own_loop():
    results = host_loop.run(build(draft="lookup"))
    assert results["question"].text.startswith(" France")
    assert results["story"].finish_reason == "abort"
    assert results["story"].text


def test_asyncio():
    async def main():
        async with AsyncEngine(build(draft="lookup")) as engine:
            return await async_streaming.run(engine)

    capital, numbers = asyncio.run(main())
    assert (capital[:7], numbers) == (" France", " 4, 5,")


def test_phases_alone_drives_a_transformers_model(tmp_path):
    model, prompts = save(tmp_path), [[1, 2, 3] * 7, [5], [9, 4]]
    results = transformers_executor.generate(model, prompts, 40, pages=6)
    for prompt, result in zip(prompts, results, strict=True):
        expected = model.generate(
            torch.tensor([prompt]), do_sample=False, max_new_tokens=40, eos_token_id=None
        )
        assert result.token_ids == expected[0, len(prompt) :].tolist()
    assert min(sum(r.stats.accepted for r in results), sum(r.stats.preemptions for r in results)) > 0
