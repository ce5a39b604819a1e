"""The probe keeps to its address and its limits, and says what it could not check."""

import contextlib
import json
import subprocess
import sys
import time

import pytest

from phases import InvalidInputError
from phases.cli.without_engine import main
from phases.probe import assert_sound, probe
from tests.phases.probe.mock import Handler, MockEngine, serving

KEY = "sk-very-secret"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["specphase", "probe", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code, *capsys.readouterr()

    return run


def answering(status, content, kind="application/json", **headers):
    class Fixed(Handler):
        def answer(self, engine, body):
            self.send(status, content, kind, **headers)

    return Fixed


def test_a_finding_is_shrunk_to_commands_that_show_it(run, monkeypatch):
    monkeypatch.setenv("SPECPHASE_API_KEY", KEY)
    with serving(MockEngine("run-passes-max-tokens")) as server:
        status, out, _ = run("--url", server.url + "/", "--only", "Max-Tokens", "--json")
        (finding,) = json.loads(out)["findings"]
        command = finding["commands"][-1].replace("curl", "curl --noproxy '*'", 1)
        reply = json.loads(subprocess.run(command, shell=True, capture_output=True, check=True).stdout)
    assert status == 1
    assert (finding["expected"], finding["got"]) == (2, reply["usage"]["completion_tokens"])
    assert finding["got"] > 2
    assert set(server.keys) == {f"Bearer {KEY}"}
    assert KEY not in out


def test_a_key_goes_to_its_own_server_and_is_hidden_when_echoed(run, monkeypatch):
    monkeypatch.setenv("SPECPHASE_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_API_KEY", "another")
    for status in (200, 401, 500):
        echoing = answering(status, {"error": {"message": f"{'.' * 180} bad key {KEY}"}})
        with serving(MockEngine(), echoing) as server, serving(MockEngine()) as plain:
            code, out, err = run("--url", server.url, "--against", plain.url, "--requests", 12)
        assert code == (2 if status == 401 else 1)
        assert KEY[:6] not in out + err
        assert set(plain.keys) == {None}


def test_redirects_and_proxies_are_not_followed(run, monkeypatch):
    with serving(MockEngine()) as other:
        monkeypatch.setenv("http_proxy", other.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        with serving(MockEngine(), answering(307, b"", Location=f"{other.url}/completions")) as server:
            status, _, err = run("--url", server.url)
    assert (status, other.keys) == (2, [])
    assert "HTTP 307" in err


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--requests 3", "nothing could be checked"),
        ("--only plain --only usage --requests 30", "plain could not be checked"),
        ("--seconds 1e-9", "nothing could be checked"),
        ("--only stop --skip stop", "nothing could be checked"),
        ("--only bananas", "no check named 'bananas'"),
        ("--against {url}", "against itself"),
        ("--requests 0", "--requests must be"),
        ("--tolerance nan", "--tolerance must be"),
    ],
)
def test_a_run_that_proves_nothing_does_not_exit_0(run, options, words):
    with serving(MockEngine()) as server:
        status, _, err = run("--url", server.url, *options.format(url=server.url).split())
    assert status == 2
    assert words in err


@pytest.mark.parametrize("url", ["", "127.0.0.1/v1", "file:///v1", "{url}/models", "{url}?key=x", "{user}"])
def test_a_bad_url_is_refused_before_anything_is_sent(url):
    with serving(MockEngine()) as server, pytest.raises(InvalidInputError, match="URL") as caught:
        probe(url.format(url=server.url, user=server.url.replace("//", f"//me:{KEY}@")))
    assert not server.keys
    assert KEY not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"<html>", "not JSON"),
        (b"[]", "not in OpenAI's form"),
        (b'{"choices": [{"text": 1}]}', "not in OpenAI's form"),
        (b'{"choices": [{"text": "\\u001b[2J"}]}', "finish_reason is None"),
        (b" " * (9 << 20), "longer than"),
    ],
    ids=range(5),
)
def test_a_malformed_reply_is_a_finding(content, words):
    class Malformed(Handler):
        def answer(self, engine, body):
            with contextlib.suppress(ConnectionError):
                self.send(200, content)

    with serving(MockEngine(), Malformed) as server:
        (finding,) = probe(server.url, only="usage", requests=8).findings
    assert words in finding.got


def test_a_reply_that_never_ends_stops_the_run():
    class Endless(Handler):
        def answer(self, engine, body):
            if body["max_tokens"] == 2:
                return super().answer(engine, body)
            with contextlib.suppress(ConnectionError):
                self.send(200, b"")
                while True:
                    self.wfile.write(b" ")
                    time.sleep(0.01)
            return None

    with serving(MockEngine(), Endless) as server:
        report = probe(server.url, timeout=1)
    assert [finding.problem for finding in report.findings] == ["the engine stopped answering"]
    assert report.requests < 10


def test_what_is_refused_is_skipped_and_listed():
    report = probe(MockEngine(refuses=["messages", "stream", "stop"]), requests=120)
    assert report.ok
    assert "Not used: chat (ValueError('messages is not supported'))" in str(report)
    assert "stop is not supported" in str(report.checks["stop"].skipped)
    assert list(report.checks["stream"].skipped) == ["needs stream"]
    assert report.checks["max-tokens"].passed


def text_only(engine):
    def generate(body):
        if body.keys() & {"messages", "stream"}:
            raise NotImplementedError
        return engine(body)["choices"][0]["text"]

    return generate


def test_two_functions_that_return_text():
    plain, faulty = text_only(MockEngine(speculates=False)), text_only(MockEngine("wrong-draft-is-accepted"))
    assert_sound(text_only(MockEngine()), plain, requests=100)
    with pytest.raises(AssertionError, match="Incomplete: replies differed"):
        assert_sound(faulty, plain, only="plain", requests=100)
    with pytest.raises(AssertionError, match=r"(?s)FAILED plain.*generate\(\{'prompt'"):
        assert_sound(faulty, plain, requests=100, tolerance=0)
