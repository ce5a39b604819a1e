"""A tiny model that says what a test tells it to, with the tokenizer and a chat template of each markup.

A logits processor makes the script's tokens the likeliest, so drafts, constraints and parsing run as usual.
"""

import functools
import json

import attrs
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import TokenizersBackend

from executor import Checkpoint, Engine
from executor.backends.cpu import CpuBackend
from phases import Chain, PureProcessor

CODE = '  if a:\n\tsay("é 🎉 \\n")\n\n'
REASONING, TEXT = "They ask about Paris.\nI know a tool.", "It is 21 °C in Paris."
CALLS = [("get_weather", {"city": "Paris", "days": 2}), ("write_file", {"content": CODE})]
_WEATHER = {"city": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "It does as its name says.",
            "parameters": {"type": "object", "properties": properties, "required": list(properties)},
        },
    }
    for name, properties in (("get_weather", _WEATHER), ("write_file", {"content": {"type": "string"}}))
]
_W, _F = (json.dumps(arguments, ensure_ascii=False) for _, arguments in CALLS)
_LISTED = [f'{{"name": "get_weather", "arguments": {_W}}}', f'{{"name": "write_file", "arguments": {_F}}}']
_THOUGHT = f"<think>\n{REASONING}\n</think>\n\n"
_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")


@attrs.frozen(kw_only=True)
class Sample:
    """A sample is what a model of one markup writes, and what that means."""

    raw_calls: str
    past_call: str = ""  # The template writes this for each `call`. Without it, it leaves calls out.
    advice: str = ""  # The template writes this after the tools.
    special: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    raw_reasoning: str = ""
    begun: str = ""  # The template begins the reply with this.
    answer_opener: str = ""
    calls: list = CALLS
    text: str = TEXT

    @property
    def reasoning(self):
        return REASONING if self.raw_reasoning else ""

    @property
    def calling(self):
        return self.raw_reasoning + self.raw_calls

    @property
    def answering(self):
        return self.raw_reasoning + self.answer_opener + self.text


_HERMES = Sample(
    raw_calls="\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in _LISTED),
    advice="Use <tool_call></tool_call> after <think></think>.",
    added=_TAGS,
    raw_reasoning=_THOUGHT,
)
SAMPLES = {
    "hermes": _HERMES,
    "hermes-as-text": attrs.evolve(_HERMES, added=()),
    "qwen-xml": Sample(
        raw_calls="<tool_call>\n<function=get_weather>\n<parameter=city>\nParis\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>\n"
        f"<tool_call>\n<function=write_file>\n<parameter=content>\n{CODE}\n</parameter>\n</function>\n</tool_call>",
        past_call="</think><tool_call><function={{ call.name }}>{{ call.arguments | tojson }}</tool_call>",
        added=_TAGS,
        raw_reasoning=_THOUGHT.removeprefix("<think>\n"),
        begun="<think>\n",
    ),
    "gemma4": Sample(
        raw_calls='<|tool_call>call:get_weather{city:<|"|>Paris<|"|>,days:2}<tool_call|>'
        f'<|tool_call>call:write_file{{content:<|"|>{CODE}<|"|>}}<tool_call|><|tool_response>',
        past_call="<|tool_call>call:{{ call.name }}{{ call.arguments | tojson }}<tool_call|>",
        special=("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_response>"),
        raw_reasoning=f"<|channel>thought\n{REASONING}\n<channel|>",
    ),
    "harmony": Sample(
        raw_calls=f"<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{_W}<|call|>",
        past_call="to=functions.{{ call.name }}<|message|>{{ call.arguments | tojson }}<|call|>",
        special=tuple(
            f"<|{n}|>" for n in ("start", "end", "channel", "message", "constrain", "call", "return")
        ),
        raw_reasoning=f"<|channel|>analysis<|message|>{REASONING}<|end|><|start|>assistant",
        answer_opener="<|channel|>final<|message|>",
        calls=CALLS[:1],
    ),
    "lfm2": Sample(
        raw_calls="<|tool_call_start|>[get_weather(city='Paris', days=2), "
        f"write_file(content={json.dumps(CODE, ensure_ascii=False)})]<|tool_call_end|>",
        special=("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
    "granite": Sample(raw_calls=f"<|tool_call|>[{', '.join(_LISTED)}]", special=("<|tool_call|>",)),
    "mistral": Sample(
        raw_calls=f"[TOOL_CALLS]get_weather[ARGS]{_W}[TOOL_CALLS]write_file[ARGS]{_F}",
        past_call="[TOOL_CALLS]{{ call.name }}[ARGS]{{ call.arguments | tojson }}",
        special=("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
        raw_reasoning=f"[THINK]{REASONING}[/THINK]",
    ),
    "mistral-list": Sample(
        raw_calls=f"[TOOL_CALLS] [{', '.join(_LISTED)}]",
        past_call="[TOOL_CALLS] [{{ call | tojson }}]",
        special=("[TOOL_CALLS]",),
    ),
    "llama3": Sample(
        raw_calls=f'{{"name": "get_weather", "parameters": {_W}}}<|eot_id|>',
        past_call="{{ call | tojson }}<|eom_id|>",
        special=("<|eom_id|>", "<|eot_id|>", "<|python_tag|>"),
        calls=CALLS[:1],
    ),
}
MARKUPS = tuple(SAMPLES)


def chat_template(sample):
    return (
        "{% if reasoning_effort %}Effort: {{ reasoning_effort }}. {% endif %}{{ motto }}"
        "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}" + sample.advice + "<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for entry in m.tool_calls or [] %}{% set call = entry.function %}"
        + sample.past_call
        + "{% endfor %}"
        "<|im_end|>\n{% endfor %}<|im_start|>assistant\n{{ " + json.dumps(sample.begun) + " }}"
    )


@functools.cache
def _trained():
    """Some tokens span the edge of a delimiter, and some hold part of a character."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=420, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    texts = [TEXT, json.dumps(TOOLS), *(sample.calling.replace("🎉", "") for sample in SAMPLES.values())]
    core.train_from_iterator(texts, trainer)
    return core.to_str()


def markup_tokenizer(markup, **settings):
    sample, core = SAMPLES[markup], Tokenizer.from_str(_trained())
    core.add_special_tokens(["<|im_start|>", "<|im_end|>", *sample.special])
    core.add_tokens([AddedToken(token, normalized=False) for token in sample.added])
    settings = {"eos_token": "<|im_end|>", "chat_template": chat_template(sample)} | settings
    return TokenizersBackend(tokenizer_object=core, **settings)


class ScriptedEngine(Engine):
    def __init__(self, markup, tokenizer=None, max_context=4096, **options):
        self.sample, tokenizer = SAMPLES[markup], tokenizer or markup_tokenizer(markup)
        config = {
            "vocab_size": len(tokenizer), "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1,
            "num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": max_context,
        }  # fmt: skip
        options = {"draft": "lookup", "shape": Chain(5), "max_slowdown": None, "max_batch": 4} | options
        super().__init__(
            Checkpoint.random(config), backend=CpuBackend(threads=1), tokenizer=tokenizer, **options
        )
        self.script, prepare = None, self.intake.prepare
        self.intake.prepare = lambda requests, loop: prepare(
            [(p, self._scripted(o)) for p, o in requests], loop
        )

    def say(self, *pieces):
        """Later requests say these texts and token ids and then end, as far as their constraints allow."""
        encode = functools.partial(self.tokenizer.encode, add_special_tokens=False)
        self.script = [
            token for piece in pieces for token in (encode(piece) if isinstance(piece, str) else piece)
        ]

    def _scripted(self, params):
        if (script := self.script) is None:
            return params
        eos = self.tokenizer.eos_token_id

        def follow(prompt, output, logits):
            logits[eos] += 500
            if len(output) < len(script):
                logits[script[len(output)]] += 1000
            return logits

        # Where a constraint forbids the script, random weights choose, and could ramble up to the limit.
        seed = 0 if params.seed is None else params.seed
        processors = [PureProcessor(follow), *params.logits_processors]
        return attrs.evolve(params, seed=seed, logits_processors=processors)
