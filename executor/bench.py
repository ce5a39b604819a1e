"""Times plain against speculative decoding."""

import resource
from collections.abc import Sequence
from typing import Any

import attrs
import rich.console
import rich.table
import rich.text

from executor.engine import Engine
from phases import Result, SamplingParams


def measure(
    engine: Engine, prompts: Sequence[list[int]], tasks: Sequence[str], params: SamplingParams
) -> dict[str, Any]:
    modes = {"plain": attrs.evolve(params, speculate=False), "speculative": params}
    engine.generate([prompts[0][:8]], attrs.evolve(params, max_tokens=8))
    runs = [{mode: engine.generate([prompt], own)[0] for mode, own in modes.items()} for prompt in prompts]

    def figures(chosen: Sequence[dict[str, Result]]) -> dict[str, Any]:
        return {mode: _rates([run[mode] for run in chosen]) for mode in modes}

    return {
        "backend": engine.backend.name,
        "overall": figures(runs),
        "per_task": {t: figures([r for r, own in zip(runs, tasks, strict=True) if own == t]) for t in tasks},
        "same_output": all(run["plain"].token_ids == run["speculative"].token_ids for run in runs),
        "peak_rss_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }


def _rates(results: Sequence[Result]) -> dict[str, float]:
    stats = [result.stats for result in results]
    tokens = sum(len(result.token_ids) for result in results)

    def ratio(top: float, bottom: float) -> float:
        return round(top / bottom, 3) if bottom else 0.0

    return {
        "decode_tok_s": ratio(tokens - len(results), sum(s.decode_seconds for s in stats)),
        "prefill_tok_s": ratio(sum(r.prompt_tokens for r in results), sum(s.prefill_seconds for s in stats)),
        "acceptance": ratio(sum(s.accepted for s in stats), sum(s.drafted for s in stats)),
        "tokens_per_pass": ratio(tokens - len(results), sum(s.target_passes - 1 for s in stats)),
    }


def show(report: dict[str, Any]) -> None:
    table = rich.table.Table(
        "task", "plain", "speculative", "speed-up", "accepted", "tokens per pass", box=None
    )
    for task, modes in [*report["per_task"].items(), ("overall", report["overall"])]:
        plain, drafting = modes["plain"]["decode_tok_s"], modes["speculative"]
        table.add_row(
            rich.text.Text(task),
            f"{plain:.2f}",
            f"{drafting['decode_tok_s']:.2f}",
            f"{drafting['decode_tok_s'] / plain:.2f}x" if plain else "",
            f"{drafting['acceptance']:.0%}",
            f"{drafting['tokens_per_pass']:.2f}",
        )
    rich.console.Console().print(table)
