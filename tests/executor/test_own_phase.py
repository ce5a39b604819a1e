"""A table's own phase runs forwards on the real executor, with public names only."""

import io

import attrs
import pytest

from phases import TABLE, Chain, ExtendPlan, Fact, InvalidInputError, Load, Phase, Row, Table, Trigger, guards
from phases.check import Bounds, check_table
from phases.check.trace import TraceWriter, check_trace
from phases.stages import Extend
from tests.executor.ranks.launch import outcomes, results
from tests.executor.ranks.test_lockstep import MIXTURE
from tests.executor.test_conformance import GREEDY, alone, assert_same_output
from tests.executor.tiny import PROMPTS, TARGET, every_backend, tiny_engine, tokens

FIRST = "FIRST_CHUNK"


@attrs.frozen(kw_only=True)
class FirstChunkPlan(ExtendPlan):
    phase = FIRST


class FirstChunk(Extend):
    plan_type = FirstChunkPlan


def _rows():
    fresh = Fact("fresh_prompt")
    for row in TABLE.rows:
        if row.guard is guards.chunk_due:
            yield attrs.evolve(row, target=FIRST, guard=guards.chunk_due & fresh)
            yield attrs.evolve(row, guard=guards.chunk_due & ~fresh)
        else:
            yield row


OWN = Table(
    initial=Phase.IDLE,
    rows=(
        *_rows(),
        *(attrs.evolve(r, source=FIRST) for r in _rows() if (r.source, r.trigger) == (Phase.EXTEND, "step")),
        Row(FIRST, Trigger.ABORT, FIRST),
        Row(FIRST, Trigger.FAIL, FIRST),
    ),
    stages={FIRST: FirstChunk()},
    extra_facts={"fresh_prompt": lambda scheduler: any(not r.prefilled for r in scheduler.prefilling)},
)


@every_backend
@pytest.mark.slow
def test_an_engine_runs_it_and_its_trace_passes(backend, tmp_path):
    engine, trace = (
        tiny_engine(backend, draft=TARGET, shape=Chain(2), chunk_tokens=6, table=OWN),
        io.StringIO(),
    )
    TraceWriter(trace).attach(engine.loop)
    assert_same_output(backend, engine.generate(PROMPTS, GREEDY), alone(backend, GREEDY))
    assert all(f'"phase":"{phase}"' in trace.getvalue() for phase in (FIRST, Phase.EXTEND))
    (path := tmp_path / "run.jsonl").write_text(trace.getvalue())
    assert (report := check_trace(path)).ok, report
    assert "kernel-phase" in report.checked


def with_sharded_experts(rank, tables=("own", "own")):
    table, steps = OWN if tables[rank] == "own" else TABLE, []
    with tiny_engine("cpu", MIXTURE, chunk_tokens=6, table=table) as engine:
        engine.observe(steps.append)
        output = tokens(engine.generate(PROMPTS[: 2 * rank], GREEDY))
    return output, [(step.plan.rows, step.plan.padding) for step in steps if step.row.target == FIRST]


@pytest.mark.slow
def test_ranks_pad_it_and_an_idle_one_serves_its_experts():
    (_, idle), (output, busy) = results(2, with_sharded_experts)
    assert output == tokens(tiny_engine("cpu", MIXTURE).generate(PROMPTS[:2], GREEDY))
    assert busy == [(6, Load(1, 6, 6)), (3, Load(2, 3, 2))]
    assert idle == [(0, padding) for _, padding in busy]


@pytest.mark.slow
def test_ranks_with_different_tables_are_refused():
    for error in outcomes(2, with_sharded_experts, ("own", "shipped")):
        assert isinstance(error, InvalidInputError)
        assert "different settings" in str(error)


@pytest.mark.slow
def test_the_checker_takes_it_on_two_ranks():
    bounds = Bounds(drafters=("model",), overlap=(True,), max_tokens=3, mixed=False)
    assert (report := check_table(OWN, bounds, every_row=False)).ok, report
    assert any(row.target == FIRST and row not in report.untaken for row in OWN.rows)


def test_anything_but_a_table_is_refused():
    with pytest.raises(InvalidInputError, match="table must be a Table"):
        tiny_engine(table=TABLE.rows)
