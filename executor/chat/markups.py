"""Each way in which models mark tool calls and reasoning is one row here.

A row holds a field of a transformers response template, which parses the markup, and the texts from which
its grammar is built.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import attrs

from executor.chat.arguments import GemmaSyntax, JsonSyntax, PythonSyntax, Syntax, XmlSyntax
from executor.chat.conversation import Json
from phases.host.results import ToolCall


@attrs.frozen(kw_only=True)
class ReasoningMarkup:
    sign: str  # A chat template or a vocabulary that holds this text uses the markup.
    opener: str
    closer: str
    # The answer is a region of its own in some markups. A grammar then puts this between the two.
    before_answer: str = ""
    answer_opener: str = ""
    answer_field: Json = attrs.field(factory=dict)
    efforts: tuple[str, ...] = ()  # The model knows these, though its template may not list them.


@attrs.frozen(kw_only=True)
class CallMarkup:
    """Calls are `opener`, one or more of `head`, arguments and `tail` with `separator` between, `closer`."""

    sign: str  # A chat template or a vocabulary that holds this text uses the markup.
    field: Json
    opener: str
    head: str  # NAME stands for the tool's name.
    syntax: type[Syntax] = JsonSyntax
    tail: str = ""
    separator: str | None = None  # None allows only one call in a turn.
    closer: str = ""
    stops: tuple[str, ...] = ()  # The model writes one of these tokens when it awaits the results.
    # Where text cannot come before a call, a reply that is text matches this lexeme.
    lone_text: str | None = None
    # It writes past arguments for a chat template that leaves calls out.
    write_arguments: Callable[[Json], str] | None = None
    call_id: Callable[[str], str] = str

    def write(self, calls: Sequence[ToolCall]) -> str:
        assert self.write_arguments is not None
        each = (
            self.head.replace("NAME", call.name) + self.write_arguments(call.arguments) + self.tail
            for call in calls
        )
        return self.opener + (self.separator or "").join(each) + self.closer


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _as_keywords(arguments: Json) -> str:
    written = {k: repr(v) if v is None or isinstance(v, bool) else _as_json(v) for k, v in arguments.items()}
    return ", ".join(f"{name}={value}" for name, value in written.items())


def _nine_characters(call_id: str) -> str:
    """Mistral's templates refuse an id of any other length."""
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]


_NAMED_BY_OPENER = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_JSON_HEAD = '{"name": "NAME", "arguments": '

# The first row whose sign is found wins, so a row comes before any whose sign its templates also hold.
CALL_MARKUPS = {
    "qwen-xml": CallMarkup(
        sign="<function=",
        field={
            "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
            "close_pattern": r"</function>\s*</tool_call>",
            "content": "xml-inline",
            # Only one line break at each end is markup, so that an edit keeps its indentation.
            "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
            "transform": _NAMED_BY_OPENER,
        },
        opener="<tool_call>",
        head="\n<function=NAME>\n",
        syntax=XmlSyntax,
        tail="</function>\n",
        separator="</tool_call>\n<tool_call>",
        closer="</tool_call>",
    ),
    "hermes": CallMarkup(
        sign="<tool_call>",
        field={"open": "<tool_call>", "close": "</tool_call>", "content": "json"},
        opener="<tool_call>",
        head="\n" + _JSON_HEAD,
        tail="}\n",
        separator="</tool_call>\n<tool_call>",
        closer="</tool_call>",
        write_arguments=_as_json,
    ),
    "gemma4": CallMarkup(
        sign="<|tool_call>",
        field={
            "open_pattern": r"<\|tool_call>call:(?P<name>[\w.-]+)",
            "close": "<tool_call|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [[GemmaSyntax.QUOTE] * 2]},
            "transform": _NAMED_BY_OPENER,
        },
        opener="<|tool_call>",
        head="call:NAME{",
        syntax=GemmaSyntax,
        tail="}",
        separator="<tool_call|><|tool_call>",
        closer="<tool_call|>",
        stops=("<|tool_response>",),
    ),
    "harmony": CallMarkup(
        sign="<|call|>",
        field={
            # The recipient comes before or after the channel.
            "open_pattern": r"to=functions\.(?P<name>[\w.-]+)[^<]*(?:<\|(?:channel|constrain)\|>[^<]*)*"
            r"<\|message\|>",
            "close": ["<|call|>", "<|end|>", "<|return|>"],
            "content": "json",
            "transform": _NAMED_BY_OPENER,
        },
        opener="<|channel|>commentary to=functions.",
        head="NAME <|constrain|>json<|message|>",
        stops=("<|call|>",),
        lone_text="/(?s:.*)/",
    ),
    "lfm2": CallMarkup(
        sign="<|tool_call_start|>",
        field={"open": "<|tool_call_start|>", "close": "<|tool_call_end|>", "content": "python-call-list"},
        opener="<|tool_call_start|>[",
        head="NAME(",
        syntax=PythonSyntax,
        tail=")",
        separator=", ",
        closer="]<|tool_call_end|>",
        write_arguments=_as_keywords,
    ),
    "granite": CallMarkup(
        sign="<|tool_call|>",
        field={"open": "<|tool_call|>", "content": "json"},
        opener="<|tool_call|>[",
        head=_JSON_HEAD,
        tail="}",
        separator=", ",
        closer="]",
        write_arguments=_as_json,
    ),
    "mistral": CallMarkup(
        sign="[ARGS]",
        field={
            "open_pattern": r"\[TOOL_CALLS\](?P<name>[\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            "content": "json",
            "transform": _NAMED_BY_OPENER,
        },
        opener="[TOOL_CALLS]",
        head="NAME[ARGS]",
        separator="[TOOL_CALLS]",
        call_id=_nine_characters,
    ),
    "mistral-list": CallMarkup(
        sign="[TOOL_CALLS]",
        field={"open": "[TOOL_CALLS]", "content": "json"},
        opener="[TOOL_CALLS] [",
        head=_JSON_HEAD,
        tail="}",
        separator=", ",
        closer="]",
        call_id=_nine_characters,
    ),
    "llama3": CallMarkup(
        sign="<|eom_id|>",
        field={
            "open_pattern": r'\A\s*(?:<\|python_tag\|>)?\{\s*(?:"type":\s*"function",\s*)?'
            r'"name":\s*"(?P<name>[\w.-]+)",\s*"parameters":',
            "close_pattern": r"\}\s*(?:<\|eo[tm]_id\|>|\Z)",
            "content": "json",
            "transform": _NAMED_BY_OPENER,
        },
        opener="",
        head='{"name": "NAME", "parameters": ',
        tail="}",
        stops=("<|eom_id|>", "<|eot_id|>"),
        lone_text=r"/\s*([^\s{](?s:.*))?/",
    ),
}

REASONING_MARKUPS = {
    "harmony": ReasoningMarkup(
        sign="<|channel|>",
        opener="<|channel|>analysis<|message|>",
        closer="<|end|>",
        before_answer="<|start|>assistant",
        answer_opener="<|channel|>final<|message|>",
        answer_field={
            # Commentary without a recipient tells the user what the model is about to do.
            "open_pattern": r"<\|channel\|>(?:final|commentary) ?(?:<\|constrain\|>\w+)?<\|message\|>",
            "close": ["<|end|>", "<|return|>"],
        },
        efforts=("low", "medium", "high"),
    ),
    "gemma4": ReasoningMarkup(sign="<|channel>", opener="<|channel>thought\n", closer="<channel|>"),
    "think": ReasoningMarkup(sign="</think>", opener="<think>", closer="</think>"),
    "mistral": ReasoningMarkup(sign="[/THINK]", opener="[THINK]", closer="[/THINK]"),
}

Markup = TypeVar("Markup", CallMarkup, ReasoningMarkup)


def find_markup(markups: dict[str, Markup], *sources: str) -> Markup | None:
    """A fine-tune keeps its base's vocabulary but may change the markup, so earlier sources win."""
    return next((row for source in sources for row in markups.values() if row.sign in source), None)
