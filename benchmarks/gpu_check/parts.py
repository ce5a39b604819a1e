"""Each part lists its checks. Families, drafters, formats and kernels come from the engine's registries."""

from collections.abc import Callable, Mapping
from functools import partial

from benchmarks.gpu_check import checks, drafters, families, models, quantized, ranks, sampling, timings
from benchmarks.gpu_check.checks import DYNAMIC, TREE, shadowed
from benchmarks.gpu_check.rig import Figures, Rig
from executor.backends.kernel_table import KERNELS
from executor.models.description import Precision
from phases import Chain, Phase

Check = Callable[[], Figures]
Checks = dict[str, Check]

TWO_GPUS = "two-gpus"


def _round(rig: Rig) -> Checks:
    listed: Checks = {
        f"fused sampler, {name}": partial(sampling.fused, rig, name) for name in sampling.FILTERS
    }
    for name in ("qwen3", "qwen3_moe", "gpt_oss"):
        listed[f"invariant mode, {name}"] = partial(sampling.invariant, rig, families.model(rig, name))
    for name in ("llama", "gemma2", "qwen3_5"):
        listed[f"shared prefixes, {name}"] = partial(checks.shared_prefixes, rig, families.model(rig, name))
    for name in ("llama", "qwen3_moe"):
        old, new = (families.model(rig, name, seed) for seed in (0, 1))
        listed[f"weight update, {name}"] = partial(checks.weight_update, rig, old, new)
    return listed


def _speed(rig: Rig) -> Checks:
    return {
        "plain": partial(timings.plain, rig),
        "sampled against greedy": partial(timings.sampled, rig),
        "a round with a head": partial(timings.head_round, rig),
        "invariant against default": partial(timings.invariant, rig),
    }


def _families(rig: Rig) -> Checks:
    """Each model drafts for itself, so that paths are accepted and a drafter's states are checked too."""
    every = {name: families.model(rig, name) for name in families.NAMES}
    listed: Checks = {"kernel compilation": partial(checks.compile_kernels, rig, list(every.values()))}
    for name, model in every.items():
        listed[f"{name}, tree"] = partial(shadowed, rig, model, model, TREE)
        if model.description.recurrences:
            listed[f"{name}, chain"] = partial(shadowed, rig, model, model, Chain(3))
    return listed


def _drafters(rig: Rig) -> Checks:
    listed: Checks = {}
    for name in drafters.NAMES:
        target, draft, phases = drafters.CASES[name](rig)
        if Phase.DRAFT in phases:
            listed[f"{name}, dynamic tree"] = partial(shadowed, rig, target, draft, DYNAMIC, phases=phases)
        in_graphs = partial(checks.in_graphs, rig, target, draft, phases=phases)
        listed[f"{name}, chain, in graphs"] = partial(in_graphs, Chain(3))
        # An assistant runs each node of a tree as a request, which a full batch's graph cannot hold.
        if Phase.DRAFT_EXTEND in phases:
            listed[f"{name}, tree, in graphs"] = partial(in_graphs, TREE)
    return listed


def _weights(rig: Rig) -> Checks:
    listed: Checks = {}
    for entry in KERNELS:
        if entry.backend == "cuda":
            listed[f"kernel {entry.kernel.name}"] = partial(quantized.check_kernel, rig, entry)
    for precision in Precision:
        listed[f"format {precision}"] = partial(quantized.check_format, rig, precision)
    return listed


def _two_gpus(rig: Rig) -> Checks:
    listed: Checks = {"experts": partial(ranks.against_one, rig, families.model(rig, "qwen3_moe"))}
    for name in ("llama", "qwen3_moe", "qwen3_5"):
        model = families.model(rig, name)
        listed[f"tensor parallelism, {name}"] = partial(ranks.against_one, rig, model, tensor_parallel=2)
    return listed


def _llama(rig: Rig) -> Checks:
    large, small, windowed = rig.model(models.LARGE), rig.model(models.SMALL), models.windowed_model(rig)
    listed: Checks = {
        "kernel compilation": partial(checks.compile_kernels, rig, [large, small, windowed]),
        "8B with 1B, chain": partial(shadowed, rig, large, small, Chain(5)),
        "1B with itself, tree": partial(shadowed, rig, small, small, TREE),
        "window and soft cap, tree": partial(shadowed, rig, windowed, windowed, TREE),
    }
    for kind, shape in (("chain", Chain(5)), ("tree", TREE)):
        listed[f"graphs against eager, {kind}"] = partial(
            shadowed, rig, small, small, shape, against_eager=True
        )
        listed[f"overlap against none, {kind}"] = partial(checks.overlap_against_none, rig, small, shape)
    return listed | {
        "two drafters and the planner, in graphs": partial(
            checks.in_graphs, rig, small, [small, "lookup"], None, ()
        ),
        "memory": partial(checks.memory, rig, small),
        "speed of transformers": partial(timings.transformers_speed, rig),
    }


# What has never run on a GPU comes first.
PARTS: Mapping[str, Callable[[Rig], Checks]] = {
    "round": _round,
    "speed": _speed,
    "families": _families,
    "drafters": _drafters,
    "weights": _weights,
    TWO_GPUS: _two_gpus,
    "planner": lambda rig: {"planner against fixed chains": partial(timings.planner, rig)},
    "llama": _llama,
}
