"""`python -m benchmarks.stalls` measures how long one hostile request holds up another client's stream.

A request that runs needs forwards, so its plain twin is sent too: the same prompt, `n` and length with no
other option. The extra gap is the stream's longest gap beside the request, less that beside the twin. A
refusal needs no forward, and is compared with the stream on its own.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import random
import resource
import sys
import threading
import time
import urllib.parse
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import attrs

from benchmarks.server import Server, serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_EXTRA_SECONDS = 0.25
# The stream is watched for this long after the reply, since freeing memory can stall too.
MARGIN_SECONDS = 0.3
Json = dict[str, Any]


@attrs.frozen
class Case:
    options: Json
    twin: Json = attrs.field(factory=dict)  # The twin has these options as well.
    statuses: tuple[int, ...] = (400,)


def cases(prompt_tokens: int, new_tokens: int) -> dict[str, Case]:
    generator = random.Random(0)
    noise = "".join(generator.choices("0123456789,;", k=65_536))  # It has nearly a token for each character.
    ids = [generator.randrange(100, 5000) for _ in range(prompt_tokens)]
    many, long = {"n": 16}, {"n": 16, "max_tokens": new_tokens, "ignore_eos": True}
    message, part = {"role": "user", "content": "a"}, {"type": "text", "text": "a"}
    fields = {f"field{number}": {"type": "string"} for number in range(500)}

    def schema(value: Json) -> Json:
        return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}

    return {
        "400,000 ids as floats": Case({"prompt": [1.0] * 400_000}),
        "1,000,000 ids": Case({"prompt": [1] * 1_000_000, "n": 16}),
        "1,000,000 ids, the last one wrong": Case({"prompt": [*[1] * 1_000_000, None]}),
        "690,000 empty prompts": Case({"prompt": [[]] * 690_000}),
        "a prompt of 1.9 MB": Case({"prompt": "word " * 380_000}),
        "a prompt of 500 kB, n=16": Case({"prompt": (noise * 8)[:500_000], "n": 16}),
        "a message of 1.9 MB": Case({"messages": [message | {"content": "word " * 380_000}]}),
        "5,000 messages": Case({"messages": [message] * 5000, "n": 16}),
        "60,000 messages": Case({"messages": [message] * 60_000}),
        "70,000 text parts": Case({"messages": [message | {"content": [part] * 70_000}]}),
        "8,192 messages to /v1/messages": Case({"path": "/v1/messages", "messages": [message] * 8192}),
        "20,000 parts to /v1/responses": Case(
            {"path": "/v1/responses", "input": [message | {"content": [part] * 20_000}]}
        ),
        "2 MB to /tokenize": Case({"path": "/tokenize", "prompt": (noise * 31)[:2_000_000]}),
        "the most ids to /detokenize": Case({"path": "/detokenize", "tokens": [999] * 262_144}, {}, (200,)),
        "a long echo with 20 logprobs": Case({"echo": True, "logprobs": 20}, {"prompt": ids}, (200,)),
        "65,000 unknown options": Case({f"x{number}": 0 for number in range(65_000)}, {}, (200,)),
        "150,000 unknown options": Case({f"x{number}": 0 for number in range(150_000)}),
        "65,000 wrong biases": Case({"logit_bias": {f"x{number}": "" for number in range(65_000)}}),
        "500,000 stop strings": Case({"stop": ["a"] * 500_000}),
        "690,000 empty stop strings": Case({"stop": [""] * 690_000}),
        "1,000,000 stop ids": Case({"stop_token_ids": [1] * 1_000_000}),
        "a schema of 2 MB": Case(schema({"enum": [[]] * 690_000})),
        "a regex of 2 MB": Case({"regex": "a" * 2_000_000}),
        "a body of 3 MB": Case({"prompt": "a" * 3_000_000}, statuses=(413,)),
        "a schema of 500 optional fields, n=16": Case(
            schema({"type": "object", "properties": fields}), many, (200, 400)
        ),
        "a schema of 3,000 constants, n=16": Case(
            schema({"enum": [*map(str, range(3000))]}), many, (200, 400)
        ),
        "a regex of 200 words, n=16": Case({"regex": r"(\w+\s?){1,200}"}, many, (200, 400)),
        "a regex with many states, n=16": Case({"regex": "[ab]*a[ab]{2000}"}, many, (200, 400)),
        "the largest prediction, n=16": Case(
            {"prediction": {"type": "content", "content": noise}, "seed": 1}, many, (200,)
        ),
        "drafts from a long prompt, n=16": Case({"speculate": True}, many | {"prompt": ids}, (200,)),
        "the most stop strings, n=16": Case(
            # The model writes digits, and every stop string nearly matches them.
            {"stop": [f"{'1' * number}x".ljust(1024, "y") for number in range(1, 1024, 16)]},
            long | {"prompt": "1" * 32, "temperature": 0},
            (200,),
        ),
        "the most biases and stop ids, n=16": Case(
            {"logit_bias": dict.fromkeys(map(str, range(1024)), -100), "stop_token_ids": [*range(1024)]},
            many,
            (200,),
        ),
        "every filter and penalty, n=16": Case(
            {"top_p": 0.99, "top_k": 10_000, "min_p": 1e-9, "repetition_penalty": 1.1}, long, (200,)
        ),
        "20 logprobs in one reply, n=16": Case({"logprobs": 20}, long, (200,)),
        "20 logprobs streamed, n=16": Case({"logprobs": 20, "stream": True}, long, (200,)),
    }


@attrs.frozen
class Client:
    server: Server
    model: str

    def prepare(self, options: Json) -> Callable[[], http.client.HTTPResponse]:
        """Encode the body ahead of time, so that this process is free to watch the stream."""
        is_chat, options = "messages" in options, dict(options)
        path = options.pop("path", "/v1/chat/completions" if is_chat else "/v1/completions")
        # Each request is a caller of its own, so none finds its twin in the prefix cache.
        plain = {"model": self.model, "max_tokens": 8, "user": uuid.uuid4().hex}
        body = json.dumps(
            plain | ({} if is_chat or "input" in options else {"prompt": "Once"}) | options,
            separators=(",", ":"),
        )
        url, content = urllib.parse.urlsplit(self.server.url), body.encode()
        headers = {"Authorization": f"Bearer {self.server.api_key}", "Connection": "close"}

        def send() -> http.client.HTTPResponse:
            connection = http.client.HTTPConnection(url.netloc, timeout=600)
            with contextlib.suppress(ConnectionError):  # A body that is too large is refused before its end.
                connection.request("POST", path, content, headers)
            return connection.getresponse()

        return send

    @contextlib.contextmanager
    def watching(self) -> Iterator[list[float]]:
        """Run a stream meanwhile, and yield a list of the times at which its tokens came."""
        endless = {"max_tokens": 10**6, "ignore_eos": True, "speculate": False, "stream": True}
        times: list[float] = []
        is_over = threading.Event()

        def read() -> None:
            for _ in tokens:
                times.append(time.perf_counter())
                if is_over.is_set():
                    return
            raise RuntimeError("the stream ended too soon: lower --prompt-tokens or --new-tokens")

        with self.prepare(endless)() as reply, ThreadPoolExecutor(1) as pool:
            tokens = (line for line in reply if line.startswith(b"data: "))
            next(tokens)
            times.append(time.perf_counter())
            reading = pool.submit(read)
            try:
                yield times
                time.sleep(MARGIN_SECONDS)
            finally:
                is_over.set()
            reading.result()

    def longest_gap(self, options: Json | None) -> tuple[float, int, bytes]:
        """Return the stream's longest gap beside a request, or on its own, with the status and the reply."""
        send, status, content = None if options is None else self.prepare(options), 0, b""
        with self.watching() as times:
            if send:
                with send() as reply:
                    status, content = reply.status, reply.read()
        return max(later - earlier for earlier, later in itertools.pairwise(times)), status, content


def measure(client: Client, case: Case) -> Json:
    gap, status, content = client.longest_gap(case.twin | case.options)
    needed, *_ = client.longest_gap(case.twin | {"speculate": False} if status == 200 else None)
    return {
        "extra_gap_s": round(gap - needed, 3),
        "longest_gap_s": round(gap, 3),
        "passed": status in case.statuses and gap - needed <= MAX_EXTRA_SECONDS,
        "status": status,
        "error": None if status == 200 else json.loads(content)["error"]["message"][:80],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--only", default="", help="Run the cases whose names hold this text.")
    parser.add_argument("--prompt-tokens", type=int, default=2000, help="The long prompt has this many.")
    parser.add_argument("--new-tokens", type=int, default=256, help="A long reply has this many.")
    arguments = parser.parse_args()
    every = cases(arguments.prompt_tokens, arguments.new_tokens)
    if not (names := [name for name in every if arguments.only in name]):
        parser.error(f"no case's name holds {arguments.only!r}")
    failed = []
    with serving("--model", arguments.model, "--draft", "lookup", "--max-batch", "32") as server:
        client = Client(server, arguments.model)
        client.longest_gap({})  # A server's first request loads code that later ones find ready.
        for name in names:
            figures = measure(client, every[name])
            print(json.dumps({"case": name, **figures}), flush=True)
            failed += [] if figures["passed"] else [name]
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> (20 if sys.platform == "darwin" else 10)
    print(json.dumps({"passed": not failed, "failed": failed, "server_peak_mib": peak}))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
