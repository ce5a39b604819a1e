"""This module renders a chat so that no user or tool can spell a special token, and so forge a turn."""

import functools
import itertools
import re
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import tokenizers
from transformers import PreTrainedTokenizerBase

from phases.errors import InvalidInputError

Message = dict[str, Any]

Mask = Callable[[Any], Any]  # It hides the special tokens in all the strings of a value.

_TRUSTED_ROLES = ("system", "developer", "assistant")


class Chat(NamedTuple):
    messages: list[Message]
    arguments: dict[str, Any]  # The template gets these too.


# A writer makes a chat, and passes whatever a user or a tool may have written through the mask.
ChatWriter = Callable[[Mask], Chat]


def plain_chat(messages: list[Message], mask: Mask) -> Chat:
    return Chat([message if message["role"] in _TRUSTED_ROLES else mask(message) for message in messages], {})


def checked_messages(given: Sequence[Any]) -> list[Message]:
    """Return copies whose content is a string, which is what the templates of text models expect."""
    messages = []
    for message in given:
        content = message.get("content") if isinstance(message, Mapping) else None
        if isinstance(content, list | tuple) and all(map(_is_text_part, content)):
            content = "\n".join(part["text"] for part in content)
        if not (isinstance(content, str) and isinstance(message.get("role"), str)):
            raise InvalidInputError(
                f"a chat message needs a 'role', and a 'content' of text or text parts: {message!r:.60}"
            )
        messages.append({**message, "content": content})
    if not any(message["content"] for message in messages):
        raise InvalidInputError("the prompt is empty")
    return messages


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def render(chat: Chat, tokenizer: PreTrainedTokenizerBase) -> str:
    if not tokenizer.chat_template:
        raise InvalidInputError("the model has no chat template; give the prompt as raw text")
    try:
        options: dict[str, Any] = {"add_generation_prompt": True, "tokenize": False, **chat.arguments}
        return str(tokenizer.apply_chat_template(chat.messages, **options))
    except Exception as error:  # A template is a program, so it can raise anything.
        raise InvalidInputError(
            f"the chat template failed: {type(error).__name__}: {error!s:.300}"
        ) from error


class ChatText:
    """This tells the template's special tokens from those that a user or a tool spelled.

    The chat is rendered again with the latter masked, so any special token that is left is the template's.
    Transformers' `sanitize_control_tokens` would also change the assistant's turns and visible tokens such as
    `<think>`, and it switches a flag on the tokenizer that all threads share.
    """

    def __init__(self, write: ChatWriter, chat: Chat, text: str, tokenizer: PreTrainedTokenizerBase) -> None:
        self._text, self._tokenizer, self._added = text, tokenizer, tokenizer.added_tokens_decoder
        self._special = {token.content: index for index, token in self._added.items() if token.special}
        self._reserved = set(self._special.values()) - {tokenizer.unk_token_id}  # No text may give these.
        self._whole_token, self._token_start = _patterns(tuple(self._special))
        self._nonce = str(secrets.randbits(128))  # Digits survive a template's `tojson`, `trim` and `lower`.
        try:
            masked = write(self._mask)
        except RecursionError:
            raise InvalidInputError("a chat message is nested too deeply") from None
        self._masked = text if masked == chat else render(masked, tokenizer)
        self._written = self._count_special(self._masked)

    def is_ordinary(self, ids: list[int]) -> bool:
        """Tell whether every special token in `ids`, the text's usual encoding, is the template's."""
        # A normalizer can make a special token of other characters, which only the ids show.
        encoded = Counter(filter(self._reserved.__contains__, ids))
        return encoded <= self._written == self._count_special(self._text)

    def with_content_as_text(self) -> tuple[str, Callable[[str], list[int]]]:
        """Return the text with aliases for the template's special tokens, and a function that encodes it.

        The text is encoded whole, because some tokenizers put a space before each piece that they are given.
        """
        if not isinstance(usual := getattr(self._tokenizer, "backend_tokenizer", None), tokenizers.Tokenizer):
            raise InvalidInputError(
                "a message spells a special token, which this tokenizer cannot keep as text"
            )
        aliases = {index: f"\0{self._nonce}#{index}\0" for index in self._written}
        text = self._whole_token.sub(lambda match: aliases[self._special[match[0]]], self._masked)
        text = re.sub(rf"{self._nonce}(\d{{7}})", lambda match: chr(int(match[1])), text)

        # This tokenizer shares the usual one's model, but knows special tokens only by their aliases.
        plain = tokenizers.Tokenizer(usual.model)
        plain.normalizer, plain.pre_tokenizer = usual.normalizer, usual.pre_tokenizer
        added = {index: token for index, token in self._added.items() if not token.special}
        for index, alias in aliases.items():
            token = self._added[index]
            added[index] = tokenizers.AddedToken(
                alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
            )
        plain.add_tokens(list(added.values()))
        usual_ids = {plain.token_to_id(token.content): index for index, token in added.items()}
        forbidden = self._reserved - usual_ids.keys()

        def tokenize(text: str) -> list[int]:
            ids = plain.encode_batch_fast([text])[0].ids  # Only the batch methods release the GIL.
            if forged := forbidden.intersection(ids):
                name = self._added[min(forged)].content
                raise InvalidInputError(
                    f"a message spells {name!r}, which this tokenizer cannot keep as text"
                )
            return [usual_ids.get(token, token) for token in ids]

        return text, tokenize

    def _count_special(self, text: str) -> Counter[int]:
        return Counter(self._special[content] for content in self._whole_token.findall(text))

    def _mask(self, value: Any) -> Any:
        """Replace the first character of each special token, in every string within `value`."""
        if isinstance(value, str):
            return self._token_start.sub(lambda match: f"{self._nonce}{ord(match[0]):07}", value)
        if isinstance(value, Mapping):
            return {self._mask(key): self._mask(item) for key, item in value.items()}
        return [self._mask(item) for item in value] if isinstance(value, list | tuple) else value


@functools.lru_cache(maxsize=8)
def _patterns(special: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Match a whole token, and match the first character of one that is whole or cut off by the text's end.

    What the template writes next could complete one that is cut off, after trimming the whitespace.
    """
    if not special:
        return re.compile("(?!)"), re.compile("(?!)")
    firsts, begun = re.escape("".join({token[0] for token in special})), _trie(special, r"|\s*\Z")
    return re.compile(_trie(special)), re.compile(f"(?=[{firsts}])(?={begun}).", re.DOTALL)


def _trie(words: Iterable[str], or_else: str = "") -> str:
    """Return a pattern for the longest of `words`. A flat list would try each at every position."""
    branches = [
        first and re.escape(first) + _trie([word[1:] for word in group], or_else)
        for first, group in itertools.groupby(sorted(words, reverse=True), key=lambda word: word[:1])
    ]
    return f"(?:{'|'.join(branches)}{or_else})"
