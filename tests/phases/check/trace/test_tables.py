"""A run is held to a machine: a file's, a table's, its header's or specphase's."""

import itertools

import attrs
import pytest

from examples.disaggregated_prefill import DISAGGREGATED
from phases import TABLE
from phases.check.trace import check_trace
from phases.machine.reader import read_machine
from phases.toy import ModelDrafter
from tests.phases.check.trace.runs import VERSION_1, make_loop, read_lines, record, write_trace

MACHINE = """
specphase_table = 1
initial = "idle"
facts = ["waiting", "running", "full"]
assume = ["running or not full"]
guards = {admit = "waiting and not full"}
rows = [
    {from = ["idle", "MIXED", "TARGET_VERIFY"], to = "MIXED", when = "admit"},
    {from = ["MIXED", "TARGET_VERIFY"], to = "TARGET_VERIFY", when = "running and not admit"},
    {from = ["idle", "MIXED", "TARGET_VERIFY"], to = "idle", when = "not (running or waiting)"},
    {from = "TARGET_VERIFY", to = "PREBUILT", on = "retract"},
    {from = "PREBUILT", to = "PREBUILT", on = "abort"},
]
"""


@pytest.fixture
def machine(tmp_path):
    (tmp_path / "machine.toml").write_text(MACHINE)
    return read_machine(tmp_path / "machine.toml")


@pytest.fixture
def details(tmp_path):
    def check(steps, table=None, **header):
        report = check_trace(write_trace(tmp_path / "run.jsonl", steps, **header), table=table)
        return "; ".join(finding.detail for finding in report.findings)

    return check


@pytest.mark.parametrize(
    ("step", "detail"),
    [
        ({"guard": "running and not admit", "facts": ["running"]}, ""),
        ({"guard": "(running)  AND not admit", "facts": {"full": True}}, ""),
        ({"phase": "ForwardMode.target_verify", "model": "draft"}, ""),
        (
            {"guard": "bananas"},
            "'bananas', but the machine leads from MIXED to TARGET_VERIFY by 'running and",
        ),
        ({"guard": "admit"}, "the guard is 'admit'"),
        ({"facts": ["running", "waiting"]}, "does not hold, but that of MIXED --step [admit]--> MIXED does"),
        ({"facts": {"running": False}}, "does not hold, with the facts []"),
        ({"facts": ["runing"]}, "'runing' is not a fact of the table; did you mean running?"),
        ({"phase": "idle", "facts": ["full"]}, "the assumption 'running or not full' does not hold in MIXED"),
        ({"phase": "PREBUILT"}, "MIXED leads to MIXED, TARGET_VERIFY, idle, not to PREBUILT"),
        ({"phase": "VERIFY"}, "no such phase; did you mean TARGET_VERIFY?"),
        ({"event": "retract"}, "no row leads from MIXED to TARGET_VERIFY on the event 'retract'"),
    ],
)
def test_a_step_is_held_to_a_machine_file(details, machine, step, detail):
    found = details([{"phase": "MIXED"}, {"phase": "TARGET_VERIFY", **step}], machine)
    assert detail in found
    assert bool(found) == bool(detail)


def test_a_first_step_needs_some_row_into_its_phase(details, machine):
    assert not details([{"phase": "MIXED", "guard": "admit", "facts": ["waiting"]}], machine)
    assert "leads to MIXED by 'admit'" in details([{"phase": "MIXED", "guard": "bananas"}], machine)
    assert "'bananas'" in details([{"phase": "EXTEND", "guard": "bananas"}])


def test_only_an_event_that_moves_the_phase_makes_a_line(details, machine):
    steps = [{"phase": "TARGET_VERIFY"}, {"phase": "PREBUILT", "event": "retract"}]
    assert not details(steps, machine)
    assert "PREBUILT leads to nothing" in details([*steps, {"phase": "PREBUILT"}], machine)


def test_two_rows_may_hold_only_where_the_first_wins(details, machine):
    loose = {"TARGET_VERIFY": machine.names["running"]}
    rows = tuple(attrs.evolve(row, guard=loose.get(row.target, row.guard)) for row in machine.rows)

    def taking(phase, **changes):
        steps = [{"phase": "MIXED"}, {"phase": phase, "facts": ["waiting", "running"]}]
        return details(steps, attrs.evolve(machine, rows=rows, **changes))

    assert "holds too" in taking("MIXED")
    assert not taking("MIXED", first_row_wins=True)
    assert "that row comes first" in taking("TARGET_VERIFY", first_row_wins=True)


def test_facts_pass_exactly_when_the_machine_would_take_the_row(details, machine):
    for values in itertools.product([False, True], repeat=3):
        facts = dict(zip(machine.facts, values, strict=True))
        holding = [name for name in facts if facts[name]]
        for target in machine.successors("MIXED"):
            due = [row.target for row in machine.enabled("MIXED", "step", holding)] == [target]
            due = due and not machine.broken_assumptions("MIXED", holding)
            assert (not details([{"phase": "MIXED"}, {"phase": target, "facts": holding}], machine)) == due
            for left_out in facts if due else ():
                some = {name: holds for name, holds in facts.items() if name != left_out}
                assert not details([{"phase": "MIXED"}, {"phase": target, "facts": some}], machine)


def test_a_plain_function_is_asked_too(details):
    steps = [{"phase": "IDLE"}, {"phase": "RECEIVE", "guard": "transfer_due", "facts": ["prompt_admitted"]}]
    assert "does not hold" in details(steps, DISAGGREGATED)
    steps[1]["facts"].append("kv_is_remote")
    assert not details(steps, DISAGGREGATED)


def test_the_report_says_what_a_table_could_not_check(tmp_path, machine):
    path = write_trace(tmp_path / "run.jsonl", [{"phase": "MIXED", "facts": {"running": True}}] * 2)
    assert "legal-transition (facts)" in check_trace(path).not_checked
    assert {"legal-transition (guards)", "legal-transition (facts)"} <= {
        *check_trace(path, table=machine).not_checked
    }


@pytest.mark.parametrize("table", [TABLE, DISAGGREGATED])
def test_a_real_run_passes_its_own_table_and_no_other(tmp_path, table):
    path = record(tmp_path / "run.jsonl", make_loop(ModelDrafter(), table=table), [1, 2, 3])
    for other in (TABLE, DISAGGREGATED):
        assert check_trace(path, table=other).ok == (other is table)


@pytest.mark.parametrize("source", ["version 1", "today", "own table", "no header"])
def test_no_step_passes_with_a_wrong_guard(tmp_path, details, source):
    loop = make_loop(ModelDrafter(), table=DISAGGREGATED if source == "own table" else None)
    header, *steps = read_lines(VERSION_1 if source == "version 1" else record(tmp_path / "a", loop, [1, 2]))
    header = {} if source == "no header" else header
    assert not details(steps, **header)
    for at, step in enumerate(steps):
        for guard in ("bananas", "chunk_due" if step["phase"] == "IDLE" else "no_work"):
            changed = [*steps[:at], step | {"guard": guard}, *steps[at + 1 :]]
            assert details(changed, **header).startswith(f"the guard is {guard!r}")


def test_the_guards_of_an_unknown_machine_are_reported_as_not_checked(tmp_path):
    steps = [{"phase": "DECODE", "guard": "bananas"}] * 2
    report = check_trace(write_trace(tmp_path / "run.jsonl", steps, transitions={"DECODE": ["DECODE"]}))
    assert report.ok
    assert "--table" in report.not_checked["legal-transition (guards)"]


def test_a_headers_names_are_never_rewritten(details):
    names = ["EXTEND", "TARGET_VERIFY", "VERIFY", "DRAFT_EXTEND_V2", "DECODE", "DLLM_EXTEND"]
    transitions = {source: [target] for source, target in itertools.pairwise(names)}
    assert not details([{"phase": name, "model": "draft"} for name in names], transitions=transitions)
    skipped = details([{"phase": "EXTEND"}, {"phase": "VERIFY"}], transitions=transitions)
    assert skipped == "EXTEND leads to TARGET_VERIFY, not to VERIFY"


def test_sglangs_names_keep_their_rules_in_a_machine_that_has_them(details, machine):
    step = {"phase": "TARGET_VERIFY", "rows": [4], "runtime_draft_len": 1, "buffers": {"tokens": [9]}}
    assert details([step], machine) == (
        "runtime_draft_len is 1, but the draft has 3 nodes; tokens is [9], but is declared as [rows=4]"
    )
