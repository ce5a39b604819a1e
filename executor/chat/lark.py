"""This module writes grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping

from llguidance import regex_to_lark

ANY_TEXT = "/(?s:.*)/"
NOTHING = '""'


class Lark:
    """Each method returns an expression, and adds the rules that it needs.

    Text in a grammar never matches a marker, such as `<tool_call>` where the vocabulary has it as one token.
    """

    def __init__(self, markers: Mapping[str, int]) -> None:
        self._markers = markers
        spellings = sorted(map(re.escape, markers), key=len, reverse=True)
        self._any_marker = re.compile(f"({'|'.join(spellings) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}

    def text(self, start: str) -> str:
        """Return the whole grammar."""
        rules = (f"{name}{options}: {body}" for (body, options), name in self._names.items())
        return "\n".join([start, *rules])

    def rule(self, body: str) -> str:
        return self._names.setdefault((body, ""), f"rule{len(self._names)}")

    def lexeme(self, body: str) -> str:
        """A lexeme is one regular expression, in which `&` is an intersection and `~` a complement."""
        return self._names.setdefault((f"({body})", ""), f"LEXEME{len(self._names)}")

    def literal(self, text: str) -> str:
        pieces = filter(None, self._any_marker.split(text))
        return " ".join(f"<[{self._markers[p]}]>" if p in self._markers else quoted(p) for p in pieces)

    def text_before(self, end: str) -> str:
        """Match any text, and then the first `end`."""
        first, rest = self._split(end)
        if first in self._markers:
            return f"{self.lexeme(ANY_TEXT)}? {self.literal(end)}"
        head = self._names.setdefault((f"{ANY_TEXT} {quoted(first)}", "[lazy]"), f"rule{len(self._names)}")
        return f"{head} {self.literal(rest)}"

    def text_without(self, end: str) -> str:
        first, _ = self._split(end)
        return f"{self.lexeme(ANY_TEXT if not first or first in self._markers else without(first))}?"

    def is_marker(self, text: str) -> bool:
        return text in self._markers

    def _split(self, text: str) -> tuple[str, str]:
        first = next(filter(None, self._any_marker.split(text)), "")
        return first, text[len(first) :]


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    """Digits and word characters are ASCII, as in a JSON schema's patterns."""
    return f"/{regex_to_lark(pattern, 'dw')}/"


def without(text: str) -> str:
    """Return the body of a lexeme for any text in which `text` does not occur."""
    return f"{ANY_TEXT} & ~({ANY_TEXT} {quoted(text)} {ANY_TEXT})"


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"
