"""Each token's bytes. Text, stop strings, the tokens of logprobs and constraints all derive from them."""

import re

from executor.models.tokenization import Tokenizer
from phases.host.text import Vocabulary

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# A byte-level tokenizer spells a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = {byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")}
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - _PRINTABLE))
}


class TokenizerVocabulary(Vocabulary):
    """The table is filled as tokens are met, by asking the tokenizer's own decoder.

    A token is special if the tokenizer's added tokens say so. An id that the tokenizer lacks has no bytes.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._decode = " ".join if self._backend.decoder is None else self._backend.decoder.decode
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = {token.content: index for index, token in added.items() if token.special}
        self._special = frozenset(self.special_ids.values())
        self._table: dict[int, bytes] = {}

    def token_bytes(self, token: int, *, first: bool = False) -> bytes:
        if first:
            return self._look_up(token, before=[])
        if token not in self._table:
            self._table[token] = self._look_up(token, before=["a"])
        return self._table[token]

    def _look_up(self, token: int, before: list[str]) -> bytes:
        piece: str | None = self._backend.id_to_token(token)
        if piece is None or token in self._special:
            return b""
        # Decoders treat the ends of a text specially, so the piece is decoded between neighbours.
        after = self._decode(["a", "a"])[1:]
        text: str = self._decode([*before, piece, "a"])[len(before) :].removesuffix(after)
        if "\ufffd" not in text or "\ufffd" in piece:
            return text.encode()
        if byte := _FALLBACK_BYTE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        # A byte-level decoder garbles an added token such as "café", which is spelled as plain text.
        is_added = self._backend.model.id_to_token(token) is None
        return piece.encode() if is_added else bytes(_BYTE_OF[character] for character in piece)
