"""The production loop and drafters on a simulated clock, with a target that replays recorded answers.

Output never depends on the drafter, so one recording serves for every way to draft. It holds the token ids of
Granite-3.1-1B-A400M's greedy answers to `benchmarks.editing_prompts.EDITS`, and to two ordinary questions.
"""

import json
import random
from pathlib import Path

import numpy as np

from executor import Drafter, Drafts
from executor.backends.reference import ReferenceBackend
from executor.drafters.ensemble import Ensemble
from executor.drafters.proposals import checked_drafts, to_proposal
from phases import Chain, Config, DrafterCapabilities, Forward, Loop, Pick, Report, SamplingParams, outcomes
from phases.contract.reports import Attention
from phases.protocol import Capabilities
from phases.toy.model import mix

ANSWERS = json.loads(Path(__file__).with_name("granite_answers.json").read_text())
EDITS, QUESTIONS = ("rename", "spelling", "json", "tense"), ("explain", "program")
# A forward took these milliseconds by rows, on two cores. Beyond 8 rows, those with experts are assumed.
EXPERTS = {1: 35, 2: 58, 4: 85, 8: 123, 16: 199, 256: 2479}
DENSE = {1: 47, 2: 53, 4: 80, 8: 141, 128: 1702, 256: 3367}
SMALL = {1: 8, 2: 9, 4: 14, 8: 24, 128: 221, 256: 431}
OUTSIDE = 5  # Each round spends this many outside the kernels.
HOST = ReferenceBackend()


def milliseconds(costs, rows):
    return float(np.interp(rows, list(costs), list(costs.values())))


def forward(rows, kv_lens):
    attention = Attention(tuple(rows), tuple(kv_lens), ())
    return Forward("replay", attention, attention)


class Network(Drafter):
    """It is right with a given chance, and spends time as a small model would."""

    name = "network"
    capabilities = DrafterCapabilities(keeps_state=True)

    def __init__(self, chance):
        self.chance = chance

    def catch_up(self, plan, backlog):
        self.machine.spend(self.catch_up_cost(plan.rows))
        return ()

    def catch_up_cost(self, rows):
        return milliseconds(SMALL, rows)

    def draft_costs(self, depth):
        return [milliseconds(SMALL, 1)] * (depth - 1)

    def propose(self, plan):
        (entry,), text = plan.entries, self.machine.text
        costs = self.draft_costs(entry.rows)
        self.machine.spend(sum(costs))
        draws = (mix(entry.request, position) % 1000 for position in range(entry.start, entry.end))
        right = (draw < 1000 * self.chance for draw in draws)
        tokens = [token + (not is_right) for token, is_right in zip(text[entry.start :], right, strict=False)]
        return Drafts([tokens], forwards=[forward([1], [entry.start])] * len(costs))


class Head(Network):
    """It runs after every round, drafted or not."""

    capabilities = DrafterCapabilities(keeps_state=True, feature_size=1)

    def catch_up_cost(self, rows):
        return 15 + rows


class Block(Network):
    capabilities = DrafterCapabilities(keeps_state=True, feature_size=1, block_rows=16, max_depth=15)

    def catch_up_cost(self, rows):
        return 0.5 + rows / 10

    def draft_costs(self, depth):
        return [40 + depth]


class Assistant(Network):
    capabilities = DrafterCapabilities(keeps_state=True, feature_size=1, reads_target_kv=True)

    def catch_up_cost(self, rows):
        return 0.1

    def draft_costs(self, depth):
        return [12] * depth


class Slow(Network):
    """A user's drafter keeps no state and reports no forward, but it takes its time."""

    capabilities = DrafterCapabilities()

    def propose(self, plan):
        self.machine.spend(150)
        return super().propose(plan)

    def draft_costs(self, depth):
        return []


class ReplayMachine:
    """It runs one request at a time. Without a depth, the planner chooses."""

    def __init__(self, costs, members, depth=None, seed=0):
        self._costs, self._random = costs, random.Random(seed)
        self._now = self._usual = 0.0
        for member in members:
            member.machine = self
        alone = len(members) == 1 and isinstance(members[0], Network)
        self._drafter = members[0] if alone else Ensemble(members, HOST)
        self.capabilities = Capabilities(vocab_size=50000, drafter=self._drafter.capabilities)
        config = Config(max_context=1024, pages=64, shape=Chain(depth or 15), adapt=depth is None)
        self.loop = Loop(self, config, clock=lambda: self._now)

    def speed_up(self, names):
        """Steps count at their usual cost, so that luck shows only in the choices."""
        tokens, spent = 0, 0.0
        for name in names:
            prompt, answer = ANSWERS[name]["prompt"], ANSWERS[name]["answer"]
            self.text = prompt + answer
            self.loop.submit(prompt, SamplingParams(max_tokens=len(answer)))
            while self.loop.busy:
                before, is_decoding = self._usual, bool(self.loop.scheduler.running)
                self._reads_prompt = False
                for event in self.loop.step():
                    assert event.result is None or event.result.token_ids == answer, event.result.error
                spent += self._usual - before if is_decoding and not self._reads_prompt else 0
            tokens += len(answer) - 1
        return tokens * (self._costs[1] + OUTSIDE) / spent

    def spend(self, usual):
        self._usual += usual
        self._now += usual * self._random.lognormvariate(0, 0.15) / 1000

    def idle(self, plan):
        return outcomes.IdleOutcome()

    def extend(self, plan):
        return self._run(plan, outcomes.ExtendOutcome, plan.entries[0].end, [])

    def decode(self, plan):
        return self._run(plan, outcomes.DecodeOutcome, plan.entries[0].end, [])

    def verify(self, plan):
        return self._run(
            plan, outcomes.VerifyOutcome, plan.entries[0].start + 1, plan.proposal.handle.tokens[0]
        )

    def draft(self, plan):
        self.spend(0.2)
        drafts = checked_drafts(self._drafter.propose(plan), plan, HOST, self._drafter)
        report = Report(plan.buffer_shapes, tuple(drafts.forwards))
        return outcomes.DraftOutcome(report=report, proposal=to_proposal(drafts, drafts.tokens, None, plan))

    def draft_extend(self, plan):
        self._reads_prompt = plan.entries[0].start < plan.entries[0].prompt_len
        self._drafter.catch_up(plan, None)
        return outcomes.DraftExtendOutcome(report=Report(plan.buffer_shapes))

    def release(self, request):
        self._drafter.release(request)

    def _run(self, plan, outcome_type, first, draft):
        (entry,) = plan.entries
        self.spend(milliseconds(self._costs, entry.rows) + OUTSIDE)
        right = next((n for n, token in enumerate(draft) if token != self.text[first + n]), len(draft))
        pick = Pick(tuple(self.text[first : first + right + 1]), tuple(range(right)))
        report = Report(plan.buffer_shapes, (forward([entry.rows], [entry.end]),))
        return outcome_type(report=report, wait=lambda: [pick] * len(plan.picking))
