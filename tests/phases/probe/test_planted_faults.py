"""The probe finds each planted fault over HTTP within 300 requests, and nothing on a sound engine."""

import pytest

from phases.probe import probe
from tests.phases.probe.mock import CONTEXT, MockEngine, serving

# Each fault has the check that must report it with no second server, and words of that report.
FAULTS = {
    "run-passes-max-tokens": ("max-tokens", "more tokens than max_tokens"),
    "cut-run-says-stop": ("max-tokens", "the reply with max_tokens"),
    "stop-is-seen-after-the-run": ("stop", "stop string"),
    "stop-string-stays": ("stop", "holds its stop string"),
    "stream-sends-one-token-a-run": ("stream", "wrong text"),
    "held-text-is-lost": ("stream", "part of a stop string"),
    "wrong-draft-is-accepted": ("logprobs", "not the greedy choice"),
    "drafts-have-dummy-logprobs": ("logprobs", "likelier than its top_logprobs"),
    "drafts-have-no-logprobs": ("logprobs", "number of logprobs"),
    "usage-counts-rejected-drafts": ("usage", "more than max_tokens"),
    "total-is-off": ("usage", "not the sum"),
    "seed-is-ignored": ("seed", "one seed gives two replies"),
    "unseeded-share-a-seed": ("sampling", "all get the same reply"),
    "drafts-are-accepted-greedily": ("sampling", "wrong share"),
    "drafts-skip-top-p": ("top-p", "outside top_p"),
    "drafts-skip-penalties": ("penalty", "without its penalty"),
    "drafts-skip-the-grammar": ("schema", "breaks its JSON schema"),
    "batch-rows-mix": ("batch", "of a batch"),
    "cache-hit-is-stale": ("cache", "after a cache hit"),
    "abort-leaves-its-draft": ("disconnect", "after another's disconnect"),
    "context-ends-early": ("context", "ends before"),
    "draft-crosses-the-context": ("context", "a request failed"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.slow
def test_a_fault_is_found_on_one_server(fault):
    check, words = FAULTS[fault]
    with serving(engine := MockEngine(fault)) as server:
        report = probe(server.url)
    assert words in {finding.check: finding.problem for finding in report.findings}.get(check, ""), report
    assert len(engine.bodies) == report.requests <= 300
    assert not report.ok


@pytest.mark.parametrize(
    "fault", ["end-token-in-a-run-is-missed", "wrong-draft-is-accepted", "drafts-skip-penalties"]
)
def test_a_second_engine_shows_a_fault_without_logprobs_on_the_first(fault):
    report = probe(MockEngine(fault, refuses=["logprobs"]), MockEngine(speculates=False), only=["plain"])
    assert [finding.check for finding in report.findings] == ["plain"]


@pytest.mark.parametrize("chat_form", [False, True])
@pytest.mark.slow
def test_a_sound_server_passes_every_check_within_the_limits(chat_form):
    engines = MockEngine(chat_form=chat_form), MockEngine(speculates=False)
    with serving(engines[0]) as server, serving(engines[1]) as plain:
        report = probe(server.url, plain.url, tolerance=0, concurrency=3, seed=chat_form + 1)
    assert report.ok, report
    assert all(tally.passed for tally in report.checks.values()), report
    assert 290 < sum(len(engine.bodies) for engine in engines) == report.requests <= 300
    assert engines[0].most_active <= 3


@pytest.mark.slow
def test_rounding_is_a_near_tie_and_hides_no_fault():
    plain, options = MockEngine(speculates=False), {"max_context": CONTEXT}
    # With this noise, a stop string also hides the place where two replies part.
    report = probe(MockEngine(noise=0.103), plain, requests=600, **options)
    assert report.ok, report
    assert report.checks["plain"].near_ties
    assert probe(MockEngine(noise=0.1), plain, only="plain", tolerance=0).findings
    assert probe(MockEngine("wrong-draft-is-accepted", noise=0.1), plain, only="plain").findings
