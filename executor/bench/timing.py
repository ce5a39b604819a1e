"""This module times `Engine.generate` from outside, by observing the loop and wrapping native calls."""

import collections
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from executor.engine.engine import Engine
from phases import Phase, Result, SamplingParams
from phases.loop import Step


class RequestFailedError(RuntimeError):
    """The figures would mean nothing."""


@attrs.define
class Run:
    """A round is a `DECODE` or a `VERIFY`, with the drafting around it."""

    results: Sequence[Result] = ()
    seconds: float = 0.0
    phase_seconds: dict[str, float] = attrs.field(factory=lambda: collections.defaultdict(float))
    rounds: int = 0
    round_requests: int = 0  # This sums the rounds' batch sizes.
    round_kv_tokens: int = 0  # This sums the contexts that the rounds attended to.
    round_seconds: float = 0.0  # This includes the loop's work between steps.
    round_kernel_seconds: float = 0.0  # This is 0 unless the kernels were timed.


@attrs.define
class _Recorder:
    clock: Callable[[], float]
    run: Run = attrs.field(factory=Run)
    last_step_at: float = 0.0
    kernel_seconds: float = 0.0  # This counts from the last step.

    def observe(self, step: Step) -> None:
        run, phase, now = self.run, step.row.target, self.clock()
        run.phase_seconds[str(phase)] += step.seconds
        # A drafter's reading of a prompt is nearly all kernel time, and would hide the rounds' host time.
        reads_a_prompt = any(entry.start < entry.prompt_len for entry in step.plan.entries)
        if phase not in (Phase.EXTEND, Phase.MIXED, Phase.IDLE) and not reads_a_prompt:
            run.round_seconds += now - self.last_step_at
            run.round_kernel_seconds += self.kernel_seconds
        if phase in (Phase.DECODE, Phase.VERIFY):
            run.rounds += 1
            run.round_requests += step.plan.batch
            run.round_kv_tokens += sum(entry.end for entry in step.plan.entries)
        self.last_step_at, self.kernel_seconds = now, 0.0

    @contextlib.contextmanager
    def timing(self, owner: type, name: str) -> Iterator[None]:
        """Wraps the class's method, which reaches the drafter's model as well as the target."""
        kernel = getattr(owner, name)

        def timed(*arguments: Any, **options: Any) -> Any:
            began = self.clock()
            result = kernel(*arguments, **options)
            self.kernel_seconds += self.clock() - began
            return result

        setattr(owner, name, timed)
        try:
            yield
        finally:
            setattr(owner, name, kernel)


def _native_calls(engine: Engine) -> list[tuple[type, str]]:
    if engine.backend.name != "cpu":
        return []
    from executor.backends.cpu._native import Context, Program

    return [(Program, "run"), (Program, "move"), (Context, "choose"), (Context, "log_normalizers")]


def timed_run(
    engine: Engine,
    prompts: Sequence[Sequence[int]],
    params: SamplingParams | Sequence[SamplingParams],
    clock: Callable[[], float] = time.perf_counter,
    *,
    time_kernels: bool = True,
) -> Run:
    recorder, observers = _Recorder(clock), engine.loop.observers
    with contextlib.ExitStack() as stack:
        for owner, name in _native_calls(engine) if time_kernels else ():
            stack.enter_context(recorder.timing(owner, name))
        observers.append(recorder.observe)
        stack.callback(observers.remove, recorder.observe)
        began = recorder.last_step_at = clock()
        results = engine.generate([list(prompt) for prompt in prompts], params)
        run = attrs.evolve(recorder.run, results=results, seconds=clock() - began)
    if error := next((result.error for result in results if result.error), None):
        raise RequestFailedError(error)
    return run
