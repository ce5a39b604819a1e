"""Threads and interrupts leave an engine sound, and cost no other request anything."""

import contextlib
import itertools
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs
import pytest
import torch

import phases
from executor import Checkpoint, SamplingParams
from phases import Chain, Phase
from tests.executor.tiny import PROMPTS, TARGET, drain, every_backend, tiny_engine, tokens

PARAMS = SamplingParams(max_tokens=6, ignore_eos=True, logprobs=1)
OUR_CODE = (str(Path(phases.__file__).parent), str(Path(phases.__file__).parents[1] / "executor" / "engine"))


def busy_engine():
    """Its requests are chunked, mixed, drafted, overlapped, preempted and cached."""
    return tiny_engine(draft=TARGET, shape=Chain(2), overlap=True, chunk_tokens=8, kv_tokens=40)


@contextlib.contextmanager
def at_line(number, action):
    """Calls `action` before so many lines of the loop and the engine have run. Yields the count of lines."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(OUR_CODE):
            return None
        if event == "line" and next(lines) == number:
            action()
        return trace

    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(None)


def places(engine, count):
    with at_line(-1, None) as lines:
        engine.generate(PROMPTS, PARAMS)
    total = next(lines) * 9 // 10  # A run that finds more in the cache is a little shorter.
    return range(0, total, total // count)


def assert_idle_and_sound(engine):
    assert (engine.busy, engine.phase, engine.pool.held) == (False, Phase.IDLE, 0)
    assert engine.loop.scheduler.ledger.partition_fault(shared=True) is None


@pytest.fixture(autouse=True)
def _pythons_own_handler():
    """A shell starts its background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def second_ctrl_c():
    raise KeyboardInterrupt


@pytest.mark.parametrize("count", [20, pytest.param(150, marks=pytest.mark.slow)])
@pytest.mark.parametrize("interrupt", [ctrl_c, second_ctrl_c])
@pytest.mark.slow
def test_an_interrupt_at_any_line_leaves_the_engine_idle_and_sound(interrupt, count):
    engine = busy_engine()
    expected = tokens(engine.generate(PROMPTS, PARAMS))
    for line in places(engine, count):
        with pytest.raises(KeyboardInterrupt), at_line(line, interrupt):
            engine.generate(PROMPTS, PARAMS)
        assert_idle_and_sound(engine)
        # A real second Ctrl-C cannot land while the engine's own handler is in place.
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        assert handler is signal.default_int_handler or interrupt is second_ctrl_c
        assert tokens(engine.generate(PROMPTS, PARAMS)) == expected


@pytest.mark.slow
def test_ctrl_c_costs_another_request_nothing_and_repeats_no_forward():
    engine, calls = busy_engine(), []
    counted = attrs.evolve(
        PARAMS, logits_processors=[lambda _, output, logits: calls.append(output) or logits]
    )
    (expected,) = tokens(engine.generate([[5, 5]], counted))
    for line in places(engine, 30):
        calls.clear()
        engine.submit([5, 5], counted)
        with contextlib.suppress(KeyboardInterrupt), at_line(line, ctrl_c):
            engine.generate(PROMPTS, PARAMS)
        assert [token for event in drain(engine) for token in event.token_ids] == expected
        assert calls == [expected[:length] for length in range(len(expected))]


def test_a_second_ctrl_c_gets_out_of_a_hook_that_never_returns():
    def stuck(*_):
        while True:
            ctrl_c()

    engine = tiny_engine()
    with pytest.raises(KeyboardInterrupt):
        engine.generate(PROMPTS, attrs.evolve(PARAMS, logits_processors=[stuck]))
    assert_idle_and_sound(engine)


def test_an_observer_that_raises_loses_no_step_and_no_event():
    engine = busy_engine()
    expected = tokens(engine.generate(PROMPTS, PARAMS))
    requests, output, steps = [engine.submit(prompt, PARAMS) for prompt in PROMPTS], {}, itertools.count()
    engine.observe(lambda step: 1 / (next(steps) % 3))
    while engine.busy:
        with contextlib.suppress(ZeroDivisionError):
            for event in engine.step():
                output.setdefault(event.request_id, []).extend(event.token_ids)
    assert [output[request] for request in requests] == expected


def test_threads_each_get_their_own_answers_from_shared_batches():
    engine, batches = tiny_engine(draft=TARGET, shape=Chain(2), overlap=True), set()
    params = attrs.evolve(PARAMS, max_tokens=40)
    prompts = [[1 + number] * (1 + number % 5) for number in range(12)]
    expected = tokens(engine.generate(prompts, params))
    engine.observe(lambda step: batches.add(step.plan.batch))
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda prompt: tokens(engine.generate([prompt], params))[0], prompts, timeout=120)
        assert list(answers) == expected
    assert max(batches) > 1
    assert_idle_and_sound(engine)


@every_backend
@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.slow
def test_logits_that_are_not_finite_end_that_request_alone(backend, temperature):
    class Damaged:
        """The embedding of token 60 has one NaN."""

        def read(self, weight, source=TARGET.open_weights()):  # noqa: B008
            stored = source.read(weight)
            if weight == TARGET.description.weights[0]:
                stored = stored.clone()
                stored[60, 3] = torch.nan
            return stored

    params = attrs.evolve(PARAMS, temperature=temperature, seed=1, logit_bias={60: -100})
    engine = tiny_engine(backend, Checkpoint("damaged", TARGET.description, Damaged))
    broken, sound = engine.generate([[1, 60], [1, 2]], params)
    assert (broken.finish_reason, broken.token_ids) == ("error", [])
    assert "NaN" in broken.error
    assert tokens([sound]) == tokens(tiny_engine(backend).generate([[1, 2]], params))
