"""The toy model is made of hashes. One wrong KV cell anywhere changes all the logits that follow it."""

import hashlib
import struct
from collections.abc import Sequence

import attrs

from phases.contract.reports import AttentionSettings

EOS = 0
# The bytes of "é" and "€" are spread over several tokens, some of which also hold other characters.
_PIECES = (b"", b"a", b"b", b" ", b"ab", b"ba", b"\xc3", b"\xa9", b"\xa9a", b"b\xe2", b"\x82", b"\x82\xac")
VOCAB_SIZE = len(_PIECES)


def decode(tokens: Sequence[int]) -> str:
    return b"".join(_PIECES[token] for token in tokens).decode(errors="replace")


def digest(values: Sequence[int], size: int) -> bytes:
    return hashlib.blake2b(struct.pack(f"<{len(values)}q", *values), digest_size=size).digest()


def mix(*values: int) -> int:
    return int.from_bytes(digest(values, 7))


@attrs.frozen
class ToyModel:
    """A state and windows change where the model keeps things, and not what it computes."""

    ends: bool = True  # Without this, EOS is so unlikely that only a script or a bias picks it.
    attention: AttentionSettings = attrs.field(default=AttentionSettings(scale=0.125, soft_cap=30.0))
    recurrent: bool = False
    windows: tuple[int, ...] = ()

    def attend(self, cells: Sequence[int]) -> int:
        """Return the feature of a row that sees these KV cells, in position order."""
        return mix(*cells)

    def cell(self, token: int, position: int, feature_before: int) -> int:
        """Return a token's KV. As in a deep model, it depends on all that came before."""
        return mix(token, position, feature_before)

    def prefill(self, tokens: Sequence[int]) -> list[int]:
        cells: list[int] = []
        for position, token in enumerate(tokens):
            cells.append(self.cell(token, position, self.attend(cells)))
        return cells

    def logits(self, feature: int) -> list[float]:
        """Return logits that are multiples of 1/64 from -2 to 2."""
        logits = [byte / 64 - 2 for byte in digest([feature], VOCAB_SIZE)]
        if not self.ends:
            logits[EOS] = -50.0
        return logits
