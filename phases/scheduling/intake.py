"""A prompt and its options are checked against the model and the pool before anything is queued."""

import hashlib
import secrets
import struct
from collections.abc import Sequence

import attrs

from phases.errors import ContextLengthError, InvalidInputError
from phases.host.config import Config
from phases.host.params import SamplingParams
from phases.host.text import Decode, TextStream
from phases.host.validation import token_ids, whole_number
from phases.requests import Request


def check_request(
    prompt: Sequence[int],
    params: SamplingParams,
    config: Config,
    vocab_size: int,
    *,
    has_text: bool = True,
    can_score: bool = True,
) -> list[int]:
    """Return the prompt as a new list of plain integers."""
    if not isinstance(params, SamplingParams):
        raise InvalidInputError(f"params must be a SamplingParams, not {type(params).__name__}")
    if params.n > 1:
        raise InvalidInputError(
            f"n={params.n} is several requests: use generate, or submit each of params.choices()"
        )
    if params.stop and not has_text:
        raise InvalidInputError("stop strings need a tokenizer; use stop_token_ids")
    if params.prompt_logprobs is not None and not can_score:
        raise InvalidInputError("this executor gives no prompt_logprobs")
    if not len(prompt):
        raise InvalidInputError("the prompt is empty")
    for name, room in (("context", config.max_context), ("KV pool", config.kv_tokens)):
        if len(prompt) >= room:
            raise ContextLengthError(
                f"the prompt has {len(prompt)} tokens, but the {name} holds {room}, output included"
            )
    for name in ("stop_token_ids", "logit_bias", "prediction", "lookup_ids"):
        whole_number(f"a token id in {name}", max(getattr(params, name), default=0), 0, vocab_size - 1)
    if params.min_tokens and len(config.eos_token_ids.union(params.stop_token_ids)) >= vocab_size:
        raise InvalidInputError("min_tokens cannot be met: every token is a stop token")
    return token_ids("the prompt", prompt, vocab_size)


def new_request(
    request_id: int, tokens: list[int], params: SamplingParams, config: Config, decode: Decode | None
) -> Request:
    if params.seed is None and not params.greedy:
        params = attrs.evolve(params, seed=secrets.randbits(53))  # Any reader of JSON keeps this many bits.
    stream = TextStream.after(
        tokens if decode else (), decode or _no_text, params.stop, verbatim=params.is_constrained
    )
    limit = min(config.max_context, config.kv_tokens)
    if params.max_tokens is not None:
        limit = min(limit, len(tokens) + params.max_tokens)
    request = Request(request_id, tokens, len(tokens), params, request_seed(tokens, params), limit, stream)
    request.prompt_logprobs = None if params.prompt_logprobs is None else []
    return request


def request_seed(prompt: Sequence[int], params: SamplingParams) -> int:
    """The seed of a request's noise covers its prompt, so that prompts with one seed draw independently."""
    if params.greedy:
        return 0
    assert params.seed is not None
    words = struct.pack(f"<{1 + len(prompt)}Q", params.seed % 2**64, *prompt)
    return int.from_bytes(hashlib.blake2b(words, digest_size=8).digest()) >> 1


def _no_text(tokens: Sequence[int]) -> str:
    return ""
