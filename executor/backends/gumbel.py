"""The keyed Gumbel sampler in torch takes argmax(logits / T + noise), with the filters applied first."""

import attrs
import torch
from torch import Tensor


@attrs.frozen
class Draws:
    """Says how to draw from each row of logits. Every tensor is [rows]; a filter that no row uses is None."""

    keys: Tensor  # int64, from `phases.contract.noise.noise_key`.
    temperature: Tensor  # float32; a row at 0 gets no noise and no filter.
    min_p: Tensor | None = None  # float32; 0 is off.
    top_k: Tensor | None = None  # int64, from 1 to the vocabulary's size, which is off.
    top_p: Tensor | None = None  # float32; 1 is off.


def _int32(value: int) -> int:
    return value - (value >> 31 << 32)


def noise(keys: Tensor, tokens: int | Tensor) -> Tensor:
    """Hashes each row's key and each token id into standard Gumbel noise, for a vocabulary or [rows, n] ids.

    The arithmetic is unsigned and modulo 2**32; the masks undo the sign extension of torch's shifts.
    """
    low, high = keys.contiguous().view(torch.int32).view(-1, 2, 1).unbind(1)
    ids = torch.arange(tokens, device=keys.device) if isinstance(tokens, int) else tokens
    bits = ids.int() * _int32(0x9E3779B1) + low
    bits = (bits ^ (bits >> 16 & 0xFFFF)) * 0x7FEB352D + high
    bits = (bits ^ (bits >> 15 & 0x1FFFF)) * _int32(0x846CA68B)
    bits = (bits ^ (bits >> 16 & 0xFFFF)) & 0x7FFFFFFF
    # Small values become the large noise that lets a rare token win, and floats are densest there.
    uniform = ((bits.float() + 0.5) * 2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _filter(scores: Tensor, draws: Draws) -> Tensor:
    """Applies min_p, then top_k, then top_p over what is left. Equal scores stay or go together."""
    if draws.min_p is not None:
        floor = scores.amax(-1, keepdim=True) + draws.min_p.log()[:, None]
        scores = scores.masked_fill(scores < floor, -torch.inf)
    if draws.top_k is None and draws.top_p is None:
        return scores
    ordered = scores.sort(-1, descending=True).values
    floor = ordered[:, -1:]
    if draws.top_k is not None:
        floor = ordered.gather(1, draws.top_k[:, None] - 1)
        ordered = ordered.masked_fill(ordered < floor, -torch.inf)
    if draws.top_p is not None:
        top_p = draws.top_p[:, None]
        last = (ordered.softmax(-1).cumsum(-1)[:, :-1] < top_p).sum(-1, keepdim=True)
        floor = torch.where(top_p < 1, floor.maximum(ordered.gather(1, last)), floor)
    return scores.masked_fill(scores < floor, -torch.inf)


def drawn_from(logits: Tensor, draws: Draws, tokens: Tensor) -> Tensor:
    """Gives the logits of the distributions that the [rows] `tokens` were drawn from.

    A native sampler may round otherwise at a filter's edge, so whatever is as likely as its pick stays.
    """
    is_drawn = draws.temperature[:, None] > 0
    scores = logits / draws.temperature[:, None].where(is_drawn, 1)
    stays = ~is_drawn | (scores >= scores.gather(1, tokens[:, None]))
    return scores.where(stays, _filter(scores, draws))


def choose(logits: Tensor, draws: Draws | None, count: int) -> Tensor:
    scores = logits
    if draws is not None:
        temperature = draws.temperature[:, None]
        noisy = _filter(logits / temperature, draws) + noise(draws.keys, logits.shape[1])
        scores = torch.where(temperature > 0, noisy, logits)
    return scores.argmax(-1, keepdim=True) if count == 1 else scores.topk(count).indices
