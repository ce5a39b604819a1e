"""A reply in JSON copies its context in a form that the prompt lacks, so lookup is given that form."""

import json

from executor.chat.arguments import properties_of
from executor.chat.conversation import Conversation
from executor.chat.markups import CallMarkup
from phases import SamplingParams, ToolCall

MAX_CHARS = 32_768  # Each of the two parts has at most about as much text as lookup's window holds.


def likely_text(conversation: Conversation, params: SamplingParams, calls: CallMarkup | None) -> str:
    """Return an outline of each tool's call, and then the newest messages as a JSON string."""
    tools, outlines = conversation.callable_tools, ""
    if calls and calls.write_arguments:
        blanks = (ToolCall(tool.name, dict.fromkeys(properties_of(tool.parameters), "x")) for tool in tools)
        outlines = "".join(calls.write([blank]) for blank in blanks)[:MAX_CHARS]
    if not (params.json_schema or (calls and tools and calls.syntax.escapes_strings)):
        return ""
    text = "\n".join(message.content[-MAX_CHARS:] for message in conversation.messages)[-MAX_CHARS:]
    # The prompt may have left a message out, so nothing has checked that it is valid Unicode.
    return outlines + json.dumps(text, ensure_ascii=False).encode(errors="replace").decode()
