"""Realistic bugs, each planted by replacing one function of the loop or of the toy executor."""

from collections.abc import Callable
from unittest import mock

import attrs

from phases import Load, Pick, VerifyPlan, budgets, decision, loop, stages
from phases.host.text import TextStream, _WindowReader
from phases.kv.ledger import Ledger
from phases.kv.prefix_cache import PrefixCache
from phases.loop import Loop
from phases.scheduler import Scheduler
from phases.scheduling.reuse import Reuse
from phases.toy import HeadDrafter, ModelDrafter, ToyExecutor
from phases.toy.memory import Memory

KINDS = {
    1: "the end of a request falls inside a run",
    2: "shapes and padding",
    3: "state outlives a finish, abort or preemption",
    4: "sampling options are skipped during verify",
    5: "biased samples and broken seeds",
    6: "the drafter loses track of the sequence",
    7: "KV slots leak or are misaddressed",
    8: "drafts cross a length limit",
    9: "streams and logprobs assume one token per step",
    10: "ranks fall out of step",
    11: "rejected drafts cannot be undone",
    13: "vocabulary mismatch",
    15: "rounding changes greedy output",
}
# Whichever shows first when the target computes from wrong state.
WRONG_OUTPUT = "same-tokens same-logprobs never-rejected"


@attrs.frozen
class Bug:
    kind: int
    caught_by: list[str]
    owner: object
    attribute: str
    replacement: Callable  # Takes the original function, then its arguments.

    def planted(self):
        original = getattr(self.owner, self.attribute)
        return mock.patch.object(
            self.owner,
            self.attribute,
            lambda *args, **keywords: self.replacement(original, *args, **keywords),
        )


BUGS: dict[str, Bug] = {}


def bug(kind, caught_by, owner, attribute):
    def register(replacement):
        BUGS[replacement.__name__] = Bug(kind, caught_by.split(), owner, attribute, replacement)

    return register


@bug(1, "same-ending", stages, "commit")
def eos_is_sought_only_at_the_end_of_a_run(commit, request, pick, eos, now):
    return commit(request, pick, eos if pick.tokens[-1] in eos else frozenset(), now)


@bug(1, "same-ending same-text", stages, "commit")
def stop_strings_are_sought_only_at_the_end_of_a_run(commit, request, pick, eos, now):
    params = request.params
    before_last = len(request.tokens) - request.prompt_len + len(pick.path)
    request.params = attrs.evolve(params, min_tokens=max(params.min_tokens, before_last))
    event = commit(request, pick, eos, now)
    request.params = params
    return event


@bug(1, "one-commit", stages, "commit")
def logprobs_run_past_the_ending(commit, request, pick, eos, now):
    return attrs.evolve(commit(request, pick, eos, now), logprobs=pick.logprobs)


@bug(1, "one-commit", stages, "commit")
def statistics_count_drafts_past_the_ending(commit, request, pick, eos, now):
    accepted = sum(request.runs) + len(pick.path)
    event = commit(request, pick, eos, now)
    if result := event.result:
        result = attrs.evolve(result, stats=attrs.evolve(result.stats, accepted=accepted))
    return attrs.evolve(event, result=result)


@bug(2, "padding", ToyExecutor, "filler_page")
def filler_rows_keep_the_last_page_table(_, self, plan):
    return plan.entries[-1].pages[0]


@bug(2, "padding", ToyExecutor, "read")
def filler_requests_are_not_stripped(read, self, job):
    padded = sum(len(forward.ran.rows) for forward in job.report.forwards)
    return [*read(self, job), *[Pick((0,))] * (padded - job.plan.batch)]


@bug(2, "buffer-shape", ToyExecutor, "buffers")
def the_mask_is_as_wide_as_the_first_draft(buffers, self, plan):
    first = plan.entries[0].rows
    return buffers(self, plan) | ({"tree_mask": (plan.batch, first, first)} if plan.phase == "VERIFY" else {})


@bug(2, WRONG_OUTPUT, ToyExecutor, "visible_slots")
def a_tree_runs_under_a_causal_mask(_, self, entry, line):
    return list(range(entry.start + 2 + (line[-1] if line else -1)))


@bug(2, WRONG_OUTPUT, ToyExecutor, "node_position")
def a_node_takes_its_row_for_its_position(_, self, entry, line):
    return entry.start + (1 + line[-1] if line else 0)


@bug(3, WRONG_OUTPUT, Scheduler, "_take_pages")
def a_preempted_request_recomputes_only_its_output(take_pages, scheduler, request):
    admitted = take_pages(scheduler, request)
    if admitted and request.preemptions:
        request.prefilled = min(request.prompt_len, len(request.tokens) - 1)
    return admitted


@bug(3, "no-starvation", Scheduler, "make_room")
def the_preempted_go_to_the_back_of_the_queue(make_room, self):
    preempted = make_room(self)
    for request in preempted:
        self.waiting.move_to_end(request)
    return preempted


@bug(3, "ends-once", Loop, "abort")
def abort_misses_a_waiting_request(abort, self, request):
    if request in self.scheduler.active:
        abort(self, request)


@bug(3, "ends-once", Loop, "abort")
def abort_is_lost_while_a_round_is_in_flight(abort, self, request):
    if not self.scheduler.in_flight:
        abort(self, request)


@bug(3, "isolation", stages.Stage, "fail")
def a_failed_step_takes_down_every_active_request(fail, self, scheduler, plan, error):
    everyone = tuple(scheduler.entry(request, 0, 1) for request in scheduler.active.values())
    fail(self, scheduler, attrs.evolve(plan, entries=everyone), error)


@bug(3, "no-stall legal-transition", decision, "derive_facts")
def chunks_run_back_to_back(derive_facts, *arguments):
    return attrs.evolve(derive_facts(*arguments), chunk_ran=False)


@bug(3, "progress", Scheduler, "admit")
def the_preempted_wait_for_more_pages_than_the_pool_has(admit, self):
    first = next(iter(self.waiting.values()), None)
    if not (first and first.admitted_at is not None and len(self.ledger.free) < 8):
        admit(self)


@bug(4, WRONG_OUTPUT, ToyExecutor, "scores")
def penalties_miss_the_drafts_before_a_node(scores, self, plan, entry, logits, history):
    if isinstance(plan, VerifyPlan) and not entry.params.min_tokens:
        history = entry.tokens[:]
    return scores(self, plan, entry, logits, history)


def _verify_without(scores, self, plan, entry, logits, history, **options):
    if isinstance(plan, VerifyPlan):
        entry = attrs.evolve(entry, params=attrs.evolve(entry.params, **options))
    return scores(self, plan, entry, logits, history)


@bug(4, WRONG_OUTPUT, ToyExecutor, "scores")
def verify_skips_min_tokens(*arguments):
    return _verify_without(*arguments, min_tokens=0)


@bug(4, WRONG_OUTPUT, ToyExecutor, "scores")
def verify_skips_the_filters(*arguments):
    return _verify_without(*arguments, top_k=0, top_p=1.0, min_p=0.0)


@bug(5, "same-tokens", ToyExecutor, "add_noise")
def every_depth_draws_the_same_noise(add_noise, self, plan, scores, key, depth):
    return add_noise(self, plan, scores, key, 0)


@bug(5, "seed-stream", ToyExecutor, "seed_key")
def a_batch_shares_its_first_seed(seed_key, self, plan, entry):
    return attrs.evolve(seed_key(self, plan, entry), seed=plan.entries[0].seed)


@bug(5, "never-rejected", ToyExecutor, "add_noise")
def the_drafter_draws_no_noise(add_noise, self, plan, scores, key, depth):
    return scores if plan.phase == "DRAFT" else add_noise(self, plan, scores, key, depth)


@bug(5, WRONG_OUTPUT, ToyExecutor, "accept")
def the_first_draft_is_accepted_unseen(accept, self, draft, picks):
    return accept(self, draft, [*draft.tokens[:1], *picks[1:]] if draft.tokens else picks)


@bug(6, "never-rejected", Scheduler, "_take_pages")
def after_preemption_the_drafter_skips_the_prompt(take_pages, scheduler, request):
    admitted = take_pages(scheduler, request)
    if admitted and request.preemptions:
        request.drafter_len = min(request.prompt_len, len(request.tokens) - 1)
    return admitted


@bug(6, "never-rejected", ModelDrafter, "cached")
def the_last_draft_is_taken_to_have_kv(cached, self, shape):
    return cached(self, shape) + 1


@bug(6, "never-rejected", ToyExecutor, "features_before")
def a_head_pairs_tokens_with_their_own_features(features_before, self, plan, entry):
    return features_before(self, plan, attrs.evolve(entry, start=entry.start + 1))


@bug(6, "caught-up", stages.Draft, "plan")
def a_request_drafts_while_it_is_behind(plan, self, scheduler):
    with mock.patch.object(Scheduler, "is_behind", return_value=False):
        return plan(self, scheduler)


@bug(7, WRONG_OUTPUT, Memory, "address")
def pages_are_taken_to_be_adjacent(_, self, entry, slot):
    return entry.pages[0] + slot // self.page_size, slot % self.page_size


@bug(7, "page-ledger", Ledger, "resize")
def trimming_a_draft_frees_one_page_twice(resize, self, request, slots):
    before = self.pages(request)
    done = resize(self, request, slots)
    if 0 < len(self.pages(request)) < len(before):
        self.free[-1] = self.pages(request)[-1]
    return done


@bug(7, "page-ledger", Scheduler, "reclaim")
def pages_of_rejected_drafts_are_kept(reclaim, self, owners):
    held = self.ledger.held
    kept = {request: held.pop(request) for request in self.active if request in held}
    ended = reclaim(self, owners)
    held |= kept
    return ended


@bug(7, "page-ledger", Scheduler, "reclaim")
def pages_are_freed_under_a_step_in_flight(reclaim, self, owners):
    for request in self.ledger.held.keys() - self.active.keys() if self.in_flight else ():
        self.ledger.resize(request, 0)
    return reclaim(self, owners)


@bug(7, "page-ledger", Scheduler, "make_room")
def the_executor_is_not_told_of_a_preemption(make_room, self):
    make_room(self)
    return []


@bug(8, "draft-len", Scheduler, "draft_room")
def drafts_ignore_the_token_limit(draft_room, self, request):
    return draft_room(self, attrs.evolve(request, limit=self.config.max_context))


@bug(8, "draft-len no-crash", Scheduler, "draft_room")
def drafts_ignore_the_drafters_context(draft_room, self, request):
    drafter = self.capabilities.drafter
    capabilities = attrs.evolve(
        self.capabilities, drafter=drafter and attrs.evolve(drafter, max_context=None)
    )
    return draft_room(attrs.evolve(self, capabilities=capabilities), request)


@bug(8, "draft-len page-ledger", budgets, "draft_budgets")
def drafts_ignore_a_full_pool(draft_budgets, *arguments):
    with mock.patch.object(Ledger, "available", 1000):
        return list(draft_budgets(*arguments))


@bug(9, "same-logprobs", ToyExecutor, "pick")
def a_run_takes_its_logprobs_from_the_root(pick, self, entry, tokens, path, features):
    return pick(self, entry, tokens, path, [features[0]] * len(features))


@bug(9, "same-text same-ending", _WindowReader, "read")
def tokens_are_decoded_one_by_one(_, self, token):
    self._window, self._taken = [], 0
    return self._decode([token])


@bug(9, "same-text", TextStream, "rest")
def text_near_a_stop_string_is_dropped_at_the_end(rest, self):
    return rest(self).removeprefix(self._held)


def own_vote(loop, votes):
    """A follower is given only rank 0's vote."""
    return votes[min(loop.rank, len(votes) - 1)]


@bug(10, "lockstep legal-transition", Loop, "advance")
def a_rank_decides_from_its_own_facts(advance, self, votes):
    return advance(self, [own_vote(self, votes)])


@bug(10, "progress", loop, "agree")
def only_rank_zero_can_ask_for_a_chunk(agree, votes):
    agreed, first = agree(votes), votes[0].facts
    return attrs.evolve(agreed, facts=attrs.evolve(agreed.facts, prompt_admitted=first.prompt_admitted))


@bug(10, "lockstep", Loop, "advance")
def a_rank_pads_to_its_own_size(advance, self, votes):
    return advance(self, [attrs.evolve(vote, loads=own_vote(self, votes).loads) for vote in votes])


@bug(10, "lockstep", Loop, "vote")
def a_vote_leaves_out_the_draft_rows(vote, self):
    own = vote(self)
    return attrs.evolve(own, loads={**own.loads, "VERIFY": Load.of([1] * len(self.scheduler.running))})


@bug(11, WRONG_OUTPUT, ToyExecutor, "settle_kv")
def a_rejected_sibling_stays_in_the_accepted_slot(settle_kv, self, entry, path):
    settle_kv(self, entry, range(len(path)))


@bug(11, "never-rejected", HeadDrafter, "catch_up")
def a_head_rewrites_only_its_newest_slot(catch_up, self, model, memory, entry, tokens, features):
    if entry.start > entry.prompt_len:
        entry, tokens, features = attrs.evolve(entry, start=entry.end - 1), tokens[-1:], features[-1:]
    catch_up(self, model, memory, entry, tokens, features)


@bug(13, f"padding {WRONG_OUTPUT}", ToyExecutor, "scores")
def a_padded_vocabulary_is_not_masked(scores, self, plan, entry, logits, history):
    return scores(self, plan, entry, [*logits, 0.0, 0.0], history)


@bug(15, "same-tokens never-rejected", ToyExecutor, "scores")
def wide_passes_round_differently(scores, self, plan, entry, logits, history):
    wide = isinstance(plan, VerifyPlan)
    return scores(self, plan, entry, [round(4 * logit) / 4 for logit in logits] if wide else logits, history)


@bug(6, f"legal-transition {WRONG_OUTPUT}", Reuse, "take_pages")
def the_cache_ignores_a_heads_shift(take_pages, self, *arguments, **options):
    return take_pages(attrs.evolve(self, lookahead=0), *arguments, **options)


@bug(7, f"page-ledger {WRONG_OUTPUT}", Ledger, "start")
def a_shared_page_is_not_counted(start, self, request, known, slots):
    started = start(self, request, known, slots)
    self.sharers.clear()
    return started


@bug(7, WRONG_OUTPUT, PrefixCache, "forget")
def an_evicted_page_keeps_its_key(_, self, page):
    self.idle.pop(page, None)
    self.keys.pop(page, None)
