"""Ranks that are started wrongly, die or stall."""

import os
import signal
import threading

import attrs
import pytest

from executor import Checkpoint, SamplingParams
from executor.backends.cpu.model import CpuModel
from executor.ranks.exchange import Exchange
from executor.ranks.group import Group
from executor.ranks.place import Place
from executor.ranks.watchdog import Watchdog
from phases import Chain, InvalidInputError, RankError
from tests.executor.models.families import FAMILIES, SIZES, build
from tests.executor.ranks.launch import environment, free_port, outcomes, started
from tests.executor.ranks.test_lockstep import MIXTURE
from tests.executor.tiny import PROMPTS, TARGET, tiny_engine

pytestmark = pytest.mark.slow

KEPT = []
PARAMS = SamplingParams(max_tokens=30)
GRANITE = SIZES | FAMILIES["granitemoe"] | {"num_hidden_layers": 3}


def start_with(rank, differences):
    """Every setting is tried in turn, so a refusal must leave the ranks able to meet again."""
    said = []
    for options in differences:
        with pytest.raises(InvalidInputError) as caught:
            tiny_engine(
                **{"target": MIXTURE} | (options if rank else {}), distributed=True, progress=pytest.fail
            )
        said.append(str(caught.value))
    return said


def test_different_settings_are_refused_by_name_on_every_rank():
    cases = [
        ({"page_size": 8}, "page_size is 4 on rank 0, but 8 on rank 1"),
        ({"shape": Chain(2)}, "shape is Chain"),
        ({"draft": "lookup"}, "draft is [] on rank 0, but ['LookupDrafter'] on rank 1"),
        ({"quantize": "int8"}, "quantize is None on rank 0, but int8"),
        ({"backend": "reference"}, "backend is cpu on rank 0, but reference"),
        ({"kv_tokens": 64}, "kv_tokens is None on rank 0, but 64"),
        ({"target": TARGET}, "the model is granitemoe with 3 layers of 128"),
        ({"target": Checkpoint.random(GRANITE | {"rms_norm_eps": 0.1})}, "the model is"),
        ({"target": Checkpoint.random(GRANITE, seed=1)}, "the checksum of the weights is"),
    ]
    first, second = outcomes(2, start_with, [options for options, _ in cases])
    assert first == second
    for said, (_, expected) in zip(first, cases, strict=True):
        assert expected in said


def start_from(rank, directories):
    tiny_engine("cpu", Checkpoint.open(directories[rank]), progress=pytest.fail)


def test_ranks_whose_copies_differ_in_one_expert_refuse_to_start(tmp_path):
    model = build("granitemoe")
    model.save_pretrained(tmp_path / "first")
    model.model.layers[-1].block_sparse_moe.experts.down_proj[-1, -1, -1] += 1
    model.save_pretrained(tmp_path / "second")
    for error in outcomes(2, start_from, [tmp_path / "first", tmp_path / "second"]):
        assert isinstance(error, InvalidInputError)
        assert "the checksum of the weights is" in str(error)


def start_unevenly(rank):
    tiny_engine(
        "cpu", attrs.evolve(Checkpoint.random(GRANITE | {"num_local_experts": 5}), open_weights=pytest.fail)
    )


def test_experts_that_do_not_divide_are_refused():
    assert [repr(error) for error in outcomes(2, start_unevenly)] == [
        "InvalidInputError('5 experts do not divide among 2 ranks')"
    ] * 2


def lose_the_last_rank(rank, how, inside_a_forward, timeout):
    """Every rank waits a long time for start-up, and `timeout` from then on."""
    engine, steps = tiny_engine("cpu", MIXTURE, draft="lookup", rank_timeout=timeout), []
    engine.observe(steps.append)

    def drop_out(*_):
        if len(steps) >= 5:
            if how == "raise":
                raise MemoryError("no room")
            os.kill(os.getpid(), how)

    if rank == engine.ranks - 1:
        if how == "raise":
            CpuModel._plan = lambda *arguments, plan=CpuModel._plan: drop_out() or plan(*arguments)
        elif inside_a_forward:
            Exchange.run = lambda *arguments, run=Exchange.run: drop_out() or run(*arguments)
        else:
            engine.observe(drop_out)
    errors = []
    for attempt in (lambda: engine.generate(PROMPTS, PARAMS), engine.step):
        with pytest.raises(RankError) as caught:
            attempt()
        errors.append(str(caught.value))
    KEPT.append(engine)  # The others must hear of it before this engine is closed or collected.
    return errors


@pytest.mark.parametrize(("ranks", "inside_a_forward"), [(2, False), (2, True), (3, True)])
def test_a_killed_rank_is_an_error_on_the_others(ranks, inside_a_forward):
    # The timeout is far longer than the test may take, so this needs no waiting.
    with started(ranks, lose_the_last_rank, signal.SIGKILL, inside_a_forward, 3600) as running:
        for rank, (_, result) in enumerate(running[:-1]):
            first, again = result()
            assert first == again
            assert first.startswith(f"rank {rank} has lost another rank, which has died or failed")


@pytest.mark.parametrize("inside_a_forward", [False, True])
def test_a_stalled_rank_is_an_error_after_the_timeout(inside_a_forward):
    with started(2, lose_the_last_rank, signal.SIGSTOP, inside_a_forward, 3) as running:
        assert (
            running[0][1]()
            == ["rank 0 waited 3 s for another rank, which has stalled or is not stepping"] * 2
        )


def test_a_forward_that_fails_ends_every_rank_and_says_why():
    healthy, failed = outcomes(2, lose_the_last_rank, "raise", False, 3600)
    assert "has lost another rank" in healthy[0]
    assert failed[0].endswith("failed while other ranks needed its weights: MemoryError: no room")


def wait_for_nobody(rank):
    return None if rank else tiny_engine(distributed=True, rank_timeout=0.1)


def test_a_rank_that_never_comes_is_an_error():
    error, _ = outcomes(2, wait_for_nobody)
    assert isinstance(error, RankError)
    assert str(error).startswith("at start-up, rank 0 waited 1 s for another rank")


def test_the_watchdog_ends_a_wait_for_the_gpu():
    class Stuck(threading.Event):
        abort = threading.Event.set

    nccl = Stuck()
    watchdog = Watchdog(Group(nccl, Place(1, 2), 0.05), 0.05)
    assert not nccl.wait(0.2)  # Between steps, time does not count.
    with pytest.raises(RankError, match=r"a step on rank 1 took over 0\.05 s"), watchdog.watching():
        assert nccl.wait(60)
    watchdog.close()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"WORLD_SIZE": "two"}, "WORLD_SIZE must be a whole number"),
        ({"RANK": "2"}, "RANK must be a whole number from 0 to 1"),
        ({"MASTER_ADDR": ""}, "MASTER_ADDR is not set: start with torchrun"),
        ({"MASTER_PORT": "high"}, "cannot meet the other ranks"),
    ],
)
def test_a_wrong_environment_is_named(monkeypatch, changes, message):
    for name, value in (environment(0, 2, free_port()) | changes).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InvalidInputError, match=message):
        tiny_engine(distributed=True)
