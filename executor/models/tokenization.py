"""From prompts to token ids, with transformers' tokenizers."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerBase

from executor.models.files import find
from phases.errors import InvalidInputError

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
Tokenizer = PreTrainedTokenizerBase

MAX_CHARS_PER_TOKEN = 64  # Text longer than this many times the context is refused without being tokenized.


def load_tokenizer(model: str, family: str) -> Tokenizer | None:
    """None for a checkpoint that was saved without one."""
    if not any(find(model, name) for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        return None
    try:
        # Transformers chooses a class by these two; passing them spares it a second reading of the config.
        config = AutoConfig.for_model(family, name_or_path=model)
        tokenizer: Tokenizer = AutoTokenizer.from_pretrained(model, config=config)
    except Exception as error:  # The Rust library raises bare Exceptions.
        raise InvalidInputError(f"the tokenizer of {model} did not load: {error!s:.200}") from error
    return tokenizer


def check_same_tokens(target: Tokenizer, drafter: Tokenizer, drafter_name: str) -> None:
    """Every id that both know must mean the same; one may have added tokens at the end."""
    theirs = {index: token for token, index in drafter.get_vocab().items()}
    differing = [(i, token) for token, i in target.get_vocab().items() if theirs.get(i, token) != token]
    if differing:
        index, token = min(differing)
        raise InvalidInputError(
            f"the drafter {drafter_name} has another tokenizer: {len(differing)} ids differ, "
            f"and id {index} is {theirs[index]!r} to it but {token!r} to the target"
        )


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
    except Exception as error:  # A template is a program, and can raise anything.
        raise InvalidInputError(f"the chat template refused the messages: {error}") from error
