"""`python -m benchmarks.draft_head` holds a drafter's cheap output head against its full one.

The target answers once. Both heads then score those answers, so nothing else sets their figures apart.
"""

import statistics
import time
from typing import Any

import attrs
import torch
import typer
from torch import Tensor

from executor import Checkpoint, Engine, SamplingParams
from executor.backends.base import Model
from executor.backends.batch import Batch
from executor.backends.cpu import CpuBackend
from phases import Phase

CHAIN, CONTEXT = 7, 512
TASKS = {
    "chat": "Why do leaves change colour in autumn, and why do some trees keep theirs?",
    "code": "Write a Python class for a bounded queue with put, get and peek.",
    "maths": "A tank fills at 14 litres a minute and drains at 5. How long do 405 litres take?",
    "editing": "Fix the spelling: Teh libary opens at nine, but the reading room stays closd untill ten. "
    "Vistors who need a quite desk shoud book it the day befor, and retrun their key when they leeve.",
    "Chinese": "请用中文介绍一下长城的历史。",
}


def forward(model: Model[Any], tokens: list[int], first_logit_row: int) -> Tensor:
    batch = Batch(Phase.EXTEND, (len(tokens),), (len(tokens),), ((0,),))
    model.plan(batch)
    return model.run(batch, torch.tensor(tokens), logit_rows=torch.arange(first_logit_row, len(tokens)))[0]


def tokens_per_pass(hits: list[bool]) -> float:
    passes = position = 0
    while position < len(hits):
        passes, position = passes + 1, position + [*hits[position : position + CHAIN], False].index(False) + 1
    return len(hits) / passes


def seconds(model: Model[Any], logit_rows: int) -> float:
    started = time.perf_counter()
    forward(model, [1], 1 - logit_rows)
    return time.perf_counter() - started


def main(
    model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    draft: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    new_tokens: int = 128,
) -> None:
    with Engine.from_pretrained(model) as engine:
        prompts = [engine.check([{"role": "user", "content": text}]) for text in TASKS.values()]
        results = engine.generate(prompts, SamplingParams(max_tokens=new_tokens))
    backend, drafter = CpuBackend(), Checkpoint.open(draft)
    full, cheap = heads = [
        backend.load(attrs.evolve(drafter.description, only_drafts=is_cheap), drafter.open_weights(), "int8")
        for is_cheap in (False, True)
    ]
    for head in heads:
        head.allocate(1, CONTEXT, CONTEXT)
    for task, prompt, result in zip(TASKS, prompts, results, strict=True):
        answer = list(result.token_ids)
        guesses = (forward(head, prompt + answer[:-1], len(prompt) - 1).argmax(1) for head in heads)
        exact, rough = (tokens_per_pass((own == torch.tensor(answer)).tolist()) for own in guesses)
        print(f"{task}: {rough:.2f} tokens a pass, against {exact:.2f}; {rough / exact:.1%} are kept")

    # A head costs what a forward with logits takes beyond one without.
    turns = [[seconds(head, 1) - seconds(head, 0) for head in (full, cheap)] for _ in range(300)]
    full_seconds, cheap_seconds = map(statistics.median, zip(*turns, strict=True))
    share = cheap_seconds / full_seconds
    print(f"the cheap head takes {1e3 * cheap_seconds:.2f} ms, {share:.2f} of the full head's time")


if __name__ == "__main__":
    typer.run(main)
