"""JSON-schema and regular-expression constraints, through llguidance."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
from numpy.typing import NDArray

from phases import Entry, InvalidInputError, SamplingParams

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Unbounded white space would let a model spend all its tokens between two values.
_JSON_SPACE = r"[\x20\x0A\x09]{0,16}"


@attrs.define
class _Progress:
    matcher: "LLMatcher"
    length: int  # The request's tokens that it has taken, prompt included.


class Constraints:
    """Only committed tokens advance a request's matcher. Each row's mask comes from a copy."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size, self._eos_token_ids = tokenizer, vocab_size, eos_token_ids
        self._requests: dict[int, _Progress] = {}

    @functools.cached_property
    def vocabulary(self) -> "LLTokenizer":
        import llguidance.hf

        if self._tokenizer is None:
            raise InvalidInputError("this engine has no tokenizer")
        return llguidance.hf.from_tokenizer(
            self._tokenizer, self._vocab_size, sorted(self._eos_token_ids) or None
        )

    def compile(self, params: SamplingParams) -> "LLMatcher":
        """A matcher at its start. It refuses a constraint that is malformed, unsupported or too large."""
        from llguidance import LLMatcher

        if self._tokenizer is None or not self._eos_token_ids:
            raise InvalidInputError("json_schema and regex need a tokenizer and an end-of-sequence token")
        vocabulary, name = self.vocabulary, "regex" if params.json_schema is None else "json_schema"
        try:
            if params.json_schema is None:
                grammar = LLMatcher.grammar_from_regex(params.regex or "")
            else:
                grammar = LLMatcher.grammar_from_json_schema(
                    params.json_schema, {"whitespace_pattern": _JSON_SPACE}
                )
            matcher = LLMatcher(vocabulary, grammar, log_level=0)
            matcher.compute_bitmask()
        except ValueError as error:
            raise InvalidInputError(f"{name} cannot be used: {error!s:.300}") from None
        if matcher.is_error():
            raise InvalidInputError(f"{name} cannot be used: {' '.join(matcher.get_error().split()):.300}")
        return matcher

    def allowed(self, entry: Entry, uncommitted: Sequence[int]) -> NDArray[np.bool_] | None:
        """[vocab]: what may follow. None if `uncommitted` breaks the constraint, and so cannot stand."""
        if (progress := self._requests.get(entry.request)) is None:
            progress = self._requests[entry.request] = _Progress(self.compile(entry.params), entry.prompt_len)
        progress.matcher.consume_tokens(list(entry.tokens[progress.length :]))
        progress.length = len(entry.tokens)
        matcher = progress.matcher.deep_copy()
        if (
            not matcher.is_error()
            and matcher.try_consume_tokens(list(uncommitted)) < len(uncommitted)
            and not matcher.is_error()
        ):
            return None
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise RuntimeError(f"the constraint failed: {matcher.get_error():.300}")
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)

    def release(self, request: int) -> None:
        self._requests.pop(request, None)
