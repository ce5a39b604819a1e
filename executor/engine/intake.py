"""A prompt of any kind is tokenized and checked here, on the caller's thread, before anything is queued."""

from collections.abc import Iterable
from typing import NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from executor.chat.conversation import Conversation
from executor.chat.reader import ReplyReader
from executor.chat.requests import ChatRequests
from executor.models import tokenization
from executor.models.tokenization import Tokenizer
from executor.sampling.constraints import Constraints
from phases import InvalidInputError, Loop, SamplingParams
from phases.host.params import LogprobsMode

Array = Tensor | NDArray[np.integer]
Prompt = tokenization.Prompt | Conversation | Array
Request = tuple[Prompt, SamplingParams]


class Prepared(NamedTuple):
    prompt: list[int]
    params: SamplingParams
    reader: ReplyReader | None  # It takes the reply to a conversation apart.


def each_choice(requests: Iterable[Request]) -> list[Request]:
    """Make `n` requests of each. What is no `SamplingParams` stays, and is refused with the other checks."""
    return [
        (prompt, choice)
        for prompt, params in requests
        for choice in (params.choices() if isinstance(params, SamplingParams) else [params])
    ]


def listed(ids: Array) -> list[int]:
    if ids.ndim != 1:
        raise InvalidInputError(f"an array of token ids has one dimension, not the shape {tuple(ids.shape)}")
    return ids.tolist()


class Intake:
    def __init__(
        self, tokenizer: Tokenizer | None, constraints: Constraints, logprobs_mode: LogprobsMode | None
    ) -> None:
        self._logprobs_mode = logprobs_mode
        self._tokenizer, self._constraints, vocabulary = tokenizer, constraints, constraints.vocabulary
        self._chats = None if tokenizer is None or vocabulary is None else ChatRequests(tokenizer, vocabulary)

    def index_vocabulary(self) -> None:
        """Do now what the first constrained request would. It holds the GIL, which would stall a server."""
        self._constraints.prepare()
        if self._chats:
            self._constraints.prepare(self._chats.marker_ids)

    def encode(self, prompt: Prompt, max_context: int) -> list[int]:
        if isinstance(prompt, Tensor | np.ndarray):
            return listed(prompt)
        if not isinstance(prompt, Conversation):
            return list(tokenization.encode(prompt, self._tokenizer, max_context))
        if self._chats is None:
            raise InvalidInputError("this engine has no tokenizer, so prompts must be token ids")
        return self._chats.template.encode(prompt, max_context)

    def prepare(self, requests: Iterable[Request], loop: Loop) -> list[Prepared]:
        """A prompt that several requests share is tokenized once."""
        prepared, encoded = [], dict[int, list[int]]()
        for prompt, params in list(requests):  # The list keeps each prompt alive, and so its id its own.
            if id(prompt) not in encoded:
                encoded[id(prompt)] = self.encode(prompt, loop.scheduler.config.max_context)
            ids, reader = loop.check(encoded[id(prompt)], params), None
            if self._constraints.vocabulary is not None:
                self._constraints.vocabulary.check_stops(params.stop)
            if isinstance(prompt, Conversation) and self._chats:
                params, reader = self._chats.prepare(prompt, ids, params)
                loop.check(ids[:1], params)
            if params.is_constrained:
                self._constraints.compile(params)
            if self._logprobs_mode and not params.logprobs_mode:
                params = attrs.evolve(params, logprobs_mode=self._logprobs_mode)
            prepared.append(Prepared(ids, params, reader))
        return prepared
