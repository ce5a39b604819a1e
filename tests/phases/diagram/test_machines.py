import random
from pathlib import Path

import attrs

from phases.check import read_machine
from phases.diagram import draw_comparison, draw_table, to_dot, to_mermaid
from phases.diagram.differences import compare
from phases.diagram.drawing import Change
from tests.phases.machine.machines import allowed, random_machine, written

SAME = "The two machines do the same."


def edges(drawing):
    return {(drawing.nodes[e.source].label, drawing.nodes[e.target].label): e.labels for e in drawing.edges}


def test_a_file_is_drawn_with_its_order_its_marks_and_its_legend():
    drawing = draw_table(read_machine(Path(__file__).parents[1] / "machine/version-1.toml"))
    assert drawing.title == "Every key of version 1"
    assert edges(drawing)["DECODE", "DECODE"] == ("3. running", "preempt [pool_full]")
    assert edges(drawing)["DECODE", "IDLE"] == ("4. else",)
    assert drawing.legend == (
        ("has_room", "not pool_full"),
        ("can_extend", "prompt_waiting and has_room"),
        ("assumed", "running or not pool_full"),
        ("assumed in IDLE", "not running"),
    )
    dot, mermaid = to_dot(drawing), to_mermaid(drawing)
    assert "start0 -> n0" in dot
    assert 'start0((" ")) --> n0' in mermaid
    assert ["peripheries=2" in line for line in dot.splitlines() if "label=<<b>" in line] == [0, 1, 0, 0]
    assert all("prompt_waiting and has_room" in text for text in (dot, mermaid))


def test_a_long_formula_moves_to_the_legend(tmp_path):
    formula = " or ".join(["(a and not b)"] * 4)
    drawing = draw_table(written(tmp_path, ("A", "A", formula)))
    assert (edges(drawing), drawing.legend) == ({("A", "A"): ("#1",)}, (("#1", formula),))


def test_a_comparison_marks_what_is_added_removed_and_changed(tmp_path):
    old = written(tmp_path, ("A", "A", "not a"), ("A", "B", "a"), ("B", "A"), ("B", "OLD", "b", "fail"))
    rows = [("A", "A", "not (a or a)"), ("A", "B", "a and b"), ("A", "NEW", "a and not b"), ("B", "A")]
    drawing = draw_comparison(written(tmp_path, *rows, top='assume_in.B = "b"'), old)
    assert edges(drawing) == {
        ("A", "A"): ("not (a or a)",),
        ("A", "B"): ("~ a and b", "was: a"),
        ("A", "NEW"): ("+ a and not b",),
        ("B", "A"): ("step",),
        ("B", "OLD"): (f"{Change.REMOVED} fail [b]",),
    }
    assert [node.change for node in drawing.nodes] == [None, None, Change.ADDED, Change.REMOVED]
    assert drawing.notes[1:] == ("~ A to B: no longer taken when a and not b", "+ assumed in B: b")
    assert to_dot(drawing).count("style=dashed") == to_mermaid(drawing).count("-.->") == 1


def test_a_guard_that_keeps_its_name_but_not_its_meaning_is_marked(tmp_path):
    old, new = (written(tmp_path, ("A", "A", "g"), top=f'guards.g = "{fact}"') for fact in "ab")
    drawing = draw_comparison(new, old)
    assert (edges(drawing), drawing.legend) == ({("A", "A"): ("~ g",)}, (("g", "b"), ("g was", "a")))


def test_settings_are_compared_too(tmp_path):
    old = written(tmp_path, ("A", "B"), ("B", "A"))
    assert SAME in draw_comparison(old, old).notes
    for change in ({"initial": "B"}, {"final": ("B",)}, {"optional_events": ("step",)}):
        assert SAME not in draw_comparison(attrs.evolve(old, **change), old).notes


def test_exactly_the_moves_that_differ_in_some_case_are_marked():
    for seed in range(100):
        old = random_machine(generator := random.Random(seed))
        assert not compare(attrs.evolve(old, rows=old.exclusive_rows(), first_row_wins=False), old).moves
        new = attrs.evolve(old, rows=tuple(generator.sample(old.rows, len(old.rows))), assume=())
        expected = set()
        for phase in old.states:
            for case in allowed(new, phase):
                one, other = ({row.target for row in m.enabled(phase, "step", case)} for m in (new, old))
                expected |= {(phase, "step", target) for target in one ^ other}
        assert set(compare(new, old).moves) == expected, seed
