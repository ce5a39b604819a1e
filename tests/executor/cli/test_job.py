"""`generate --prompts FILE --output OUT`, interrupted in every way, and given files that are not its own."""

import json
import os
import random
import resource
import shutil
import sys
from pathlib import Path

import pytest

from benchmarks import killed_job
from benchmarks.killed_job import results
from executor import Engine
from executor.cli import job as job_module
from executor.cli import prompts_file
from executor.cli.job import BatchJob, Remaining
from executor.cli.job_output import JobOutput, open_output
from executor.engine import progress

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")
PROMPTS, OUT = Path("prompts.jsonl"), Path("out.jsonl")
STORED = Path(__file__).with_name("job-v1.jsonl")
LINES = [
    '{"id": "long", "prompt": "One", "max_tokens": 9, "ignore_eos": true}',
    '"Two"',
    '{"prompt": "Three", "temperature": 1}',
    '{"prompt": "Three", "temperature": 1}',
    '{"messages": [{"role": "user", "content": "Four"}], "temperature": 1, "seed": 5, "n": 2}',
]


def write(lines):
    PROMPTS.write_text("".join(f"{line}\n" for line in lines))


@pytest.fixture
def job(tiny):
    write(LINES)
    usual = f"--prompts {PROMPTS} --output {OUT} --max-tokens 4 --draft none --threads 1"
    return lambda *flags: tiny("generate", *usual.split(), *flags)


@pytest.fixture
def submitted(monkeypatch):
    requests, submit = [], Engine.submit
    monkeypatch.setattr(Engine, "submit", lambda *own: requests.append(own[1:]) or submit(*own))
    return requests


def test_the_results_are_the_engines_and_come_as_they_end(job, tiny_model):
    code, out, err = job()
    assert (code, out) == (0, "")
    assert "wrote 6 results to out.jsonl (29 tokens on cpu, 6 cut at their limit)" in err
    assert json.loads(OUT.read_text().splitlines()[-1])["id"] == "long"
    records = results(OUT)
    assert [(own["index"], own["choice"]) for own in records] == [(i, 0) for i in range(5)] + [(4, 1)]
    assert records[2]["token_ids"] != records[3]["token_ids"]
    assert [own["seed"] for own in records[4:]] == [5, 6]
    with Engine.from_pretrained(tiny_model, backend="cpu", threads=1) as engine:
        for record in records:
            line = prompts_file.parse_line(LINES[record["index"]], "")
            params = prompts_file.sampling_params(
                {"max_tokens": 4, **line.sampling, "n": 1, "seed": record["seed"]}
            )
            (result,) = engine.generate([line.prompt(raw=False)], params)
            assert (record["token_ids"], record["text"]) == (result.token_ids, result.text)


@pytest.mark.slow
def test_a_job_that_is_killed(tiny_model, tmp_path):
    assert "of 150 prompts are the same" in killed_job.check(tiny_model, tmp_path, 150, 3, random.Random(0))


def test_only_what_is_missing_runs(job, submitted):
    job()
    whole, lines = results(OUT), OUT.read_bytes().splitlines(keepends=True)
    for left, missing in [
        (lines[0][:7], 6),
        (b"".join(lines[:2]) + lines[2][:-2], 4),
        (b"".join(lines[:2]) + lines[2][:40] + bytes(100), 4),
        (b"".join(lines[:2]) + lines[2][:-1], 3),
        (b"".join(line for line in lines if b'"index": 4, "id": null, "choice": 0' not in line), 1),
        (b"".join(reversed(lines)), 0),
    ]:
        OUT.write_bytes(left)
        submitted.clear()
        assert job("--max-batch", 2, "--draft", "lookup")[0] == 0
        assert (results(OUT), len(submitted)) == (whole, missing)


def test_ctrl_c(job, monkeypatch):
    def interrupted(*arguments, usual=JobOutput.write):
        usual(*arguments)
        if OUT.read_bytes().count(b"\n") == 2:  # Each result is in the file at once.
            raise KeyboardInterrupt

    monkeypatch.setattr(JobOutput, "write", interrupted)
    code, _, err = job()
    assert (code, len(results(OUT))) == (130, 2)
    assert "the same command goes on from here" in err
    assert "wrote 4 results to out.jsonl, after 2 from earlier runs" in job()[2]


def test_a_full_disk(job):
    def with_room_for_two_and_a_half():
        def answer(*arguments, usual=Remaining.answer):
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
            return usual(*arguments)

        Remaining.answer = answer  # Only the child has this.
        sys.exit(job()[0])

    job()
    whole, room = results(OUT), len(b"".join(OUT.read_bytes().splitlines()[:3])) - 200
    OUT.unlink()
    (child := killed_job.forked(with_room_for_two_and_a_half)).join()
    assert (child.exitcode, len(results(OUT))) == (3, 2)
    assert (job()[0], results(OUT)) == (0, whole)


def test_a_bad_line_costs_that_line_and_can_be_corrected(job, monkeypatch, submitted):
    monkeypatch.setattr(prompts_file, "MAX_LINE_CHARS", 1000)
    bad = {
        b'{"prompt": "a': "not valid JSON",
        b'"caf\xe9"': "not UTF-8",
        b'"' + b"a" * 2500 + b'"': "longer than 1000",
        b'"' + b"a" * 500 + b'"': "the prompt has",
        b'{"prompt": "a", "top_p": 7}': "top_p must",
        b'{"prompt": "a", "regex": "("}': "regex",
        b'{"prompt": [9999]}': "token id",
        b'{"prompt": "a", "regex": "a{70}~", "max_tokens": 99}': "the request failed",
    }
    PROMPTS.write_bytes(b"\n" + b"".join(line + b'\n"good"\n' for line in bad))
    code, _, err = job()
    assert (code, [own["index"] for own in results(OUT)]) == (1, list(range(1, 2 * len(bad), 2)))
    for place, message in enumerate(bad.values()):
        (report,) = [line for line in err.splitlines() if f"prompts.jsonl, line {2 + 2 * place}: " in line]
        assert message in report
    write(['"corrected"', '{"Prompt": "good", "metadata": 1}'] * len(bad) + ['"one more"'])
    submitted.clear()
    assert (job()[0], len(submitted), len(results(OUT))) == (0, len(bad) + 1, 2 * len(bad) + 1)


def test_whole_numbers_as_pandas_writes_them(job):
    write(['{"id": 7.0, "prompt": "a", "max_tokens": 2.0}', '{"prompt": "a", "seed": 1.2345678901234567e18}'])
    assert "line 2: seed must" in job()[2]
    assert [(repr(own["id"]), len(own["token_ids"])) for own in results(OUT)] == [("7", 2)]


def test_an_answer_that_the_pool_cuts_is_left_for_a_larger_pool(job):
    write(['{"prompt": "a", "max_tokens": 40, "ignore_eos": true}', '"b"'])
    code, _, err = job("--kv-tokens", 32)
    assert (code, len(results(OUT))) == (1, 1)
    assert "line 1: the answer outgrew the KV pool of 32 tokens" in err
    assert (job()[0], len(results(OUT)[0]["token_ids"])) == (0, 40)


@pytest.mark.slow
def test_other_prompts_and_settings_are_refused(job, tiny_model, submitted):
    job()
    OUT.write_bytes(before := OUT.read_bytes()[:-50])
    weights = shutil.copytree(tiny_model, Path("retrained")) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\1")
    (shutil.copytree(tiny_model, Path("reworded")) / "chat_template.jinja").write_text("{{ messages }}")
    submitted.clear()
    for lines, flags, message in [
        (LINES, ["--max-tokens", 5], "--max-tokens was 4 and is 5 now"),
        (LINES, ["--seed", 0], "--seed was not given and is 0 now"),
        (LINES, ["--stop", "a"], "--stop was not given"),
        (LINES, ["--system", "Be brief."], "--system was"),
        (LINES, ["--raw"], "--raw was"),
        (LINES, ["--quantize", "int8"], "--quantize was"),
        (LINES, ["--max-context", 99], "--max-context was"),
        (LINES, ["--model", "retrained"], "--model was"),
        (LINES, ["--model", "reworded"], "--model was"),
        (LINES, ["--tokenizer", "reworded"], "--tokenizer was"),
        (LINES[:4], [], "it answers prompt 5, and prompts.jsonl has only 4"),
        (LINES[1:], [], "line 2 is not what it answered"),
        ([*LINES[:4], LINES[4].replace('"seed": 5', '"seed": 6')], [], "line 5 is not what it answered"),
        ([*LINES[:4], "{"], [], "line 5 is not what it answered"),
    ]:
        write(lines)
        code, _, err = job(*flags)
        assert (code, OUT.read_bytes(), submitted) == (2, before, [])
        assert message in err
    write(LINES)
    assert job("--model", shutil.copytree(tiny_model, Path("moved")))[0] == 0


def test_other_files_are_refused(job):
    job()
    first, second, *_ = OUT.read_bytes().splitlines(keepends=True)
    for content, message in [
        (b"My notes, with no end of line", "line 1 is not a result"),
        (bytes(10), "line 1 is not a result"),
        (b'{"index": 0, "text": "from --json"}\n', "line 1 is not a result"),
        (first.replace(b'"max_tokens": 4', b'"max_tokens": 5')[:-9], "line 1 is not a result"),
        (first.replace(b'"specphase_job": 1', b'"specphase_job": 2'), "has version 2"),
        (first + second[:90] + b"\n" + second, "line 2 is damaged"),
        (first + second.replace(b'"index": ', b'"index": 9999999999'), "line 2 is damaged"),
        (first + b"My notes", "line 2 is damaged"),
    ]:
        OUT.write_bytes(content)
        code, _, err = job()
        assert (code, OUT.read_bytes()) == (2, content)
        assert message in err


def test_an_output_that_another_run_is_writing_is_refused(job):
    with open_output(OUT, {}):
        OUT.write_bytes(b'{"specphase_job"')
        code, _, err = job()
    assert (code, OUT.read_bytes()) == (2, b'{"specphase_job"')
    assert "another run is writing out.jsonl now" in err


def test_wrong_flags(job, tiny):
    for flags, message in [
        (["--output", PROMPTS], "it is an input of this command"),
        (["--output", os.devnull], "a job needs a regular file"),
        (["--prompts", "absent.jsonl"], "cannot read absent.jsonl"),
        (["--trace", OUT], "--trace and --output need a file each"),
        (["Hello"], "give a prompt or --prompts, not both"),
    ]:
        code, _, err = job(*flags)
        assert (code, OUT.exists()) == (2, False)
        assert message in err
    assert "--output needs --prompts" in tiny("generate", "Hello", "--output", OUT)[2]
    assert (job("--regex", "(")[0], OUT.read_bytes()) == (2, b"")


def test_a_pipe_is_read_only_as_far_as_the_engine_has_room(job, monkeypatch):
    def watched(path, usual=job_module.numbered_lines):
        for read, line in enumerate(usual(path), 1):
            ahead.append(read - (OUT.read_bytes().count(b"\n") if OUT.exists() else 0))
            yield line

    monkeypatch.setattr(job_module, "numbered_lines", watched)
    ahead = []
    for count in (20, 30):
        reading, writing = os.pipe()
        with open(reading), open(writing, "w") as pipe:
            pipe.write('"a"\n' * count)
            pipe.close()
            assert job("--prompts", f"/dev/fd/{reading}", "--max-batch", 2)[0] == 0
        assert len(results(OUT)) == count
    assert max(ahead) == 4


def test_the_bar_counts_the_missing_lines_and_the_trace_is_written(job, monkeypatch):
    write(LINES[:2])
    job()
    write([*LINES, "{"])
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    err = job("--trace", "trace.jsonl")[2]
    assert "4/4" in err
    assert "line 6: not valid JSON" in err
    assert "DECODE" in Path("trace.jsonl").read_text()


def test_version_1_is_taken_up_where_it_stopped(job, tiny_model):
    """The stored job lacks its second line. Random weights may change with torch, so its model is given."""
    shutil.copy(STORED, OUT)
    settings = {"model": json.loads(STORED.read_text().splitlines()[0])["settings"]["model"]}
    flags = {"max_tokens": 4, "seed": None}
    stored = BatchJob(
        prompts=PROMPTS, output=OUT, flags=flags, system=None, raw=False, engine_settings=settings
    )
    with (
        stored.checked() as remaining,
        Engine.from_pretrained(tiny_model, backend="cpu", threads=1) as engine,
    ):
        assert remaining.answer(engine)
    (added,) = OUT.read_bytes().removeprefix(STORED.read_bytes()).splitlines()
    assert json.loads(added)["index"] == 1
    # A line without a seed must draw today as it did then.
    seeds = [own["seed"] for own in results(OUT)]
    OUT.unlink()
    job()
    assert [own["seed"] for own in results(OUT)] == seeds
