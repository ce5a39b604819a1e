"""This module turns prompts into token ids, with transformers' tokenizers."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerBase

from executor.models.chat import ChatText, ChatWriter, checked_messages, plain_chat, render
from phases.errors import ContextLengthError, InvalidInputError

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
Tokenizer = PreTrainedTokenizerBase

PIECE_CHARS = 8192  # A long text is measured in pieces of this size.
CUT_TOKENS = 512  # A cut through a word, or through a long token, adds fewer tokens than this.


def encode(prompt: Prompt, tokenizer: Tokenizer | None, max_context: int) -> Sequence[Any]:
    """Token ids pass through, since the loop checks them."""
    if not isinstance(prompt, str | list | tuple):
        raise InvalidInputError(f"a prompt is text, token ids or chat messages, not {type(prompt).__name__}")
    if not prompt or not (isinstance(prompt, str) or isinstance(prompt[0], Mapping)):
        return prompt
    if tokenizer is None:
        raise InvalidInputError("this engine has no tokenizer, so prompts must be token ids")
    if not isinstance(prompt, str):
        return encode_chat(functools.partial(plain_chat, checked_messages(prompt)), tokenizer, max_context)
    tokenize = functools.partial(tokenizer.encode, verbose=False)
    return _tokenize_within(max_context, prompt, tokenize, tokenizer.added_tokens_decoder.values())


def encode_continuation(text: str, tokenizer: Tokenizer, max_context: int) -> list[int]:
    tokenize = functools.partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    return _tokenize_within(max_context, text, tokenize, tokenizer.added_tokens_decoder.values())


def encode_chat(write: ChatWriter, tokenizer: Tokenizer, max_context: int) -> list[int]:
    # A chat template writes its own BOS token.
    tokenize = functools.partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    added, chat = tokenizer.added_tokens_decoder.values(), write(lambda value: value)
    text = render(chat, tokenizer)
    ids = _tokenize_within(max_context, text, tokenize, added)
    chat_text = ChatText(write, chat, text, tokenizer)
    if chat_text.is_ordinary(ids):
        return ids
    return _tokenize_within(max_context, *chat_text.with_content_as_text(), added)


def _tokenize_within(
    max_context: int, text: str, tokenize: Callable[[str], list[int]], added: Iterable[AddedToken]
) -> list[int]:
    """Refuse a text as soon as its beginning overflows the context, so that the rest costs nothing."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidInputError(f"the prompt is not valid Unicode: {error}") from None
    measured = text
    for token in added:
        if token.lstrip:  # It swallows any amount of whitespace before it, so that must not be counted.
            *before, last = measured.split(token.content)
            measured = token.content.join([*map(str.rstrip, before), last])
    limit, count, confirmed = max_context + CUT_TOKENS, 0, 0
    for end in range(PIECE_CHARS, len(measured), PIECE_CHARS):
        count += len(tokenize(measured[end - PIECE_CHARS : end]))
        # Every cut may have added tokens, so only the uncut beginning can confirm the count.
        if count > limit and end >= 2 * confirmed:
            count, confirmed = len(tokenize(measured[:end])), end
            if count > limit:
                raise ContextLengthError(
                    f"the prompt has {len(text)} characters, and its beginning alone has {count} tokens, "
                    f"but the context holds {max_context}, output included"
                )
    return tokenize(text)
