import json

import attrs
import jsonschema
import pytest

from examples.disaggregated_prefill import DISAGGREGATED
from phases import Rule, RuleViolationError, SamplingParams
from phases.check.trace import TraceWriter, check_trace
from phases.check.trace.schema import schema
from phases.toy import Aim, HeadDrafter, ModelDrafter, ToyExecutor
from tests.phases.check.trace.runs import DRAFTERS, drain, make_loop, read_lines, record, stormy_run


def stormy_trace(path, seed, kind, overlap, **options):
    with path.open("w") as file:
        stormy_run(seed, kind, overlap, TraceWriter(file, include_tokens=seed == 0).attach, **options)
    return path


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("kind", DRAFTERS)
@pytest.mark.slow
def test_real_traces_pass(tmp_path, kind, overlap):
    steps = []
    for seed in range(8):
        options = {"ranks": 1 + seed % 3, "mixed": seed % 2 == 1}
        report = check_trace(stormy_trace(tmp_path / "run.jsonl", seed, kind, overlap, **options))
        assert report.ok, str(report)
        assert not report.notes
        steps += read_lines(tmp_path / "run.jsonl")[1:]
    assert any("error" in step for step in steps)
    assert any(step["phase"] == "MIXED" for step in steps)
    assert any(step["phase"] == "DECODE" and not step["rows"] for step in steps), "no rank was ever idle"


@pytest.mark.parametrize("kind", ["lookup", "model", "head"])
@pytest.mark.slow
def test_real_traces_with_states_pass(tmp_path, kind):
    uses = []
    for seed in range(4):
        path = stormy_trace(
            tmp_path / "run.jsonl", seed, kind, True, ranks=1, mixed=seed % 2 == 1, hybrid=True
        )
        report = check_trace(path)
        assert report.ok, str(report)
        assert not report.notes
        uses += (use for step in read_lines(path) for use in step.get("state_slots", ()))
    assert {name for use in uses for name in use} == {"slot", "load", "save"}


def test_a_model_without_a_state_writes_no_fields_for_one(tmp_path):
    assert "state" not in record(tmp_path / "run.jsonl", make_loop(ModelDrafter()), [1, 2]).read_text()


def test_a_preempted_request_passes(tmp_path):
    path = record(tmp_path / "run.jsonl", make_loop(ModelDrafter(), pages=7), [1, 2, 3], [4, 5, 6])
    prefills = [step for step in read_lines(path)[1:] if step["phase"] == "EXTEND" and 1 in step["requests"]]
    assert len(prefills) > 1
    assert check_trace(path).ok


def test_a_real_trace_switches_every_check_on(tmp_path):
    report = check_trace(stormy_trace(tmp_path / "run.jsonl", 0, "model", True, hybrid=True))
    assert report.not_checked == {}
    assert set(report.checked) == set(Rule)


@pytest.mark.parametrize("kind", ["model", "head"])
def test_real_traces_follow_the_schema(tmp_path, kind):
    jsonschema.Draft202012Validator.check_schema(schema())
    validator = jsonschema.Draft202012Validator(schema())
    for line in read_lines(
        stormy_trace(tmp_path / "run.jsonl", 0, kind, True, steps=60, mixed=True, hybrid=True)
    ):
        validator.validate(line)


def test_a_plain_observer_writes_a_trace_without_settings(tmp_path):
    loop = make_loop(HeadDrafter(Aim.NOISY))
    with (tmp_path / "run.jsonl").open("w") as file:
        loop.observers.append(TraceWriter(file))
        loop.submit([1, 2], SamplingParams(max_tokens=6))
        drain(loop)
    report = check_trace(tmp_path / "run.jsonl")
    assert report.ok
    assert "buffer-shape" in report.checked
    assert "page-ledger" in report.not_checked


def test_a_trace_carries_its_own_table(tmp_path):
    path = record(tmp_path / "run.jsonl", make_loop(ModelDrafter(), table=DISAGGREGATED), list(range(1, 10)))
    assert "RECEIVE" in [step.get("phase") for step in read_lines(path)]
    assert check_trace(path).ok


def test_a_run_without_steps_is_a_trace(tmp_path):
    assert check_trace(record(tmp_path / "run.jsonl", make_loop())).steps == 0


def test_tokens_are_written_only_on_request(tmp_path):
    def trace(prompt, **options):
        return read_lines(record(tmp_path / "run.jsonl", make_loop(ModelDrafter()), prompt, **options))

    assert trace([1, 2, 3]) == trace([9, 8, 7])
    first = trace([9, 8, 7], include_tokens=True)[1]
    assert first["inputs"] == [[9, 8, 7]]
    assert len(first["tokens"][0]) == 1


@pytest.mark.parametrize(("include_tokens", "error"), [(False, "KeyError"), (True, "KeyError: 'a secret'")])
def test_an_error_message_counts_as_prompt_text(tmp_path, include_tokens, error):
    class Failing(ToyExecutor):
        def extend(self, plan):
            raise KeyError("a secret")

    path = record(tmp_path / "run.jsonl", make_loop(executor=Failing), [1], include_tokens=include_tokens)
    assert read_lines(path)[1]["error"] == error
    assert check_trace(path).ok


def test_the_checker_finds_again_what_stopped_the_loop(tmp_path):
    class Narrow(ToyExecutor):
        def verify(self, plan):
            outcome = super().verify(plan)
            buffers = {**outcome.report.buffers, "draft_tokens": (1, 2)}
            return attrs.evolve(outcome, report=attrs.evolve(outcome.report, buffers=buffers))

    path = tmp_path / "run.jsonl"
    with pytest.raises(RuleViolationError) as raised:
        record(path, make_loop(ModelDrafter(), executor=Narrow), [1, 2])
    lines = read_lines(path)
    (finding,) = check_trace(path).findings
    assert (finding.rule, finding.line, finding.detail) == ("buffer-shape", len(lines), raised.value.detail)

    del lines[-1]["violation"]
    path.write_text("\n".join(map(json.dumps, lines)))
    (finding,) = check_trace(path).findings
    assert finding.detail == "draft_tokens is [1, 2], but is declared as [batch=1, runtime_draft_len=3]"
