"""`python -m benchmarks.soak` sends many mixed requests into a small pool, with hang-ups and bad requests.

It does so over HTTP, and again through `AsyncEngine`, which alone takes logits processors. Every answer must
equal that of the request run alone, no page may stay held, and memory must stay flat.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import random
import statistics
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import attrs
import openai
import prometheus_client

from benchmarks.server import serving
from benchmarks.soak_requests import Case, bad_cases, good_cases
from benchmarks.tiny_model import write_tiny_model
from executor import AsyncEngine, Engine, PredictionDrafter, SamplingParams
from phases import Chain, InvalidInputError

BAD_SHARE, TIMEOUT_SHARE, HANG_UP_SHARE = 0.1, 0.05, 0.1
MAX_GROWTH = 0.03  # Resident memory may grow by this share from the second quarter of the run to the last.
MEMORY_SAMPLES = 40
MAX_MESSAGE_CHARS = 400
KV_TOKENS, MAX_BATCH = 640, 64
MEMORY = "process_resident_memory_bytes"


@attrs.frozen
class Answer:
    ending: str  # It holds a finish reason, or "refusal".
    text: str  # After a refusal or an error, it holds the message.
    logprobs: list[Any] = attrs.field(factory=list)


@attrs.frozen
class Route:
    # It takes a case, whether to stream, and the chunk at which to hang up, which gives None.
    ask: Callable[[Case, bool, int | None], Awaitable[Answer | None]]
    metrics: Callable[[], dict[str, float]]


@contextlib.asynccontextmanager
async def over_http(model: str, *, crowded: bool) -> AsyncIterator[Route]:
    async def send(case: Case, stream: bool) -> Any:
        body = dict(case.options)
        if schema := body.pop("json_schema", None):
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
        if "logprobs" in body:
            body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
        if "prediction" in body:
            body["prediction"] = {"type": "content", "content": body["prediction"]}
        common: dict[str, Any] = {"model": model, "stream": stream}
        if case.prompt and isinstance(case.prompt[0], dict):
            return await client.chat.completions.create(messages=case.prompt, extra_body=body, **common)
        # The client would walk a long `prompt` item by item, but passes `extra_body` on as it is.
        return await client.completions.create(prompt="", extra_body=body | {"prompt": case.prompt}, **common)

    async def ask(case: Case, stream: bool, hang_up_at: int | None) -> Answer | None:
        text, logprobs, count = "", list[Any](), 0
        try:
            if not stream:
                (choice,) = (await send(case, False)).choices
                logprobs += choice.logprobs.content if choice.logprobs else []
                return Answer(choice.finish_reason, choice.message.content, logprobs)
            async with await send(case, True) as chunks:
                async for chunk in chunks:
                    if (count := count + 1) == hang_up_at:
                        return None
                    (choice,) = chunk.choices
                    text += choice.delta.content or ""
                    logprobs += choice.logprobs.content if choice.logprobs else []
        except openai.APIConnectionError:
            raise
        except openai.APIError as error:
            return Answer("refusal" if isinstance(error, openai.BadRequestError) else "error", error.message)
        return Answer(choice.finish_reason, text, logprobs)

    drafting = ["--draft", f"{model},lookup", "--shape", "chain:2"]
    pool = ["--kv-tokens", str(KV_TOKENS), "--max-batch", str(MAX_BATCH)]
    options = [*drafting, *pool] if crowded else ["--draft", "none", "--no-prefix-cache"]
    with serving("--model", model, *options) as server:
        async with openai.AsyncOpenAI(base_url=server.url, api_key=server.api_key, max_retries=0) as client:
            yield Route(ask, server.metrics)


@contextlib.asynccontextmanager
async def in_python(model: str, *, crowded: bool) -> AsyncIterator[Route]:
    async def ask(case: Case, stream: bool, hang_up_at: int | None) -> Answer | None:
        options: dict[str, Any] = {**case.options, "logits_processors": case.processors()}
        count = 0
        if "prediction" in options:
            options["prediction"] = engine.check(options["prediction"])
        try:
            events = await stepping.submit([(case.prompt, SamplingParams(**options))])
        except InvalidInputError as error:
            return Answer("refusal", str(error))
        async with events:
            async for _, event in events:
                if result := event.result:
                    totals["specphase_preemptions_total"] += result.stats.preemptions
                    totals["specphase_accepted_tokens_total"] += result.stats.accepted
                    return Answer(result.finish_reason, result.error or result.text, result.logprobs or [])
                if (count := count + 1) == hang_up_at:
                    break
        return None

    def metrics() -> dict[str, float]:
        resident = prometheus_client.REGISTRY.get_sample_value(MEMORY) or 0
        return {**totals, MEMORY: resident, "specphase_kv_pages held": engine.pool.held}

    totals = collections.Counter[str]()
    crowding: dict[str, Any] = {"shape": Chain(2), "kv_tokens": KV_TOKENS, "max_batch": MAX_BATCH}
    engine = (
        Engine.from_pretrained(model, draft=[model, "lookup", PredictionDrafter()], **crowding)
        if crowded
        else Engine.from_pretrained(model, prefix_cache=False)
    )
    async with AsyncEngine(engine) as stepping:
        yield Route(ask, metrics)


def verdict(case: Case, answer: Answer, alone: Answer | None) -> str:
    """Anything but "same", "refused" and "failed alone" is a fault."""
    if answer.ending in ("refusal", "error"):
        if case.expected not in (answer.ending, "any"):
            return f"unexpected {answer.ending}"
        if len(answer.text) > MAX_MESSAGE_CHARS:
            return "long message"
        if alone and alone.ending not in ("refusal", "error"):
            return "failed only in a crowd"
        return "refused" if answer.ending == "refusal" else "failed alone"
    if case.expected in ("refusal", "error"):
        return f"no {case.expected}"
    if answer.ending == "stop" and not case.holds(answer.text):
        return "broke its constraint"
    return "same" if answer == alone else "different"


async def soak(opening: Any, model: str, requests: int, concurrency: int, seed: int) -> dict[str, Any]:
    good, bad = (
        [case for case in cases if opening is in_python or not case.processors()]
        for cases in (good_cases(random.Random(seed)), bad_cases())
    )
    async with opening(model, crowded=False) as route:
        alone = {id(case): await route.ask(case, False, None) for case in good + bad}
    outcomes, faults, memory = collections.Counter[str](), collections.Counter[str](), list[float]()

    async def one(number: int) -> None:
        own = random.Random(f"{seed} {number}")
        # The bad cases take turns, so that a short run meets them all.
        turn, offset = divmod(number, round(1 / BAD_SHARE))
        case, fate = own.choice(good) if offset else bad[turn % len(bad)], own.random()
        try:
            async with asyncio.timeout(own.uniform(0.001, 0.5) if fate < TIMEOUT_SHARE else None):
                answer = await route.ask(case, own.random() < 0.5, 2 if fate > 1 - HANG_UP_SHARE else None)
        except TimeoutError:
            answer = None
        outcome = "hung up" if answer is None else verdict(case, answer, alone[id(case)])
        if outcome in ("same", "hung up", "refused", "failed alone"):
            outcomes[outcome] += 1
        else:
            faults[f"{case.name}: {outcome}"] += 1

    async def worker() -> None:
        for number in numbers:
            await one(number)
            if number % max(1, requests // MEMORY_SAMPLES) == 0:
                memory.append((await asyncio.to_thread(route.metrics))[MEMORY])

    numbers = iter(range(requests))
    async with opening(model, crowded=True) as route:
        await asyncio.gather(*(worker() for _ in range(concurrency)))
        for _ in range(100):
            if not (metrics := route.metrics())["specphase_kv_pages held"]:
                break
            await asyncio.sleep(0.1)
    # One sample may fall on a large bad request, whose memory is then given back.
    size = len(memory)
    quarters = [statistics.median(memory[size * n // 4 : -(-size * (n + 1) // 4)]) for n in range(4)]
    held, preemptions = metrics["specphase_kv_pages held"], metrics["specphase_preemptions_total"]
    accepted, is_flat = (
        metrics["specphase_accepted_tokens_total"],
        quarters[3] < quarters[1] * (1 + MAX_GROWTH),
    )
    return {
        "passed": not faults and not held and preemptions > 0 and accepted > 0 and is_flat,
        "outcomes": outcomes,
        "faults": faults,
        "preemptions": preemptions,
        "pages_held_at_the_end": held,
        "accepted_drafts": accepted,
        "resident_mib_by_quarter": [round(quarter / 2**20) for quarter in quarters],
    }


def main() -> int:
    routes = {"http": over_http, "python": in_python}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="A hub id or a directory. The default is a tiny random model.")
    parser.add_argument("--route", choices=routes, action="append", help="The default is both.")
    parser.add_argument("--requests", type=int, default=20_000, help="So many are sent on each route.")
    parser.add_argument("--concurrency", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    arguments, passed = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as directory:
        model = arguments.model or str(write_tiny_model(Path(directory)))
        for name in arguments.route or routes:
            sizes = arguments.requests, arguments.concurrency, arguments.seed
            report = asyncio.run(soak(routes[name], model, *sizes))
            print(json.dumps({"route": name, **report}), flush=True)
            passed &= report["passed"]
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
