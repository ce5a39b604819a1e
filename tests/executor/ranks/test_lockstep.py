"""Real processes over gloo, against one process."""

import asyncio
import io
import itertools

import attrs
import pytest
import torch

from executor import AsyncEngine, Checkpoint, Head, SamplingParams
from executor.backends.cpu import CpuBackend
from phases import Chain, Phase
from phases.check.trace import TraceWriter, check_trace
from tests.executor.backends.cuda.stand_in import stand_in_backend
from tests.executor.models.families import FAMILIES, SIZES
from tests.executor.models.nvfp4_checkpoints import write_compressed_tensors
from tests.executor.ranks.launch import results
from tests.executor.test_conformance import GREEDY, SAMPLED, assert_same_output
from tests.executor.tiny import PROMPTS, TARGET, TREE, drain, tiny_engine, tokens

pytestmark = pytest.mark.slow

MIXTURE = Checkpoint.random(SIZES | FAMILIES["granitemoe"] | {"num_hidden_layers": 3})
HEAD = {
    **SIZES,
    "num_hidden_layers": 1,
    "draft_vocab_size": 61,
    "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
}
LONG = SamplingParams(max_tokens=60, logprobs=2, temperature=0.9, seed=3)
# By step: the rank, and its prompt and parameters, or the number among its requests of one to abort.
SCRIPT = {
    0: [(0, PROMPTS[0], LONG), (0, PROMPTS[1], GREEDY), (0, PROMPTS[2], SAMPLED), (0, [3, 3], LONG)],
    9: [(1, PROMPTS[2], attrs.evolve(GREEDY, max_tokens=6)), (1, [5] * 11, LONG)],
    20: [(1, 1)],
    25: [(0, 3)],
    200: [(1, PROMPTS[0], attrs.evolve(SAMPLED, speculate=False))],
}
ABORTED = {(1, 1), (0, 3)}


def engine_for(setting, backend="cpu"):
    options = {
        "tree": {
            "draft": MIXTURE,
            "shape": TREE,
            "overlap": True,
            "kv_tokens": 100,
            "draft_quantize": "auto",
        },
        "planner": {"draft": [MIXTURE, "lookup"], "shape": None},
        "head": {"draft": Head.random(HEAD), "shape": Chain(2), "overlap": True},
        "schedule": {"draft": MIXTURE, "shape": Chain(4), "draft_len_schedule": {1: 4, 2: 2}},
    }[setting]
    return tiny_engine(backend, MIXTURE, chunk_tokens=7, **options)


def play(rank, setting, backend):
    trace, steps, ids, finished = io.StringIO(), [], [], {}
    with engine_for(setting, backend) as engine:
        TraceWriter(trace, ranks=engine.ranks).attach(engine.loop)
        engine.observe(steps.append)
        for number in itertools.count():
            for owner, *action in SCRIPT.get(number, ()):
                if owner == rank:
                    ids.append(engine.submit(*action)) if action[1:] else engine.abort(ids[action[0]])
            finished |= {event.request_id: event.result for event in engine.step() if event.result}
            if number >= max(SCRIPT) and not engine.busy:
                break
        held = engine.loop.scheduler.ledger.held
    counts = [(step.row.target, step.plan.batch) for step in steps]
    return [finished[request] for request in ids], counts, held, trace.getvalue()


@pytest.mark.parametrize(
    ("ranks", "setting", "backend"),
    [
        (2, "tree", "cpu"),
        (2, "planner", "cpu"),
        (2, "head", "cpu"),
        (3, "schedule", "cpu"),
        (2, "tree", "reference"),
    ],
)
def test_uneven_ranks_give_what_one_process_gives(tmp_path, ranks, setting, backend):
    played = results(ranks, play, setting, backend)
    alone = tiny_engine(backend, MIXTURE, max_batch=1)
    for rank, (finished, _, held, trace) in enumerate(played):
        requests = [
            action[1:]
            for actions in SCRIPT.values()
            for action in actions
            if action[0] == rank and action[2:]
        ]
        for number, ((prompt, params), result) in enumerate(zip(requests, finished, strict=True)):
            (expected,) = alone.generate([prompt], params)
            assert result.finish_reason == ("abort" if (rank, number) in ABORTED else expected.finish_reason)
            length = len(result.token_ids) if (rank, number) in ABORTED else None
            cut = attrs.evolve(
                expected, token_ids=expected.token_ids[:length], logprobs=expected.logprobs[:length]
            )
            if cut.token_ids:
                assert_same_output(backend, [result], [cut])
        assert not held
        (tmp_path / f"{rank}.jsonl").write_text(trace)

    first, second = (counts for _, counts, _, _ in played[:2])
    # Each has been empty while the other worked, and both have worked at once.
    meetings = {(ours > 0, theirs > 0) for (_, ours), (_, theirs) in zip(first, second, strict=True)}
    assert meetings == set(itertools.product((False, True), repeat=2))
    assert sum(result.stats.drafted for result in played[0][0]) > 0
    report = check_trace(*sorted(tmp_path.glob("*.jsonl")))
    assert (report.ok, report.ranks, "lockstep" in report.checked) == (True, ranks, True), report


def weight_bytes(rank):
    backend, models = CpuBackend(threads=1), []
    load = backend.load
    backend.load = lambda *arguments: models.append(load(*arguments)) or models[-1]
    reads = []
    tiny_engine(backend, MIXTURE, progress=lambda name, done, total: reads.append(total)).close()
    return models[0].weight_bytes, len(reads)


def test_each_rank_reads_and_holds_half_of_the_experts():
    whole_bytes, whole_reads = weight_bytes(0)
    tensors = 3 * 6 * 3  # Layers, experts and projections, each [128, 128] in bfloat16.
    assert tensors * 128 * 128 * 2 > 0.75 * whole_bytes
    assert results(2, weight_bytes) == [(whole_bytes - tensors * 128 * 128, whole_reads - tensors // 2)] * 2


def generate_twice(rank, dense):
    """Rank 1 first has no prompts, and then closes while rank 0 has just begun."""
    outputs = []
    for _ in range(2):
        with tiny_engine("cpu", TARGET if dense else MIXTURE, draft="lookup", distributed=True) as engine:
            outputs += tokens(engine.generate([] if rank else PROMPTS, GREEDY))
            outputs += [] if rank else tokens(engine.generate(PROMPTS[:1], GREEDY))
    return outputs, engine.rank, engine.ranks, torch.distributed.is_initialized()


@pytest.mark.parametrize("dense", [False, True])
def test_generate_and_close_wait_for_the_other_ranks(dense):
    expected, *_ = generate_twice(0, dense)
    assert results(2, generate_twice, dense) == [(expected, 0, 2, False), ([], 1, 2, False)]


def on_its_own(rank):
    engine = tiny_engine("cpu", MIXTURE, distributed=False, max_batch=1 + rank)
    return engine.ranks, tokens(engine.generate(PROMPTS[rank:], GREEDY))[-1]


def test_an_engine_can_stay_out_of_the_group():
    assert results(2, on_its_own) == [on_its_own(0)] * 2


def refusing(prompt_ids, output_ids, logits):
    raise KeyError("mine")


def with_a_failing_request(rank):
    with tiny_engine("cpu", MIXTURE, draft="lookup") as engine:
        return engine.generate(PROMPTS, attrs.evolve(GREEDY, logits_processors=[refusing] * rank))


def test_a_request_that_fails_costs_the_other_rank_nothing():
    healthy, failing = results(2, with_a_failing_request)
    assert_same_output("cpu", healthy, with_a_failing_request(0))
    assert {result.finish_reason for result in failing} == {"error"}


def asynchronously(rank):
    async def run():
        async with AsyncEngine(tiny_engine("cpu", MIXTURE, draft="lookup", rank_timeout=60)) as engine:
            await asyncio.sleep(0.2 * rank)
            return await engine.generate(PROMPTS[rank], SAMPLED)

    return asyncio.run(run())


def test_an_idle_async_engine_serves_the_other_rank():
    assert_same_output(
        "cpu", results(2, asynchronously), tiny_engine("cpu", MIXTURE).generate(PROMPTS[:2], SAMPLED)
    )


def on_a_stand_in_gpu(rank, directory, capability):
    backend, steps = stand_in_backend(capability=capability), []
    with tiny_engine(
        backend, Checkpoint.open(directory), draft="lookup", shape=Chain(2), max_batch=2, chunk_tokens=10
    ) as engine:
        engine.observe(steps.append)
        prompts = [PROMPTS[::2], [[4]]][rank]
        params = [SamplingParams(max_tokens=[9, 3][rank], logprobs=1, logit_bias={8: 100})] * len(prompts)
        outputs = engine.generate(prompts, params)
        drain(engine)
    empty = {step.row.target for step in steps if not step.plan.batch}
    return outputs, backend.replayed, backend.eager.keys() - {Phase.EXTEND}, empty


@pytest.mark.parametrize(("capability", "tolerance"), [((9, 0), 0.05), ((10, 0), 0.5)])
def test_on_cuda_every_rank_replays_the_same_graphs(tmp_path, capability, tolerance):
    write_compressed_tensors(tmp_path, "qwen3_moe", num_experts_per_tok=6)
    together = results(2, on_a_stand_in_gpu, tmp_path, capability)
    for rank, (outputs, replayed, eager, _) in enumerate(together):
        assert (replayed, eager) == (together[0][1], set())
        expected = on_a_stand_in_gpu(rank, tmp_path, capability)[0]
        ours, theirs = ([record.logprob for r in run for record in r.logprobs] for run in (outputs, expected))
        assert ours == pytest.approx(theirs, abs=tolerance)
    _, replayed, _, empty = together[1]
    assert {Phase.EXTEND, Phase.VERIFY} <= empty
    assert replayed[Phase.VERIFY]
