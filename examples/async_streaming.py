"""Several tasks stream from one engine, and one of them gives up."""

import asyncio
import sys

from executor import AsyncEngine, Engine, SamplingParams


async def run(engine: AsyncEngine) -> list[str]:
    async def complete(prompt: str, max_tokens: int) -> str:
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
        return "".join([event.text async for event in engine.stream(prompt, params)])

    endless = asyncio.create_task(complete("Once upon a time", 5000))
    texts = await asyncio.gather(complete("Paris is the capital of", 4), complete("1, 2, 3,", 6))
    endless.cancel()  # This frees its pages.
    return list(texts)


async def main(model: str) -> None:
    async with AsyncEngine(Engine.from_pretrained(model, draft="lookup")) as engine:
        print(await run(engine))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
