"""Messages name the line of a file that they are about, which `tomllib` does not keep."""

import re
import tomllib
from collections import Counter, deque
from collections.abc import Mapping

import attrs

Key = tuple[str | int, ...]  # The guard of the third row is at ("rows", 2, "when").

_TOKEN = re.compile(
    "|".join((
        r"#.*",
        r'"""(?:[^"\\]|\\[\s\S]|"(?!""))*+"{3,5}',
        r"'''[\s\S]*?'{3,5}",
        r'"(?:[^"\\]|\\.)*+"',
        r"'[^']*'",
        r"[\[\]{}=,\n]",
        r"""(?:[^\s\[\]{}=,#"']| (?=\d\d:))++""",  # A date and a time may have a space between them.
    ))
)  # fmt: skip


@attrs.frozen
class Places:
    """A machine that comes from no file has the default places, which name no line."""

    path: str = "machine"
    lines: Mapping[Key, int] = attrs.field(factory=dict)
    # One entry of the file's `rows` gives a row for each phase in its `from`. Each row has its entry's index.
    entries: tuple[int, ...] = ()

    def line(self, *key: str | int) -> int | None:
        """Return the line of a key, or else of the nearest thing that holds it."""
        return next((self.lines[key[:n]] for n in range(len(key), 0, -1) if key[:n] in self.lines), None)

    def at(self, line: int | None) -> str:
        return self.path if line is None else f"{self.path}:{line}"

    def entry(self, row: int) -> int:
        return self.entries[row] if self.entries else row


def key_lines(text: str) -> dict[Key, int]:
    """Find the line on which each table, key and item starts, in text that `tomllib` has accepted."""
    tokens: deque[tuple[str, int]] = deque()
    line = 1
    for token in _TOKEN.findall(text):
        if token[0] not in "#\n,":
            tokens.append((token, line))
        line += token.count("\n")
    lines: dict[Key, int] = {}

    def take(mark: str) -> bool:
        if found := tokens[0][0] == mark:
            tokens.popleft()
        return found

    def name(end: str) -> Key:
        spelling = []
        while not take(end):
            spelling.append(tokens.popleft()[0])
        nested, parts = tomllib.loads("".join(spelling) + "=0"), []
        while nested:
            ((part, nested),) = nested.items()
            parts.append(part)
        return tuple(parts)

    def note(key: Key, line: int) -> None:
        for length in range(1, len(key) + 1):
            lines.setdefault(key[:length], line)

    def value(key: Key) -> None:
        token, line = tokens.popleft()
        note(key, line)
        index = 0
        while token == "[" and not take("]"):
            value((*key, index))
            index += 1
        while token == "{" and not take("}"):
            value((*key, *name("=")))

    table: Key = ()
    lengths: Counter[Key] = Counter()
    while tokens:
        line = tokens[0][1]
        if take("["):
            is_item = take("[")
            table = name("]")
            if is_item and take("]"):
                lengths[table] += 1
                table = (*table, lengths[table] - 1)
            note(table, line)
        else:
            value((*table, *name("=")))
    return lines
