"""`specphase chat`, and the options that it shares with `generate`."""

import importlib
import io
import json
import shutil
import sys

import pytest

from executor import Engine, SamplingParams
from executor.cli import engine_options
from tests.executor.chat.scripted import REASONING, TEXT, ScriptedEngine

pytestmark = pytest.mark.drafts_nothing
chat = importlib.import_module("executor.cli.chat")  # In its package, the name is the command's.


@pytest.fixture
def requests(monkeypatch):
    """It collects each conversation that is streamed as (roles and contents, params)."""
    seen, stream = [], Engine.stream

    def noting(self, conversation, params):
        seen.append(([(message.role, message.content) for message in conversation.messages], params))
        return stream(self, conversation, params)

    monkeypatch.setattr(Engine, "stream", noting)
    return seen


def test_a_chat_remembers_clears_and_samples_as_the_checkpoint_says(
    run, tiny_model, requests, monkeypatch, tmp_path
):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 5, "max_new_tokens": 4}')
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"a\n\n{'x' * 400}\nb\n/clear\nc\n/exit\nd\n"))
    code, out, error = run(
        "chat", "--model", model, "--backend", "cpu", "--system", "s", "--top-k", 9, "--seed", 1
    )
    first, _, second, third = (messages for messages, _ in requests)
    assert (code, first, third) == (0, [("system", "s"), ("user", "a")], [("system", "s"), ("user", "c")])
    assert second == [*first, ("assistant", second[2][1]), ("user", "b")]
    assert out.startswith(second[2][1] + "\n")
    assert requests[0][1] == SamplingParams(temperature=0.6, top_k=9, max_tokens=4, seed=1)
    assert "/clear starts again" in error


def test_reasoning_is_dim_and_ctrl_c_stops_only_the_answer(requests, monkeypatch, capsys):
    engine = ScriptedEngine("hermes")
    engine.say(engine.sample.answering)
    show, interrupts = chat.show_text, [KeyboardInterrupt()]

    def show_until_interrupted(event):
        if "Paris" in event.text and interrupts:
            raise interrupts.pop()
        show(event)

    monkeypatch.setattr(chat, "show_text", show_until_interrupted)
    monkeypatch.setattr(engine_options, "open_engine", lambda *_, **__: (engine, None))
    monkeypatch.setattr(chat, "_lines", lambda: [TEXT, "Again"])
    for stream in (sys.stdin, sys.stdout):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    chat.chat()
    out, error = capsys.readouterr()
    assert error.count("the answer was stopped") == 1
    assert TEXT.startswith(requests[1][0][1][1])
    parts = [part.partition("m") for part in out.split("\x1b[")[1:]]
    assert "".join(text for style, _, text in parts if style == "2") == f"{REASONING}\n\n" * 2
    assert "°C" in "".join(text for style, _, text in parts if style == "32")


def test_generate_passes_its_options_on(tiny, tiny_model):
    options = {"top_k": 40, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.3, "presence_penalty": 0.5}
    options |= {"frequency_penalty": 0.4, "seed": 3, "max_tokens": 30, "logprobs": 1, "regex": "[a-f]{40}"}
    flags = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]
    with Engine.from_pretrained(tiny_model, backend="cpu") as engine:
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
        (expected,) = engine.generate([messages], SamplingParams(**options))
    stop = expected.text[20:25]
    _, out, _ = tiny(
        "generate", "Hi", "--system", "Be brief.", "--json", "--stop", "z", "--stop", stop, *flags
    )
    record = json.loads(out)
    assert (record["text"], record["stop_string"]) == (expected.text.partition(stop)[0], stop)
    assert len(record["logprobs"][0]["top"]) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "a", "--top-p", 2], "--top-p must be"),
        (["generate", "a", "--raw", "--system", "b"], "--system needs the chat template"),
        (["chat", "--reasoning-effort", "huge"], "--reasoning-effort must be"),
    ],
)
def test_a_wrong_option_is_named(tiny, arguments, message):
    code, _, error = tiny(*arguments)
    assert (code, message in error) == (2, True), error
