import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from examples.disaggregated_prefill import DISAGGREGATED
from phases import LIFECYCLE, TABLE, Chain, InvalidInputError, Row, StaticTree, Table
from phases.diagram import draw_buffers, draw_table, draw_tree, prune, to_dot, to_mermaid, to_svg
from phases.diagram.gallery import DRAFTERS, gallery
from phases.machine.expressions import Fact, Guard, always
from phases.machine.facts import FACT_NAMES
from phases.machine.parsing import parse
from tests.phases.check.trace import runs

ROOT = Path(__file__).parents[3]
TABLES = [TABLE, LIFECYCLE, DISAGGREGATED, *(prune(TABLE, d) for d in DRAFTERS.values())]
# With this many phases, most edges into a choice are given by its name.
LARGE = Table(
    "P0",
    [
        Row(f"P{a}", "step", f"P{b}", Fact(name))
        for a in range(12)
        for b, name in enumerate(sorted(FACT_NAMES)[:12])
        if a % 3 or b % 4
    ],
)
needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz's dot is not on PATH")


def svg_texts(text, kind=None):
    groups = ElementTree.fromstring(text).iterfind(".//{*}g")
    chosen = [group for group in groups if group.get("class") == (kind or "graph")]
    return [["".join(node.itertext()).strip() for node in group.iterfind(".//{*}text")] for group in chosen]


def test_the_committed_diagrams_are_fresh():
    committed = {path.name: path.read_bytes() for path in (ROOT / "diagrams").iterdir()}
    expected = {name: text.encode() for name, text in gallery().items()}
    assert committed == expected, "run `specphase diagram --all diagrams`"


def test_the_picture_in_the_docs_has_the_edges_of_the_table():
    drawing, picture = draw_table(TABLE), ElementTree.parse(ROOT / "docs/images/phases.svg")
    found = {
        (edge.findtext("{*}title"), *(text.text.strip() for text in edge.iterfind("{*}text")))
        for edge in picture.iterfind(".//{*}g[@class='edge']")
    }
    expected = {(f"n{edge.source}->n{edge.target}", *edge.labels) for edge in drawing.edges}
    assert found == expected | {("start0->n0",)}, "run `specphase diagram -o docs/images/phases.svg`"
    assert {text for entry in drawing.legend for text in entry} <= {
        t.strip() for t in picture.getroot().itertext()
    }


@pytest.mark.parametrize("table", [*TABLES, LARGE])
def test_a_drawing_reads_back_as_exactly_its_table(table):
    drawing = draw_table(table)

    def ways(index):
        for edge in drawing.edges:
            if edge.source == index:
                end = drawing.nodes[edge.target]
                yield from ways(edge.target) if end.choice else ((name, end.label) for name in edge.labels)

    drawn = [(node.label, *way) for n, node in enumerate(drawing.nodes) if not node.choice for way in ways(n)]
    for note in drawing.notes:
        trigger, _, where = note.partition(": stays in ")
        listed = where.removeprefix("any state").removeprefix(" but ").split(", ")
        drawn += [(s, trigger, s) for s in table.states if (s in listed) != where.startswith("any state")]
    rows = []
    for row in table.rows:
        guard = getattr(row.guard, "__name__", str(row.guard))
        guard = {formula: tag for tag, formula in drawing.legend if tag[0] == "#"}.get(guard, guard)
        text = guard if row.trigger == "step" else f"{row.trigger} [{guard}]"
        rows.append((row.source, row.trigger if row.guard is always else text, row.target))
    assert sorted(drawn) == sorted(rows)


def test_shared_rows_are_drawn_once():
    labels = [label for edge in draw_table(TABLE).edges for label in edge.labels]
    assert labels.count("decode_due") == labels.count("draft_due") == 1


def test_a_large_machine_has_few_lines_and_each_other_edge_is_named_in_its_box():
    drawing = draw_table(LARGE)
    assert len(LARGE.rows) > 130
    assert len(drawing.lines) <= 16
    named = [edge for edge in drawing.edges if edge.by_name]
    assert len(named) >= 9
    for edge in named:
        assert drawing.details_of(edge.source) == (f"to ◇ {drawing.nodes[edge.target].label}",)
    assert to_dot(drawing).count("to ◇") == to_mermaid(drawing).count("to #9671;") == len(named)
    assert to_dot(drawing).count(" -> ") == to_mermaid(drawing).count(" -->") == len(drawing.lines) + 1


def test_the_printed_guards_read_back_as_the_table_has_them():
    names = {name: Fact(name) for name in FACT_NAMES}
    for name, definition in draw_table(TABLE).legend:
        names[name] = Guard(name, parse(definition, names))
    guards = {row.guard for row in TABLE.rows} - {always}
    assert {parse(str(guard), names) for guard in guards} == guards


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("kind", DRAFTERS)
@pytest.mark.slow
def test_pruning_keeps_exactly_the_rows_that_the_loop_takes(kind, overlap, mixed):
    kept = {
        row
        for row in prune(TABLE, DRAFTERS[kind], overlap=overlap, mixed=mixed).rows
        if row.trigger == "step"
    }
    taken = set()

    def watch(loop):
        loop.observers.append(lambda step: taken.add(step.row))

    for seed in range(200):
        runs.stormy_run(seed, kind, overlap, watch, ranks=1 + seed % 2, mixed=mixed)
        assert taken <= kept
        if taken == kept and seed >= 8:
            break
    assert list(map(str, kept - taken)) == []


def test_buffers_come_from_the_plans():
    def details(**options):
        return {node.label: node.details for node in draw_buffers(TABLE, **options).nodes}

    assert "tree_mask [batch, width, width]" in details()["VERIFY"]
    assert details()["DRAFT_EXTEND"] == ("tokens [rows]", "features [rows, feature_size]")
    assert details(features=False)["DRAFT_EXTEND"] == ("tokens [rows]",)


def test_a_tree_and_its_mask():
    drawing = draw_tree(StaticTree([[0], [1], [1, 0]]))
    assert [(edge.source, edge.target) for edge in drawing.edges] == [(0, 1), (0, 2), (2, 3)]
    assert "2 ■ · ■ ■" in to_mermaid(drawing)
    assert to_dot(drawing).count('bgcolor="#2f74d9"') == 8


@needs_graphviz
@pytest.mark.parametrize("drawing", [*map(draw_table, TABLES[:3]), draw_buffers(TABLE), draw_tree(Chain(64))])
def test_graphviz_draws_every_node(drawing):
    shown = {texts[0] for texts in svg_texts(to_svg(drawing), "node") if texts}
    assert shown >= {node.label for node in drawing.nodes if not node.choice}


AWKWARD = ['a "b" <i>c</i> & \\N', "end", "`*x*` __y__ #35; %%{init}%% fa:fa-car $$z$$", "é --> ü"]
AWKWARD_TABLE = Table("end", [Row(name, name, "end") for name in AWKWARD])


@needs_graphviz
def test_names_stay_text_in_svg():
    picture = to_svg(draw_table(AWKWARD_TABLE))
    for kind in ("node", "edge"):  # The mark of the initial state has no text.
        assert sorted(svg_texts(picture, kind)) == [[], *sorted([name] for name in AWKWARD)]


def test_names_stay_text_in_mermaid():
    body = to_mermaid(draw_table(AWKWARD_TABLE)).partition("flowchart TB")[2]
    assert '"a #34;b#34; #60;i#62;c#60;#47;i#62; #38; #92;N"' in body
    assert not any(mark in body for mark in ("`", "*", "__", "%", "$", "<", "fa:"))


def test_svg_without_graphviz_says_so(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InvalidInputError, match="Graphviz"):
        to_svg(draw_table(TABLE))
