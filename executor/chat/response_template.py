"""A transformers response template tells its parser where a reply's reasoning, text and calls are."""

import re
from collections.abc import Mapping

from executor.chat.conversation import Json
from executor.chat.markups import CallMarkup, ReasoningMarkup

REASONING, TEXT, CALLS = "reasoning_content", "content", "tool_calls"
_OTHER_NAMES = {"thinking": REASONING, "reasoning": REASONING}


def built_template(calls: CallMarkup | None, reasoning: ReasoningMarkup | None) -> Json:
    """Its anchor passes over all of a prompt but the empty reasoning that it may end with."""
    fields: Json = {TEXT: reasoning.answer_field if reasoning else {}}
    begun = ""
    if reasoning:
        fields[REASONING] = {"open": reasoning.opener, "close": reasoning.closer}
        begun = rf"(?:{re.escape(reasoning.opener)}\s*(?:{re.escape(reasoning.closer)}\s*)?)?"
    if calls:
        fields[CALLS] = calls.field
    return {"start_anchor_pattern": rf"\A.*?(?={begun}\Z)", "fields": fields}


def adopted_template(own: Mapping[str, Json]) -> Json:
    """Return a checkpoint's template with the usual names. No field is required, since a reply may be cut."""
    fields = {
        _OTHER_NAMES.get(name, name): field | {"optional": True} for name, field in own["fields"].items()
    }
    return {**own, "fields": fields}


def without_calls(template: Json) -> Json:
    return template | {"fields": {name: field for name, field in template["fields"].items() if name != CALLS}}
