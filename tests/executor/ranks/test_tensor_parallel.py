"""Real processes over gloo, each with a share of every layer, against one process."""

import contextlib
import functools
import io
import itertools
import json
import math
import time

import attrs
import httpx2
import pytest
from gguf import GGMLQuantizationType
from transformers import AutoTokenizer

from executor import Checkpoint, Drafter, Drafts, Engine, Head, SamplingParams
from executor.backends.kernel_table import choose_kernels
from executor.cli import app
from executor.models.division import divided
from executor.models.formats.scheme import Scheme
from executor.models.shares import Share, Shares
from executor.models.weights import as_floats
from phases import Chain, InvalidInputError, Phase, RankError, RuleViolationError
from tests.executor.backends.cuda.stand_in import stand_in_backend
from tests.executor.models import quantized_checkpoints
from tests.executor.models.families import FAMILIES, SIZES, build
from tests.executor.models.gguf_files import write_gguf
from tests.executor.ranks.launch import SECONDS, free_port, results, started
from tests.executor.test_conformance import GREEDY, SAMPLED, assert_same_output
from tests.executor.test_real_model import MODEL
from tests.executor.tiny import PROMPTS, TARGET, TREE, drain, tiny_engine

pytestmark = pytest.mark.slow

HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
EXPERTS = {"num_experts": 4, "num_local_experts": 4}
LONG = SamplingParams(max_tokens=30, logprobs=2, temperature=0.9, seed=3)
SHARED = [5, 6, 7, 8, 9] * 5
REQUESTS = [([*SHARED, 1], LONG), (PROMPTS[0], LONG), (PROMPTS[2], SAMPLED), ([*SHARED, 2], GREEDY)]
DENSE, MIXTURE, HYBRID = "llama-biased", "granitemoe", "qwen3_5_moe"


def model(family, **changes):
    return Checkpoint.random(SIZES | FAMILIES[family] | HEADS | EXPERTS | changes)


def crowded(ranks, family, backend):
    """A drafter, the prefix cache and preemption all have their part."""
    target = model(family)
    options = {"draft": target, "shape": TREE, "overlap": True, "kv_tokens": 100, "chunk_tokens": 16}
    with tiny_engine(backend, target, tensor_parallel=ranks, **options) as engine:
        if engine.is_follower:
            return None
        return engine.generate(*zip(*REQUESTS, strict=True)) + engine.generate([[*SHARED, 3]], GREEDY)


def briefly(ranks, target, backend="cpu", **options):
    target = model(target) if isinstance(target, str) else target
    target = target if isinstance(target, Checkpoint) else Checkpoint.open(target)
    with tiny_engine(backend, target, tensor_parallel=ranks, **options) as engine:
        return (
            None if engine.is_follower else engine.generate([PROMPTS[2]], attrs.evolve(GREEDY, max_tokens=6))
        )


def with_a_head(ranks):
    layers = {"num_hidden_layers": 1, "draft_vocab_size": 61, "eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    target = model(DENSE, num_hidden_layers=3)
    return briefly(ranks, target, draft=Head.random(SIZES | layers), shape=Chain(2))


def run_all(rank, ranks, cases):
    return [case(ranks) for case in cases]


def compare(ranks, cases):
    """One launch runs every case. Each is named by its back end first."""
    together = results(ranks, run_all, ranks, list(cases.values()))[0]
    for (name, case), ours in zip(cases.items(), together, strict=True):
        try:
            assert_same_output(name[0], ours, case(1))
        except AssertionError as error:
            error.add_note(f"in the case {name}")
            raise
    return dict(zip(cases, together, strict=True))


@pytest.mark.parametrize(("ranks", "backends"), [(2, ["cpu", "reference"]), (4, ["cpu"])])
def test_ranks_give_one_process_s_tokens(ranks, backends):
    cases = {
        (backend, family): functools.partial(crowded, family=family, backend=backend)
        for backend, family in itertools.product(backends, (DENSE, MIXTURE, HYBRID))
    }
    for name, finished in compare(ranks, cases).items():
        for count in ("accepted", "cached_tokens", "preemptions"):
            assert sum(getattr(result.stats, count) for result in finished), (name, count)


def test_every_family_and_format_divides(tmp_path):
    cases = {
        (backend, family): functools.partial(briefly, target=family, backend=backend)
        for backend, family in itertools.product(("cpu", "reference"), FAMILIES)
    }
    cases["cpu", "head"] = with_a_head
    cases["cpu", "self"] = functools.partial(briefly, target=HYBRID, draft="self:0-1", shape=Chain(2))
    cases["cpu", "q4_k"] = functools.partial(briefly, target=DENSE, quantize="q4_k")
    # GGUF interleaves a Llama's rotated rows, and tiles the recurrent heads.
    for family, changes in ("mistral", {}), ("qwen3_5", {}), ("qwen3_5", {"linear_num_value_heads": 6}):
        path = tmp_path / f"{family}{len(changes)}.gguf"
        write_gguf(path, build(family, **changes), GGMLQuantizationType.Q8_0)
        cases["cpu", path.name] = functools.partial(briefly, target=path)
    quantized_checkpoints.write("awq", awq := tmp_path / "awq")
    for backend in ("cpu", "reference"):
        cases[backend, "awq"] = functools.partial(briefly, target=awq, backend=backend)
    compare(2, cases)


@pytest.mark.parametrize("case", ["awq", "w4a16-asymmetric", "w8a8-static", "fp8-block"])
def test_a_share_of_a_quantised_weight_is_cut_before_it_is_unpacked(tmp_path, monkeypatch, case):
    quantized_checkpoints.write(case, tmp_path)
    checkpoint, cuts, cut = Checkpoint.open(tmp_path), [], Scheme.cut
    monkeypatch.setattr(Scheme, "cut", lambda *given: cuts.append(cut(*given)) or cuts[-1])
    source = checkpoint.open_weights()
    for share in divided(checkpoint.description, 1, 2, splits_sums=True).weights:
        if isinstance(share, Share):
            rows = list(itertools.chain(*share.runs))
            assert as_floats(Shares(source).read(share)).equal(as_floats(source.read(share.whole))[rows])
    # Blocks of 128 do not fit half of every matrix.
    assert any(cuts)
    assert all(cuts) == (case != "fp8-block")


@pytest.mark.parametrize("splits_sums", [False, True])
@pytest.mark.parametrize("family", [DENSE, MIXTURE, HYBRID, "lfm2"])
def test_a_rank_holds_its_share_of_the_layers(family, splits_sums):
    def values(description):
        matrices = (weight for weight in description.weights if "layers" in weight.name and weight.shape[1:])
        return sum(math.prod(weight.shape) for weight in matrices)

    whole = model(family, num_key_value_heads=4, linear_num_key_heads=4).description
    assert values(divided(whole, 3, 4, splits_sums=splits_sums)) / values(whole) == pytest.approx(
        0.25, abs=0.01
    )


@pytest.mark.parametrize(
    ("family", "changes", "ranks", "named"),
    [
        (DENSE, {}, 8, "4 attention heads"),
        (DENSE, {"num_attention_heads": 6, "num_key_value_heads": 3}, 2, "3 KV heads"),
        (DENSE, {"intermediate_size": 130}, 4, "130 inputs of model.layers.1.mlp.down_proj.weight"),
        (MIXTURE, {"num_local_experts": 6}, 4, "6 experts"),
        (HYBRID, {"linear_num_value_heads": 6}, 4, "6 recurrent value heads"),
    ],
)
def test_a_size_that_does_not_divide_is_named(family, changes, ranks, named):
    with pytest.raises(InvalidInputError, match=f"^{named} do not divide among {ranks} ranks"):
        divided(model(family, **changes).description, 0, ranks, splits_sums=False)


def test_the_job_must_have_that_many_ranks():
    with pytest.raises(InvalidInputError, match=r"has 1 rank.*torchrun --nproc-per-node 2"):
        tiny_engine(tensor_parallel=2)


def on_a_stand_in_gpu(rank, ranks, directory):
    """Every expert is chosen, since rounding may change which of two comes first."""
    runs = []
    for target in model(HYBRID, num_experts_per_tok=4), Checkpoint.open(directory):
        backend = stand_in_backend()
        options = {"draft": "lookup", "shape": Chain(2), "max_batch": 1, "tensor_parallel": ranks}
        params = attrs.evolve(GREEDY, max_tokens=6, logit_bias={8: 100})
        with tiny_engine(backend, target, **options) as engine:
            finished = [] if rank else engine.generate([PROMPTS[2]], params)
        runs.append((finished, backend.replayed, backend.eager.keys() - {Phase.EXTEND}))
    return runs


def test_on_cuda_the_collectives_are_in_the_graphs(tmp_path):
    """Floats are all-reduced, and quantised weights all-gathered."""
    quantized_checkpoints.write("awq", tmp_path)
    runs = zip(*results(2, on_a_stand_in_gpu, 2, tmp_path), on_a_stand_in_gpu(0, 1, tmp_path), strict=True)
    for (finished, replayed, eager), other, (expected, *_) in runs:
        assert_same_output("cuda", finished, expected)
        assert (replayed, eager) == other[1:]
        assert (bool(replayed[Phase.VERIFY]), eager) == (True, set())


def refusal(call, *arguments):
    with pytest.raises(InvalidInputError) as refused:
        call(*arguments)
    return str(refused.value)


def with_unlike_clocks(rank):
    """By its own clock, rank 1 would find every row dear. Rank 0 also idles for longer than the timeout."""
    steps, options = [], {"draft": TARGET, "shape": None, "max_slowdown": 2.0}
    with tiny_engine(tensor_parallel=2, **options) as engine:
        ticks = itertools.count()
        engine.loop.scheduler.clock = lambda: float(next(ticks)) ** (1 + 2 * rank)
        engine.observe(steps.append)
        if rank:
            refused = refusal(engine.submit, [1])
            engine.peers.group.seconds = 0.05  # This holds only until the first step.
            engine.follow()
        else:
            refused = refusal(engine.submit, [1], SamplingParams(logits_processors=[print]))
            time.sleep(0.3)
            unseeded = SamplingParams(max_tokens=40, temperature=1.0, logit_bias={3: 1.0})
            _, aborted, _ = (engine.submit(prompt, unseeded) for prompt in PROMPTS)
            for _ in range(12):
                engine.step()
            engine.abort(aborted)
            drain(engine)
    rows = [(step.row.target, [entry.rows for entry in step.plan.entries], step.picks) for step in steps]
    return rows, refused


def test_rank_0_s_requests_seeds_aborts_and_timings_are_everyone_s():
    (ours, processors), (theirs, requests) = results(2, with_unlike_clocks)
    assert ours == theirs
    assert Phase.VERIFY in {phase for phase, *_ in ours}
    assert "cannot send logits_processors" in processors
    assert "rank 0 takes all requests" in requests


class Knowing(Drafter):
    """Only rank 0's drafts are right."""

    def __init__(self, answer, rank):
        self.answer, self.rank = answer, rank

    def propose(self, plan):
        (entry,) = plan.entries
        ahead = self.answer[len(entry.tokens) - entry.prompt_len :][: entry.rows]
        return Drafts([[(token + self.rank) % 61 for token in ahead]])


def with_unlike_drafts(rank, answer):
    emitted = []
    with (
        tiny_engine(tensor_parallel=2, draft=Knowing(answer, rank), shape=Chain(3)) as engine,
        pytest.raises(RuleViolationError, match="rank 1 has other requests, tokens or rows"),
    ):
        engine.follow() if rank else emitted.extend(engine.stream(PROMPTS[0], GREEDY))
    return [record for event in emitted for record in event.logprobs]


def test_ranks_that_part_are_stopped_before_any_output_is_wrong():
    (expected,) = tiny_engine().generate(PROMPTS[:1], GREEDY)
    assert results(2, with_unlike_drafts, expected.token_ids)[0] == expected.logprobs[:5]


_KEPT = []  # An engine that was collected would drop its connections before its process is killed.


def until_the_other_dies(rank, dying):
    _KEPT.append(engine := tiny_engine(tensor_parallel=2))
    if rank == dying:
        return "ready"
    return engine.follow() if rank else engine.generate(PROMPTS)


@pytest.mark.parametrize("dying", [0, 1])
def test_a_lost_rank_is_a_rank_error(dying):
    with started(2, until_the_other_dies, dying) as running:
        assert running[dying][1]() == "ready"
        running[dying][0].kill()
        assert isinstance(running[1 - dying][1](), RankError)


def run_commands(rank, commands):
    with contextlib.redirect_stdout(printed := io.StringIO()), contextlib.suppress(SystemExit):
        for command in commands:
            app(command, standalone_mode=False)
    return printed.getvalue()


def test_only_rank_0_prints_and_listens(tmp_path):
    tokenizer, port = AutoTokenizer.from_pretrained(MODEL), free_port()
    build(DENSE, vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    with Engine.from_pretrained(tmp_path, backend="cpu") as engine:
        (expected,) = engine.generate(["one two"], SamplingParams(max_tokens=5, regex="[a-z ]+"))
        (plain,) = engine.generate(["one two"], SamplingParams(max_tokens=5))
    options = [f"--model={tmp_path}", "--backend=cpu", "--draft=none", "--tensor-parallel=2"]
    generate = ["generate", *options, "--raw", "--max-tokens=5", "--regex=[a-z ]+", "--json", "one two"]
    with started(2, run_commands, [generate, ["serve", *options, f"--port={port}"]]) as running:
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + SECONDS
        while not is_healthy(url):
            assert time.monotonic() < deadline
            time.sleep(0.2)
        running[1][0].terminate()  # It must stay for rank 0.
        body = {"model": str(tmp_path), "prompt": "one two", "max_tokens": 5, "temperature": 0}
        answer = httpx2.post(f"{url}/v1/completions", json=body, timeout=SECONDS).json()
        assert answer["choices"][0]["text"] == plain.text
        running[0][0].terminate()
        first, second = (result() for _, result in running)
    assert json.loads(first.splitlines()[0])["token_ids"] == expected.token_ids
    assert (f"{url}/v1" in first, second) == (True, "")


def is_healthy(url):
    with contextlib.suppress(httpx2.TransportError):
        return httpx2.get(f"{url}/health").is_success
    return False


def test_the_invariant_mode_refuses_a_divided_model():
    share = divided(model(DENSE).description, 0, 2, splits_sums=True)
    with pytest.raises(InvalidInputError, match="the sums of tensor parallelism"):
        choose_kernels(share, "cuda", (9, 0), allowed=["batch-invariant"])
