"""These tests run real clients against a `specphase serve` that has no key."""

import json
import shutil
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from benchmarks.server import serving

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]


@pytest.mark.skipif(not shutil.which("curl"), reason="it needs curl")
def test_the_manuals_clients_get_in(tiny_directory):
    model = str(tiny_directory)
    with serving("--model", model, "--draft", "none", "--max-context", "99", api_key=None) as server:
        client = openai.OpenAI(base_url=server.url, api_key="none", max_retries=0)
        messages = [{"role": "user", "content": "Hello"}]
        assert client.chat.completions.create(model=model, messages=messages).usage.completion_tokens > 0

        def curl(*options):
            body = json.dumps({"model": model, "prompt": "Once"})
            command = ["curl", "-s", "--noproxy", "*", f"{server.url}/completions", *options, "-d", body]
            return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

        assert curl("-H", "Content-Type: application/json")["usage"]["completion_tokens"] > 0
        assert "Content-Type: application/json" in curl()["error"]["message"]


def test_at_the_end_of_the_drain_every_client_gets_an_error_in_the_apis_shape(tiny_directory):
    options = ("--model", str(tiny_directory), "--draft", "none", "--drain-seconds", "1")
    with serving(*options, api_key=None) as server, ThreadPoolExecutor(1) as pool:
        client = openai.OpenAI(base_url=server.url, api_key="none", max_retries=0)
        endless = {"model": str(tiny_directory), "prompt": "a", "max_tokens": 90_000}
        endless["extra_body"] = {"ignore_eos": True}
        with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60) as uploading:
            head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            uploading.sendall(f"{head}Content-Length: 99\r\n\r\n{{".encode())
            whole = pool.submit(client.completions.create, **endless)
            stream = client.completions.create(**endless, stream=True)
            chat = {"model": endless["model"], "stream": True, "extra_body": endless["extra_body"]}
            response = client.responses.create(**chat, input="a")
            message = anthropic.Anthropic(
                base_url=server.url.removesuffix("/v1"), api_key="none"
            ).messages.create(**chat, messages=[{"role": "user", "content": "a"}], max_tokens=90_000)
            while server.metrics()["specphase_unfinished_requests"] < 4:
                assert not whole.done()
                time.sleep(0.02)
            server.process.send_signal(signal.SIGTERM)

            with pytest.raises(openai.APIError) as streamed:
                list(stream)
            with pytest.raises(openai.APIError, match="shut down"):
                list(response)
            with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
                list(message)
            with pytest.raises(openai.InternalServerError) as refused:
                whole.result()
            assert uploading.recv(1000).startswith(b"HTTP/1.1 503")
        for error in (streamed.value, refused.value):
            assert (error.type, error.code) == ("server_error", "server_shutdown")
        assert (refused.value.status_code, server.process.wait(60)) == (503, 0)
