import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from executor import Engine
from tests.executor.test_real_model import MODEL

SMALL = ["--model", MODEL, "--draft", "lookup", "--backend", "cpu", "--raw"]
SAMPLE = Path(__file__).parents[1] / "bench" / "report-v1.json"  # Its figures are made up, as are PEER's.
PEER = {
    "config": {"peer": "other", "target": "made/up", "new_tokens": 64, "temperature": 0, "quant": "q8_0"},
    "overall": {"decode_tok_s": 5, "prefill_tok_s": 50, "end_to_end_tok_s": 4, "throughput_tok_s": 4},
    "per_task": {"code": {"decode_tok_s": 6}},
    "peak_rss_mib": 777,
    "outputs": [{"id": "a", "prefill_s": 1.0}, {"id": "b", "prefill_s": 2.0}],
}


@pytest.fixture
def bench(run):
    Path("p.jsonl").write_text('{"prompt": "a b a b a b", "task": "[b]"}\n"1, 2, 3,"\n')
    Path("peer.json").write_text(json.dumps(PEER))
    return lambda *arguments: run("bench", *arguments)


def rows(out):
    return [re.split(r"\s{2,}", line.strip()) for line in out.splitlines()]


@pytest.mark.slow
def test_bench_compares_each_task(bench):
    shapes = ["--shape", "chain:5", "--shape", "Chain:1"]
    code, out, _ = bench(*SMALL, *shapes, "--prompts", "p.jsonl", "--max-tokens", 8, "--json")
    report = json.loads(out)
    assert (code, list(report["per_task"])) == (0, ["[b]", "all"])
    assert [figures["same_output"] for figures in report["overall"].values()] == [None, True, True]
    passes = {mode: figures["tokens_per_pass"] for mode, figures in report["per_task"]["[b]"].items()}
    assert 1 == passes["plain"] < passes["chain:1"] <= 2 < passes["chain:5"]
    assert report["start_up_s"] > 0
    assert report["peak_rss_mib"] > 256  # The weights alone.
    assert (report["per_batch"], report["per_context"], report["bandwidth_gb_s"]) == ({}, {}, None)


@pytest.mark.slow
def test_the_sweeps_and_the_bandwidth_run_without_the_single_requests(bench, monkeypatch):
    monkeypatch.setattr("executor.bench.limits.ROW_COUNTS", (1, 2))
    monkeypatch.setattr("executor.backends.cpu.backend.PROBE_BYTES", 1 << 20)
    sweeps = ["--no-single", "--batch", 3, "--context", 9, "--bandwidth"]
    code, out, _ = bench(*SMALL, *sweeps, "--prompts", "p.jsonl", "--max-tokens", 3, "--json")
    report = json.loads(out)
    assert (code, report["overall"], list(report["per_batch"]["3"])) == (0, {}, ["plain", "speculative"])
    assert report["per_batch"]["3"]["plain"]["mean_batch"] == 3
    assert min(report["per_context"]["9"]["plain"]["read_gb_s"], report["bandwidth_gb_s"]) > 0
    assert list(report["per_rows"]) == ["1", "2"]


def test_a_lines_options_apply_in_every_mode(tiny, monkeypatch):
    Path("p.jsonl").write_text('{"prompt": "a", "max_tokens": 11, "min_tokens": 11}\n"b"\n')
    seen, generate = [], Engine.generate

    def spy(engine, prompts, params):
        seen.append([(own.max_tokens, own.speculate) for own in params])
        return generate(engine, prompts, params)

    monkeypatch.setattr(Engine, "generate", spy)
    flags = ["--draft", "lookup", "--prompts", "p.jsonl", "--max-tokens", 3, "--batch", 3]
    assert tiny("bench", *flags)[0] == 0
    for speculate in (False, True):
        first, second = (11, speculate), (3, speculate)
        assert all(case in seen for case in ([first], [second], [first, second, first]))


def test_a_report_names_the_drafter_that_auto_chose(tiny):
    Path("p.jsonl").write_text('"a"')
    code, out, _ = tiny("bench", "--prompts", "p.jsonl", "--max-tokens", 2, "--json")
    assert (code, json.loads(out)["setup"]["draft"]) == (0, "lookup")


def test_a_chart_never_overwrites_an_input(bench):
    Path("chart.svg").symlink_to("peer.json")
    code, _, err = bench("--peer", "peer.json", "--chart", "chart.svg")
    assert (code, json.loads(Path("peer.json").read_text())) == (2, PEER)
    assert "it is an input" in err


def test_a_version_1_report_is_shown_beside_peers(bench):
    eight = PEER | {"name": "crowd", "config": PEER["config"] | {"concurrency": 8}}
    Path("eight.json").write_bytes(
        b"\xef\xbb\xbf" + json.dumps(eight, indent=1).replace("\n", "\r\n").encode()
    )
    code, out, _ = bench("--report", SAMPLE, "--peer", "peer.json", "--peer", "eight.json")
    assert code == 0
    for row in [
        ["sample, chain:4", "25.00", "2.50x", "50%", "3.00", "yes"],
        ["other q8_0", "5.00", "50.0", "4.00", "1500"],
        ["code", "sample, chain:4", "30.00", "3.00x"],
        ["code", "other q8_0", "6.00"],
        ["sample, plain", "1.0%", "1.00", "15.0", "75%", "1.00", "12.00"],
        ["8", "sample, plain", "40.00", "1.00x", "8.0", "0.250"],
        ["8", "crowd", "4.00"],
        ["512", "sample, plain", "90.0", "9.00", "14.0", "70%"],
    ]:
        assert row in rows(out)


def test_ratios_and_limits_are_shown(bench):
    report = json.loads(SAMPLE.read_text())
    report["overall"]["chain:4"]["over"] = {
        "plain": {"decode_tok_s": {"overall": 2.5, "least": 2, "most": 3}}
    }
    report["per_rows"] = {
        "1": {"ms": 25, "memory_ms": 20, "arithmetic_ms": 4},
        "8": {"ms": 64, "memory_ms": 20, "arithmetic_ms": 32},
    }
    Path("report.json").write_text(json.dumps(report))
    code, out, _ = bench("--report", "report.json")
    assert code == 0
    for row in [
        ["one at a time", "chain:4", "plain", "2.50x (2.00-3.00)"],
        ["1", "25.0", "1.00x", "20.0", "memory", "80%"],
        ["8", "64.0", "2.56x", "32.0", "arithmetic", "50%"],
    ]:
        assert row in rows(out)


def test_the_chart_is_to_scale_and_names_stay_text(bench):
    Path("peer.json").write_text(json.dumps(PEER | {"name": "<b>&[red]\x1b"}))
    code, out, _ = bench("--report", SAMPLE, "--peer", "peer.json", "--chart", "chart.svg")
    marks = list(ElementTree.parse("chart.svg").getroot())
    assert (code, "<b>&[red]\ufffd" in out) == (0, True)
    assert [mark.text for mark in marks if mark.tag.endswith("text")][:7] == [
        "Decode, one request (tokens per second)",
        *["sample, chain:4", "25.0", "sample, plain", "10.0", "<b>&[red]\ufffd", "5.0"],
    ]
    widths = [float(mark.get("width")) for mark in marks if mark.tag.endswith("rect")][1:4]
    assert [width / widths[-1] for width in widths] == [5, 2, 1]


def test_showing_reports_does_not_load_torch():
    script = "import sys; sys.modules['torch'] = None; from executor.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "bench", "--report", SAMPLE], capture_output=True)
    assert (done.returncode, b"2.50x" in done.stdout) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "nothing to do"),
        ("--batch 2", "--batch needs --prompts"),
        ("--prompts p.jsonl --batch 0", "--batch must be"),
        ("--prompts p.jsonl --repeats 0", "--repeats must be"),
        ("--prompts p.jsonl --shape star", "--shape takes"),
        ("--prompts p.jsonl --draft none --no-plain", "need a drafter"),
        ("--prompts p.jsonl --chart chart.png", "takes an .svg file"),
        ("--prompts p.jsonl --chart absent/chart.svg", "cannot write"),
        ("--prompts p.jsonl --peer absent.json", "cannot read absent.json"),
        ("--prompts p.jsonl --peer p.jsonl", "not valid JSON"),
        ("--context 9000", "--context 9000: "),
        ("--report peer.json", "goes with --peer"),
        ("--peer peer.json --json", "need a run"),
    ],
)
def test_bad_input_gets_one_line_before_any_weights_load(bench, monkeypatch, arguments, message):
    monkeypatch.setattr("executor.models.safetensors_weights.SafetensorsWeights.read", pytest.fail)
    code, out, err = bench(*SMALL, *arguments.split())
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([], "one JSON object"),
        ({}, "$.config"),
        (PEER | {"overall": {"decode_tok_s": float("nan")}}, "$.overall.decode_tok_s"),
        (PEER | {"overall": {"decode_tok_s": "5"}}, "$.overall.decode_tok_s"),
        (PEER | {"per_task": 3}, "$.per_task"),
        (PEER | {"config": None}, "$.config"),
    ],
    ids=range(6),
)
def test_a_malformed_peer_file_names_the_field(bench, content, message):
    Path("peer.json").write_text(json.dumps(content))
    code, _, err = bench("--peer", "peer.json")
    assert (code, err.count("\n")) == (2, 1)
    assert message in err
