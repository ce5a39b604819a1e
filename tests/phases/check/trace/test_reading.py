import copy
import json
import random
import tracemalloc

import jsonschema
import pytest

from phases import InvalidInputError, Rule
from phases.check.trace import check_trace, history, reader
from phases.check.trace.schema import schema, schema_error
from tests.phases.check.trace.runs import VERSION_1, read_lines, write_trace

HEADER = b'{"specphase_trace": 1}\n'


def check(tmp_path, data):
    (tmp_path / "run.jsonl").write_bytes(data)
    return check_trace(tmp_path / "run.jsonl")


def test_version_1_still_opens():
    report = check_trace(VERSION_1)
    assert (report.ok, report.ranks, report.notes) == (True, 2, ())
    assert set(report.checked) == set(Rule) - {Rule.STATE_COMMIT}


@pytest.mark.parametrize(
    "save",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\n" + data.replace(b"\n", b"  \n\n"),
        lambda data: data.rstrip(),
        lambda data: data.replace(b'"phase":"VERIFY"', b'"phase":"verify"'),
    ],
)
def test_files_as_people_save_them(tmp_path, save):
    data = VERSION_1.read_bytes()
    assert check(tmp_path, save(data)) == check(tmp_path, data)


def test_the_files_of_two_ranks_may_be_joined(tmp_path):
    header, *steps = VERSION_1.read_bytes().splitlines(keepends=True)
    files = [header + b"".join(s for s in steps if json.loads(s)["rank"] == rank) for rank in (0, 1)]
    assert check(tmp_path, b"".join(files)) == check(tmp_path, VERSION_1.read_bytes())


def test_a_last_line_cut_at_any_byte_is_a_note(tmp_path):
    last = '{"phase": "IDLE", "guard": "a, é}\\u00e9", "tree": true, "time": 1.5e-3, "x": [-1]}'.encode()
    for length in range(1, len(last)):
        report = check(tmp_path, HEADER + b'{"phase": "IDLE"}\n' + last[:length])
        assert (report.ok, report.steps) == (True, 1)
        assert "line 3, the last, is truncated" in str(report)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (HEADER[:9], "ends inside its header"),
        (b'{"phase": "IDLE"}\n', "line 1: no header"),
        (b'{"specphase_trace": 2}\n', "unknown trace version 2; this release reads version 1"),
        (b'{"specphase_trace": true}\n', "the version must be a whole number such as 1, not True"),
        (b'{"specphase_trace": 1, "ranks": 99999}\n', "ranks: 99999 is greater than the maximum of 4096"),
        (HEADER.decode().encode("utf-16"), "line 1: not UTF-8"),
        (HEADER + b'{"phase": "ID\n{"phase": "IDLE"}\n', "line 2: not one JSON object"),
        (HEADER + b'{"phase": "IDLE"} and more', "line 2: not one JSON object: Extra data, at column 19"),
        (HEADER + b"{'phase': 'IDLE'}", "line 2: not one JSON object"),
        (HEADER + b"\n[1]\n", "line 3: not a JSON object"),
        (HEADER + b"{}\n", 'line 2: "phase" is a required property'),
        (HEADER + b'{"phase": 3}\n', 'phase: 3 is not of type "string"'),
        (HEADER + b'{"phase": "IDLE", "rows": [1, -1]}\n', r"rows\[1\]: -1 is less than the minimum of 0"),
        (HEADER + b'{"phase": "IDLE", "rows": [true]}\n', r'rows\[0\]: true is not of type "integer"'),
        (HEADER + b'{"phase": "IDLE", "rows": [1.0]}\n', r'rows\[0\]: 1.0 is not of type "integer"'),
        (HEADER + b'{"phase": "IDLE", "model": "\\ud800"}\n', "line 2: a name or a value is not valid"),
        pytest.param(
            HEADER + b'{"phase": "IDLE", "rows": "%s"}\n' % (b"x" * 9999),
            'rows: .{,120} is not of type "array"',
            id="long value",
        ),
        pytest.param(HEADER + b'{"phase": %s}\n' % (b"[" * 400 + b"]" * 400), "too deeply", id="deep value"),
        (HEADER + b'{"phase": "IDLE", "forwards": [{"ran": {"rows": 2}}]}\n', r"forwards\[0\].ran.rows: 2 "),
        (HEADER + b'{"phase": "IDLE", "rows": [1], "starts": []}\n', "one item per request"),
        (HEADER + b'{"phase": "IDLE", "time": NaN}\n', "NaN is not a finite number"),
        (HEADER + b'{"phase": "IDLE", "x": 1e999}\n', "1e999 is not a finite number"),
        (HEADER + b'{"specphase_trace": 1, "engine": "another"}\n', "line 2: a second, different header"),
        pytest.param(HEADER + b"[" * 100_000 + b"\n", "nested too deeply", id="nested"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, data, message):
    with pytest.raises(InvalidInputError, match=message):
        check(tmp_path, data)


def test_a_missing_file_and_an_endless_line(tmp_path):
    with pytest.raises(InvalidInputError, match="No such file"):
        check_trace(tmp_path / "none.jsonl")
    with pytest.raises(InvalidInputError, match="line 2: longer than the limit of 16 MiB"):
        check(tmp_path, HEADER + b"x" * (reader.MAX_LINE_BYTES + 1))


def test_unknown_fields_are_noted_and_text_stays_text(tmp_path):
    steps = [{"phase": "\x1b[2J\nChecked: all", "draftlens\x07": [1]}]
    text = str(check_trace(write_trace(tmp_path / "run.jsonl", steps)))
    assert "unknown fields were ignored: draftlens\\x07" in text
    assert "\x1b" not in text
    assert text.lower().count("\nchecked:") == 1


def places(value):
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.slow
def test_the_reader_agrees_with_the_schemas_own_draft_and_what_it_accepts_can_be_checked(tmp_path):
    rng, lines, verdicts = random.Random(0), read_lines(VERSION_1), []
    for _ in range(600):
        index = rng.choice([0, rng.randrange(len(lines))])
        line, name = copy.deepcopy(lines[index]), "step" if index else "header"
        parent, key = rng.choice(list(places(line)))
        parent[key] = rng.choice([None, True, -2, 0, 3, 2**70, 0.5, "x", [], [1], ["x"], {}, {"x": 1}])
        if rng.random() < 0.3:
            del parent[key]
        oracle = jsonschema.Draft202012Validator({"$defs": schema()["$defs"], "$ref": f"#/$defs/{name}"})
        verdicts.append(oracle.is_valid(line))
        assert (schema_error(name, line) is None) == verdicts[-1], line
        if verdicts[-1]:
            near = [lines[0], *lines[max(1, index - 2) : index], line] if index else [line, *lines[1:9]]
            try:
                outcome = str(check(tmp_path, "\n".join(map(json.dumps, near)).encode()))
            except InvalidInputError as error:
                outcome = str(error)
            assert "Checked" in outcome or "one item per request" in outcome
    assert 100 < sum(verdicts) < 500


@pytest.mark.slow
def test_memory_does_not_grow_with_the_trace(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "LOCKSTEP_WINDOW", 64)

    def peak(count):
        # Every step has a new request, a new type and a broken rule.
        steps = (
            {
                "rank": n % 2,
                "phase": "DECODE",
                "requests": [n],
                "starts": [1],
                "picked": [1],
                "plan_type": f"T{n}",
            }
            | {"seed_keys": [{"request": n, "seed": n, "position": 0}], f"field{n}": 0}
            for n in range(count)
        )
        path = write_trace(tmp_path / "run.jsonl", steps)
        tracemalloc.start()
        report = check_trace(path)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert report.broken == {"seed-stream": count, "phase-type": count - 1}
        assert f"and {2 * count - 11:,} more" in str(report)
        return most

    peak(100)
    assert peak(5000) < peak(500) + 10_000


def test_ranks_too_far_apart_are_not_passed_in_silence(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "LOCKSTEP_WINDOW", 4)
    steps = [{"rank": rank, "phase": "IDLE"} for rank in (0, 1) for _ in range(10)]
    assert "lockstep was not checked on 6 step" in str(
        check_trace(write_trace(tmp_path / "run.jsonl", steps))
    )
