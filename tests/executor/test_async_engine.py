import asyncio
import gc
import subprocess
import sys
import threading
import weakref
from pathlib import Path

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


@pytest.mark.parametrize(
    "kind", [asyncio.CancelledError, KeyboardInterrupt, SystemExit, GeneratorExit, StopAsyncIteration]
)
def test_whatever_an_observer_raises_reaches_every_reader_as_an_error(kind):
    def observer(step):
        raise kind

    async def main():
        async with drafting() as engine, asyncio.timeout(30):
            engine.engine.observe(observer)
            return await asyncio.gather(*map(engine.generate, PROMPTS), return_exceptions=True)

    outcomes = asyncio.run(main())
    assert [(type(error), type(error.__cause__)) for error in outcomes] == [(RuntimeError, kind)] * 3


@pytest.mark.parametrize("unfinished", [False, True])
def test_a_dropped_engine_gives_back_its_thread_and_its_memory(unfinished):
    async def main():
        engine = drafting()
        await (engine.submit([([1], LONG)]) if unfinished else engine.generate([1], PARAMS))
        return weakref.ref(engine.engine), engine._thread

    inner, thread = asyncio.run(main())
    gc.collect()
    thread.join(30)
    gc.collect()
    assert (thread.is_alive(), inner()) == (False, None)


def test_a_stream_keeps_its_engine_going():
    async def main():
        stream = await drafting().submit([([1], LONG)])
        gc.collect()
        return [event async for _, event in stream][-1].result

    assert asyncio.run(main()).finish_reason == "length"


def test_cancelling_many_streams_takes_linear_work():
    """It counts the lines that the engine's thread runs in the two asyncio modules."""

    def lines_for(count):
        lines = 0

        def trace(frame, event, argument):
            nonlocal lines
            lines += event == "line"
            return (
                trace if frame.f_code.co_filename.endswith(("async_engine.py", "engine_thread.py")) else None
            )

        async def main():
            async with AsyncEngine(tiny_engine(), max_requests=count) as engine:
                gate = held_at_first_step(engine)
                streams = [await engine.submit([([1], LONG)]) for _ in range(count)]
                for stream in streams:
                    stream.abort()
                gate.set()
                ends = [[event async for _, event in stream][-1] for stream in streams]
                assert {event.result.finish_reason for event in ends} == {"abort"}

        usual = threading.gettrace()
        threading.settrace(trace)
        try:
            asyncio.run(main())
        finally:
            threading.settrace(usual)
        return lines

    assert lines_for(200) < 5 * lines_for(50)


EXIT_IN_MID_FORWARD = """
import asyncio, os, signal, sys
from executor import AsyncEngine, Checkpoint, Engine, SamplingParams
from executor.backends.cpu import CpuBackend

sizes = dict(hidden_size=256, intermediate_size=1024, num_hidden_layers=2, num_attention_heads=4)
model = Checkpoint.random(sizes | dict(vocab_size=99, max_position_embeddings=4096))
engine = AsyncEngine(Engine(model, backend=CpuBackend(threads=2), chunk_tokens=512, prefix_cache=False))

async def main():
    stream = await engine.submit([([1] * 4000, SamplingParams(max_tokens=1))] * 50)
    await anext(stream)  # From here on, the thread is in one long forward after another.

asyncio.run(main())
assert engine.unfinished
if sys.argv[1] == "dropped":
    del engine
if sys.argv[1] == "forked":
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
    else:
        signal.alarm(20)
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", ["open", "dropped", "forked"])
def test_exiting_in_mid_forward_is_clean(how):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", EXIT_IN_MID_FORWARD, how]
    ended = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120
    )
    assert (ended.returncode, ended.stderr) == (0, "")
