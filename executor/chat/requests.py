"""A conversation becomes what the loop runs, and the reader of its reply."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import attrs
from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import ResponseTemplate, load_response_template

from executor.chat.arguments import branches, properties_of
from executor.chat.conversation import Conversation, Json, Tool
from executor.chat.grammar import Reasoning, constrains_calls, reply_grammar
from executor.chat.lark import Lark
from executor.chat.likely_text import likely_text
from executor.chat.reader import ReplyReader, StopGate
from executor.chat.response_template import CALLS, REASONING, adopted_template, built_template, without_calls
from executor.chat.template import ChatTemplate
from executor.models.tokenization import Tokenizer
from phases import InvalidInputError, SamplingParams
from phases.host.params import MAX_PREDICTION_TOKENS, MAX_TOKEN_IDS, WIDE_SCHEMA, Grammar
from phases.host.text import TextStream, Vocabulary

_LAST_TOKENS = 32  # A chat template begins the reply within this many tokens of the prompt's end.


class ChatRequests:
    """Everything here follows from a model's tokenizer, so an engine has one of these."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self.template = ChatTemplate(tokenizer)
        self._own_template = tokenizer.response_template
        self._markers = self._find_markers()

    @property
    def marker_ids(self) -> frozenset[int]:
        return frozenset(self._markers.values())

    def prepare(
        self, conversation: Conversation, prompt: Sequence[int], params: SamplingParams
    ) -> tuple[SamplingParams, ReplyReader | None]:
        """Return the options that enforce the conversation's wishes. A plain reply needs no reader."""
        calls, reasoning = self.template.calls if conversation.tools else None, self.template.reasoning
        template = self._response_templates[bool(conversation.callable_tools)]
        if conversation.tools and calls is None:
            if CALLS not in self._response_templates[True].fields:
                raise InvalidInputError("this model cannot use tools: the markup of its calls is not known")
            if constrains_calls(conversation) or params.is_constrained:
                raise InvalidInputError(
                    "this model's calls can be parsed but not constrained: leave out strict, tool_choice, "
                    "parallel_tool_calls and the reply's schema"
                )
        if params.speculate and not params.lookup_ids and (text := likely_text(conversation, params, calls)):
            ids = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
            params = attrs.evolve(params, lookup_ids=ids[-MAX_PREDICTION_TOKENS:])
        if not (conversation.tools or reasoning or self._own_template):
            return params, None

        reader = self._reader(template, conversation, prompt, params)
        if calls:
            stops = [self._markers[stop] for stop in calls.stops if stop in self._markers]
            params = attrs.evolve(params, stop_token_ids=(*stops, *params.stop_token_ids)[:MAX_TOKEN_IDS])
        if constrains_calls(conversation) or (params.is_constrained and (calls or reasoning)):
            was_begun = Reasoning.CLOSED if REASONING in reader.opened else Reasoning.NOT_BEGUN
            state = Reasoning.OPEN if reader.region == REASONING else was_begun
            text = reply_grammar(Lark(self._markers), conversation, params, calls, reasoning, state)
            subject = "the tools' schemas" if calls else "regex" if params.regex else "json_schema"
            is_wide = any(len(properties_of(t.parameters)) > WIDE_SCHEMA for t in conversation.callable_tools)
            grammar = Grammar(text, self.marker_ids, subject)
            params = attrs.evolve(params, grammar=grammar, speculate=params.speculate and not is_wide)
        return params, reader

    def _reader(
        self,
        template: ResponseTemplate,
        conversation: Conversation,
        prompt: Sequence[int],
        params: SamplingParams,
    ) -> ReplyReader:
        tools: list[Any] = [_with_plain_types(tool) for tool in conversation.callable_tools]
        new_parser = functools.partial(ResponseParser, template, tools=tools, tokenizer=self._tokenizer)
        gate = StopGate(TextStream.after(prompt, self._vocabulary, ())) if params.stop else None
        prefix = list(prompt if self._own_template else prompt[-_LAST_TOKENS:])
        spellings = {token: spelling for spelling, token in self._markers.items()}
        return ReplyReader(template, new_parser, prefix, self._vocabulary, spellings, gate)

    @functools.cached_property
    def _response_templates(self) -> dict[bool, ResponseTemplate]:
        """The key says whether the reply may call tools. A checkpoint's own template wins."""
        try:
            if self._own_template:
                template = adopted_template(self._own_template)
            else:
                template = built_template(self.template.calls, self.template.reasoning)
            return {
                True: load_response_template(template),
                False: load_response_template(without_calls(template)),
            }
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise InvalidInputError(f"the checkpoint's response_template is broken: {error!s:.200}") from None

    def _find_markers(self) -> dict[str, int]:
        """Return the added tokens that the markup is made of, by their spelling."""
        rows = [attrs.astuple(row) for row in (self.template.calls, self.template.reasoning) if row]
        texts = json.dumps([self._own_template, *rows], ensure_ascii=False, default=bool)
        unescaped = texts.replace("\\", "")  # A pattern escapes the brackets and bars of a token.
        # Vocabularies also add whitespace and short words, which are ordinary text.
        return {
            token.content: index
            for index, token in self._tokenizer.added_tokens_decoder.items()
            if token.content in unescaped
            and (token.special or token.content[0] in "<[")
            and token.content[1:]
        }


def _with_plain_types(tool: Tool) -> Json:
    """The parser casts an argument by its schema's `type`, and neither follows references nor reads enums."""
    properties = {
        name: {"type": [branch.get("type") for branch in branches(schema, tool.parameters)]}
        for name, schema in properties_of(tool.parameters).items()
    }
    return {"name": tool.name, "parameters": {"properties": properties}}
