"""A guard's text is names, `and`, `or`, `not` and brackets. It is never handed to Python."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import NoReturn

from phases.errors import InvalidInputError
from phases.machine.expressions import All, AnyOf, Expression

MAX_TEXT = 10_000
MAX_NESTING = 32
_OPERATORS = ("and", "or", "not")


def is_name(word: str) -> bool:
    return bool(re.fullmatch(r"(?!\d)\w+", word)) and word.lower() not in _OPERATORS


def words_in(text: str) -> list[str]:
    words = re.findall(r"\w+|\S", text)
    return [word.lower() if word.lower() in _OPERATORS else word for word in words]


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return the end of a message about a misspelt word, or nothing if no known word is close."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower()[:100], by_lower_case, n=1)
    return f"; did you mean {by_lower_case[close[0]]}?" if close else ""


def parse(text: str, names: Mapping[str, Expression]) -> Expression:
    """Read back what `str` writes. `names` has the facts and the named guards that the text may use."""
    if len(text) > MAX_TEXT:
        raise InvalidInputError(f"a guard has {len(text):,} characters; the limit is {MAX_TEXT:,}")
    unread = ["", *reversed(words_in(text))]

    def take(word: str) -> bool:
        if found := unread[-1] == word:
            unread.pop()
        return found

    def refuse() -> NoReturn:
        cause = f"has {unread[-1]!r:.40} out of place" if unread[-1] else "ends too soon"
        raise InvalidInputError(f"a guard joins names with and, or, not and brackets; {text!r:.60} {cause}")

    def joined(kind: type[All | AnyOf], depth: int) -> Expression:
        terms: list[Expression] = []
        while not terms or take("and" if kind is All else "or"):
            term = operand(depth) if kind is All else joined(All, depth)
            terms += term.terms if isinstance(term, kind) else [term]
        return terms[0] if len(terms) == 1 else kind(tuple(terms))

    def operand(depth: int) -> Expression:
        if depth > MAX_NESTING:
            raise InvalidInputError(f"a guard is nested more than {MAX_NESTING} deep")
        if take("not"):
            return ~operand(depth + 1)
        if take("("):
            inner = joined(AnyOf, depth + 1)
            return inner if take(")") else refuse()
        if not is_name(unread[-1]):
            refuse()
        name = unread.pop()
        if unread[-1] == "(":
            refuse()
        if name not in names:
            raise InvalidInputError(f"{name!r:.40} is neither a fact nor a guard{suggestion(name, names)}")
        return names[name]

    whole = joined(AnyOf, 0)
    return whole if take("") else refuse()
