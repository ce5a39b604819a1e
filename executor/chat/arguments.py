"""A tool's JSON schema becomes the grammar of its arguments, in each syntax that models write them in.

A schema that a syntax could only approximate raises `ValueError`.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from executor.chat.conversation import Json
from executor.chat.lark import ANY_TEXT, NOTHING, Lark, either, quoted, regex, without
from executor.sampling.grammars import MAX_OPTIONAL_PROPERTIES, schema_expression

MAX_BRANCHES = 64  # A few nested references could otherwise multiply into millions of alternatives.
_DEFINITIONS = ("$defs", "definitions")
# These keywords say nothing about which values are valid.
_ANNOTATIONS = {
    *_DEFINITIONS, "$schema", "$id", "$comment", "title", "description", "default", "examples", "format",
    "deprecated", "readOnly", "writeOnly", "nullable",
}  # fmt: skip
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def branches(schema: Any, root: Json) -> list[Json]:
    """Split a schema into alternatives of at most one type each, as far as its keywords allow."""
    found, pending = list[Json](), [schema]
    for _ in range(MAX_BRANCHES):
        if not pending:
            return found
        if not isinstance(own := pending.pop(), dict):
            found.append({} if own is True else {"allOf": [own]})
        elif parts := _parts(own, root):
            pending += reversed(parts)
        else:
            found.append(own)
    return [schema]


def _parts(schema: Json, root: Json) -> list[Any]:
    keywords = _keywords(schema)
    if keywords == {"$ref"}:
        section, _, name = str(schema["$ref"]).removeprefix("#/").partition("/")
        known = root.get(section) if section in _DEFINITIONS else None
        return [known[name]] if isinstance(known, dict) and name in known else []
    if keywords == {"anyOf"} and isinstance(schema["anyOf"], list):
        return schema["anyOf"]
    if isinstance(types := schema.get("type"), list):
        return [schema | {"type": kind} for kind in types]
    if "type" not in schema and isinstance(values := _listed_values(schema), list):
        kinds = dict.fromkeys(_JSON_TYPES.get(type(value), "null") for value in values)
        return [schema | {"type": kind} for kind in kinds]
    return []


def _keywords(schema: Json) -> set[str]:
    return {keyword for keyword in schema if keyword not in _ANNOTATIONS and not keyword.startswith("x-")}


def _listed_values(schema: Json) -> Any:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def properties_of(schema: Json) -> Json:
    return properties if isinstance(properties := schema.get("properties"), dict) else {}


class Syntax(ABC):
    """A syntax writes the grammar for the arguments of one tool, whose schema is `root`."""

    escapes_strings = True  # Line breaks and quotes are written as in JSON.

    def __init__(self, lark: Lark, root: Json) -> None:
        self._lark, self._root = lark, root

    @classmethod
    def loosened(cls, schema: Json) -> Json:
        """Return a schema for a tool that is not strict: its call must only be well formed."""
        return {"type": "object", "properties": {name: {} for name in properties_of(schema)}}

    @abstractmethod
    def arguments(self) -> str: ...

    def _json(self, schema: Json) -> str:
        definitions = {name: self._root[name] for name in _DEFINITIONS if name in self._root}
        return self._lark.rule(schema_expression(definitions | schema))


class JsonSyntax(Syntax):
    """It writes `{"city": "Paris", "days": 2}`."""

    @classmethod
    def loosened(cls, schema: Json) -> Json:
        return {"type": "object"}

    def arguments(self) -> str:
        return self._json({"type": "object"} | self._root)


class _MemberSyntax(Syntax):
    """These syntaxes have a rule for each property, and allow no other properties."""

    separator: str
    _OBJECT_KEYWORDS = frozenset({"type", "properties", "required", "additionalProperties"})

    def arguments(self) -> str:
        if other := _keywords(self._root) - self._OBJECT_KEYWORDS:
            raise ValueError(f"this model's calls cannot follow {min(other)!r:.40} on the whole arguments")
        return self._members(self._root)

    @abstractmethod
    def _member(self, name: str, schema: Any) -> str: ...

    def _ordered(self, names: Json) -> list[str]:
        return list(names)

    def _members(self, schema: Json) -> str:
        required = set(map(str, names)) if isinstance(names := schema.get("required"), list) else set()
        properties, lark = properties_of(schema), self._lark
        if unlisted := required - properties.keys():
            raise ValueError(f"{min(unlisted)!r:.40} is required, but it is not among the properties")
        if len(properties) > MAX_OPTIONAL_PROPERTIES:
            raise ValueError(f"an object has more than {MAX_OPTIONAL_PROPERTIES} properties")
        # Both match the members from this one on: `first` if none came before, and `later` if one did.
        first = later = NOTHING
        for name in reversed(self._ordered(properties)):
            member = lark.rule(self._member(name, properties[name]))
            first = lark.rule(f"{member} {later}" + f" | {first}" * (name not in required))
            later = lark.rule(
                f"({lark.literal(self.separator)} {member}){'?' * (name not in required)} {later}"
            )
        return first

    def _raw_string(self, schema: Json, end: str) -> str:
        """Return the body of a lexeme for a string that has no escapes, and so never holds `end`."""
        known = {"type", "enum", "const", "pattern", "minLength", "maxLength"}
        if other := _keywords(schema) - known:
            raise ValueError(f"this model's calls cannot follow {min(other)!r:.40} on a string")
        plain = ANY_TEXT if self._lark.is_marker(end) else without(end)
        return " & ".join([plain, *self._string_conditions(schema)])

    def _string_conditions(self, schema: Json) -> Iterator[str]:
        if isinstance(values := _listed_values(schema), list):
            yield either(quoted(value) for value in values if isinstance(value, str))
        if isinstance(pattern := schema.get("pattern"), str):
            # A schema's pattern may match anywhere in the string, unless it is anchored.
            is_closed = re.search(r"(?<!\\)(\\\\)*\$\Z", pattern) is not None
            inner = (pattern[:-1] if is_closed else pattern).removeprefix("^")
            yield f"({ANY_TEXT * (pattern[:1] != '^')} {regex(inner)} {ANY_TEXT * (not is_closed)})"
        if "minLength" in schema or "maxLength" in schema:
            yield regex(f"(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}")


class XmlSyntax(_MemberSyntax):
    """It writes `<parameter=city>`, the value on lines of its own, and `</parameter>`."""

    separator, escapes_strings, _END = "", False, "</parameter>"

    def _member(self, name: str, schema: Any) -> str:
        if not re.fullmatch(r"[^>\n]+", name):
            raise ValueError(f"this model cannot write the parameter {name!r:.40}")
        values = map(self._value, branches(schema, self._root))
        return self._lark.literal(f"<parameter={name}>\n") + " " + either(values)

    def _value(self, schema: Json) -> str:
        end = quoted(f"\n{self._END}\n")
        # The parser keeps a value as text unless its schema names another type.
        if schema.get("type", "string") == "string":
            return self._lark.lexeme(f"({self._raw_string(schema, self._END)}) {end}")
        return f"{either([self._json(schema), *_python_constants(schema)])} {end}"


class PythonSyntax(_MemberSyntax):
    """It writes `city="Paris", days=2`. The parser takes JSON for any value."""

    separator = ", "
    _SINGLE_QUOTED = r"""/'([^'\\\x00-\x1F]|\\['"\\nrtbf])*'/"""

    def _member(self, name: str, schema: Any) -> str:
        if not re.fullmatch(r"[A-Za-z_]\w*(-\w+)*", name, re.ASCII):
            raise ValueError(f"this model cannot write the parameter {name!r:.40}")
        options = branches(schema, self._root)
        values = [value for own in options for value in (self._json(own), *_python_constants(own))]
        if any(own.get("type", "string") == "string" and _keywords(own) <= {"type"} for own in options):
            values.append(self._lark.lexeme(self._SINGLE_QUOTED))
        return f"{quoted(name + '=')} {either(values)}"


def _python_constants(schema: Json) -> list[str]:
    kind = schema.get("type") if _keywords(schema) == {"type"} else None
    return ['"True"', '"False"'] if kind == "boolean" else ['"None"'] if kind == "null" else []


class GemmaSyntax(_MemberSyntax):
    """It writes `city:<|"|>Paris<|"|>,days:2`. The parser also takes JSON, which serves for the rest."""

    separator, escapes_strings, QUOTE = ",", False, '<|"|>'

    def __init__(self, lark: Lark, root: Json) -> None:
        super().__init__(lark, root)
        self._values: dict[
            int, tuple[Json, str]
        ] = {}  # A schema is kept alive, so that its id stays its own.

    def _ordered(self, names: Json) -> list[str]:
        return sorted(names, key=str.lower)  # The chat template shows the model this order.

    def _member(self, name: str, schema: Any) -> str:
        key = name if re.fullmatch(r"\w+", name, re.ASCII) else quoted(name)
        return f"{quoted(key + ':')} {self._any_of(schema)}"

    def _any_of(self, schema: Any) -> str:
        return either(map(self._value, branches(schema, self._root)))

    def _value(self, schema: Json) -> str:
        if id(schema) not in self._values:
            self._values[id(schema)] = schema, ""
            self._values[id(schema)] = schema, self._lark.rule(self._own_form(schema))
        return self._values[id(schema)][1] or self._json(schema)  # A schema within itself is left to JSON.

    def _own_form(self, schema: Json) -> str:
        kind, keywords, lark = schema.get("type"), _keywords(schema), self._lark
        if kind == "string" or not keywords:
            text, quote = self._raw_string(schema, self.QUOTE), lark.literal(self.QUOTE)
            if lark.is_marker(self.QUOTE):
                string = f"{quote} {lark.lexeme(text)} {quote}"
            else:
                string = lark.lexeme(f"{quote} ({text}) {quote}")
            return string if keywords else f"{string} | {self._json(schema)}"
        if kind == "array" and keywords == {"type", "items"}:
            item = lark.rule(self._any_of(schema["items"]))
            return f'"[" ({item} ("," {item})*)? "]"'
        if kind == "object" and properties_of(schema) and keywords <= self._OBJECT_KEYWORDS:
            return f'"{{" {self._members(schema)} "}}"'
        return self._json(schema)
