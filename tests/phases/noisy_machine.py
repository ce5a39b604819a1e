"""The production loop on a simulated processor, whose clock has noise, stalls and changes of bandwidth."""

import bisect
import random

import attrs

from phases import Chain, Config, Loop, Phase, SamplingParams
from phases.toy import ModelDrafter, ToyExecutor, ToyModel
from phases.toy.model import mix

ROWS = (1, 4, 8, 128)
MILLISECONDS = {"q4_k_m": (35, 45, 70, 900), "q8_0": (60, 72, 110, 2000)}  # A 1.7B target takes these.
CHANCES = {"chat": 0.66, "maths": 0.73, "code": 0.80, "edit": 0.98}  # A 135M drafter agrees this often.
PROMPT_TOKENS, NEW_TOKENS = 60, 64


@attrs.frozen
class SometimesRight(ModelDrafter):
    chance: float = 0.0

    def guess(self, ranking, rank, history):
        return ranking[0 if mix(*history) % 1000 < 1000 * self.chance else 1]


class NoisyMachine:
    """`stalled` says which forwards stall, given the model and how many of its forwards came before."""

    def __init__(self, weights, seed=0, *, stalled=None, noisy=True, shape=None):
        self._milliseconds, self._noisy = MILLISECONDS[weights], noisy
        self._random = random.Random(seed)
        self._stalled = stalled or (
            lambda model, number: self._random.random() < (0.5 if number < 4 else 0.02)
        )
        self._forwards = {"target": 0, "drafter": 0}
        self._now, self._slowness, self._changes_at = 0.0, 1.0, self._random.uniform(0, 3)
        self.steps = []
        config = Config(max_context=4096, pages=256, shape=shape or Chain(12), adapt=shape is None)
        self._executor = _TimedExecutor(config, SometimesRight(), ToyModel(), ())
        self._executor.on_forward = self._run
        self.loop = Loop(self._executor, config, clock=lambda: self._now, observers=[self.steps.append])

    def speed_up(self, chance, text=0, tokens=NEW_TOKENS):
        """Decode one request. Its steps count at their usual cost, so that luck shows only in the choices."""
        self._executor.drafter, first = SometimesRight(chance=chance), len(self.steps)
        prompt = random.Random(text).choices(range(1, 12), k=PROMPT_TOKENS)
        self.loop.submit(prompt, SamplingParams(max_tokens=tokens, ignore_eos=True))
        while self.loop.busy:
            self.loop.step()
        seconds = sum(map(self._usual_decode_seconds, self.steps[first:]))
        return (tokens - 1) * self.usual_seconds("target", 1) / seconds

    def usual_seconds(self, model, rows):
        if model == "drafter":
            return max(6 + 0.5 * (rows - 1), 1.2 * rows) / 1000
        right = min(max(1, bisect.bisect_left(ROWS, rows)), len(ROWS) - 1)
        (few, many), (low, high) = ROWS[right - 1 : right + 1], self._milliseconds[right - 1 : right + 1]
        return (low + (high - low) * (rows - few) / (many - few)) / 1000

    def _usual_decode_seconds(self, step):
        """Either model's reading of the prompt is prefill."""
        seconds = sum(self.usual_seconds(*forward) for forward in _forwards(step.plan, step.outcome.report))
        prompt_rows = sum(max(0, min(e.end, e.prompt_len) - e.start) for e in step.plan.entries)
        return seconds and seconds * (1 - prompt_rows / step.plan.rows)

    def _run(self, model, rows):
        seconds, draw = self.usual_seconds(model, rows), self._random
        if self._noisy:
            if self._now > self._changes_at:
                self._slowness = draw.choice([0.5, 2]) if self._slowness == 1 else 1
                self._changes_at = self._now + draw.uniform(1, 5)
            seconds *= self._slowness * draw.lognormvariate(0, 0.15)
        if self._stalled(model, self._forwards[model]):
            seconds *= draw.uniform(3, 10)
        self._forwards[model] += 1
        self._now += seconds


class _TimedExecutor(ToyExecutor):
    def launch(self, plan):
        job = super().launch(plan)
        for forward in _forwards(plan, job.report):
            self.on_forward(*forward)
        return job


def _forwards(plan, report):
    model = "drafter" if plan.phase in (Phase.DRAFT, Phase.DRAFT_EXTEND) else "target"
    return [(model, sum(forward.ran.rows)) for forward in report.forwards]
