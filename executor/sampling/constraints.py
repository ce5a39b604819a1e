"""JSON schemas, regular expressions and the grammars of tool calls are enforced through llguidance."""

import functools
import random
import re
import types
import weakref
from collections.abc import Sequence

import attrs
import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from executor.sampling.grammars import MAX_OPTIONAL_PROPERTIES, constraint_expression, whole_grammar
from phases import Entry, InvalidInputError, SamplingParams
from phases.host.params import Grammar
from phases.host.text import Vocabulary

TRIAL_TOKENS = 64  # A new constraint is followed this far, to refuse one that soon outgrows the limits.
RECENT_CONSTRAINTS = 16  # This many stay compiled once their requests are gone.
# The limits cap the work for one mask, and so the time for which a row holds up its batch.
_LIMITS = LLParserLimits(max_items_in_row=16 * MAX_OPTIONAL_PROPERTIES, verbose_errors=False)

Mask = NDArray[np.bool_]  # [vocab] marks the tokens that may follow.


@attrs.define
class _Progress:
    matcher: LLMatcher
    length: int  # The matcher has taken this many of the request's tokens, prompt included.
    # The masks at this length are keyed by uncommitted tokens. The target asks for those that the drafter
    # had.
    masks: dict[tuple[int, ...], Mask | None] = attrs.field(factory=dict)


class Constraints:
    """Only committed tokens advance a request's matcher. Each row's mask comes from a copy of it."""

    def __init__(self, vocabulary: Vocabulary | None, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        self.vocabulary, self._vocab_size = vocabulary, vocab_size
        self._eos_token_ids = sorted(eos_token_ids)
        self._tokenizers: dict[frozenset[int], LLTokenizer] = {}  # The key is a grammar's markers.
        self._recent = functools.lru_cache(RECENT_CONSTRAINTS)(_compile)
        # The key is a `SamplingParams`' identity, for as long as it lives, so a waiting request keeps its
        # matcher.
        self._compiled: dict[int, tuple[weakref.ref[SamplingParams], LLMatcher]] = {}
        self._requests: dict[int, _Progress] = {}

    def prepare(self, markers: frozenset[int] = frozenset()) -> LLTokenizer | None:
        """Index the vocabulary. That holds the GIL for a moment, so a server does it before it serves."""
        if markers not in self._tokenizers and self.vocabulary is not None and self._eos_token_ids:
            tokens = list(map(self.vocabulary.token_bytes, range(self._vocab_size)))
            # Even if one of these has text, it must not end a request or a tool call halfway.
            for token in markers.union(self._eos_token_ids).intersection(range(self._vocab_size)):
                tokens[token] = b""
            table = types.SimpleNamespace(
                tokens=tokens, eos_token_id=self._eos_token_ids[0], bos_token_id=None
            )
            self._tokenizers[markers] = LLTokenizer(TokenizerWrapper(table), eos_token=self._eos_token_ids)
        return self._tokenizers.get(markers)

    def compile(self, params: SamplingParams) -> LLMatcher:
        """Return a shared matcher at its start. Refuse a malformed, unsupported or too complex constraint."""
        compiled, key = self._compiled, id(params)
        if key not in compiled:
            grammar = params.grammar or Grammar(
                constraint_expression(params.json_schema, params.regex),
                subject="regex" if params.json_schema is None else "json_schema",
            )
            if (tokenizer := self.prepare(grammar.markers)) is None:
                raise InvalidInputError("json_schema and regex need a tokenizer and an end-of-sequence token")
            matcher = self._recent(tokenizer, grammar, params.cache_salt)
            compiled[key] = weakref.ref(params, lambda _: compiled.pop(key, None)), matcher
        return compiled[key][1]

    def allowed(self, entry: Entry, uncommitted: Sequence[int]) -> Mask | None:
        """None means that `uncommitted` breaks the constraint, so that the row's pick is never used."""
        progress = self._requests.get(entry.request)
        if progress is None or progress.length < len(entry.tokens):
            progress = progress or _Progress(self.compile(entry.params), entry.prompt_len)
            # The copy leaves the shared matcher alone, and the old state whole if this is interrupted.
            matcher = progress.matcher.deep_copy()
            matcher.consume_tokens(list(entry.tokens[progress.length :]))
            progress = self._requests[entry.request] = _Progress(matcher, len(entry.tokens))
        if (path := tuple(uncommitted)) not in progress.masks:
            progress.masks[path] = self._mask_after(progress.matcher.deep_copy(), path, entry.params)
        return progress.masks[path]

    def release(self, request: int) -> None:
        self._requests.pop(request, None)

    def _mask_after(self, matcher: LLMatcher, path: Sequence[int], params: SamplingParams) -> Mask | None:
        if matcher.try_consume_tokens(list(path)) < len(path) and not matcher.is_error():
            return None
        mask = _mask(matcher, self._vocab_size)
        # A stop token has no text, so like EOS it may come only where the text is complete.
        mask[list(params.stop_token_ids)] = matcher.is_accepting()
        return mask


def _compile(tokenizer: LLTokenizer, grammar: Grammar, salt: str | None) -> LLMatcher:
    """`salt` only keys the cache, so that timing tells no caller what another has sent."""
    try:
        matcher = LLMatcher(tokenizer, whole_grammar(grammar.text), log_level=0, limits=_LIMITS)
        _mask(matcher, tokenizer.vocab_size)
        _try_out(matcher.deep_copy(), tokenizer)
    except (ValueError, OverflowError, RecursionError) as error:
        raise InvalidInputError(f"{grammar.subject} cannot be used: {error!s:.200}") from None
    return matcher


def _try_out(matcher: LLMatcher, tokenizer: LLTokenizer) -> None:
    """Follow the constraint through arbitrary tokens, always the same ones. Long ones get further."""
    choices = random.Random(0)
    for _ in range(TRIAL_TOKENS):
        mask = _mask(matcher.deep_copy(), tokenizer.vocab_size)
        mask[tokenizer.eos_tokens] = False
        if not len(allowed := np.flatnonzero(mask)):
            return
        some = (int(allowed[choices.randrange(len(allowed))]) for _ in range(8))
        matcher.consume_token(max(some, key=lambda token: len(tokenizer.decode_bytes([token]))))


def _mask(matcher: LLMatcher, vocab_size: int) -> Mask:
    bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
    if matcher.is_error():
        raise ValueError(_cause(matcher.get_error()))
    return np.unpackbits(bits, count=vocab_size, bitorder="little").view(np.bool_)


def _cause(error: str) -> str:
    """Return llguidance's message, without the grammar and the parser's state that it quotes."""
    line = error.rpartition("(in regex): ")[2].rpartition("\nerror: ")[2].partition("\n")[0]
    if line.startswith("NoExtension"):
        return "no token can continue the constrained text"
    if re.match(r"(lexer|parser) error|lexer precomputation|Current row", line, re.IGNORECASE):
        return "the constraint is too complex to follow; shorten its counted repeats, or offer fewer choices"
    return re.sub(r"^at \d+\(\d+\): ", "", line)[:200]
