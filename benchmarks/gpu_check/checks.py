"""These checks test correctness. Each returns its figures, with `passed` among them."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any
from unittest import mock

import attrs

from benchmarks.gpu_check.rig import Figures, Rig
from executor import Checkpoint, Engine, Head, Result, SamplingParams
from executor.backends.reference import ReferenceBackend
from executor.engine.drafters import Draft
from executor.models.description import Description, Precision
from executor.models.heads.block import BlockConfig
from executor.models.operations import DeltaRule
from executor.models.weights import as_floats
from executor.testing.shadow import ShadowedBackend
from phases import Chain, DynamicTree, InvalidInputError, Phase, StaticTree
from phases.host.shapes import DraftShape
from phases.loop import Step

MAX_ERROR = 0.05  # This limits the error of a row of logits, relative to its norm.
MAX_DELTA_ERROR = 0.15  # A delta net norms heads whose outputs are near 0, which gives up to 0.07.
# Rounding inputs to four bits gives about 0.2, and to FP8 about 0.07.
MAX_ROUNDED_ERRORS = {Precision.NVFP4: 0.3, Precision.FP8: 0.15}
NEAR_TIE = 0.25  # It is measured in logits, whose standard deviation is about 1.
TREE = StaticTree([[0], [1], [0, 0], [0, 1], [1, 0], [0, 0, 0]])
DYNAMIC = DynamicTree(depth=4, top_k=4, nodes=8)
ROUND = (Phase.DECODE, Phase.DRAFT, Phase.VERIFY, Phase.DRAFT_EXTEND)
GREEDY = SamplingParams(max_tokens=8, logprobs=2)
SAMPLED = attrs.evolve(GREEDY, temperature=0.8, seed=1, top_p=0.9, repetition_penalty=1.1)
PLAIN = SamplingParams(max_tokens=11, speculate=False)  # It outlasts the others, and so ends in `DECODE`.


def errors(results: Sequence[Result]) -> list[str]:
    return [result.error for result in results if result.error]


def compile_kernels(rig: Rig, models: Sequence[Checkpoint]) -> Figures:
    rig.backend().prepare([model.description for model in models])
    return {}


def _max_error(description: Description) -> float:
    if any(isinstance(own, DeltaRule) for own in description.recurrences):
        return MAX_DELTA_ERROR
    return MAX_ROUNDED_ERRORS.get(description.precision, MAX_ERROR)


def _observed(engine: Engine) -> list[Step]:
    steps: list[Step] = []
    engine.loop.observers.append(steps.append)
    return steps


def shadowed(
    rig: Rig,
    target: Checkpoint,
    draft: Draft,
    shape: DraftShape,
    *,
    phases: Collection[str] = ROUND,
    against_eager: bool = False,
    **options: Any,
) -> Figures:
    """Compare every forward of a mixed, padded batch with `reference`'s, with graphs and overlap on."""
    cuda = rig.backend()
    backend = ShadowedBackend(
        cuda, rig.backend(graphs=False) if against_eager else ReferenceBackend(rig.device)
    )
    with rig.engine(target, backend, draft=draft, shape=shape, overlap=True, **options) as engine:
        steps = _observed(engine)
        results = engine.generate(rig.prompts(9, 300, 31), [GREEDY, SAMPLED, PLAIN])
    compared = {Phase.EXTEND, *phases}
    if isinstance(draft, Head) and isinstance(draft.config, BlockConfig):
        compared.remove(Phase.DRAFT_EXTEND)  # It only writes KV, which shows in `DRAFT`.
    covered = compared == backend.errors.keys() and all(cuda.replayed[own] for own in phases)
    is_close = max(backend.errors.values(), default=0) < _max_error(target.description)
    reports = [step.outcome.report for step in steps if step.outcome and step.plan.picking]
    return {
        "passed": covered and is_close and not errors(results) and not any(step.error for step in steps),
        "relative_error": {phase: round(error, 4) for phase, error in backend.errors.items()},
        "target_kernels": sorted({forward.kernel for report in reports for forward in report.forwards}),
        "replayed": dict(cuda.replayed),
        "eager": dict(cuda.eager),
        "accepted_of_drafted": [[result.stats.accepted, result.stats.drafted] for result in results],
        "errors": sorted({step.error for step in steps if step.error}) + errors(results),
    }


def in_graphs(
    rig: Rig, target: Checkpoint, draft: Draft, shape: DraftShape | None, phases: Collection[str]
) -> Figures:
    """Only prompts run eagerly, and the host waits once in a round. Torch raises on any hidden wait."""
    backend = rig.backend()
    # Every drafter can propose one token over and over, so that request's drafts are accepted.
    repeating = attrs.evolve(GREEDY, logit_bias={0: 100})
    with rig.engine(target, backend, draft=draft, shape=shape) as engine:
        steps = _observed(engine)
        counting = mock.patch.object(backend.gpu, "download", wraps=backend.gpu.download)
        with counting as download, rig.refusing_hidden_waits():
            results = engine.generate(rig.prompts(9, 40, 77), [repeating, SAMPLED, PLAIN])
    rounds = sum(bool(step.plan.picking) for step in steps)
    # A commit downloads its lengths too, but the host reads them only once the next forward is launched.
    commits = sum(step.plan.phase == Phase.VERIFY for step in steps) if target.description.recurrences else 0
    with_prompts = (s.plan.phase for s in steps if any(e.start < e.prompt_len for e in s.plan.entries))
    eager = backend.eager.copy()
    eager.subtract(with_prompts)
    failures = sorted({step.error for step in steps if step.error}) + errors(results)
    is_graphed = all(backend.replayed[phase] and eager[phase] <= 0 for phase in phases)
    return {
        "passed": is_graphed and download.call_count <= rounds + commits and not failures,
        "waits": download.call_count - commits,
        "rounds": rounds,
        "replayed": dict(backend.replayed),
        "eager_without_prompts": dict(+eager),
        "errors": failures,
    }


def alike(results: Sequence[Result], expected: Sequence[Result]) -> Figures:
    """Greedy runs agree if their best logprobs do, up to and at the first near-tie that parts them."""
    differences = []
    for one, other in zip(results, expected, strict=True):
        for ours, theirs in zip(one.logprobs or (), other.logprobs or (), strict=True):
            differences += [abs(a[1] - b[1]) for a, b in zip(ours.top, theirs.top, strict=True)]
            if ours.token_id != theirs.token_id:
                differences.append(theirs.top[0][1] - theirs.top[1][1])
                break
    failures = errors([*results, *expected])
    return {
        "passed": not failures and max(differences) < NEAR_TIE,
        "largest_logprob_difference": round(max(differences, default=0), 4),
        "errors": failures,
    }


def shared_prefixes(rig: Rig, model: Checkpoint) -> Figures:
    """Requests list the same cached pages in one graph, and must get what they get without the cache."""
    shared, *ends = rig.prompts(300, 5, 9, 20)
    prompts, runs = [shared + end for end in ends], []
    for cache in (True, False):
        with rig.engine(model, draft=model, shape=Chain(3), prefix_cache=cache) as engine:
            for _ in range(1 + cache):
                results = engine.generate(prompts, GREEDY)
        runs.append(results)
    figures, cached = alike(runs[0], runs[1]), [result.stats.cached_tokens for result in runs[0]]
    return figures | {"passed": figures["passed"] and all(cached), "cached_tokens": cached}


def weight_update(rig: Rig, old: Checkpoint, new: Checkpoint) -> Figures:
    """Graphs that were captured before an update must read the new weights."""
    prompts, source = rig.prompts(9, 40), new.open_weights()
    with rig.engine(new) as engine:
        expected = engine.generate(prompts, GREEDY)
    with rig.engine(old) as engine:
        before = engine.generate(prompts, GREEDY)
        engine.update_weights({own.name: as_floats(source.read(own)) for own in new.description.weights})
        after = engine.generate(prompts, GREEDY)
    tokens = [[result.token_ids for result in run] for run in (before, after, expected)]
    return {"passed": tokens[0] != tokens[1] == tokens[2] and not errors(after), "errors": errors(after)}


def overlap_against_none(rig: Rig, model: Checkpoint, shape: DraftShape) -> Figures:
    """Greedy tokens are equal up to the first near-tie, and without speculation equal throughout."""
    params = attrs.evolve(GREEDY, max_tokens=rig.timed_tokens // 4 + 8, frequency_penalty=0.1)
    drafted, plain = [], []
    for overlap in (False, True):
        with rig.engine(model, draft=model, shape=shape, overlap=overlap) as engine:
            drafted.append(engine.generate(rig.prompts(9, 40, 77), params))
            plain.append(engine.generate(rig.prompts(9, 40, 77), attrs.evolve(params, speculate=False)))
    figures = alike(drafted[1], drafted[0])
    acceptance = [sum(r.stats.accepted for r in run) / sum(r.stats.drafted for r in run) for run in drafted]
    is_equal = all(one.token_ids == other.token_ids for one, other in zip(*plain, strict=True))
    is_equal &= not errors(list(itertools.chain(*plain)))
    return figures | {
        "passed": figures["passed"] and is_equal and acceptance[1] > 0.8 * acceptance[0],
        "self_acceptance_without_and_with": [round(share, 3) for share in acceptance],
    }


def memory(rig: Rig, model: Checkpoint) -> Figures:
    """The default pool fits the free memory, too large a pool is refused, and `close` returns it all."""
    free = rig.gpu().free_bytes()
    with Engine(model, backend=rig.backend(), max_batch=max(rig.batch_sizes)) as engine:
        pool = engine.loop.scheduler.config.kv_tokens
        finished = engine.generate(rig.prompts(5000), SamplingParams(max_tokens=4))[0].finish_reason
    kept = free - rig.gpu().free_bytes()
    try:
        Engine(model, backend=rig.backend(), kv_tokens=100_000_000)
        refusal = ""
    except InvalidInputError as error:
        refusal = str(error)
    return {
        "passed": finished == "length" and kept < 1 << 30 and "memory" in refusal,
        "default_kv_tokens": pool,
        "mib_kept_after_close": kept >> 20,
        "refusal": refusal,
    }
