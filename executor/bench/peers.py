"""This module reads another engine's figures, so that they can stand in the same tables."""

from pathlib import Path

import attrs

from executor.bench.report import Figures, Report, Setup, converter, read_json


@attrs.frozen(kw_only=True)
class _Config:
    peer: str
    target: str
    new_tokens: int
    temperature: float
    prompts: str | None = None
    threads: int | None = None
    concurrency: int = 1
    quant: str = "bf16"
    dtype: str = "bfloat16"
    draft_quant: str | None = None
    draft_tokens: int | None = None
    p_min: float = 0.0

    @property
    def name(self) -> str:
        parts = [f"{self.peer} {self.quant if self.dtype == 'bfloat16' else self.dtype}"]
        parts += [f"{self.draft_quant} drafter"] if self.draft_quant else []
        parts += [f"drafts of {self.draft_tokens}"] if self.draft_tokens else []
        parts += [f"p-min {self.p_min:g}"] if self.p_min else []
        return ", ".join(parts)


@attrs.frozen(kw_only=True)
class _Output:
    prefill_s: float


@attrs.frozen(kw_only=True)
class _Peer:
    config: _Config
    overall: Figures
    name: str | None = None
    per_task: dict[str, Figures] = attrs.field(factory=dict)
    peak_rss_mib: float | None = None
    outputs: list[_Output] = attrs.field(factory=list)


def read_peer(path: Path) -> Report:
    peer = read_json(path, lambda fields: converter.structure(fields, _Peer))
    config, overall = peer.config, peer.overall
    if waits := [output.prefill_s for output in peer.outputs]:
        overall = attrs.evolve(overall, first_token_ms=1000 * sum(waits) / len(waits))
    setup = Setup(
        model=config.target,
        prompts=config.prompts,
        prompt_count=len(peer.outputs),
        max_tokens=config.new_tokens,
        temperature=config.temperature,
        threads=config.threads,
    )
    report = Report(name=peer.name or config.name, setup=setup, peer=True, peak_rss_mib=peer.peak_rss_mib)
    if config.concurrency > 1:
        return attrs.evolve(report, per_batch={config.concurrency: {"": overall}})
    per_task = {task: {"": figures} for task, figures in peer.per_task.items()}
    return attrs.evolve(report, overall={"": overall}, per_task=per_task)
