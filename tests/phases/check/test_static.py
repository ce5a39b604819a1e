import itertools
import random
from pathlib import Path

import attrs
import pytest

from phases import TABLE, InvalidInputError, Row, Table
from phases.check import check_machine, read_machine
from phases.check.conversion import described
from phases.machine import logic
from tests.phases.machine.machines import allowed, random_machine, written

EXAMPLES = Path(__file__).parents[3] / "examples/machines"


def lines(machine):
    return [line.partition("m.toml:")[2] for line in str(check_machine(machine)).splitlines()[:-2]]


def by_trying_every_case(machine):
    found, edges = set(), set()
    for phase in machine.states:
        taken = [machine.enabled(phase, "step", case) for case in allowed(machine, phase)]
        live = {row for rows in taken for row in rows} if taken else set(machine.rows_from(phase))
        edges |= {(phase, row.target) for row in live}
        flaws = {
            "contradiction": not taken,
            "gap": [] in taken,
            "overlap": any(len(rows) > 1 for rows in taken),
            "never-taken": live != set(machine.rows_from(phase)),
        }
        found |= {(flaw, phase) for flaw, is_there in flaws.items() if is_there}
    edges |= {(phase, phase) for phase in machine.states}
    edges |= {(a, d) for (a, b), (c, d) in itertools.product(edges, edges) if b == c}
    found |= {("unreachable", phase) for phase in machine.states if ("A", phase) not in edges}
    return found | {("dead-end", p) for p in machine.states if ("A", p) in edges and (p, "A") not in edges}


def test_the_solver_agrees_with_trying_every_case_and_its_facts_show_the_flaw():
    seen = set()
    for seed in range(300):
        machine = random_machine(random.Random(seed))
        findings = check_machine(machine).findings
        assert {(f.flaw, phase) for f in findings for phase in f.phases} == by_trying_every_case(machine), (
            seed
        )
        seen |= {finding.flaw for finding in findings}
        for finding, phase in ((f, p) for f in findings if f.flaw in ("gap", "overlap") for p in f.phases):
            cases = [
                c for c in allowed(machine, phase) if all((n in c) == v for n, v in finding.facts.items())
            ]
            assert {name for name, holds in finding.facts.items() if holds} in cases
            counts = {len(machine.enabled(phase, "step", case)) for case in cases}
            assert counts == {0} if finding.flaw == "gap" else min(counts) > 1
    assert len(seen) == 6


def test_each_finding_has_its_line_and_its_facts(tmp_path):
    rows = [(["A", "B"], "B", "a"), (["A", "B"], "A", "b"), ("A", "C", "a and not a"), ("C", "A")]
    assert lines(written(tmp_path, *rows, ("B", "D", "always", "fail"))) == [
        "6: gap: in A, B, no row for step holds when not a and not b",
        "7: overlap: in A, B, the row to A and the row to B (line 6) both hold when a and b",
        "8: never-taken: in A, the row to C is never taken: no facts satisfy 'a and not a'",
        "8: unreachable: in C, no rows that can be taken lead from A to C",
        "10: gap: in D, no row for step holds whatever the facts",
        "10: dead-end: in D, no rows that can be taken lead from D to A",
    ]


def test_a_row_that_is_never_taken_says_what_is_in_its_way(tmp_path):
    rows = [("A", "A", "c"), ("A", "A", "a"), ("A", "A", "b"), ("A", "A", "a or b"), ("A", "A")]
    assert lines(written(tmp_path, *rows, top="first_row_wins = true", facts=["a", "b", "c"])) == [
        "9: never-taken: in A, the row to A is never taken: "
        "the row to A (line 7) or the row to A (line 8) always wins, as when b"
    ]
    (line,) = lines(written(tmp_path, ("A", "A", "a"), ("A", "A", "not a"), top='assume = ["b", "a"]'))
    assert line.endswith("its guard cannot hold with the assumption 'a' (line 4)")


def test_assumptions_that_nothing_satisfies_pass_nothing(tmp_path):
    assert lines(written(tmp_path, ("A", "A", "a"), top='assume = ["a", "b", "not a"]')) == [
        "4: contradiction: in A, no facts satisfy the assumptions 'a' (line 4) and 'not a' (line 4)"
    ]


def test_a_row_that_only_some_of_its_phases_can_take_is_a_note(tmp_path):
    machine = written(
        tmp_path, (["A", "B"], "B", "a"), (["A", "B"], "A", "not a"), top='assume_in.B = "not a"'
    )
    assert check_machine(machine).ok
    assert lines(machine)[0].startswith("6: note: in B, the row to B is never taken")


def test_optional_events_may_go_unanswered_and_final_phases_need_no_way_out(tmp_path):
    rows = [("A", "A"), ("A", "END", "a", "stop")]

    def flaws(top):
        return {(f.flaw, *f.phases) for f in check_machine(written(tmp_path, *rows, top=top)).findings}

    assert flaws('final = "END"') == {("gap", "A")}
    assert flaws('optional_events = ["stop"]') == {("gap", "END"), ("dead-end", "END")}
    assert flaws('final = "END"\noptional_events = "stop"\nphases = ["A", "END", "Z"]') == {
        ("gap", "Z"),
        ("unreachable", "Z"),
    }


def test_one_case_in_two_to_the_120_is_found(tmp_path):
    facts = [f"{side}{n}" for side in "xy" for n in range(60)]
    rows = [("A", "A", f"not (x{n} and y{n})") for n in range(60)]
    (gap,) = check_machine(written(tmp_path, *rows, top="first_row_wins = true", facts=facts)).findings
    assert (gap.flaw, gap.facts) == ("gap", dict.fromkeys(facts, True))


def test_a_flood_of_findings_is_cut_and_says_so(tmp_path):
    report = str(check_machine(written(tmp_path, *[("A", "A")] * 150)))
    assert report.endswith("FAILED with 100 findings; the rest is unchecked")


def test_guards_that_are_too_hard_get_no_verdict(tmp_path, monkeypatch):
    seats = [[f"p{pigeon}h{hole}" for hole in range(6)] for pigeon in range(7)]
    apart = [
        f"not ({a} and {b})" for hole in zip(*seats, strict=True) for a, b in itertools.combinations(hole, 2)
    ]
    guard = " and ".join([*(f"({' or '.join(holes)})" for holes in seats), *apart])
    machine = written(tmp_path, ("A", "A", f"not ({guard})"), facts=[seat for row in seats for seat in row])
    assert check_machine(machine).ok
    monkeypatch.setattr(logic, "MAX_CONFLICTS", 10)
    with pytest.raises(InvalidInputError, match="too hard"):
        check_machine(machine)


def test_a_function_is_not_taken_for_a_formula():
    with pytest.raises(InvalidInputError, match="is a function"):
        check_machine(Table("A", [Row("A", "step", "A", bool)]))


@pytest.mark.parametrize("name", ["specphase", "sglang", "tensorrt-llm"])
def test_the_examples_pass(name):
    report = check_machine(read_machine(EXAMPLES / f"{name}.toml"))
    assert report.ok, report


def test_our_table_fails_without_any_one_of_its_steps():
    machine = described(TABLE)
    for row in (row for row in TABLE.rows if row.trigger == "step"):
        rest = tuple(other for other in TABLE.rows if other != row)
        assert not check_machine(attrs.evolve(machine, rows=rest)).ok, row
