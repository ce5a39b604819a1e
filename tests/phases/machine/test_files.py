import random
import tomllib
from pathlib import Path

import attrs
import pytest

from examples.disaggregated_prefill import DISAGGREGATED
from phases import LIFECYCLE, TABLE, Fact, Facts, Guard, InvalidInputError, Row, Table
from phases.check import export_table, read_machine
from phases.check.conversion import described
from phases.machine.places import key_lines
from tests.phases.machine.machines import CASES, random_machine, written

VERSION_1 = Path(__file__).with_name("version-1.toml")
TEXT = VERSION_1.read_text()


def read(tmp_path, content):
    (path := tmp_path / "m.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_machine(path)


def test_version_1_opens_whole():
    machine = read_machine(VERSION_1)
    assert (machine.title, machine.initial, machine.final) == ("Every key of version 1", "START", ("IDLE",))
    assert machine.states == ("START", "IDLE", "EXTEND", "DECODE")
    assert machine.optional_events == ("preempt",)
    assert [guard.name for guard in machine.named_guards] == ["has_room", "can_extend"]
    assert list(map(str, machine.broken_assumptions("IDLE", {"running"}))) == ["not running"]
    assert list(map(str, machine.broken_assumptions("DECODE", {"pool_full"}))) == ["running or not pool_full"]

    def targets(event, *facts):
        return [row.target for row in machine.enabled("DECODE", event, facts)]

    assert targets("step", "prompt_waiting", "running") == ["EXTEND"]
    assert targets("step", "prompt_waiting", "running", "pool_full") == ["DECODE"]
    assert (targets("preempt", "pool_full"), targets("preempt")) == (["DECODE"], [])


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TEXT,
        TEXT.replace("\n", "\r\n"),
        TEXT.replace('"', "'"),
        TEXT.replace(" and ", " AND ").replace("not ", "Not "),
        TEXT.replace('"prompt_waiting and has_room"', '"""\n  prompt_waiting\n  and (has_room)\n"""'),
    ],
)
def test_other_ways_to_save_or_type_it_read_the_same(tmp_path, text):
    assert read(tmp_path, text) == read_machine(VERSION_1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("specphase_table = 1", "", "m.toml: a machine file starts with specphase_table = 1"),
        ("table = 1", "table = 2", ":1: this release reads specphase_table = 1, not 2"),
        ("table = 1", "table = true", ":1: specphase_table must be a whole number"),
        ('initial = "START"', "", "initial is missing"),
        ('initial = "START"', "initial = START", ":3: this is not TOML"),
        ('initial = "START"', 'initial = "start"', ":3: 'start' is not listed in phases; did you mean START"),
        ('initial = "START"', 'initial = "A\\nOK"', ":3: .* printable"),
        ('"running", "pool', '"running", "running", "pool', ":6: running is defined already"),
        ('"running", "pool', '"kv-full", "pool', ":6: 'kv-full' cannot name a fact"),
        ('"running", "pool', '3, "pool', ":6: each item of facts must be text"),
        ("assume =", "asume =", ":7: unknown key 'asume'; did you mean assume"),
        ('["preempt"]', '["prempt"]', ":8: 'prempt' is not an event of any row"),
        ("wins = true", 'wins = "false"', ":9: first_row_wins must be true or false"),
        ('= "not pool_full"', '= "not can_extend"', ":1[23]: a guard uses itself"),
        ('= "not pool_full"', '= "always"\nrunning = "always"', ":14: running is defined already"),
        (
            '= "not pool_full"',
            '= "always"\nfirst_row_wins = true',
            ":14: first_row_wins is in the wrong place",
        ),
        ("IDLE = [", "IDEL = [", ":16: 'IDEL' is not listed"),
        ('from = "START"', "from = []", ":19: a row needs from"),
        ('from = "START"', 'from = ["START", "START"]', ":19: START is listed twice"),
        ('to = "EXTEND"', "", ":22: to is missing"),
        ('to = "EXTEND"', 'to = ["EXTEND"]', ":24: to must be text in quotes, not a list"),
        ('when = "can_extend"', 'When = "can_extend"', ":25: unknown key 'When'; did you mean when"),
        ('when = "running"', 'when = "runing"', ":30: 'runing' is neither .* did you mean running"),
        ('when = "running"', 'when = ""', ":30: .* ends too soon"),
        ('when = "running"', 'when = "running && pool_full"', ":30: .* has '&' out of place"),
        ('when = "running"', "when = \"__import__('os').getcwd()\"", ":30: a guard joins names"),
        ('on = "preempt"', 'on = "Step"', ":38: write the event Step as step"),
        ('when = "pool_full"', 'assume = ["running"]', ":40: assume is in the wrong place"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, old, new, message):
    with pytest.raises(InvalidInputError, match=message):
        read(tmp_path, TEXT.replace(old, new, 1))


CHAIN = "".join(f'g{n + 1} = "not g{n}"\n' for n in range(200))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode("utf-16"), "not UTF-8"),
        (TEXT + "#" * 2**20, "too large"),
        ("x = " + "[" * 5000, "nested too deeply"),
        ("x." * 100_000 + "x = 1", "nested too deeply"),
        ("x = " + "1" * 5000, "not TOML"),
        (TEXT.partition("[[rows]]")[0], "at least one"),
        (TEXT.replace("[guards]", '[guards]\ng0 = "running"\n' + CHAIN), "nested more than 150 deep"),
        (
            TEXT.replace("facts = [", "facts = [" + "".join(f'"f{n}",' for n in range(512))),
            "at most 512 facts",
        ),
    ],
    ids=range(8),
)
def test_what_is_no_machine_or_past_a_limit_is_refused(tmp_path, content, message):
    with pytest.raises(InvalidInputError, match=message):
        read(tmp_path, content)


def test_lines_are_found_whatever_the_text_looks_like():
    text = "\n".join([
        "# [[rows]] = 'no",
        'a = """',
        '[[rows]] \\""" # """"',
        "when = 1979-05-27 07:32:00",
        "\"b.c\" . d = [ # ]",
        "  ['''x]'''', 2.5],",
        '  {e = "}", f.g = []},',
        "]",
        "[[ rows ]]",
        "[['rows']]",
        "to = ''",
    ])  # fmt: skip
    assert tomllib.loads(text)["rows"] == [{}, {"to": ""}]
    lines = key_lines(text)
    keys = [("a",), ("when",), ("b.c", "d", 0, 1), ("b.c", "d", 1, "f", "g"), ("rows", 0), ("rows", 1, "to")]
    assert [lines[key] for key in keys] == [2, 4, 6, 7, 9, 11]


@pytest.mark.parametrize(
    "table", [TABLE, LIFECYCLE, DISAGGREGATED, Table('é "x"\\', [Row('é "x"\\', "e v", "b")])]
)
def test_a_table_reads_back_equal(tmp_path, table):
    machine = read(tmp_path, export_table(table))
    assert (machine.initial, machine.rows) == (table.initial, table.rows)
    assert machine == described(table)


def test_any_machine_reads_back_equal_and_its_order_can_be_spelt_out(tmp_path):
    for machine in (read_machine(VERSION_1), *(random_machine(random.Random(seed)) for seed in range(40))):
        assert read(tmp_path, export_table(machine)) == machine
        unordered = attrs.evolve(machine, rows=machine.exclusive_rows(), first_row_wins=False)
        for phase, case in ((phase, case) for phase in machine.states for case in CASES):
            targets = [[row.target for row in m.enabled(phase, "step", case)] for m in (machine, unordered)]
            assert targets[0] == targets[1]


@pytest.mark.parametrize(
    ("guard", "message"),
    [
        (lambda facts: True, "is a function"),
        (Guard("running", ~Fact("running")), "two meanings"),
        (Guard("a or b", Fact("running")), "no word"),
    ],
)
def test_what_a_file_cannot_hold_is_not_exported(guard, message):
    with pytest.raises(InvalidInputError, match=message):
        export_table(Table("A", [Row("A", "step", "A", guard)]))


def test_guards_that_share_guards_cost_no_more_than_their_text(tmp_path):
    def doubling(first):
        guards = ", ".join(f'g{n + 1} = "not g{n} or not g{n}"' for n in range(40))
        return written(tmp_path, ("A", "A", "g40"), top=f'guards = {{g0 = "{first}", {guards}}}')

    assert doubling("a") == doubling("a") != doubling("b")
    assert doubling("a").rows[0].guard(Facts.of(frozenset("a")))
