"""A block's logits ignore the tokens that were drawn before each slot. A small head makes up for that.

DFlash 2's selector and DSpark's Markov heads have one form: the slot's hidden state and the token before it
give a short vector, and each candidate's logit gains the product of that with its row of a table.
"""

from abc import ABC, abstractmethod
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import linear

from executor.models.heads.block_parts import Confidence, Markov, Selector
from executor.models.weights import Weight

# Beside a cheap output head, only this many tokens get a bias: all would read the whole table at every depth.
CHEAP_SHORTLIST = 512


class Read(Protocol):
    def __call__(self, weight: Weight, dtype: torch.dtype | None = None) -> Tensor:
        """Give a tensor on the drafter's device. An update writes into it, so make no copy."""


class Transitions(ABC):
    predecessors: Tensor  # [the target's vocab, rank]
    successors: Tensor  # [draft vocab, rank]
    shortlist: int | None  # Only so many of a slot's likeliest tokens may be drafted.
    state_size = 0  # A node hands a state of this width on to its children.

    def embed(self, tokens: Tensor) -> Tensor:
        return self.predecessors[tokens].float()

    @abstractmethod
    def mix(self, hidden: Tensor, previous: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Give the [rows, rank] vectors and the next state. `previous` comes from `embed`."""

    def bias(self, vectors: Tensor, columns: Tensor | None) -> Tensor:
        """Give what is added to each row's logits, or to its [rows, shortlist] columns of them."""
        if columns is None:
            return linear(vectors.to(self.successors.dtype), self.successors).float()
        return (self.successors[columns].float() @ vectors[..., None])[..., 0]


class SelectorTransitions(Transitions):
    def __init__(self, selector: Selector, read: Read) -> None:
        self.predecessors, self.successors = read(selector.predecessors), read(selector.successors)
        self.shortlist, self._projection = selector.top_k, read(selector.projection, torch.float32)

    def mix(self, hidden: Tensor, previous: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return previous * linear(hidden, self._projection), state


class MarkovTransitions(Transitions):
    def __init__(self, markov: Markov, read: Read, *, cheap: bool) -> None:
        self.predecessors, self.successors = read(markov.predecessors), read(markov.successors)
        self.shortlist = CHEAP_SHORTLIST if cheap else None
        self.state_size = self.successors.shape[1] if markov.kind == "rnn" else 0
        self._kind, self._projection = (
            markov.kind,
            [read(weight, torch.float32) for weight in markov.projection],
        )

    def mix(self, hidden: Tensor, previous: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        if self._kind == "vanilla":
            return previous, state
        if self._kind == "gated":
            return previous * linear(torch.cat([hidden, previous], 1), *self._projection).sigmoid(), state
        keep, fresh, output = linear(torch.cat([state, previous, hidden], 1), *self._projection).chunk(3, 1)
        return output.tanh(), fresh.tanh().lerp(state, keep.sigmoid())


def transitions_of(part: Selector | Markov | None, read: Read, *, cheap: bool) -> Transitions | None:
    if isinstance(part, Markov):
        return MarkovTransitions(part, read, cheap=cheap)
    return None if part is None else SelectorTransitions(part, read)


class ConfidenceHead:
    def __init__(self, confidence: Confidence, read: Read) -> None:
        self._weight, self._bias = (
            read(confidence.weight, torch.float32),
            read(confidence.bias, torch.float32),
        )
        self._with_previous = confidence.with_previous

    def __call__(self, hidden: Tensor, previous: Tensor | None) -> Tensor:
        """Give the [rows] chances that each slot's draw is accepted, if those before it were."""
        inputs = hidden if previous is None or not self._with_previous else torch.cat([hidden, previous], 1)
        return linear(inputs, self._weight, self._bias)[:, 0].sigmoid()
