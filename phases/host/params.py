"""A request's options. Meanings follow vLLM's parameters of the same names."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from phases.errors import InvalidInputError
from phases.host.validation import real_number, whole_number, whole_numbers

MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_CHARS = 1024
MAX_TOKEN_IDS = 1024  # In `stop_token_ids`, and in `logit_bias`.
MAX_CONSTRAINT_CHARS = 32_768
MAX_PREDICTION_TOKENS = 65_536
MAX_SALT_CHARS = 1024
GREEDY_BELOW = 1e-5  # Dividing by a smaller temperature would overflow.

# From the prompt's ids, the output's ids so far and the [vocab] logits, to new logits. It must be pure: it
# is also called for draft tokens that are then rejected.
LogitsProcessor = Callable[[Sequence[int], Sequence[int], Any], Any]


def _stops(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    stops = [stop] if isinstance(stop, str) else [] if stop is None else stop
    if not isinstance(stops, list | tuple) or len(stops) > MAX_STOPS:
        raise InvalidInputError(f"stop must be a string or a list of at most {MAX_STOPS} strings")
    for text in stops:
        if not isinstance(text, str) or not 0 < len(text) <= MAX_STOP_CHARS:
            raise InvalidInputError(f"a stop string has 1 to {MAX_STOP_CHARS} characters, not {text!r:.40}")
    return tuple(stops)


def _stop_ids(ids: Sequence[int] | None) -> tuple[int, ...]:
    ids = () if ids is None else ids
    if not isinstance(ids, list | tuple | set | frozenset) or len(ids) > MAX_TOKEN_IDS:
        raise InvalidInputError(f"stop_token_ids must be a list of at most {MAX_TOKEN_IDS} token ids")
    return tuple(whole_number("a stop token id", token, 0) for token in ids)


def _bias(bias: Mapping[int, float] | None) -> dict[int, float]:
    bias = {} if bias is None else bias
    if not isinstance(bias, Mapping) or len(bias) > MAX_TOKEN_IDS:
        raise InvalidInputError(f"logit_bias must map at most {MAX_TOKEN_IDS} token ids to numbers")
    return {
        whole_number("a token id in logit_bias", token, 0): real_number("a logit bias", value, -100, 100)
        for token, value in bias.items()
    }


def _schema(schema: str | Mapping[str, Any] | None) -> str | None:
    try:
        return schema if schema is None or isinstance(schema, str) else json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"json_schema is not JSON: {error}") from None


def _processors(processors: Sequence[LogitsProcessor] | None) -> tuple[LogitsProcessor, ...]:
    processors = () if processors is None else processors
    if not isinstance(processors, list | tuple) or not all(map(callable, processors)):
        raise InvalidInputError("logits_processors must be a list of functions")
    return tuple(processors)


def _prediction(ids: Sequence[int] | None) -> tuple[int, ...]:
    ids = () if ids is None else ids
    if not isinstance(ids, list | tuple) or len(ids) > MAX_PREDICTION_TOKENS:
        raise InvalidInputError(f"prediction must be a list of at most {MAX_PREDICTION_TOKENS} token ids")
    return tuple(whole_numbers("a token id in prediction", ids, 0))


@attrs.frozen(kw_only=True)
class SamplingParams:
    max_tokens: int | None = 256  # None runs to the end of the context.
    min_tokens: int = 0
    temperature: float = 0.0
    top_k: int = 0  # 0 and -1 are off.
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    stop: tuple[str, ...] = attrs.field(default=(), converter=_stops)
    stop_token_ids: tuple[int, ...] = attrs.field(default=(), converter=_stop_ids)
    ignore_eos: bool = False
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = attrs.field(default=None, converter=_bias, hash=False)
    logprobs: int | None = None  # How many alternatives; 0 gives the chosen token only.
    speculate: bool = True
    json_schema: str | None = attrs.field(default=None, converter=_schema)
    regex: str | None = None
    logits_processors: tuple[LogitsProcessor, ...] = attrs.field(default=(), converter=_processors)
    prediction: tuple[int, ...] = attrs.field(default=(), converter=_prediction)  # For `PredictionDrafter`.
    cache_salt: str | None = None  # Only requests with equal salts share pages of the prefix cache.

    def __attrs_post_init__(self) -> None:
        if self.max_tokens is not None:
            whole_number("max_tokens", self.max_tokens, 1)
        whole_number("min_tokens", self.min_tokens, 0, self.max_tokens)
        real_number("temperature", self.temperature, 0, 1e6)
        whole_number("top_k", self.top_k, -1)
        real_number("top_p", self.top_p, 0, 1, above=True)
        real_number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            whole_number("seed", self.seed, -(2**63), 2**64 - 1)
        real_number("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        real_number("frequency_penalty", self.frequency_penalty, -2, 2)
        real_number("presence_penalty", self.presence_penalty, -2, 2)
        if self.logprobs is not None:
            whole_number("logprobs", self.logprobs, 0, MAX_LOGPROBS)
        for name in ("ignore_eos", "speculate"):
            if not isinstance(getattr(self, name), bool):
                raise InvalidInputError(f"{name} must be True or False, not {getattr(self, name)!r:.40}")
        for name, text in (("json_schema", self.json_schema), ("regex", self.regex)):
            if text is not None and not (isinstance(text, str) and len(text) <= MAX_CONSTRAINT_CHARS):
                raise InvalidInputError(f"{name} must be text of at most {MAX_CONSTRAINT_CHARS} characters")
        salt = self.cache_salt
        if salt is not None and not (isinstance(salt, str) and len(salt) <= MAX_SALT_CHARS):
            raise InvalidInputError(f"cache_salt must be text of at most {MAX_SALT_CHARS} characters")
        if self.json_schema is not None and self.regex is not None:
            raise InvalidInputError("give json_schema or regex, not both")
        if self.is_constrained and (self.min_tokens or self.ignore_eos):
            raise InvalidInputError("a constraint decides where text ends: drop min_tokens and ignore_eos")

    @property
    def is_constrained(self) -> bool:
        return self.json_schema is not None or self.regex is not None

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW
