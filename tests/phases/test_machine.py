import pytest

from phases import TABLE, Facts, Phase, Row, Rule, RuleViolationError, Table, Trigger, guards
from phases.machine.runtime import Cursor, Machine


def test_one_machine_moves_each_cursor_alone():
    machine, moved, other = Machine(TABLE), Cursor(Phase.DRAFT), Cursor(Phase.DRAFT)
    row = machine.fire(moved, Trigger.STEP, Facts(proposed=True))
    assert (moved.state, other.state) == (Phase.VERIFY, Phase.DRAFT)
    assert str(row) == "DRAFT --step [proposed and not chunk_rides]--> VERIFY"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([Row("a", "go", "b", guards.proposed)], "0 rows"),
        ([Row("a", "stop", "b")], "0 rows"),
        ([Row("a", "go", "b"), Row("a", "go", "c", ~guards.proposed)], "2 rows"),
        ([Row("a", "go", "b", lambda facts: 2)], "return a bool"),
    ],
)
def test_exactly_one_row_must_be_enabled(rows, message):
    cursor = Cursor("a")
    with pytest.raises(RuleViolationError, match=message) as caught:
        Machine(Table("a", rows)).fire(cursor, "go")
    assert (caught.value.rule, cursor.state) == (Rule.LEGAL_TRANSITION, "a")


@pytest.mark.parametrize(
    ("facts", "target"),
    [
        ("features_waiting prompt_admitted running", Phase.DRAFT_EXTEND),
        ("prompt_admitted running speculating drafter_behind", Phase.EXTEND),
        ("prompt_admitted chunk_ran", Phase.EXTEND),
        ("prompt_admitted chunk_ran running", Phase.DECODE),
        ("running speculating drafter_behind", Phase.DRAFT_EXTEND),
        ("running speculating drafter_behind catch_up_ran", Phase.DECODE),
        ("running speculating drafter_behind drafter_ready catch_up_ran", Phase.DRAFT),
        ("running speculating drafter_ready", Phase.DRAFT),
        ("running", Phase.DECODE),
        ("prompt_admitted can_mix", Phase.EXTEND),
        ("", Phase.IDLE),
    ],
)
@pytest.mark.parametrize("source", [Phase.EXTEND, Phase.DECODE, Phase.VERIFY])
def test_the_order_of_priority_after_a_target_forward(source, facts, target):
    row = Machine(TABLE).fire(Cursor(source), Trigger.STEP, Facts(**dict.fromkeys(facts.split(), True)))
    assert row.target == target
