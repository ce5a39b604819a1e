"""This module runs the workloads. Modes take turns, so that drift touches them alike."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Sequence

import attrs

from executor.bench.figures import figures_of, medians, ratio_of, with_drafting
from executor.bench.limits import Traffic
from executor.bench.replay import ReplayEngine
from executor.bench.report import PLAIN, RATES, ByMode, Ratio, Report
from executor.bench.timing import Run, timed_run
from executor.engine.engine import Engine
from phases import SamplingParams
from phases.host.shapes import DraftShape
from phases.scheduling.intake import check_request

WARM_UP_TOKENS = 8

Prompts = Sequence[Sequence[int]]


@attrs.frozen
class Mode:
    name: str
    shape: DraftShape | None = None  # None is the engine's own.
    peer: Callable[[Sequence[int], SamplingParams], Run] | None = None  # Another engine runs one request.

    @property
    def speculates(self) -> bool:
        return self.name != PLAIN and not self.peer


@attrs.frozen(kw_only=True)
class Workload:
    modes: Sequence[Mode]
    params: SamplingParams
    prompts: Prompts = ()
    prompt_params: Sequence[SamplingParams] = ()  # With one for each prompt, these replace `params`.
    tasks: Sequence[str] = ()  # Each prompt has one. Without any, the prompts serve only the batches.
    batches: Sequence[int] = ()
    contexts: Prompts = ()
    repeats: int = 1


@attrs.frozen(eq=False)
class _Case:
    """These requests are submitted together."""

    prompts: Prompts
    params: Sequence[SamplingParams]
    modes: Sequence[Mode]
    # The key is the mode's name.
    runs: dict[str, list[Run]] = attrs.field(factory=lambda: collections.defaultdict(list))


Turn = tuple[_Case, Mode]


def measure(
    engine: Engine,
    workload: Workload,
    report: Report,
    traffic: Traffic | None = None,
    progress: Callable[[Sequence[Turn]], Iterable[Turn]] = iter,
) -> Report:
    """Returns `report`, with its figures filled in."""
    prompts, params, modes = workload.prompts, workload.params, workload.modes
    each = workload.prompt_params or [params] * len(prompts)

    ours, peers = [mode for mode in modes if not mode.peer], [mode for mode in modes if mode.peer]

    def case_of(numbers: Sequence[int], modes: Sequence[Mode]) -> _Case:
        return _Case([prompts[n] for n in numbers], [each[n] for n in numbers], modes)

    singles = [case_of([number], modes) for number in range(len(prompts))] if workload.tasks else []
    batches = {size: case_of([n % len(prompts) for n in range(size)], ours) for size in workload.batches}
    # These prompts are filler, so acceptance after them would say nothing.
    endless = attrs.evolve(params, ignore_eos=True)
    contexts = {
        len(prompt): _Case([prompt], [endless], [Mode(PLAIN), *peers]) for prompt in workload.contexts
    }
    _take_turns(engine, [*singles, *batches.values(), *contexts.values()], workload.repeats, progress)

    by_task: dict[str, list[_Case]] = {}
    for task, case in zip(workload.tasks, singles, strict=True):
        by_task.setdefault(task, []).append(case)
    return attrs.evolve(
        report,
        peer_modes=[mode.name for mode in peers],
        overall=_summary(singles, traffic) if singles else {},
        per_task={task: _summary(cases, traffic) for task, cases in by_task.items()},
        per_batch={size: _summary([case], traffic) for size, case in batches.items()},
        per_context={length: _summary([case], traffic) for length, case in contexts.items()},
    )


def _take_turns(
    engine: Engine, cases: Sequence[_Case], repeats: int, progress: Callable[[Sequence[Turn]], Iterable[Turn]]
) -> None:
    scheduler = engine.loop.scheduler
    for case in cases:  # A refusal must not come after minutes of measuring.
        for prompt, params in zip(case.prompts, case.params, strict=True):
            check_request(prompt, params, scheduler.config, scheduler.capabilities.vocab_size)
    first_cases = {mode: case for case in reversed(cases) for mode in case.modes}
    for mode, case in first_cases.items():
        brief = attrs.evolve(case.params[0], max_tokens=WARM_UP_TOKENS, min_tokens=0)
        if isinstance(engine, ReplayEngine):  # It knows only whole requests.
            _run(engine, mode, case.prompts, case.params)
        else:
            _run(engine, mode, [case.prompts[0][:WARM_UP_TOKENS]], [brief])

    # Each mode goes first in its turn.
    turns = [
        (case, case.modes[(repeat + number + offset) % len(case.modes)])
        for repeat in range(repeats)
        for number, case in enumerate(cases)
        for offset in range(len(case.modes))
    ]
    for case, mode in progress(turns):
        case.runs[mode.name].append(_run(engine, mode, case.prompts, case.params))


def _run(engine: Engine, mode: Mode, prompts: Prompts, params: Sequence[SamplingParams]) -> Run:
    if mode.peer:
        return mode.peer(prompts[0], params[0])
    params = [attrs.evolve(own, speculate=own.speculate and mode.speculates) for own in params]
    with contextlib.nullcontext() if mode.shape is None else engine.with_shape(mode.shape):
        if isinstance(engine, ReplayEngine):
            return timed_run(engine, prompts, params, engine.clock, time_kernels=False)
        return timed_run(engine, prompts, params)


def _summary(cases: Sequence[_Case], traffic: Traffic | None) -> ByMode:
    def runs_of(mode: str) -> list[Run]:
        return [run for case in cases for run in case.runs[mode]]

    def outputs(mode: str) -> list[list[int]]:
        return [result.token_ids for run in runs_of(mode) for result in run.results]

    def ratios(mode: Mode, other: Mode) -> dict[str, Ratio]:
        each = {rate: ratio_of(rate, runs_of(mode.name), runs_of(other.name)) for rate in RATES}
        return {rate: ratio for rate, ratio in each.items() if ratio}

    summary, modes = {}, cases[0].modes
    for mode in modes:
        repeats = zip(*(case.runs[mode.name] for case in cases), strict=True)
        figures = medians([figures_of(runs, traffic if mode.name == PLAIN else None) for runs in repeats])
        figures = with_drafting(figures, runs_of(mode.name)) if mode.speculates else figures
        compared = mode.speculates and Mode(PLAIN) in modes
        same_output = outputs(mode.name) == outputs(PLAIN) if compared else None
        baselines = [] if mode.peer else [o for o in modes if o is not mode and not o.speculates]
        over = {other.name: ratios(mode, other) for other in baselines}
        summary[mode.name] = attrs.evolve(figures, same_output=same_output, over=over)
    return summary
