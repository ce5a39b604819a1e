"""`specphase check --model` shows the kernel that each phase would run, from the model's configs alone."""

import re

from executor.backends import resolve_backend
from executor.backends.cuda import gpu_weight_bytes
from executor.backends.cuda.gpu import Gpu
from executor.backends.cuda.kernels import check_head_sizes
from executor.backends.kernel_table import TARGET_PHASES, Capability, choose_kernels, entry_named
from executor.backends.sizes import format_bytes
from executor.models.checkpoint import Checkpoint
from executor.models.description import Precision
from phases import InvalidInputError, Phase
from phases.contract.kernels import GATE_UP, UP_GATE

_ORDERS = {GATE_UP: "[Gate, Up]", UP_GATE: "[Up, Gate]"}


def describe_choice(model: str, backend: str, gpu: str | None, kernels: list[str] | None, ranks: int) -> str:
    capability = None if gpu is None else _parse_capability(gpu)
    backend = resolve_backend("cuda" if capability and backend == "auto" else backend)
    if capability and backend != "cuda":
        raise InvalidInputError(f"--gpu is for the cuda back end, not for {backend}")
    checkpoint = Checkpoint.open(model)
    whole, own = checkpoint.description, checkpoint.description.sharded(0, ranks)
    device = backend
    if backend == "cuda":
        check_head_sizes([whole])
        capability = capability or Gpu().capability
        device = f"cuda, compute capability {capability[0]}.{capability[1]}"

    summary = f"{model}: {checkpoint.family}, {whole.layers} layers, {whole.precision} weights"
    if whole.mixtures:
        mixture = whole.mixtures[0]
        summary += f", {mixture.top_k} of {len(mixture.experts)} experts for each token"
        summary += f", {len(own.mixtures[0].experts)} on each of {ranks} ranks" * (ranks > 1)
    lines = [summary, f"Kernels on {device}:"]
    choice = choose_kernels(own, backend, capability, TARGET_PHASES, kernels)
    for phase, kernel in choice.items():
        is_kept = backend == "cpu" or entry_named(kernel.name).keeps is not None
        is_dequantised = whole.precision is not Precision.FLOAT and not is_kept
        lines.append(
            f"  {phase:<8}{kernel.name:<23}{_ORDERS[kernel.layout]}{', dequantised' * is_dequantised}"
        )
    if backend == "cuda":
        size = format_bytes(gpu_weight_bytes(own, choice[Phase.DECODE]))
        lines[1] = f"Kernels on {device}, where the weights take {size} or more:"
    return "\n".join(lines)


def _parse_capability(text: str) -> Capability:
    if not (match := re.fullmatch(r"(\d{1,2})\.(\d)", text.strip())):
        raise InvalidInputError(f"--gpu takes a compute capability such as 9.0, not {text!r:.40}")
    return int(match[1]), int(match[2])
