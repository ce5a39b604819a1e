"""This benchmark measures the KL divergence of quantised weights from bf16 on the cpu back end.

The text is cut and scored as `llama-perplexity --kl-divergence` does it, so that the figures compare.
"""

from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

from executor.backends.base import Model
from executor.backends.batch import Batch
from executor.backends.cpu import CpuBackend
from executor.backends.cpu.model import CpuModel
from executor.engine.pretrained import open_pretrained
from executor.models.checkpoint import Checkpoint
from executor.models.tokenization import Tokenizer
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


def read_chunks(text: Path, tokenizer: Tokenizer, count: int) -> Tensor:
    tokens = tokenizer.encode(text.read_text(encoding="utf-8-sig"), verbose=False)
    if len(tokens) < count * CHUNK:
        raise InvalidInputError(f"{text} has {len(tokens)} tokens; {count} chunks need {count * CHUNK}")
    return torch.tensor(tokens[: count * CHUNK]).view(count, CHUNK)


def main(
    text: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A UTF-8 text file.")],
    model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    chunks: Annotated[int, typer.Option(min=1, help=f"How many runs of {CHUNK} tokens to take.")] = 4,
    against: Annotated[
        list[str] | None,
        typer.Option(
            help="A quantize setting or a quantised model. Repeatable.", show_default="every setting"
        ),
    ] = None,
    threads: int | None = None,
) -> None:
    try:
        backend, (checkpoint, _, tokenizer) = CpuBackend(threads), open_pretrained(model, None)
        if tokenizer is None:
            raise InvalidInputError(f"{model} has no tokenizer")
        tokens = read_chunks(text, tokenizer, chunks)
    except (InvalidInputError, UnicodeDecodeError) as error:
        raise typer.BadParameter(str(error)) from error
    base = log_probabilities(backend.load(checkpoint.description, checkpoint.open_weights()), tokens)
    print(f"{model} on {backend.isa}: {len(base)} of {tokens.numel()} tokens scored")
    for name in against or backend.quantizations:
        source, quantize = (
            (checkpoint, name) if name in backend.quantizations else (Checkpoint.open(name), None)
        )
        loaded = backend.load(source.description, source.open_weights(), quantize)
        assert isinstance(loaded, CpuModel)
        quantized = log_probabilities(loaded, tokens)
        divergence = (base.exp() * (base - quantized)).sum(-1)
        spread = divergence.std() / len(divergence) ** 0.5
        same_top = (base.argmax(-1) == quantized.argmax(-1)).float().mean()
        print(
            f"{name}: mean KL {divergence.mean():.6f} +- {spread:.6f}, same top token {same_top:.1%}, "
            f"{loaded.weight_bytes:,} bytes"
        )


if __name__ == "__main__":
    typer.run(main)
