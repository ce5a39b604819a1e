"""Time a tool call that rewrites a 40-line file from its context, with and without speculation, in turns.

    python -m benchmarks.tool_call

The call is forced, so it is constrained, and the file is JSON-escaped in it. Both sides run on one engine,
and must give the same bytes. Only decoding is timed; the prompt is computed once, and then cached.
"""

import statistics
from typing import Annotated

import attrs
import typer

from executor import Conversation, Engine, Result, SamplingParams
from executor.cli.engine_options import keyword

# SmolLM3 turns double quotes into single ones and two blank lines into one, so the file has neither.
FILE = """\
import sys

LIMIT = 10

class Shelf:
    def __init__(self):
        self.items = {}

    def count(self, name):
        return self.items.get(name, 0)

    def add(self, name, amount=1):
        total = self.count(name) + amount
        if total > LIMIT:
            raise ValueError('too many')
        self.items[name] = total

    def take(self, name):
        if not self.count(name):
            raise KeyError(name)
        self.items[name] -= 1

    def is_empty(self):
        return not any(self.items.values())

    def report(self):
        lines = []
        for name in sorted(self.items):
            lines.append(f'{name}: {self.count(name)}')
        return lines

def main():
    shelf = Shelf()
    shelf.add('tea', 3)
    shelf.take('tea')
    for line in shelf.report():
        print(line, file=sys.stderr)

if __name__ == '__main__':
    main()
"""
OLD, NEW = "LIMIT = 10", "LIMIT = 25"
_STRINGS = {"path": {"type": "string"}, "content": {"type": "string"}}
WRITE_FILE = {
    "name": "write_file",
    "description": "Replace a file with new content.",
    "parameters": {
        "type": "object", "properties": _STRINGS, "required": list(_STRINGS), "additionalProperties": False,
    },
}  # fmt: skip


def conversation(file: str) -> Conversation:
    request = f"In shelf.py, change LIMIT to 25 and keep all else exactly as it is. Its content is:\n\n{file}"
    messages = [{"role": "user", "content": request}]
    return Conversation(messages, tools=[WRITE_FILE], tool_choice="write_file", reasoning_effort="none")


def describe(result: Result) -> str:
    tokens, stats = len(result.token_ids), result.stats
    speed = (tokens - 1) / stats.decode_seconds
    return f"{tokens} tokens in {stats.target_passes} target passes, {speed:.1f} tokens/s"


def main(
    model: str = "HuggingFaceTB/SmolLM3-3B",
    draft: str = "auto",
    quantize: str = "none",
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    lines: Annotated[int, typer.Option(min=3, max=40, help="Use only the file's first lines.")] = 40,
) -> None:
    file = "".join(FILE.splitlines(keepends=True)[:lines])
    asked, params, ratios = conversation(file), SamplingParams(max_tokens=1000), []
    with Engine.from_pretrained(model, draft=draft, quantize=keyword(quantize), max_context=2048) as engine:
        for number in range(rounds):
            order = (False, True) if number % 2 else (True, False)
            results = {on: engine.generate([asked], attrs.evolve(params, speculate=on))[0] for on in order}
            plain, drafted = results[False], results[True]
            if plain.token_ids != drafted.token_ids:
                raise SystemExit("speculation changed the output")
            if plain.finish_reason != "tool_calls":
                raise SystemExit(f"the reply is no call: it ended with {plain.finish_reason!r}")
            ratios.append(plain.stats.decode_seconds / drafted.stats.decode_seconds)
            print(f"plain: {describe(plain)}; drafted: {describe(drafted)}; {ratios[-1]:.2f}x", flush=True)
    written = plain.tool_calls[0].arguments["content"]
    is_right = written.rstrip("\n") == file.replace(OLD, NEW).rstrip("\n")
    print(f"{len(written.splitlines())} lines were written, {'as' if is_right else 'but NOT as'} asked")
    print(
        f"the same bytes, {statistics.median(ratios):.2f}x as fast ({min(ratios):.2f} to {max(ratios):.2f})"
    )


if __name__ == "__main__":
    typer.run(main)
