"""An engine may add fields of its own to a trace. A misspelt one is different: it switches a check off."""

import difflib
import functools

from phases.check.trace.schema import Record, schema

OWN_PREFIX = "x_"  # A field that begins so is never taken for a misspelling.
_MOST_NAMES = 10
_LONGEST_NAME = 40
# These fields hold objects, or lists of them, with the schema's definitions of those.
_NESTED = {
    "step": {"forwards": "forward", "seed_keys": "seed_key", "state_slots": "state_slot"},
    "forward": {"planned": "attention", "ran": "attention"},
    "attention": {"settings": "settings"},
}


class UnknownFields:
    def __init__(self) -> None:
        self.ignored: set[str] = set()
        self.misspelt: dict[str, str] = {}  # Each leads to the field that was probably meant.

    def add(self, definition: str, record: Record) -> None:
        for whole in sorted(record.keys() - _fields(definition)):
            name = whole[:_LONGEST_NAME]
            if len(self.ignored) < _MOST_NAMES:
                self.ignored.add(name)
            meant = _resembled(definition, name)
            if meant and meant not in record and len(self.misspelt) < _MOST_NAMES:
                self.misspelt[name] = meant
        for field, inner in _NESTED.get(definition, {}).items():
            value = record.get(field) or []
            for item in value if isinstance(value, list) else [value]:
                self.add(inner, item)
        if definition == "header":
            for kernel in record.get("kernels", {}).values():
                self.add("kernel", kernel)


@functools.cache
def _fields(definition: str) -> frozenset[str]:
    return frozenset(schema()["$defs"][definition]["properties"])


@functools.lru_cache(maxsize=64)
def _resembled(definition: str, name: str) -> str | None:
    if name.startswith(OWN_PREFIX):
        return None
    # One wrong letter in four scores 0.75, but so does a longer name such as num_tokens.
    for field in difflib.get_close_matches(name.lower(), _fields(definition), n=1, cutoff=0.75):
        if len(field) == len(name) or difflib.SequenceMatcher(None, field, name.lower()).ratio() >= 0.8:
            return field
    return None
