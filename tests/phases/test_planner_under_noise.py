"""The planner must pay from a fresh engine's first request, whatever the clock does."""

import functools
from statistics import harmonic_mean

import pytest

from phases import Chain, SamplingParams
from tests.phases.noisy_machine import CHANCES, MILLISECONDS, NoisyMachine

SEEDS = range(5)
every_format = pytest.mark.parametrize("weights", MILLISECONDS)


def never(model, number):
    return False


@functools.cache
def best_fixed_chain(weights, task, text):
    shape = Chain(7 if task == "edit" else 3)
    return NoisyMachine(weights, noisy=False, stalled=never, shape=shape).speed_up(CHANCES[task], text)


@every_format
@pytest.mark.parametrize("task", CHANCES)
@pytest.mark.slow
def test_the_first_request_gets_nine_tenths_of_the_steady_speed_up(weights, task):
    first, steady = [], []
    for seed in SEEDS:
        machine = NoisyMachine(weights, seed)
        first.append(machine.speed_up(CHANCES[task], seed))
        machine.speed_up(CHANCES[task], 100 + seed)
        steady.append(machine.speed_up(CHANCES[task], seed))
    assert harmonic_mean(first) >= 0.9 * harmonic_mean(steady)
    # A planner that never drafted would pass the line above.
    assert harmonic_mean(steady) >= 0.9 * harmonic_mean(best_fixed_chain(weights, task, s) for s in SEEDS)


@pytest.mark.parametrize("model", ["target", "drafter"])
@pytest.mark.parametrize("numbers", [{0}, {1}, {2}, {3}, {0, 2}, {1, 2}, {0, 1, 2, 3}], ids=str)
def test_no_stall_among_the_first_forwards_stops_the_drafts(model, numbers):
    machine = NoisyMachine("q4_k_m", stalled=lambda own, number: own == model and number in numbers)
    assert machine.speed_up(CHANCES["edit"]) >= 0.8 * best_fixed_chain("q4_k_m", "edit", 0)


@every_format
@pytest.mark.slow
def test_a_useless_drafter_keeps_the_plain_rate(weights):
    machines = [NoisyMachine(weights, seed) for seed in SEEDS]
    requests = [[machine.speed_up(0.0, text) for machine in machines] for text in range(4)]
    assert harmonic_mean(map(harmonic_mean, requests)) >= 0.97
    assert harmonic_mean(requests[0]) >= 0.96


def test_a_drafter_that_was_useless_is_taken_up_again():
    machine = NoisyMachine("q4_k_m")
    for text in range(3):
        machine.speed_up(0.0, text)
    assert machine.speed_up(CHANCES["edit"], 3) > 1.7


def test_statistics_set_the_drafters_reading_of_the_prompt_apart():
    machine = NoisyMachine("q4_k_m", noisy=False, stalled=never, shape=Chain(3))
    machine.loop.submit([1] * 300, SamplingParams(max_tokens=20, ignore_eos=True))
    results = []
    while machine.loop.busy:
        results += [event.result for event in machine.loop.step() if event.result]
    assert results[0].stats.drafter_prefill_seconds == pytest.approx(machine.usual_seconds("drafter", 300))
