"""This module turns prompts into token ids, with transformers' tokenizers."""

from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase

from phases.errors import InvalidInputError

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
Tokenizer = PreTrainedTokenizerBase

MAX_CHARS_PER_TOKEN = 64  # Text longer than this many times the context is refused without being tokenized.


def encode(prompt: Prompt, tokenizer: Tokenizer | None, max_context: int) -> Sequence[Any]:
    """Token ids pass through; the loop checks them."""
    if not isinstance(prompt, str | list | tuple):
        raise InvalidInputError(f"a prompt is text, token ids or chat messages, not {type(prompt).__name__}")
    if not prompt or not (isinstance(prompt, str) or isinstance(prompt[0], Mapping)):
        return prompt
    if tokenizer is None:
        raise InvalidInputError("this engine has no tokenizer, so prompts must be token ids")
    text = prompt if isinstance(prompt, str) else _render(prompt, tokenizer)
    if len(text) > max_context * MAX_CHARS_PER_TOKEN:
        raise InvalidInputError(f"the prompt has {len(text)} characters; the context is {max_context} tokens")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidInputError(f"the prompt is not valid Unicode: {error}") from None
    # A chat template writes its own special tokens.
    ids: list[int] = tokenizer.encode(text, add_special_tokens=isinstance(prompt, str), verbose=False)
    return ids


def _render(messages: Sequence[Any], tokenizer: Tokenizer) -> str:
    for message in messages:
        if not (
            isinstance(message, Mapping) and all(isinstance(message.get(k), str) for k in ("role", "content"))
        ):
            raise InvalidInputError(f"a chat message needs a 'role' and a 'content' string: {message!r:.60}")
    if not any(message["content"] for message in messages):
        raise InvalidInputError("the prompt is empty")
    if not tokenizer.chat_template:
        raise InvalidInputError("the model has no chat template; give the prompt as raw text")
    try:
        chat = [dict(message) for message in messages]
        return str(tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))
    except jinja2.TemplateError as error:
        raise InvalidInputError(f"the chat template refused the messages: {error}") from error
