"""A small engine that speculates, written apart from ours, with a switch for each fault."""

import contextlib
import functools
import json
import math
import random
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

CONTEXT = 160
END = "<|end|>"
WORDS = [
    " the",
    " then",
    " cat",
    " sat",
    " on",
    " a",
    " mat",
    ".",
    " dog",
    " ran",
    "s",
    " é",
    " far",
    ",",
    END,
]


@functools.cache
def logits_after(prompt, last, is_late):
    rng = random.Random(f"{prompt} {last}")
    logits = {word: rng.gauss(0, 1.5) for word in WORDS}
    return logits | {END: logits[END] + (0 if is_late else -9)}


def normalised(logits):
    total = math.log(sum(map(math.exp, logits.values())))
    return {word: logit - total for word, logit in logits.items()}


class MockEngine:
    def __init__(self, fault=None, *, speculates=True, noise=0.0, refuses=(), chat_form=False):
        self.fault, self.speculates, self.noise = fault, speculates, noise
        self.refuses, self.chat_form = refuses, chat_form
        self.bodies, self.prompts = [], []
        self.active = self.most_active = self.abandoned = 0
        self.lock, self.unseeded = threading.Lock(), random.Random(0)

    def __call__(self, body):
        self.bodies.append(body)
        if refused := [name for name in self.refuses if name in body]:
            raise ValueError(f"{refused[0]} is not supported")
        prompt = body["messages"][0]["content"] + " Answer:" if "messages" in body else body["prompt"]
        prompt_tokens = len(prompt.split())
        if prompt_tokens >= CONTEXT:
            raise ValueError("the prompt is too long")
        if self.fault == "cache-hit-is-stale" and any(p[:64] == prompt[:64] != prompt for p in self.prompts):
            prompt += "?"
        self.prompts.append(prompt)
        if self.fault == "abort-leaves-its-draft" and self.abandoned:
            prompt, self.abandoned = prompt + "?", 0
        chunks = self._chunks(body, prompt, prompt_tokens)
        return self._watched(chunks) if body.get("stream") else self._whole(body, list(chunks))

    def _watched(self, chunks):
        try:
            yield from chunks
        except GeneratorExit:
            self.abandoned += 1
            raise

    def _pick(self, body, prompt, output, in_run, rng):
        """Return a token and the raw logprobs. `in_run` says that it was verified as a draft."""
        fault = self.fault if in_run else None
        if self.fault == "batch-rows-mix" and self.active > 1:
            prompt += "?"
        logits = logits_after(prompt, output[-1] if output else "", len(output) > 8)
        if self.noise:
            rounding = random.Random(f"{self.noise} {body} {len(output)}")  # No thread's timing changes it.
            logits = {word: logit + rounding.uniform(-1, 1) * self.noise for word, logit in logits.items()}
        raw = normalised(logits)
        if schema := body.get("response_format"):
            count = schema["json_schema"]["schema"]["properties"]["colours"]["minItems"]
            pieces = ["{", '"colours"', ": [", *['"red"', ", "] * (count - 1), '"red"', "]", "}", END]
            return (" cat" if fault == "drafts-skip-the-grammar" else pieces[len(output)]), None
        penalty = 0 if fault == "drafts-skip-penalties" else body.get("frequency_penalty", 0)
        scores = {word: value - penalty * output.count(word) for word, value in raw.items()}
        ranked = sorted(scores, key=scores.get, reverse=True)
        if not body["temperature"]:
            return ranked[fault == "wrong-draft-is-accepted" and len(output) % 7 == 6], raw
        if fault == "drafts-are-accepted-greedily":
            return ranked[0], raw
        ranked = ranked[: body.get("top_k")]
        if body.get("top_p", 1) < 0.05 and fault != "drafts-skip-top-p":
            ranked = ranked[:1]
        return rng.choices(ranked, [math.exp(scores[word]) for word in ranked])[0], raw

    def _chunks(self, body, prompt, prompt_tokens):
        fault, stops = self.fault, body.get("stop", [])
        seed = body.get("seed", 0 if fault == "unseeded-share-a-seed" else None)
        rng = self.unseeded if seed is None or fault == "seed-is-ignored" else random.Random(seed)
        room = CONTEXT - prompt_tokens - 6 * (fault == "context-ends-early")
        limit = max(1, min(body["max_tokens"], room))
        output, text, sent, finish, rejected = [], "", 0, None, 0
        while not finish:
            run = random.Random(f"{prompt} {len(output)}").randint(1, 5) if self.speculates and output else 1
            if fault == "draft-crosses-the-context" and prompt_tokens + len(output) + 5 > CONTEXT:
                raise RuntimeError("position out of range")
            records, rejected = [], rejected + (5 - run) * bool(output)
            for place in range(run):
                is_last = place == run - 1
                word, raw = self._pick(body, prompt, output, place > 0, rng)
                output.append(word)
                records += self._records(word, raw or {word: 0.0}, place > 0)
                text += word * (word != END)
                found = [text.find(stop) for stop in stops if stop in text]
                if word == END and (is_last or fault != "end-token-in-a-run-is-missed"):
                    finish = "stop"
                elif found and (is_last or fault != "stop-is-seen-after-the-run"):
                    finish, text = "stop", text if fault == "stop-string-stays" else text[: min(found)]
                elif len(output) >= limit and (is_last or fault != "run-passes-max-tokens"):
                    finish = "stop" if fault == "cut-run-says-stop" and not is_last else "length"
                if finish:
                    break
            held = max((n for s in stops for n in range(len(s)) if text.endswith(s[:n])), default=0)
            if finish and not (fault == "held-text-is-lost" and body.get("stream")):
                held = 0
            piece, sent = text[sent : len(text) - held], max(sent, len(text) - held)
            if fault == "stream-sends-one-token-a-run" and body.get("stream") and len(records) > 3:
                piece = output[-1]
            yield {"choices": [self._choice(body, piece, records, finish)]}
        count = len(output) + rejected * (fault == "usage-counts-rejected-drafts")
        total = prompt_tokens + count + (fault == "total-is-off")
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": count, "total_tokens": total}
        if not body.get("stream") or body.get("stream_options"):
            yield {"choices": [], "usage": usage}

    def _records(self, word, raw, in_run):
        if in_run and self.fault == "drafts-have-no-logprobs":
            return []
        best = sorted(raw.items(), key=lambda pair: -pair[1])[:5]
        logprob = 0.0 if in_run and self.fault == "drafts-have-dummy-logprobs" else raw[word]
        top = [{"token": token, "logprob": value} for token, value in best]
        return [{"token": word, "logprob": logprob, "top_logprobs": top}]

    def _choice(self, body, text, records, finish):
        logprobs = {"content": records}
        if "prompt" in body and not self.chat_form:
            logprobs = {
                "tokens": [own["token"] for own in records],
                "token_logprobs": [own["logprob"] for own in records],
                "top_logprobs": [{t["token"]: t["logprob"] for t in own["top_logprobs"]} for own in records],
            }
        choice = {"text": text} if "prompt" in body else {"delta": {"content": text}}
        return choice | {"finish_reason": finish, "logprobs": logprobs if body.get("logprobs") else None}

    def _whole(self, body, chunks):
        choices = [chunk["choices"][0] for chunk in chunks[:-1]]
        text = "".join(own["text"] if "text" in own else own["delta"]["content"] for own in choices)
        lists = [own["logprobs"] or {} for own in choices]
        logprobs = {name: [item for own in lists for item in own[name]] for name in lists[0]}
        choice = {"text": text} if "prompt" in body else {"message": {"content": text}}
        choice |= {"finish_reason": choices[-1]["finish_reason"], "logprobs": logprobs or None}
        return {"choices": [choice], "usage": chunks[-1]["usage"]}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send(self, status, content, kind="application/json", **headers):
        self.send_response(status)
        for name, value in {"Content-Type": kind, **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

    def do_GET(self):
        self.server.keys.append(self.headers["Authorization"])
        self.send(200, {"data": [{"id": "mock", "max_model_len": CONTEXT}]})

    def do_POST(self):
        self.server.keys.append(self.headers["Authorization"])
        self.answer(self.server.engine, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def answer(self, engine, body):
        with engine.lock:
            engine.active += 1
            engine.most_active = max(engine.most_active, engine.active)
        try:
            if engine.fault == "batch-rows-mix":
                time.sleep(0.02)  # This lets requests that were sent together meet.
            result = engine(body)
            if body.get("stream"):
                chunks = [f"data: {json.dumps(chunk)}\n\n" for chunk in result]
                # A reply this short has left before a hang-up shows. The probe only hangs up on this length.
                engine.abandoned += body["max_tokens"] == 64 and "response_format" not in body
                reply = 200, "".join([*chunks, "data: [DONE]\n\n"]).encode(), "text/event-stream"
            else:
                reply = 200, result
        except (ValueError, RuntimeError) as error:
            reply = 400 if isinstance(error, ValueError) else 500, {"error": {"message": str(error)}}
        with engine.lock:
            engine.active -= 1
        with contextlib.suppress(ConnectionError):
            self.send(*reply)


@contextlib.contextmanager
def serving(engine, handler=Handler):
    """Yield a server on loopback, with its `url`, and the `keys` that it has been sent."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.engine, server.keys = engine, []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
