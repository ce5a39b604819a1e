"""This benchmark measures the KL divergence of quantised weights from bf16 on the cpu back end.

The text is cut and scored as `llama-perplexity --kl-divergence` does it, so that the figures compare.
"""

from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from executor.backends.base import Model
from executor.backends.batch import Batch
from executor.backends.cpu import CpuBackend
from executor.models.checkpoint import Checkpoint
from executor.models.files import ModelFiles
from phases.errors import InvalidInputError
from phases.machine.rows import Phase

CHUNK = 512
SCORED = range(CHUNK // 2, CHUNK - 1)  # The first half of a chunk is only context.


def log_probabilities(model: Model[Any], chunks: Tensor) -> Tensor:
    """Turn [count, CHUNK] tokens into [count * len(SCORED), vocab] log-probabilities."""
    model.allocate(pages=1, page_size=CHUNK, max_context=CHUNK)
    batch = Batch(Phase.EXTEND, (CHUNK,), (CHUNK,), ((0,),))
    rows = []
    for tokens in chunks:
        model.plan(batch)
        logits, _ = model.run(batch, tokens, logit_rows=torch.tensor(SCORED))
        rows.append(logits.log_softmax(-1))
    return torch.cat(rows)


def read_chunks(text: Path, model: str, count: int) -> Tensor:
    if ModelFiles.open(model).find("tokenizer.json") is None:
        raise InvalidInputError(f"{model} has no tokenizer.json")
    # AutoTokenizer drops SmolLM2's rule for digits, which llama.cpp keeps.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
    tokens = tokenizer.encode(text.read_text(encoding="utf-8-sig"), verbose=False)
    if len(tokens) < count * CHUNK:
        raise InvalidInputError(f"{text} has {len(tokens)} tokens; {count} chunks need {count * CHUNK}")
    return torch.tensor(tokens[: count * CHUNK]).view(count, CHUNK)


def main(
    text: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A UTF-8 text file.")],
    model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    chunks: Annotated[int, typer.Option(min=1, help=f"How many runs of {CHUNK} tokens to take.")] = 4,
    threads: int | None = None,
) -> None:
    try:
        backend, checkpoint = CpuBackend(threads), Checkpoint.open(model)
        tokens = read_chunks(text, model, chunks)
        description, weights = checkpoint.description, checkpoint.open_weights()
    except (InvalidInputError, UnicodeDecodeError) as error:
        raise typer.BadParameter(str(error)) from error
    base = log_probabilities(backend.load(description, weights), tokens)
    print(f"{model} on {backend.isa}: {len(base)} of {tokens.numel()} tokens scored")
    for quantize in backend.quantizations:
        quantized = log_probabilities(backend.load(description, weights, quantize), tokens)
        divergence = (base.exp() * (base - quantized)).sum(-1)
        spread = divergence.std() / len(divergence) ** 0.5
        same_top = (base.argmax(-1) == quantized.argmax(-1)).float().mean()
        print(f"{quantize}: mean KL {divergence.mean():.6f} +- {spread:.6f}, same top token {same_top:.1%}")


if __name__ == "__main__":
    typer.run(main)
