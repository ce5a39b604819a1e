"""This module turns timed runs into figures. A rate is total tokens over total seconds."""

import collections
import itertools
import statistics
from collections.abc import Sequence
from typing import Any

import attrs

from executor.bench.limits import Traffic
from executor.bench.report import Figures, Ratio
from executor.bench.timing import Run


def figures_of(runs: Sequence[Run], traffic: Traffic | None = None) -> Figures:
    """`traffic` is given for plain decoding only: a round with drafts reads the drafter's weights too."""
    results = [result for run in runs for result in run.results]
    stats = [result.stats for result in results]
    tokens = sum(len(result.token_ids) for result in results)
    decoded = tokens - len(results)  # Prefill gives each request its first token.
    first_token_seconds = sum(own.prefill_seconds for own in stats)
    drafter_prefill_seconds = sum(own.drafter_prefill_seconds for own in stats)
    prefill_seconds = first_token_seconds + drafter_prefill_seconds
    decode_seconds = sum(own.decode_seconds for own in stats) - drafter_prefill_seconds
    rounds, requests = sum(run.rounds for run in runs), sum(run.round_requests for run in runs)
    round_seconds = sum(run.round_seconds for run in runs)
    kernel_seconds = sum(run.round_kernel_seconds for run in runs)
    host_ms = 1000 * (round_seconds - kernel_seconds) if kernel_seconds else None
    kv_tokens = sum(run.round_kv_tokens for run in runs)
    read_gb = traffic.bytes_read(rounds, kv_tokens) / 1e9 if traffic else None
    phases = dict.fromkeys(phase for run in runs for phase in run.phase_seconds)
    return Figures(
        decode_tok_s=_ratio(decoded, decode_seconds) if decoded else None,
        prefill_tok_s=_ratio(sum(result.prompt_tokens for result in results), prefill_seconds),
        throughput_tok_s=_ratio(tokens, sum(run.seconds for run in runs)),
        first_token_ms=_ratio(1000 * first_token_seconds, len(results)),
        acceptance=_ratio(sum(own.accepted for own in stats), sum(own.drafted for own in stats)),
        tokens_per_pass=_ratio(decoded, sum(own.target_passes - 1 for own in stats)),
        mean_batch=_ratio(requests, rounds),
        host_share=_ratio(host_ms, 1000 * round_seconds),
        host_ms_per_round=_ratio(host_ms, rounds),
        host_ms_per_request=_ratio(host_ms, requests),
        read_gb_s=_ratio(read_gb, round_seconds),
        phase_s={phase: sum(run.phase_seconds.get(phase, 0) for run in runs) for phase in phases},
    )


def with_drafting(figures: Figures, runs: Sequence[Run]) -> Figures:
    stats = [result.stats for run in runs for result in run.results]
    rounds, drafts = sum(own.target_passes - 1 for own in stats), sum(own.drafts for own in stats)
    by_drafter = collections.Counter[str]()
    for own in stats:
        by_drafter.update({name: each.drafts for name, each in own.by_drafter.items()})
    depths = itertools.zip_longest(*(own.accepted_by_depth for own in stats), fillvalue=0)
    return attrs.evolve(
        figures,
        drafted_share=_ratio(drafts, rounds),
        drafted_by={name: count / rounds for name, count in by_drafter.items()},
        accepted_by_depth=[sum(counts) / drafts for counts in depths],
        drafter_failures=sum(own.drafter_failures for own in stats),
    )


def medians(repeats: Sequence[Figures]) -> Figures:
    """Takes each figure's own median, over the repeats that have it."""
    fields: dict[str, Any] = {}
    for name in attrs.fields_dict(Figures):
        values = [getattr(figures, name) for figures in repeats]
        if numbers := [value for value in values if isinstance(value, float)]:
            fields[name] = statistics.median(numbers)
    phases = dict.fromkeys(phase for figures in repeats for phase in figures.phase_s)
    phase_s = {phase: statistics.median(own.phase_s.get(phase, 0.0) for own in repeats) for phase in phases}
    return Figures(**fields, phase_s=phase_s)


def ratio_of(figure: str, runs: Sequence[Run], others: Sequence[Run]) -> Ratio | None:
    """`runs[i]` and `others[i]` are one turn: the same requests, run one after the other."""

    def over(top: Sequence[Run], bottom: Sequence[Run]) -> float | None:
        return _ratio(getattr(figures_of(top), figure), getattr(figures_of(bottom), figure))

    turns = [own for run, other in zip(runs, others, strict=True) if (own := over([run], [other]))]
    overall = over(runs, others)
    return Ratio(overall=overall, least=min(turns), most=max(turns)) if overall and turns else None


def _ratio(top: float | None, bottom: float) -> float | None:
    return top / bottom if top is not None and bottom else None
