"""This checks that a real checkpoint gives transformers' greedy tokens, up to near-ties.

The engine generates, and transformers then scores all the outputs in one float32 pass. Each token must be its
best, or within `--near-tie` of its best in logits. The exit status is 1 if one is not.
"""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
import typer
from torch import Tensor
from transformers import AutoModelForCausalLM

from executor import Engine, SamplingParams
from phases.errors import InvalidInputError

PROMPTS = (
    "The three laws of motion that Newton published in 1687 are",
    'def merge_sorted(left, right):\n    """',
    "Il était une fois, dans un petit village de montagne,",
)


def their_logits(name: str, sequences: Sequence[Sequence[int]]) -> Tensor:
    """Return [sequences, the longest one's length, vocab]. Padding comes last, where no token sees it."""
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype="auto", attn_implementation="eager")
    stored, body = model.dtype, model.get_decoder()

    def widen(module: torch.nn.Module, *_: object) -> None:
        module.float()

    def narrow(module: torch.nn.Module, *_: object) -> None:
        module.to(stored)

    # A layer is float32 only while it runs, so that the pass needs little more memory than the checkpoint.
    for layer in body.layers:
        layer.register_forward_pre_hook(widen)
        layer.register_forward_hook(narrow)
    for module in (*body.children(), model.get_output_embeddings()):
        if module is not body.layers:
            widen(module)
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids in sequences], batch_first=True)
    with torch.no_grad():
        logits: Tensor = model(tokens, use_cache=False).logits
    return logits


def main(
    model: Annotated[str, typer.Option(help="A hub id or a directory.")] = "HuggingFaceTB/SmolLM3-3B",
    backend: str = "cpu",
    tokens: Annotated[int, typer.Option(min=1, help="How many to generate for each prompt.")] = 32,
    near_tie: Annotated[float, typer.Option(min=0, help="The gap in logits that rounding may cross.")] = 0.1,
) -> None:
    try:
        with Engine.from_pretrained(model, backend=backend, draft="lookup", kv_tokens=4096) as engine:
            if engine.tokenizer is None:
                raise InvalidInputError(f"{model} has no tokenizer")
            prompts = [engine.tokenizer.encode(prompt) for prompt in PROMPTS]
            results = engine.generate(prompts, SamplingParams(max_tokens=tokens, ignore_eos=True))
    except InvalidInputError as error:
        raise typer.BadParameter(str(error)) from error
    if errors := [result.error for result in results if result.error]:
        raise SystemExit(f"a request failed: {errors[0]}")
    logits = their_logits(model, [[*ids, *r.token_ids] for ids, r in zip(prompts, results, strict=True)])
    gaps = []
    for ids, result, rows in zip(prompts, results, logits, strict=True):
        scores = rows[len(ids) - 1 :][:tokens]
        gaps.append(scores.amax(1) - scores[range(tokens), list(result.token_ids)])
        print(f"{int((gaps[-1] == 0).sum())} of {tokens} tokens are transformers' best: {result.text!r}")
    print(f"The largest gap to its best logit is {(largest := float(torch.cat(gaps).max())):.4f}.")
    if not largest <= near_tie:
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
