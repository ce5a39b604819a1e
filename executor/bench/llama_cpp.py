"""This module runs llama.cpp's server on the target's GGUF file, so that it can take turns with our modes."""

import contextlib
import json
import os
import secrets
import shlex
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs

from executor.bench.timing import RequestFailedError, Run
from phases import InvalidInputError, Result, SamplingParams
from phases.host.results import Stats

START_SECONDS = 600
REQUEST_SECONDS = 3600
_HOST = "127.0.0.1"
_OPTIONS = ("max_tokens", "temperature", "seed", "ignore_eos", "speculate")
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # A proxy must not get the prompts.


def parse_command(command: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InvalidInputError(f"--llama-cpp {command!r:.60}: {error}") from None
    if not words or not shutil.which(words[0]):
        raise InvalidInputError(f"--llama-cpp must start with the program llama-server, not {command!r:.60}")
    return words


def check_params(params: SamplingParams) -> None:
    """An option that only one engine obeys would make the two do different work."""
    if params != SamplingParams(**{name: getattr(params, name) for name in _OPTIONS}):
        raise InvalidInputError(f"with --llama-cpp, a prompt may set only {', '.join(_OPTIONS)}")


@attrs.frozen
class LlamaServer:
    port: int
    key: str = attrs.field(repr=False)

    def __call__(self, prompt: Sequence[int], params: SamplingParams) -> Run:
        """It gets our token ids, so both engines read the same prompt. The seconds are by its own timers."""
        request = {
            "prompt": list(prompt),
            "n_predict": params.max_tokens or -1,
            "temperature": params.temperature,
            "seed": (params.seed or 0) % (2**32 - 1),  # The highest value stands for a random seed.
            "samplers": ["temperature"],  # Its default filters would make sampling greedier than ours.
            "ignore_eos": params.ignore_eos,
            "cache_prompt": False,
            "return_tokens": True,
        }
        began = time.perf_counter()
        try:
            result = _result(self.ask("/completion", request))
        except (OSError, ValueError, KeyError) as error:
            raise RequestFailedError(f"llama.cpp: {type(error).__name__}: {error}") from None
        return Run([result], time.perf_counter() - began)

    def ask(self, path: str, body: object = None) -> Any:
        request = urllib.request.Request(
            f"http://{_HOST}:{self.port}{path}",
            None if body is None else json.dumps(body).encode(),
            {"Content-Type": "application/json", "Authorization": f"Bearer {self.key}"},
        )
        with _OPENER.open(request, timeout=REQUEST_SECONDS) as response:
            return json.load(response)


def _result(reply: Any) -> Result:
    tokens, timings = reply["tokens"], reply["timings"]
    accepted = timings.get("draft_n_accepted", 0)
    stats = Stats(
        drafted=timings.get("draft_n", 0),
        accepted=accepted,
        target_passes=len(tokens) - accepted,
        prefill_seconds=timings["prompt_ms"] / 1000,
        decode_seconds=timings["predicted_ms"] / 1000,
        drafts=0,
        accepted_by_depth=(),
        by_drafter={},
        cached_tokens=0,
        preemptions=0,
    )
    reason = reply["stop_type"]
    return Result(tokens, "", "length" if reason == "limit" else "stop", None, stats, timings["prompt_n"])


@contextlib.contextmanager
def serving(command: Sequence[str], file: Path, threads: int | None, context: int) -> Iterator[LlamaServer]:
    """The server listens on this machine only, and takes a key that only this process knows."""
    with socket.create_server((_HOST, 0)) as probe:
        server = LlamaServer(probe.getsockname()[1], secrets.token_hex())
    # The last of two flags wins, so the command may change the defaults, but not the file or the address.
    defaults = ["--parallel", 1, "--cache-ram", 0, "--ctx-size", context, "--threads", threads or -1]
    fixed = ["--model", file, "--host", _HOST, "--port", server.port]
    words = [str(word) for word in (command[0], *defaults, *command[1:], *fixed)]
    environment = os.environ | {"LLAMA_API_KEY": server.key}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            if not _comes_up(server, process):
                log.seek(0)
                last_lines = " ".join(log.read().splitlines()[-3:])
                raise InvalidInputError(f"{command[0]} did not start: {last_lines!r:.400}")
            yield server
        finally:
            process.kill()


def _comes_up(server: LlamaServer, process: "subprocess.Popen[bytes]") -> bool:
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):  # It answers 503 while it loads.
            server.ask("/health")
            return True
        time.sleep(0.1)
    return False
