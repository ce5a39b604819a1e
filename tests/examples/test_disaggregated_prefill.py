import attrs
import pytest

from examples.disaggregated_prefill import DISAGGREGATED, RECEIVE, Receive
from phases import Config, Loop, Phase, SamplingParams
from phases.check import Bounds, Property, check_table
from phases.diagram import draw_table, to_mermaid
from phases.fuzz import ToyTarget, search
from phases.toy import HeadDrafter, ToyExecutor, ToyModel, plain_output


def test_a_prompt_is_received_and_only_its_last_token_runs_here():
    config, model, steps = Config(max_context=32, pages=8, page_size=4), ToyModel(ends=False), []
    loop = Loop(ToyExecutor(config, HeadDrafter(), model), config, DISAGGREGATED, observers=[steps.append])
    prompt, params = [1, 2, 3, 4, 5], SamplingParams(max_tokens=8)
    loop.submit(prompt, params)
    events = []
    while loop.busy:
        events += loop.step()
    prefill = [(s.row.target, s.plan.rows) for s in steps if s.row.target in (RECEIVE, Phase.EXTEND)]
    assert prefill == [(RECEIVE, 4), (Phase.EXTEND, 1)]
    assert events[-1].result.token_ids == plain_output(model, config, prompt, params).token_ids


@pytest.mark.slow
def test_it_passes_the_model_checker():
    bounds = Bounds(drafters=("head",), overlap=(True,), max_tokens=3)
    report = check_table(DISAGGREGATED, bounds, every_row=False)
    assert report.ok, report


def test_the_checker_finds_a_transfer_that_claims_too_much():
    class Short(Receive):
        def run(self, executor, plan):
            outcome = super().run(executor, plan)
            for entry in plan.entries:
                executor.kv.poison(entry, [entry.end - 1])
            return outcome

    report = check_table(attrs.evolve(DISAGGREGATED, stages={RECEIVE: Short()}), Bounds())
    assert [broken.name for broken in report.broken] == [Property.SAME_OUTPUT]


def test_it_is_drawn_with_its_phase_and_guards():
    diagram = to_mermaid(draw_table(DISAGGREGATED))
    assert RECEIVE in diagram
    assert "transfer_due" in diagram


@pytest.mark.slow
def test_it_survives_the_fuzzer():
    findings = search(ToyTarget(table=DISAGGREGATED), seed=0, examples=40)
    assert findings.failure is None
    assert any(row.source == RECEIVE for row in set(DISAGGREGATED.rows) - set(findings.tally.missed))
