import pytest

from phases import Chain, Config, Loop, Phase, SamplingParams
from phases.toy import EOS, HeadDrafter, ModelDrafter, ToyExecutor, ToyModel, plain_output

PARAMS = SamplingParams(max_tokens=9, ignore_eos=True)
STEM = [1, 2, 3, 4, 5, 6, 7, 8]


class Session:
    def __init__(self, drafter=None, pages=32, **options):
        self.config = Config(
            max_context=64,
            pages=pages,
            page_size=4,
            shape=Chain(2),
            prefix_cache=True,
            eos_token_ids={EOS},
            **options,
        )
        self.steps = []
        self.loop = Loop(ToyExecutor(self.config, drafter), self.config, observers=[self.steps.append])

    def run(self, *prompts, params=PARAMS):
        self.steps.clear()
        requests, results = [self.loop.submit(prompt, params) for prompt in prompts], {}
        while self.loop.busy:
            results |= {event.request_id: event.result for event in self.loop.step()}
        for request, prompt in zip(requests, prompts, strict=True):
            assert (
                results[request].token_ids == plain_output(ToyModel(), self.config, prompt, params).token_ids
            )
        return [results[request] for request in requests]

    def cached(self, prompt):
        return self.run(prompt, params=SamplingParams(max_tokens=1))[0].stats.cached_tokens

    def first_start(self, phase):
        return next(step.plan.entries[0].start for step in self.steps if step.plan.phase == phase)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("drafter", "target", "drafted"), [(ModelDrafter(), 16, 12), (HeadDrafter(), 12, 13)]
)
def test_a_second_turn_computes_only_its_new_tokens(drafter, target, drafted, overlap):
    session = Session(drafter, overlap=overlap)
    (first,) = session.run(STEM)
    (second,) = session.run([*STEM, *first.token_ids, 3, 3])
    assert second.stats.cached_tokens == session.first_start(Phase.EXTEND) == target
    assert session.first_start(Phase.DRAFT_EXTEND) == drafted
    assert second.stats.accepted == second.stats.drafted > 0


def test_a_heads_page_depends_on_the_token_after_it():
    session = Session(HeadDrafter())
    session.run([*STEM, 9])
    (result,) = session.run([*STEM, 10])
    assert result.stats.cached_tokens == 4
    assert result.stats.accepted == result.stats.drafted > 0


def test_a_head_recomputes_pages_that_lack_its_kv_once():
    session = Session(HeadDrafter())
    session.run([*STEM, 9], params=SamplingParams(max_tokens=2, speculate=False))
    assert [session.run([*STEM, 9])[0].stats.cached_tokens for _ in range(2)] == [0, 8]


def test_the_last_token_is_always_computed():
    session = Session()
    assert [session.cached(STEM), session.cached(STEM), session.cached([*STEM, 1])] == [0, 4, 8]


def test_only_equal_salts_share_pages():
    session = Session()
    salted = (SamplingParams(max_tokens=1, cache_salt=salt) for salt in [None, "", "a", "\ud800"] * 2)
    cached = [session.run([*STEM, 1], params=params)[0].stats.cached_tokens for params in salted]
    assert cached == [0] * 4 + [8] * 4


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("drafter", [None, ModelDrafter(), HeadDrafter()], ids=["plain", "model", "head"])
def test_prompts_that_begin_alike_compute_their_shared_pages_once(drafter, mixed):
    session, shared = Session(drafter, pages=64, chunk_tokens=8, mixed=mixed), STEM * 4
    results = session.run(*([*shared, 9, own] for own in (1, 1, 2, 3)))
    assert [result.stats.cached_tokens for result in results] == [0, 32, 32, 32]
    assert all(result.stats.accepted == result.stats.drafted for result in results)
    entries = [(step.plan.phase, entry) for step in session.steps for entry in step.plan.entries]
    rows = [(phase, max(0, min(entry.end, 32) - entry.start)) for phase, entry in entries]
    assert sum(count for phase, count in rows if phase != Phase.DRAFT_EXTEND) == 32
    assert sum(count for phase, count in rows if phase == Phase.DRAFT_EXTEND) <= 32


def test_a_prompt_waits_only_for_pages_that_it_can_use():
    session = Session(pages=64, chunk_tokens=64)
    session.loop.submit([*STEM, 1], PARAMS)
    session.loop.submit([*STEM, 1], SamplingParams(cache_salt="another caller"))
    session.loop.submit([9, *STEM], PARAMS)
    session.loop.step()
    assert session.steps[0].plan.batch == 3


def test_running_requests_share_pages():
    session = Session(pages=8)
    session.cached([*STEM, 1])
    results = session.run([*STEM, 1], [*STEM, 2])
    assert [(result.stats.cached_tokens, result.stats.preemptions) for result in results] == [(8, 0)] * 2
    assert session.loop.scheduler.ledger.use.held == 0


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    session = Session(pages=6)
    older, newer, third = ([token] * 9 for token in (1, 2, 3))
    for prompt in (newer, older, newer, third):
        session.cached(prompt)
    assert [session.cached(newer), session.cached(older)] == [8, 4]
