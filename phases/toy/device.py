"""The toy's device does each phase's work on memory, once that step's turn in the queue has come."""

from collections.abc import Mapping, Sequence

import attrs

from phases.contract.reports import Report, SeedKey
from phases.host.config import Config
from phases.host.shapes import ROOT, DraftShape, accepted_path, lineage
from phases.outcomes import Pick
from phases.plans import DecodePlan, DraftExtendPlan, DraftPlan, Entry, Plan, VerifyPlan
from phases.toy.drafters import ToyDrafter
from phases.toy.memory import POISON, Memory
from phases.toy.model import EOS, ToyModel
from phases.toy.sampling import process, ranked, token_logprob, with_noise


@attrs.frozen
class Draft:
    tokens: tuple[int, ...] = ()
    parents: tuple[int, ...] = ()


@attrs.define
class Results:
    """A step leaves these results on the device, by request. They are the handle in carries and proposals."""

    picks: dict[int, Pick] = attrs.field(factory=dict)
    features: dict[int, dict[int, int]] = attrs.field(factory=dict)  # The inner key is the position.
    drafts: dict[int, Draft] = attrs.field(factory=dict)


@attrs.frozen
class Job:
    """A job is a launched step. It runs as its report says, with those filler pages and those seed keys."""

    plan: Plan
    report: Report
    counts: Mapping[int, int]  # Each request gets this many draft nodes.
    accept: Mapping[int, int]  # It means what `Script.accept` does.
    endings: Mapping[int, int]
    results: Results = attrs.field(factory=Results)

    def seed_key(self, entry: Entry) -> SeedKey:
        return next(key for key in self.report.seed_keys if key.request == entry.request)


@attrs.define
class ToyDevice:
    config: Config
    drafter: ToyDrafter | None = None
    model: ToyModel = attrs.field(factory=ToyModel)
    kv: Memory = attrs.field(init=False)
    draft_kv: Memory = attrs.field(init=False)
    # It holds each request's latest page table.
    tables: dict[int, tuple[int, ...]] = attrs.field(init=False, factory=dict)

    @kv.default
    @draft_kv.default
    def _empty_memory(self) -> Memory:
        return Memory(self.config.page_size)

    def run(self, job: Job) -> None:
        plan = job.plan
        for entry in plan.entries:
            self.map_pages(entry.request, entry.pages, entry.start)
        for part, entry in [(own, entry) for own in plan.parts for entry in own.entries]:
            if isinstance(part, DraftPlan):
                self.run_draft(job, entry, part.shape)
            elif isinstance(part, DraftExtendPlan):
                self.run_draft_extend(part, entry)
            elif isinstance(part, VerifyPlan):
                self.run_verify(job, entry, _opened(part.proposal.handle).drafts.get(entry.request, Draft()))
            else:
                self.run_causal(job, entry)
        for forward in job.report.forwards:
            for page in forward.filler_pages:
                self.memory(plan).poison_page(page)

    def memory(self, plan: Plan) -> Memory:
        return self.draft_kv if isinstance(plan, DraftPlan | DraftExtendPlan) else self.kv

    def map_pages(self, request: int, pages: tuple[int, ...], filled: int = 0) -> None:
        """Poison every page that has joined, left or moved within the request's table."""
        before, now = set(enumerate(self.tables.pop(request, ()))), set(enumerate(pages))
        changed = {page for _, page in before ^ now}
        if self.config.prefix_cache:  # Pages may then outlive a request, and come to another one filled.
            changed = {page for index, page in now - before if (index + 1) * self.config.page_size > filled}
        for other, table in self.tables.items():
            # A page that another request gave back may be in use again before that request's next step.
            kept = next((index for index, page in enumerate(table) if page in changed), None)
            self.tables[other] = table[:kept]
        for page in changed:
            self.kv.poison_page(page)
            self.draft_kv.poison_page(page)
        if pages:
            self.tables[request] = pages

    def run_release(self, request: int) -> None:
        self.map_pages(request, ())
        self.kv.poison_state(request)
        self.draft_kv.poison_state(request)
        if self.drafter:
            self.drafter.release(request)

    def run_causal(self, job: Job, entry: Entry) -> None:
        """Run a chunk of a prompt, or one decoded token."""
        history = self.known_tokens(job.plan, entry)
        features = job.results.features[entry.request] = {}
        for position in range(entry.start, entry.end):
            slots, before = range(position + 1), features.get(position - 1)
            features[position] = self.forward_row(entry, history[position], position, slots, before)
        self.kv.advance_state(entry, list(features.values()))
        if entry.end == len(history):
            feature = features[entry.end - 1]
            token = self.ranking(job, entry, feature, history, 0)[0]
            job.results.picks[entry.request] = self.pick(entry, [token], (), [feature])

    def run_verify(self, job: Job, entry: Entry, draft: Draft) -> None:
        """The state stays frozen until the accepted path is known."""
        features, picks = list[int](), []  # Both have an item for each row, root first.
        for node in range(ROOT, entry.rows - 1):
            line = lineage(draft.parents, node)
            history = [*entry.tokens[:], *(draft.tokens[ancestor] for ancestor in line)]
            position, slots = self.node_position(entry, line), self.visible_slots(entry, line)
            before = features[1 + draft.parents[node]] if line else None
            features.append(self.forward_row(entry, history[-1], position, slots, before))
            picks.append(self.ranking(job, entry, features[-1], history, len(line))[0])
        path = self.accept(draft, picks)
        self.settle_kv(entry, path)
        rows = [0, *(1 + node for node in path)]
        kept = [features[row] for row in rows]
        self.kv.advance_state(entry, kept)
        job.results.features[entry.request] = dict(enumerate(kept, entry.start))
        job.results.picks[entry.request] = self.pick(entry, [picks[row] for row in rows], path, kept)

    def run_draft(self, job: Job, entry: Entry, shape: DraftShape) -> None:
        assert self.drafter is not None
        paths, parents = shape.paths[: job.counts[entry.request]], shape.parents[: job.counts[entry.request]]
        right = lineage(shape.parents, job.accept[entry.request]) if entry.request in job.accept else None
        assert isinstance(job.plan, DraftPlan)
        self.drafter.start_draft(self.draft_kv, entry, job.plan.orders[job.plan.entries.index(entry)])
        context = self.drafter.context(self.model, self.draft_kv, entry)
        if self.drafter.capabilities.reads_target_kv:
            context = self.kv.read_before_row(entry, range(entry.start - 1)) + context
        states = {ROOT: (list(entry.tokens[:]), context)}
        tokens = []
        for node, (path, parent) in enumerate(zip(paths, parents, strict=True)):
            history, cells = states[parent]
            if parent == ROOT:
                feature = self.draft_kv.last_feature(self.model, entry, cells)
            else:
                feature = self.model.attend(cells)
            ranking = self.ranking(job, entry, feature, history, len(path) - 1)
            if right is None:
                tokens.append(self.drafter.guess(ranking, path[-1], history))
            else:
                tokens.append(ranking[0 if node in right else 1])
            if node in parents:
                cell = self.model.cell(tokens[-1], len(history), feature)
                states[node] = [*history, tokens[-1]], [*cells, cell]
                self.drafter.keep(self.draft_kv, entry, node, cell)
        job.results.drafts[entry.request] = Draft(tuple(tokens), parents)

    def run_draft_extend(self, plan: DraftExtendPlan, entry: Entry) -> None:
        assert self.drafter is not None
        tokens = [*self.known_tokens(plan, entry), *[EOS] * entry.rows][entry.start : entry.end]
        self.drafter.catch_up(self.model, self.draft_kv, entry, tokens, self.features_before(plan, entry))

    def features_before(self, plan: DraftExtendPlan, entry: Entry) -> list[int]:
        features = _opened(plan.carry).features.get(entry.request, {}) if plan.feature_size else {}
        return [features.get(position - 1, POISON) for position in range(entry.start, entry.end)]

    def known_tokens(self, plan: Plan, entry: Entry) -> list[int]:
        """Return the committed tokens, and those that the host had not read when it made the plan."""
        if entry.tokens_in_flight and isinstance(plan, DecodePlan | DraftExtendPlan):
            return [*entry.tokens[:], *_opened(plan.carry).picks[entry.request].tokens]
        return list(entry.tokens[:])

    def forward_row(
        self, entry: Entry, token: int, position: int, slots: Sequence[int], before: int | None
    ) -> int:
        """Write the row's KV to the last of the slots that it sees, and return its feature.

        `before` is the feature of the row that it follows, unless it is the entry's first.
        """
        if position >= self.config.max_context:
            raise IndexError(f"position {position} is past a context of {self.config.max_context}")
        cells = self.kv.read_before_row(entry, slots[:-1])
        if before is None:
            before = self.kv.last_feature(self.model, entry, cells)
        cell = self.model.cell(token, position, before)
        self.kv.write(entry, slots[-1], cell)
        return self.model.attend([*cells, cell])

    def node_position(self, entry: Entry, line: Sequence[int]) -> int:
        return entry.start + len(line)

    def visible_slots(self, entry: Entry, line: Sequence[int]) -> list[int]:
        """Return the slots of the committed tokens, the root, and the node's own lineage."""
        return [*range(entry.start + 1), *(entry.start + 1 + node for node in line)]

    def accept(self, draft: Draft, picks: Sequence[int]) -> tuple[int, ...]:
        return accepted_path(draft.parents, draft.tokens, picks)

    def settle_kv(self, entry: Entry, path: Sequence[int]) -> None:
        """Move the accepted nodes' KV to their final slots, and poison the rest."""
        first = entry.start + 1
        for slot, cell in enumerate(self.kv.read(entry, [first + node for node in path]), first):
            self.kv.write(entry, slot, cell)
        self.kv.poison(entry, range(first + len(path), entry.end))

    def ranking(self, job: Job, entry: Entry, feature: int, history: Sequence[int], depth: int) -> list[int]:
        """Rank the candidates for the token after `history`, which lies `depth` past the first pick."""
        scores = self.scores(job.plan, entry, self.model.logits(feature), history)
        if not entry.params.greedy:
            scores = self.add_noise(job.plan, scores, job.seed_key(entry), depth)
        ranking = ranked(scores)
        if job.endings.get(entry.request) == len(history):
            ranking.sort(key=lambda token: token != EOS)
        return ranking

    def scores(self, plan: Plan, entry: Entry, logits: list[float], history: Sequence[int]) -> list[float]:
        return process(logits, entry.params, history, entry.prompt_len, self.config.eos_token_ids)

    def add_noise(self, plan: Plan, scores: list[float], key: SeedKey, depth: int) -> list[float]:
        return with_noise(scores, key.seed, key.position + depth)

    def pick(
        self, entry: Entry, tokens: Sequence[int], path: tuple[int, ...], features: Sequence[int]
    ) -> Pick:
        if (alternatives := entry.params.logprobs) is None:
            return Pick(tuple(tokens), path)
        rows = zip(map(self.model.logits, features), tokens, strict=True)
        return Pick(tuple(tokens), path, tuple(token_logprob(*row, alternatives) for row in rows))


def _opened(handle: object) -> Results:
    """A rank that failed to draft has no handle."""
    return handle if isinstance(handle, Results) else Results()
