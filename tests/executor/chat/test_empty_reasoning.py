"""A reply whose reasoning was empty comes back with none, and must still be the tokens that were cached."""

import pytest

from executor import Conversation, SamplingParams
from tests.executor.chat.scripted import TOOLS, ScriptedEngine, markup_tokenizer

EMPTY = "<think>\n\n</think>\n"
# As in SmolLM3's template, a system message turns reasoning off, and the template then writes the block.
TEMPLATE = (
    "{% set begun = '" + EMPTY + "' if messages[0].content == 'off' else '' %}Use <tool_call>: {{ tools }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ begun if m.role == 'assistant' }}{{ m.content }}"
    "<|im_end|>{% endfor %}<|im_start|>assistant\n{{ begun }}"
)


@pytest.mark.parametrize(("system", "written"), [("on", EMPTY), ("off", "")])
def test_a_past_call_has_one_empty_block(system, written):
    tokenizer = markup_tokenizer("hermes", chat_template=TEMPLATE)
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "Hi"}]
    with ScriptedEngine("hermes", tokenizer, draft=None) as engine:
        engine.say(written + engine.sample.raw_calls)
        first = Conversation(messages, tools=TOOLS)
        (reply,) = engine.generate([first], SamplingParams())
        results = [{"role": "tool", "content": "Done.", "tool_call_id": call.id} for call in reply.tool_calls]
        second = engine.encode(Conversation([*messages, reply.message, *results], tools=TOOLS))
        cached = engine.encode(first) + reply.token_ids
    assert (reply.reasoning, len(results), second[: len(cached)]) == ("", 2, cached)
