"""`python -m benchmarks.soak`: many mixed requests into a small pool, with disconnects and bad requests."""

import argparse
import asyncio
import json
import random
import sys
from collections import Counter
from typing import Any

import openai

from benchmarks.server import Server, serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ("rain", "bread", "the moon", "a red fox", "chess", "rivers", "7 and 8", "old maps")
MIXES: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 1.0, "frequency_penalty": 0.5, "stop": ["."]},
    {"temperature": 0, "logprobs": True, "top_logprobs": 2},
    {"temperature": 0.7, "response_format": {"type": "json_object"}},
    {"temperature": 0, "prediction": {"type": "content", "content": "The moon is a natural satellite"}},
)
BAD: tuple[dict[str, Any], ...] = (
    {"temperature": 9},
    {"n": 99},
    {"stop": [""]},
    {"logit_bias": {"999999": 1}},
)
MAX_GROWTH = 0.03  # Of resident memory, from the first quarter of the run to its end.


def _cases(generator: random.Random) -> list[dict[str, Any]]:
    def case(topic: str, mix: dict[str, Any]) -> dict[str, Any]:
        message = {"role": "user", "content": f"{generator.choice(('Describe', 'Write about'))} {topic}."}
        lengths = {"max_tokens": generator.randint(2, 20), "seed": generator.randrange(1000)}
        return {"model": MODEL, "messages": [message], **lengths, **mix}

    return [case(topic, mix) for topic in TOPICS for mix in MIXES]


async def _ask(
    client: openai.AsyncOpenAI, case: dict[str, Any], stream: bool, chunks: int | None = None
) -> Any:
    """The text, the logprobs and the reason; None after hanging up at `chunks`."""
    if not stream:
        (whole,) = (await client.chat.completions.create(**case)).choices
        return whole.message.content, whole.logprobs.content if whole.logprobs else [], whole.finish_reason
    text, logprobs, seen = "", list[Any](), 0
    async with await client.chat.completions.create(**case, stream=True) as events:
        async for event in events:
            if (seen := seen + 1) == chunks:
                return None
            (choice,) = event.choices
            text += choice.delta.content
            logprobs += choice.logprobs.content if choice.logprobs else []
    return text, logprobs, choice.finish_reason


async def soak(server: Server, alone: Server, requests: int, concurrency: int, seed: int) -> dict[str, Any]:
    generator = random.Random(seed)
    cases, outcomes, memory = _cases(generator), Counter[str](), []
    async with openai.AsyncOpenAI(base_url=alone.url, api_key=alone.api_key) as reference:
        expected = [await _ask(reference, case, stream=False) for case in cases]
    client = openai.AsyncOpenAI(base_url=server.url, api_key=server.api_key, max_retries=0)

    async def one(number: int) -> str:
        own = random.Random(f"{seed} {number}")
        index, fate = own.randrange(len(cases)), own.random()
        try:
            if fate < 0.05:
                await _ask(client, cases[index] | own.choice(BAD), stream=own.random() < 0.5)
                return "wrongly taken"
            async with asyncio.timeout(own.uniform(0.01, 1) if fate < 0.1 else None):
                answer = await _ask(client, cases[index], own.random() < 0.5, 2 if fate > 0.9 else None)
        except openai.BadRequestError:
            return "refused" if fate < 0.05 else "wrongly refused"
        except TimeoutError:
            answer = None
        return "hung up" if answer is None else "same" if answer == expected[index] else "different"

    async def worker() -> None:
        for number in numbers:
            outcome = await one(number)
            outcomes[outcome] += 1
            if number % max(1, requests // 4) == 0 and number:
                memory.append((await asyncio.to_thread(server.metrics))["process_resident_memory_bytes"])

    numbers = iter(range(requests))
    async with client:
        await asyncio.gather(*(worker() for _ in range(concurrency)))
    for _ in range(100):
        if not (metrics := server.metrics())["specphase_kv_pages held"]:
            break
        await asyncio.sleep(0.1)
    memory.append(metrics["process_resident_memory_bytes"])
    leaked, preemptions = metrics["specphase_kv_pages held"], metrics["specphase_preemptions_total"]
    as_expected = outcomes.keys() <= {"same", "hung up", "refused"}
    return {
        "passed": as_expected
        and not leaked
        and preemptions > 0
        and memory[-1] < memory[0] * (1 + MAX_GROWTH),
        "outcomes": outcomes,
        "preemptions": preemptions,
        "pages_held_at_the_end": leaked,
        "accepted_drafts": metrics["specphase_accepted_tokens_total"],
        "resident_mib_by_quarter": [round(size / 2**20) for size in memory],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--concurrency", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    crowded = ("--draft", "lookup", "--shape", "chain:2", "--kv-tokens", "640", "--max-batch", "64")
    with (
        serving("--model", MODEL, *crowded) as server,
        serving("--model", MODEL, "--draft", "none", "--no-prefix-cache") as alone,
    ):
        report = asyncio.run(soak(server, alone, arguments.requests, arguments.concurrency, arguments.seed))
    print(json.dumps(report))
    return 0 if report["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
