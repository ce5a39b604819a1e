"""`python -m benchmarks.serving_speed` measures what a cache hit saves, and what HTTP costs."""

import argparse
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import openai

from benchmarks.server import serving
from executor import Engine, SamplingParams
from executor.cli.engine_options import DEFAULT_DRAFT, DEFAULT_MODEL

PREFIX_TOKENS, OWN_TOKENS, NEW_TOKENS, BATCH, ROUNDS = 1000, 12, 64, 8, 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--draft", default=DEFAULT_DRAFT)
    arguments = parser.parse_args()
    generator = random.Random(0)

    def ids(count: int) -> list[int]:
        return [generator.randrange(100, 5000) for _ in range(count)]

    with (
        serving("--model", arguments.model, "--draft", arguments.draft) as server,
        Engine.from_pretrained(arguments.model, draft=arguments.draft) as engine,
        ThreadPoolExecutor(BATCH) as pool,
    ):
        client = openai.OpenAI(base_url=server.url, api_key=server.api_key)

        def over_http(prompt: list[int], tokens: int = NEW_TOKENS) -> float:
            started = time.perf_counter()
            options = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
            list(
                client.completions.create(
                    model=arguments.model, prompt=prompt, stream=True, extra_body=options
                )
            )
            return time.perf_counter() - started

        params = SamplingParams(max_tokens=NEW_TOKENS, ignore_eos=True)
        over_http(ids(8), 4)
        engine.generate([ids(8)], SamplingParams(max_tokens=4))
        direct = served = 0.0
        for _ in range(ROUNDS):
            prompts, started = [ids(OWN_TOKENS) for _ in range(BATCH)], time.perf_counter()
            engine.generate(prompts, params)
            middle = time.perf_counter()
            list(pool.map(over_http, prompts))
            direct, served = direct + middle - started, served + time.perf_counter() - middle
        prefix = ids(PREFIX_TOKENS)
        miss, hit = (over_http(prefix + ids(OWN_TOKENS), 1) for _ in range(2))
    report = {
        "miss_s": miss,
        "hit_s": hit,
        "hit_over_miss": hit / miss,
        "http_over_engine_throughput": direct / served,
    }
    print(json.dumps({name: round(value, 3) for name, value in report.items()}))


if __name__ == "__main__":
    main()
