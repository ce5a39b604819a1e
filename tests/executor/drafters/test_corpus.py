import random

import pytest

from executor import LookupDrafter, SamplingParams
from executor.drafters.corpus import SORTED_TOKENS, Corpus
from phases import InvalidInputError
from tests.executor.tiny import tiny_engine, tokens


def test_the_index_finds_what_a_scan_of_every_place_finds():
    draw = random.Random(0)
    for _ in range(60):
        texts = [
            draw.choices([0, 1, 70_000], [6, 1, 1], k=draw.randrange(50)) for _ in range(draw.randrange(4))
        ]
        corpus, ends = Corpus(texts), [text[:end] for text in texts for end in range(len(text) + 1)]
        for query in [*draw.sample(ends, min(5, len(ends))), draw.choices([0, 1], k=9)]:
            places = [
                (size, text[end : end + 3])
                for text in texts
                for end in range(len(text))
                for size in range(2, 1 + min(end, len(query), SORTED_TOKENS))
                if text[end - size : end] == query[-size:]
            ]
            match, longest = corpus.find(query, 3), max((size for size, _ in places), default=0)
            assert match.length == longest
            assert list(match.following) in ([own for size, own in places if size == longest] or [[]])


def test_equally_long_matches_vote():
    corpus = Corpus([[1, 2, 3, 9], [1, 2, 4, 6], [1, 2, 4, 5, 8], [1, 2, 4, 5], [1, 2, 7]])
    assert corpus.find([0, 1, 2], 5).following == [4, 5, 8]


def test_lookup_drafts_an_answer_that_only_its_corpus_has():
    params = SamplingParams(max_tokens=12, temperature=50.0, seed=1)
    (answer,) = tokens(tiny_engine().generate([[1, 2, 3]], params))
    (result,) = tiny_engine(draft=LookupDrafter(corpus=[[1, 2, 3, *answer]])).generate([[1, 2, 3]], params)
    assert result.stats.accepted == result.stats.drafted == 9


@pytest.mark.parametrize("corpus", ["text", [1, 2], [[1, -2]], [[1.5]], [[0] * 9] * 2])
def test_a_wrong_corpus_is_refused(corpus, monkeypatch):
    monkeypatch.setattr("executor.drafters.corpus.MAX_TOKENS", 16)
    with pytest.raises(InvalidInputError, match="corpus"):
        LookupDrafter(corpus=corpus)
