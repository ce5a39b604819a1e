import asyncio
import threading

import pytest

from executor import AsyncEngine, QueueFullError, SamplingParams
from phases import Chain, InvalidInputError
from tests.executor.tiny import PROMPTS, TARGET, tiny_engine, tokens

PARAMS = SamplingParams(max_tokens=12, temperature=0.8, seed=1)
LONG = SamplingParams(max_tokens=90)


def drafting(**options):
    return AsyncEngine(tiny_engine(draft=TARGET, shape=Chain(2)), **options)


def held_at_first_step(engine):
    gate = threading.Event()
    engine.engine.observe(lambda step: gate.wait(30))
    return gate


def test_two_engines_serve_many_tasks_and_give_their_threads_back():
    async def streamed(engine, prompt):
        return [token async for event in engine.stream(prompt, PARAMS) for token in event.token_ids]

    async def main():
        async with drafting() as one, AsyncEngine(tiny_engine()) as other:
            return await asyncio.gather(
                *(streamed(e, prompt) for e in (one, other) for prompt in PROMPTS * 4)
            )

    threads = threading.active_count()
    assert asyncio.run(main()) == tokens(tiny_engine().generate(PROMPTS, PARAMS)) * 8
    assert threading.active_count() == threads


def test_a_reader_that_does_not_read_holds_nobody_up():
    async def main():
        async with drafting() as engine:
            unread = await engine.submit([([1], PARAMS)])
            other = await engine.generate([1], LONG)
            assert (engine.unfinished, other.finish_reason) == (0, "length")
            return [event async for _, event in unread][-1].result

    assert len(asyncio.run(main()).token_ids) == 12


def test_cancelling_frees_the_pages():
    async def main():
        async with drafting() as engine:
            steps, gate = [], held_at_first_step(engine)
            engine.engine.observe(steps.append)
            task = asyncio.create_task(engine.generate([1] * 5, LONG))
            while not engine.unfinished:
                await asyncio.sleep(0.001)
            task.cancel()
            await asyncio.wait([task])
            gate.set()
            await engine.generate([2], SamplingParams(max_tokens=1))
            assert sum(entry.request == 0 for step in steps for entry in step.plan.entries) <= 1
            assert (engine.unfinished, engine.engine.pool.held) == (0, 0)

    asyncio.run(main())


def test_refusals_do_not_wait_for_a_step_and_close_aborts_the_rest():
    async def main():
        engine = drafting(max_requests=2)
        gate = held_at_first_step(engine)
        stream = await engine.submit([([1], LONG)])
        with pytest.raises(InvalidInputError, match="empty"):
            await engine.generate([])
        with pytest.raises(QueueFullError, match="limit is 2"):
            await engine.submit([([1], LONG)] * 2)
        closing = asyncio.create_task(engine.close())
        await asyncio.sleep(0)
        gate.set()
        await closing
        with pytest.raises(InvalidInputError, match="closed"):
            await engine.generate([1])
        return [event async for _, event in stream][-1].result

    assert asyncio.run(main()).finish_reason == "abort"


def test_a_broken_engine_tells_every_reader():
    async def main():
        async with drafting() as engine:
            engine.engine.observe(lambda step: 1 / 0)
            outcomes = await asyncio.gather(*map(engine.generate, PROMPTS), return_exceptions=True)
            assert ([type(outcome) for outcome in outcomes], engine.is_healthy) == (
                [ZeroDivisionError] * 3,
                False,
            )

    asyncio.run(main())
