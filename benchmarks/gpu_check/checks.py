"""These checks test correctness on a real GPU. Each returns its figures, with `passed` among them."""

import functools
import random
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch

from benchmarks.gpu_check.families import CONFIGS, family_model
from benchmarks.gpu_check.models import (
    FAMILIES,
    LARGE,
    SMALL,
    nvfp4_mixture,
    random_head,
    random_model,
    windowed_model,
)
from benchmarks.gpu_check.quantized import quantized_models
from executor import Checkpoint, Engine, Result, SamplingParams
from executor.backends.base import Backend
from executor.backends.cuda import CudaBackend
from executor.backends.cuda.gpu import Gpu
from executor.backends.kernel_table import KERNELS, Capability
from executor.backends.reference import ReferenceBackend
from executor.engine.drafters import Draft
from executor.models.description import Precision
from executor.models.operations import DeltaRule
from executor.testing.shadow import ShadowedBackend
from phases import Chain, DynamicTree, InvalidInputError, Phase, StaticTree
from phases.contract.kernels import GATE_UP
from phases.host.shapes import DraftShape

Figures = dict[str, Any]

MAX_ERROR = 0.05  # This limits the error of a row of logits, relative to its norm.
MAX_DELTA_ERROR = 0.15  # A delta net norms heads whose outputs are near 0, which gives up to 0.07.
MAX_FP4_ERROR = 0.3  # Rounding inputs to four bits gives about 0.2.
MAX_FP8_ERROR = 0.15  # Rounding inputs to FP8 gives about 0.07.
NEAR_TIE = 0.25  # It is measured in logits, whose standard deviation is about 1.
TREE = StaticTree([[0], [1], [0, 0], [0, 1], [1, 0], [0, 0, 0]])
DYNAMIC = DynamicTree(depth=5, top_k=4, nodes=8)
ROUND = (Phase.DECODE, Phase.DRAFT, Phase.VERIFY, Phase.DRAFT_EXTEND)
SAMPLED = SamplingParams(
    max_tokens=20, temperature=0.8, seed=1, top_p=0.9, repetition_penalty=1.1, logprobs=2
)


def prompts(*lengths: int) -> list[list[int]]:
    generator = random.Random(0)
    return [[generator.randrange(SMALL["vocab_size"]) for _ in range(length)] for length in lengths]


def _small_engine(
    target: Checkpoint, draft: Draft, backend: Backend, shape: DraftShape | None, **more: Any
) -> Engine:
    sizes: dict[str, Any] = {"max_context": 1024, "max_batch": 4, "kv_tokens": 2048, "chunk_tokens": 256}
    return Engine(target, draft=draft, backend=backend, shape=shape, **sizes | more)


def _errors(results: list[Result]) -> list[str]:
    return [result.error for result in results if result.error]


def shadowed(
    target: Checkpoint,
    draft: Draft,
    shape: DraftShape,
    oracle: Callable[[], Backend],
    max_error: float = MAX_ERROR,
    **more: Any,
) -> Figures:
    """Compare every forward of a mixed, padded batch with the oracle's, with graphs and overlap on."""
    cuda = CudaBackend()
    backend = ShadowedBackend(cuda, oracle())
    params = [SamplingParams(max_tokens=14), SAMPLED, SamplingParams(max_tokens=24, speculate=False)]
    with _small_engine(target, draft, backend, shape, overlap=True, **more) as engine:
        results = engine.generate(prompts(9, 300, 31), params)
    covered = {Phase.EXTEND, *ROUND} == backend.errors.keys() and all(cuda.replayed[phase] for phase in ROUND)
    return {
        "passed": covered and max(backend.errors.values()) < max_error and not _errors(results),
        "relative_error": {phase: round(error, 4) for phase, error in backend.errors.items()},
        "replayed": dict(cuda.replayed),
        "eager": dict(cuda.eager),
        "accepted_of_drafted": [[result.stats.accepted, result.stats.drafted] for result in results],
        "errors": _errors(results),
    }


def family_checks(oracle: Callable[[], Backend]) -> Mapping[str, Callable[[], Figures]]:
    """Each model drafts for itself, so that paths are accepted and a drafter's states are checked too."""
    checks = {}
    for name in CONFIGS:
        model = family_model(name)
        has_delta_nets = any(isinstance(own, DeltaRule) for own in model.description.recurrences)
        for kind, shape in (("chain", Chain(3)), ("tree", TREE)):
            checks[f"{name}, {kind}, against reference"] = functools.partial(
                shadowed, model, model, shape, oracle, MAX_DELTA_ERROR if has_delta_nets else MAX_ERROR
            )
    return checks


def expert_kernels(oracle: Callable[[], Backend]) -> Mapping[str, Callable[[], Figures]]:
    """Check each kernel that this GPU can decode with, beside a prefill kernel of the same weight layout."""
    model, drafter, checks = nvfp4_mixture(), random_model(FAMILIES["Qwen3"]), {}
    capability = Gpu().capability
    for entry in (entry for entry in KERNELS if entry.experts):
        if entry.unfit(model.description, "cuda", capability) is None and entry.kernel.serves(
            Phase.DECODE, entry.kernel.layout
        ):
            names = [
                entry.kernel.name,
                "grouped-mm-eager" if entry.kernel.layout == GATE_UP else "cutlass-nvfp4",
            ]
            checks[f"experts with {names[0]}, against reference"] = functools.partial(
                shadowed,
                model,
                drafter,
                TREE,
                oracle,
                MAX_FP4_ERROR if entry.keeps else MAX_ERROR,
                kernels=names,
            )
    return checks


def quantized_kernels(
    oracle: Callable[[], Backend], capability: Capability
) -> Mapping[str, Callable[[], Figures]]:
    """Check each FP8 and integer kernel that this GPU has. The model drafts for itself, with the same one."""
    return {
        f"{entry.kernel.name}, tree, against reference": functools.partial(
            shadowed,
            model,
            model,
            TREE,
            oracle,
            MAX_FP8_ERROR if model.description.precision is Precision.FP8 else MAX_ERROR,
            kernels=[entry.kernel.name],
        )
        for model in quantized_models()
        for entry in KERNELS
        if entry.keeps and entry.unfit(model.description, "cuda", capability) is None
    }


def overlap_against_none(shape: DraftShape) -> Figures:
    """Greedy tokens are equal up to the first near-tie, and without speculation equal throughout."""
    model, runs = random_model(SMALL), []
    params = SamplingParams(max_tokens=48, logprobs=2, frequency_penalty=0.1)
    for overlap in (False, True):
        with _small_engine(model, model, CudaBackend(), shape, overlap=overlap) as engine:
            both = (params, attrs.evolve(params, speculate=False))
            runs.append([result for own in both for result in engine.generate(prompts(9, 40, 77), own)])
    gaps = [_gap_at_first_difference(*pair) for pair in zip(*runs, strict=True)]
    acceptance = [sum(r.stats.accepted for r in run) / sum(r.stats.drafted for r in run) for run in runs]
    alike = all(gap is None or gap < NEAR_TIE for gap in gaps[:3]) and gaps[3:] == [None] * 3
    return {
        "passed": alike and acceptance[1] > 0.8 * acceptance[0] and not _errors(runs[0] + runs[1]),
        "gap_at_first_difference": gaps,
        "self_acceptance_without_and_with": [round(share, 3) for share in acceptance],
    }


def _gap_at_first_difference(one: Result, other: Result) -> float | None:
    pairs = zip(one.logprobs or (), other.logprobs or (), strict=True)
    return next((abs(a.top[0][1] - a.top[1][1]) for a, b in pairs if a.token_id != b.token_id), None)


class _CountingGpu(Gpu):
    waits = 0

    def download(self, tensors: Any) -> tuple[list[torch.Tensor], Callable[[], None]]:
        self.waits += 1
        return super().download(tensors)


def one_wait_per_round(draft: Draft, shape: DraftShape | None, target: Checkpoint | None = None) -> Figures:
    """Torch raises on any implicit wait, and the explicit ones are counted."""
    model, gpu = target or random_model(SMALL), _CountingGpu()
    with _small_engine(model, draft, CudaBackend(gpu=gpu), shape) as engine:
        phases: list[str] = []
        engine.loop.observers.append(lambda step: phases.append(step.error or step.row.target))
        gpu.waits = 0
        torch.cuda.set_sync_debug_mode("error")
        try:
            engine.generate(prompts(9, 40, 77), [SAMPLED, SAMPLED, attrs.evolve(SAMPLED, speculate=False)])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    rounds = sum(phase in (Phase.EXTEND, Phase.DECODE, Phase.VERIFY) for phase in phases)
    errors = sorted(set(phases) - set(Phase))
    # A commit downloads its lengths too, but they have arrived by the time that the host reads them.
    commits = phases.count(Phase.VERIFY) if model.description.recurrences else 0
    return {
        "passed": gpu.waits <= rounds + commits and not errors,
        "waits": gpu.waits,
        "rounds": rounds,
        "errors": errors,
    }


def memory() -> Figures:
    """The default pool fits the free memory, too large a pool is refused, and `close` returns it all."""
    model, free = random_model(SMALL), Gpu().free_bytes()
    with Engine(model, backend="auto") as engine:
        pool, name = engine.loop.scheduler.config.kv_tokens, engine.backend.name
        finished = engine.generate(prompts(5000), SamplingParams(max_tokens=4))[0].finish_reason
    kept = free - Gpu().free_bytes()
    try:
        Engine(model, backend="cuda", kv_tokens=100_000_000)
        refusal = ""
    except InvalidInputError as error:
        refusal = str(error)
    return {
        "passed": (name, finished) == ("cuda", "length") and kept < 1 << 30 and "out of memory" in refusal,
        "default_kv_tokens": pool,
        "mib_kept_after_close": kept >> 20,
        "refusal": refusal,
    }


def all_checks() -> Mapping[str, Callable[[], Figures]]:
    large, small, windowed = random_model(LARGE), random_model(SMALL), windowed_model()
    hybrid = family_model("Qwen3.5")
    reference, eager = (
        functools.partial(ReferenceBackend, "cuda"),
        functools.partial(CudaBackend, graphs=False),
    )
    return {
        "8B with 1B, chain, against reference": lambda: shadowed(large, small, Chain(5), reference),
        "1B with itself, tree, against reference": lambda: shadowed(small, small, TREE, reference),
        "window and soft cap, tree, against reference": lambda: shadowed(windowed, windowed, TREE, reference),
        "EAGLE-3 head, dynamic tree, against reference": lambda: shadowed(
            small, random_head(), DYNAMIC, reference
        ),
        **{
            f"{name}, tree, against reference": functools.partial(
                shadowed, random_model(own), small, TREE, reference
            )
            for name, own in FAMILIES.items()
        },
        **family_checks(reference),
        **expert_kernels(reference),
        **quantized_kernels(reference, Gpu().capability),
        "graphs against eager, chain": lambda: shadowed(small, small, Chain(5), eager),
        "graphs against eager, tree": lambda: shadowed(small, small, TREE, eager),
        "overlap against none, chain": lambda: overlap_against_none(Chain(5)),
        "overlap against none, tree": lambda: overlap_against_none(TREE),
        "one wait per round, chain": lambda: one_wait_per_round(small, Chain(5)),
        "one wait per round, tree": lambda: one_wait_per_round(small, TREE),
        "one wait per round, head, dynamic tree": lambda: one_wait_per_round(random_head(), DYNAMIC),
        "one wait per round, two drafters, planner": lambda: one_wait_per_round([small, "lookup"], None),
        "one wait per round, recurrent, tree": lambda: one_wait_per_round(hybrid, TREE, hybrid),
        "memory": memory,
    }
