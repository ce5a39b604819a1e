"""The grammar of a reply leaves its reasoning free, and constrains the calls or the answer after it."""

import json
from enum import Enum

from executor.chat.conversation import Conversation, Tool
from executor.chat.lark import Lark, either
from executor.chat.markups import CallMarkup, ReasoningMarkup
from executor.sampling.grammars import constraint_expression
from phases import InvalidInputError, SamplingParams
from phases.host.params import MAX_CONSTRAINT_CHARS

MAX_GRAMMAR_CHARS = 1 << 20


class Reasoning(Enum):
    """This is where the prompt leaves the reasoning."""

    NOT_BEGUN, OPEN, CLOSED = range(3)


def constrains_calls(conversation: Conversation) -> bool:
    """Say whether the model cannot be left to call as it likes."""
    is_free = conversation.tool_choice == "auto" and conversation.parallel_tool_calls
    return any(tool.strict or not is_free for tool in conversation.tools)


def reply_grammar(
    lark: Lark,
    conversation: Conversation,
    params: SamplingParams,
    calls: CallMarkup | None,
    reasoning: ReasoningMarkup | None,
    state: Reasoning,
) -> str:
    answer = lark.literal(reasoning.answer_opener) if reasoning else ""
    replies = []
    if params.is_constrained and not conversation.must_call:
        replies.append(f"{answer} {lark.rule(constraint_expression(params.json_schema, params.regex))}")
    if calls is not None:
        may_talk = not (params.is_constrained or conversation.must_call)
        if may_talk:
            text = f"{lark.lexeme(calls.lone_text)}?" if calls.lone_text else lark.text_without(calls.opener)
            replies.append(f"{answer} {text}")
        if conversation.callable_tools:
            opener = lark.text_before if may_talk and not calls.lone_text else lark.literal
            replies.append(f"{opener(calls.opener)} {_calls(lark, conversation, calls)}")
    grammar = lark.text(f"{_reasoning(lark, reasoning, state)} {either(replies)}")
    if len(grammar) > MAX_GRAMMAR_CHARS:
        raise InvalidInputError(f"the tools' schemas make a grammar of over {MAX_GRAMMAR_CHARS} characters")
    return grammar


def _reasoning(lark: Lark, markup: ReasoningMarkup | None, state: Reasoning) -> str:
    if markup is None or state is Reasoning.CLOSED:
        return ""
    # Models put line breaks after their reasoning, which are not part of the answer.
    gap = lark.literal(markup.before_answer) or lark.lexeme(r"/\n{1,2}/") + "?"
    rest = f"{lark.text_before(markup.closer)} {gap}"
    return rest if state is Reasoning.OPEN else f"({lark.literal(markup.opener)} {rest})?"


def _calls(lark: Lark, conversation: Conversation, markup: CallMarkup) -> str:
    """Return the grammar of what follows the opener."""
    tools, forced = conversation.callable_tools, conversation.must_call
    call = lark.rule(either(_call(lark, tool, markup, exact=tool.strict or forced) for tool in tools))
    if markup.separator is not None and conversation.may_call_several:
        call = f"{call} ({lark.literal(markup.separator)} {call})*"
    return f"{call} {lark.literal(markup.closer)}"


def _call(lark: Lark, tool: Tool, markup: CallMarkup, *, exact: bool) -> str:
    schema = tool.parameters if exact else markup.syntax.loosened(tool.parameters)
    try:
        if len(json.dumps(schema)) > MAX_CONSTRAINT_CHARS:
            raise ValueError(f"it has more than {MAX_CONSTRAINT_CHARS} characters")
        arguments = markup.syntax(lark, schema).arguments()
    except (ValueError, OverflowError, RecursionError) as error:
        raise InvalidInputError(
            f"the schema of the tool {tool.name} cannot be used: {error!s:.200}"
        ) from None
    return f"{lark.literal(markup.head.replace('NAME', tool.name))} {arguments} {lark.literal(markup.tail)}"
