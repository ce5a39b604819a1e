"""The library's messages name Python arguments. A command spells those as its own flags."""

import contextlib
import re
from collections.abc import Collection, Iterator

from phases.errors import InvalidInputError

# It matches a word that is no part of a path, a flag or a quoted value, and the value after its `=`.
_WORD = re.compile(r"""(?<![\w/.'"`-])(`?)([a-z_]+)\b(?![/'"-]|\.\w)(?:=(['"]?)(\w+)\3)?\1""")


def as_flags(message: str, names: Collection[str]) -> str:
    """Turn `kv_tokens` into `--kv-tokens`, and `quantize='int8'` into `--quantize int8`."""

    def spell(match: re.Match[str]) -> str:
        backtick, name, _, value = match.groups()
        # A name such as `backend` or `draft` is an ordinary word too.
        is_advised = message.endswith(("set ", "lower ", "raise "), 0, match.start())
        is_refused = message.startswith(" must ", match.end())
        if name not in names or not ("_" in name or backtick or value or is_advised or is_refused):
            return match[0]
        return f"--{name.replace('_', '-')}" + (f" {value.lower()}" if value else "")

    return _WORD.sub(spell, message)


@contextlib.contextmanager
def naming_flags(names: Collection[str]) -> Iterator[None]:
    """Put this around code that is given the flags' values. In a file, the same names are not flags."""
    try:
        yield
    except InvalidInputError as error:
        error.args = (as_flags(str(error), names),)
        raise
