import random
import sys
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from executor import PredictionDrafter, SamplingParams
from executor.drafters.lookup import LookupDrafter
from executor.drafters.suffix_search import SUFFIX_SIZES
from phases import Chain, DraftPlan, Entry, InvalidInputError
from phases.plans import Prefix
from tests.executor.tiny import PROMPTS, tiny_engine, tokens

PARAMS = SamplingParams(max_tokens=24)


def draft(drafter, text, rows=3, request=0, params=PARAMS):
    entry = Entry(request, len(text), rows, (), Prefix(text, len(text)), 1, params, 0)
    return drafter.propose(DraftPlan(entries=(entry,), shape=Chain(rows))).tokens[0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ([1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5]),
        ([1, 2, 7, 1, 2, 8, 9, 1, 2], [8, 9, 1]),  # The latest match.
        ([5, 1, 2, 7, 7, 1, 2, 8, 5, 1, 2], [7, 7, 1]),  # The longest match.
        ([*range(9), 50, 51, 52, *range(4, 9), 60, *range(9)], [50, 51, 52]),
        ([4, 3, 4, 3], [4, 3, 4]),
        ([1, 2, 3, 1], []),
        ([1], []),
    ],
)
def test_it_drafts_what_followed_the_end_of_the_text(text, expected):
    assert draft(LookupDrafter(), text) == expected


@pytest.mark.parametrize(("matched", "drafted"), [(2, 3), (3, 5), (6, 11), (20, 39), (40, 64)])
def test_a_longer_match_earns_a_longer_draft(matched, drafted):
    text = [*range(200), *range(10, 10 + matched)]
    assert draft(LookupDrafter(), text, rows=64) == list(range(10 + matched, 10 + matched + drafted))


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=12))
def test_a_growing_text_gets_what_a_search_from_scratch_finds(pieces):
    drafter, text = LookupDrafter(), []
    for piece in pieces:
        text += piece
        found = [
            text[end]
            for size in reversed(SUFFIX_SIZES)
            for end in reversed(range(size, len(text)))
            if text[end - size : end] == text[-size:]
        ]
        assert draft(drafter, text, rows=1) == found[:1]


@pytest.mark.parametrize(("history", "expected"), [(0, []), (100, [4, 5])])
def test_earlier_requests_count_only_when_enabled(history, expected):
    drafter = LookupDrafter(history=history)
    for request, text in enumerate([[1, 2, 3, 4, 5], [6, 7, 8]]):
        draft(drafter, text, request=request)
        drafter.release(request)
    assert draft(drafter, [9, 1, 2, 3], rows=5, request=2) == expected  # Not on into the next request.
    assert draft(drafter, [4, 5], request=3) == []


def test_the_longer_match_wins_and_a_tie_goes_to_the_requests_own_text():
    drafter = LookupDrafter(history=100)
    draft(drafter, [1, 2, 3, 4])
    drafter.release(0)
    assert draft(drafter, [2, 3, 9, 1, 2, 3], rows=1, request=1) == [4]
    assert draft(drafter, [2, 3, 9, 2, 3], rows=1, request=2) == [9]


def test_text_older_than_the_window_is_forgotten():
    drafter, text = LookupDrafter(window=100), []
    for token in range(1000):
        text.append(token)
        draft(drafter, text)
    text += [960, 961]
    assert draft(drafter, text) == [962, 963, 964]
    text += [880, 881]
    assert draft(drafter, text) == []


def test_memory_stays_within_the_stated_limit():
    drafter, texts = (
        LookupDrafter(window=5000, history=10_000),
        [list(range(n, n + 9000)) for n in range(0, 90_000, 9000)],
    )
    tracemalloc.start()
    try:
        for request, text in enumerate(texts):
            drafter.release(request - 1)
            draft(drafter, text, request=request)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 4 * 10_000 < held < 4 * 15_000 + 8000


class Counting(list):
    reads = 0

    def __getitem__(self, index):
        found = super().__getitem__(index)
        self.reads += len(found) if isinstance(index, slice) else 1
        return found


def lines_run(function):
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    before = sys.gettrace()
    sys.settrace(count)
    try:
        function()
    finally:
        sys.settrace(before)
    return lines


@pytest.mark.parametrize("vocabulary", [1, 4, 1000])
def test_each_token_is_read_once(vocabulary):
    generator, drafter = random.Random(0), LookupDrafter(window=1 << 16)
    text = Counting(generator.choices(range(vocabulary), k=20_000))
    for token in generator.choices(range(vocabulary), k=200):
        text.append(token)
        draft(drafter, text)
    assert text.reads == 20_200


@pytest.mark.parametrize("vocabulary", [1, 4, 1000])
@pytest.mark.parametrize("kind", [LookupDrafter, PredictionDrafter])
def test_a_first_draft_runs_no_python_for_each_token(kind, vocabulary):
    """It runs inside a step, for which every other request waits."""
    text = random.Random(0).choices(range(vocabulary), k=65_000)
    params, drafts = SamplingParams(prediction=text), []
    longer = [*text, vocabulary, *text[100:120]]
    assert lines_run(lambda: drafts.extend(draft(kind(), [*longer, *longer[-20:]], params=params))) < 500
    assert drafts


def test_the_end_of_an_earlier_request_does_not_hide_an_older_match():
    drafter = LookupDrafter(history=100)
    for request, text in enumerate([[1, 2, 3], [1, 2]]):
        draft(drafter, text, request=request)
        drafter.release(request)
    assert draft(drafter, [1, 2], request=2) == [3]


@pytest.mark.parametrize("first", [0, 250, 0xD7FE, 0xFFFE, 262_140])
def test_any_token_id_is_found(first):
    assert draft(LookupDrafter(), [*range(first, first + 9), first, first + 1])[0] == first + 2


@pytest.mark.parametrize("options", [{"window": 1}, {"window": 1 << 30}, {"history": -1}, {"history": True}])
def test_a_size_out_of_range_is_refused_by_name(options):
    with pytest.raises(InvalidInputError, match=next(iter(options))):
        LookupDrafter(**options)


def test_a_request_seen_before_is_drafted_from_history_with_the_same_output():
    params = SamplingParams(max_tokens=24, temperature=5, seed=1)
    plain = tokens(tiny_engine().generate(PROMPTS[:1], params))
    engine = tiny_engine(draft=LookupDrafter(history=1000), shape=Chain(5))
    first, second = (engine.generate(PROMPTS[:1], params) for _ in range(2))
    assert tokens(first) == tokens(second) == plain
    assert first[0].stats.accepted < 5 < 15 < second[0].stats.accepted


def test_nothing_is_held_once_the_requests_have_ended():
    drafter = LookupDrafter()
    results = tiny_engine(draft=drafter, shape=Chain(5), kv_tokens=48).generate(PROMPTS, PARAMS)
    assert any(result.stats.drafted for result in results)
    assert drafter._texts == {}
