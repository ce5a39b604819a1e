import copy
import pickle

import attrs
import pytest

from phases import Chain, Config, Loop, Phase, SamplingParams, StaticTree
from phases.toy import (
    EOS,
    Aim,
    HeadDrafter,
    ModelDrafter,
    Script,
    ToyDrafter,
    ToyExecutor,
    ToyModel,
    decode,
    plain_output,
)

MODEL = ToyModel(ends=False)
TREE = StaticTree([[0], [1], [0, 0], [1, 0]])


def start(drafter, model=MODEL, **settings):
    config = Config(**{"max_context": 40, "pages": 20, "page_size": 2, "eos_token_ids": {EOS}} | settings)
    return Loop(ToyExecutor(config, drafter, model, (2, 4)), config, decode=decode)


def finish(loop):
    results = {}
    while loop.busy:
        results |= {event.request_id: event.result for event in loop.step() if event.result}
    return results


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    "aim", [pytest.param(aim, marks=[pytest.mark.drafts_nothing] * (aim is Aim.SILENT)) for aim in Aim]
)
@pytest.mark.parametrize("kind", [ToyDrafter, ModelDrafter, HeadDrafter])
def test_every_drafter_gives_the_plain_output(kind, aim, overlap):
    loop = start(kind(aim), shape=TREE, overlap=overlap, chunk_tokens=3)
    requests = [
        ([1, 2, 3, 4, 5], SamplingParams(max_tokens=20, logprobs=2)),
        (
            [2],
            SamplingParams(max_tokens=20, temperature=0.8, seed=1, frequency_penalty=0.5, stop=["é", "aa"]),
        ),
        ([3, 1], SamplingParams(max_tokens=20, speculate=False)),
    ]
    loop.submit_all(requests)
    results = finish(loop)
    for number, request in enumerate(requests):
        plain, result = plain_output(MODEL, loop.scheduler.config, *request), results[number]
        assert (result.token_ids, result.text) == (plain.token_ids, plain.text)
        assert (result.finish_reason, result.logprobs) == (plain.finish_reason, plain.logprobs)
    assert loop.executor.kv.cells == loop.executor.draft_kv.cells == {}


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("kind", [ToyDrafter, ModelDrafter, HeadDrafter])
def test_a_perfect_chain_is_never_rejected(kind, overlap):
    loop = start(kind(), shape=Chain(3), overlap=overlap, chunk_tokens=2)
    loop.submit([1, 2, 3], SamplingParams(max_tokens=21, temperature=1, seed=5))
    stats = finish(loop)[0].stats
    assert stats.accepted == stats.drafted == 15


@pytest.mark.parametrize(("node", "path"), [(-1, ()), (1, (1,)), (2, (0, 2)), (3, (1, 3))])
def test_a_script_chooses_the_accepted_path(node, path):
    loop, steps = start(ToyDrafter(), shape=TREE), []
    loop.observers.append(steps.append)
    loop.submit([1], SamplingParams())
    while loop.phase != Phase.VERIFY:
        loop.executor.script = Script(accept={0: node})
        loop.step()
    assert steps[-1].picks[0].path == path


def test_a_script_ends_a_request_inside_a_run():
    loop = start(ToyDrafter(), shape=Chain(4))
    loop.submit([1], SamplingParams())
    loop.step()
    loop.executor.script = Script(end={0: 1})
    tokens = finish(loop)[0].token_ids
    assert (len(tokens), tokens[-1]) == (3, EOS)
    assert tokens == plain_output(MODEL, loop.scheduler.config, [1], SamplingParams(), end_at=3).token_ids


@pytest.mark.drafts_nothing
def test_a_silenced_draft_leads_to_decode():
    loop = start(ToyDrafter())
    loop.submit([1], SamplingParams())
    loop.step()
    loop.executor.script = Script(silent=frozenset({0}))
    loop.step(), loop.step()
    assert loop.phase == Phase.DECODE


@pytest.mark.parametrize("fault", ["launch", "wait"])
def test_a_scripted_fault_fails_the_step(fault):
    loop = start(None)
    loop.submit([1], SamplingParams())
    loop.executor.script = Script(fault=fault)
    assert finish(loop)[0].error == f"InjectedFaultError: at {fault}"


def test_work_waits_in_the_queue_and_snapshots_carry_on_alike():
    loop = start(HeadDrafter(Aim.NOISY), overlap=True)
    loop.submit([1, 2], SamplingParams(max_tokens=12))
    while loop.phase != Phase.VERIFY:
        loop.step()
    assert [job.plan.phase for job in loop.executor.queue] == [Phase.DRAFT_EXTEND, Phase.DRAFT, Phase.VERIFY]
    copies = [copy.deepcopy(loop), pickle.loads(pickle.dumps(loop))]
    assert len({each.executor.fingerprint() for each in (loop, *copies)}) == 1
    assert finish(copies[0]) == finish(copies[1]) == finish(loop)


@pytest.mark.parametrize(
    ("table", "key", "matters"),
    [
        ("states", -1, True),
        # Positions 3 and 4 are in the window of the row at 5, and position 2 is not.
        ("window_cells", 4, True),
        ("window_cells", 3, True),
        ("window_cells", 2, False),
    ],
)
def test_a_wrong_state_or_a_wrong_cell_in_the_window_changes_the_output(table, key, matters):
    params = SamplingParams(max_tokens=3, logprobs=0)
    loop = start(None, attrs.evolve(MODEL, recurrent=True, windows=(3,)))
    loop.submit([1, 2, 3, 4, 5], params)
    loop.step()
    values = getattr(loop.executor.kv, table)
    value = values[key := sorted(values)[key]]
    values[key] = attrs.evolve(value, feature=value.feature + 1) if table == "states" else value + 1
    plain = plain_output(MODEL, loop.scheduler.config, [1, 2, 3, 4, 5], params)
    assert (finish(loop)[0].logprobs != plain.logprobs) == matters


def test_any_one_wrong_kv_cell_changes_the_output():
    params = SamplingParams(max_tokens=3, logprobs=0)
    for slot in range(5):
        loop = start(None)
        loop.submit([1, 2, 3, 4, 5], params)
        loop.step()
        cells = loop.executor.kv.cells
        cells[sorted(cells)[slot]] += 1
        plain = plain_output(MODEL, loop.scheduler.config, [1, 2, 3, 4, 5], params)
        assert finish(loop)[0].logprobs != plain.logprobs
