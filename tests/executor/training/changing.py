"""Engines whose weights change are compared with fresh ones by all that they output."""

import attrs
import torch

from executor import Engine, SamplingParams
from phases import Chain
from tests.executor.tiny import BACKENDS, tokens

PARAMS = SamplingParams(max_tokens=5, temperature=1, seed=2, logprobs=1)
PROMPT = [9, 8, 3] * 7  # It fills pages of the prefix cache, and passes a point where a state is saved.


def options(backend="cpu", **more):
    own = {"shape": Chain(2), "max_slowdown": None, "max_batch": 1, "page_size": 4, "kv_tokens": 64}
    return own | {"backend": BACKENDS[backend]() if backend in BACKENDS else backend} | more


def output(engine, **changes):
    (result,) = engine.generate([PROMPT], attrs.evolve(PARAMS, **changes))
    return tokens([result]), result.logprobs


def fresh_output(model, directory, backend="cpu", **more):
    model.save_pretrained(directory)
    with Engine.from_pretrained(directory, **options(backend, **more)) as engine:
        return output(engine)


def tensors_of(checkpoint):
    source = checkpoint.open_weights()
    return {w.name: source.read(w).float() - w.plus for w in checkpoint.description.weights}


@torch.no_grad()
def train(model, seed=1):
    """It changes every tensor where it lies, as an optimiser does, to values that bfloat16 lacks."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in {id(tensor): tensor for tensor in model.state_dict(keep_vars=True).values()}.values():
        tensor.mul_(1 + torch.randn(tensor.shape, generator=generator) / 4)
    return model
