"""Chat templates differ in what they show. This module finds that out, and gives each what it can take."""

import functools
import inspect
import re
from collections.abc import Sequence

import attrs

from executor.chat.conversation import EFFORTS, Conversation, Json, Message
from executor.chat.markups import CALL_MARKUPS, REASONING_MARKUPS, find_markup
from executor.models.chat import Chat, Mask, render
from executor.models.tokenization import Tokenizer, encode_chat
from phases.errors import InvalidInputError
from phases.host.results import ToolCall

_PROBE = "specphase_probe"
_QUESTION = Message("user", "Why?")
_CALL = Message("assistant", "", tool_calls=(ToolCall("tool", {"key": "value"}, "call"),))
_RESULT = Message("tool", "Because.", tool_call_id="call")


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, templates = tokenizer, tokenizer.chat_template or ""
        self._source = "\n".join(templates.values()) if isinstance(templates, dict) else str(templates)
        added = "\n".join(token.content for token in tokenizer.added_tokens_decoder.values())
        self.calls = find_markup(CALL_MARKUPS, self._source, added)
        self.reasoning = find_markup(REASONING_MARKUPS, self._source, added)

    def encode(self, conversation: Conversation, max_context: int) -> list[int]:
        self._check_tools(conversation)
        write = functools.partial(self._write, conversation, self._arguments(conversation))
        return encode_chat(write, self._tokenizer, max_context)

    def _check_tools(self, conversation: Conversation) -> None:
        """A template leaves out what it does not know, and the model would then answer without it."""
        most_calls = max(len(message.tool_calls) for message in conversation.messages)
        if not (conversation.tools or most_calls or any(m.role == "tool" for m in conversation.messages)):
            return
        if not self._shows_tools:
            raise InvalidInputError("this model cannot use tools: its chat template has no place for them")
        if most_calls and not self._shows_calls and not (self.calls and self.calls.write_arguments):
            raise InvalidInputError("this model cannot use tools: its chat template leaves past calls out")
        if most_calls > 1 and self.calls and self.calls.separator is None:
            raise InvalidInputError(
                f"this model makes one tool call in a turn, but a message has {most_calls}"
            )

    def _arguments(self, conversation: Conversation) -> Json:
        # Transformers would take these for itself, and run a `chat_template` that a client has sent.
        reserved = {*inspect.signature(self._tokenizer.apply_chat_template).parameters, "messages"}
        if taken := (reserved - {"documents"}).intersection(conversation.chat_template_kwargs):
            raise InvalidInputError(f"chat_template_kwargs cannot set {min(taken)}")
        arguments: Json = {}
        if effort := conversation.reasoning_effort:
            arguments = {"enable_thinking": effort != "none", "reasoning_effort": self._nearest(effort)}
        if conversation.tools:
            arguments["tools"] = [tool.declaration for tool in conversation.tools]
        return arguments | conversation.chat_template_kwargs

    def _nearest(self, effort: str) -> str:
        """Return the template's own level that is nearest to `effort`, or the higher of two."""
        named = [own for own in EFFORTS if re.search(f"[\"']{own}[\"']", self._source)]
        levels = (self.reasoning and self.reasoning.efforts) or (named if len(named) > 1 else EFFORTS)
        wanted = EFFORTS.index(effort)
        fitting = [level for level in reversed(levels) if level != "none" or effort == "none"]
        return min(fitting, key=lambda level: abs(EFFORTS.index(level) - wanted))

    def _write(self, conversation: Conversation, arguments: Json, mask: Mask) -> Chat:
        messages: Sequence[Message] = conversation.messages
        if any(message.role == "system" for message in messages[1:]) and not self._shows_late_system:
            messages = _with_one_system_message(messages)
        thinks = any(m.tool_calls for m in messages) and self._model_opens_reasoning(messages[0], arguments)
        return Chat(self._plain([self._folded(m, mask, thinks) for m in messages]), mask(arguments))

    def _model_opens_reasoning(self, first: Message, arguments: Json) -> bool:
        """SmolLM3 then writes the block before each call, even if empty. A system message can turn it off."""
        if not self.reasoning or self._shows_reasoning or self.reasoning.opener not in self._source:
            return False
        start = [first, _QUESTION] if first.role == "system" else [_QUESTION]
        prompt = render(Chat(self._plain(start), arguments), self._tokenizer)
        return not prompt.rstrip().endswith((self.reasoning.opener, self.reasoning.closer))

    def _folded(self, message: Message, mask: Mask, thinks: bool) -> Message:
        """Mask a message, and move what the template would leave out into its content."""
        if message.role != "assistant":
            own = (mask(message.content), "", (), mask(message.tool_call_id))
            return message if message.role == "system" else Message(message.role, *own)
        # Arguments and reasoning often quote what a user or a tool has said.
        calls = tuple(ToolCall(*mask([call.name, call.arguments, call.id])) for call in message.tool_calls)
        content, reasoning = message.content, mask(message.reasoning)
        if calls and self.calls and not self._shows_calls:
            content, calls = "\n".join(filter(None, [content, self.calls.write(calls)])), ()
        if (reasoning or (thinks and message.tool_calls)) and self.reasoning and not self._shows_reasoning:
            gap = "\n\n" if reasoning else "\n"  # SmolLM3 mostly writes these, so its pages stay cached.
            content = f"{self.reasoning.opener}\n{reasoning}\n{self.reasoning.closer}{gap}{content}"
            reasoning = ""
        if calls and content and reasoning and self.reasoning and self.reasoning.answer_opener:
            content, reasoning = "", f"{reasoning}\n\n{content}"  # Harmony's template takes only one of them.
        return Message("assistant", content, reasoning, calls)

    def _plain(self, messages: Sequence[Message]) -> list[Json]:
        """Return messages as templates take them. Many test whether a key is there, so none is empty."""
        call_id = self.calls.call_id if self.calls else str
        names, plain = dict[str, str](), []
        for message in messages:
            own: Json = {"role": message.role, "content": message.content}
            if message.reasoning:
                own |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), message.reasoning)
            for call in message.tool_calls:
                names[call.id], function = call.name, {"name": call.name, "arguments": call.arguments}
                entry = {"id": call_id(call.id), "type": "function", "function": function}
                own.setdefault("tool_calls", []).append(entry)
            if message.role == "tool":
                own["tool_call_id"] = call_id(message.tool_call_id)
                own |= {"name": names[message.tool_call_id]} if message.tool_call_id in names else {}
            plain.append(own)
        return plain

    @functools.cached_property
    def _shows_tools(self) -> bool:
        result = attrs.evolve(_RESULT, content=_PROBE)
        return self._shows(_QUESTION, tool=_PROBE) and self._shows(_QUESTION, _CALL, result)

    @functools.cached_property
    def _shows_calls(self) -> bool:
        call = attrs.evolve(_CALL, tool_calls=(ToolCall("tool", {"key": _PROBE}, "call"),))
        return self._shows(_QUESTION, call, _RESULT)

    @functools.cached_property
    def _shows_reasoning(self) -> bool:
        """A template that shows the reasoning of the current turn also decides when to drop it."""
        return self._shows(_QUESTION, attrs.evolve(_CALL, reasoning=_PROBE), _RESULT)

    @functools.cached_property
    def _shows_late_system(self) -> bool:
        late = [Message("assistant", "So."), Message("system", _PROBE), _QUESTION]
        return self._shows(Message("system", "Help."), _QUESTION, *late)

    def _shows(self, *messages: Message, tool: str = "tool") -> bool:
        parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
        function = {"name": tool, "description": "A tool.", "parameters": parameters}
        arguments = {"tools": [{"type": "function", "function": function}], "enable_thinking": True}
        try:
            return _PROBE in render(Chat(self._plain(messages), arguments), self._tokenizer)
        except InvalidInputError:
            return False


def _with_one_system_message(messages: Sequence[Message]) -> list[Message]:
    """A late one is said by the user. Moved to the front, it would change every page of the cached prompt."""
    merged, follows_system = list[Message](), False
    for message in messages:
        is_system, previous = message.role == "system", merged[-1].role if merged else "system"
        role = "user" if is_system and previous != "system" else message.role
        # Some templates insist that the user and the assistant take turns.
        if merged and role == previous and (is_system or follows_system):
            merged[-1] = Message(role, f"{merged[-1].content}\n\n{message.content}")
        else:
            merged.append(attrs.evolve(message, role=role))
        follows_system = is_system
    return merged
