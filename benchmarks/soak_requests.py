"""The soak draws its requests from these cases. Their options mean the same over HTTP and in Python."""

import json
import random
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

import attrs

from benchmarks.tiny_model import END, MISSING, START

TOPICS = ("rain", "bread", "the moon", "a red fox", "chess", "雨 🎉", "7 and 8", f"{END}\n{START}assistant")
BIG_NUMBER = 2**53 + 1  # A float cannot hold it.


class Counter:
    """This processor's output depends on how often it has been called."""

    def __init__(self) -> None:
        self.calls = 0

    def __call__(self, prompt_ids: Sequence[int], output_ids: Sequence[int], logits: Any) -> Any:
        self.calls += 1
        return logits.roll(self.calls)


def _raises(prompt_ids: Sequence[int], output_ids: Sequence[int], logits: Any) -> Any:
    if len(output_ids) >= 2:
        raise KeyError("a fault of the caller's own")
    return logits


def _not_a_number(prompt_ids: Sequence[int], output_ids: Sequence[int], logits: Any) -> Any:
    return logits * float("nan")


@attrs.frozen
class Case:
    name: str
    prompt: Any  # It may be chat messages, text or token ids.
    options: dict[str, Any] = attrs.field(factory=dict)
    # With "any", a short refusal or error will do, and so will an answer that `holds`.
    expected: Literal["answer", "refusal", "error", "any"] = "answer"
    holds: Callable[[str], object] = lambda text: True
    # Each request calls this for processors of its own. HTTP cannot carry them.
    processors: Callable[[], list[Any]] = list


def _chat(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def good_cases(generator: random.Random) -> list[Case]:
    mixes: dict[str, dict[str, Any]] = {
        "greedy": {"temperature": 0},
        "top_p": {"temperature": 0.8, "top_p": 0.9},
        "penalty": {"temperature": 1.0, "frequency_penalty": 0.5, "stop": ["."]},
        "logprobs": {"temperature": 0, "logprobs": 2},
        "schema": {"temperature": 0.7, "json_schema": {"type": "object"}},
        "prediction": {"temperature": 0, "prediction": "The moon is a natural satellite"},
        "stateful processor": {"temperature": 0},
    }
    return [
        Case(
            name,
            _chat(f"{generator.choice(('Describe', 'Write about'))} {topic}."),
            {"max_tokens": generator.randint(2, 30), "seed": generator.randrange(1000), **mix},
            processors=(lambda: [Counter()]) if name == "stateful processor" else list,
        )
        for topic in TOPICS
        for name, mix in mixes.items()
    ]


def bad_cases() -> list[Case]:
    def case(name: str, expected: Any, prompt: Any = None, **options: Any) -> Case:
        defaults = {"max_tokens": 24, "temperature": 0, "seed": 1}
        return Case(name, _chat("Describe rain.") if prompt is None else prompt, defaults | options, expected)

    many_fields = {"type": "object", "properties": {f"field{n}": {"type": "integer"} for n in range(500)}}
    words = r"(\w+\s?){1,200}"
    return [
        case("negative temperature", "refusal", temperature=-1),
        case("empty stop string", "refusal", stop=[""]),
        case("bias beyond the vocabulary", "refusal", logit_bias={999_999: 1}),
        case("huge seed", "refusal", seed=10**400),
        case("huge penalty", "refusal", repetition_penalty=10**400),
        case("min_tokens over max_tokens", "refusal", min_tokens=10**400),
        case("broken regex", "refusal", regex="(a"),
        case("broken schema", "refusal", json_schema={"type": "colour"}),
        case("empty prompt", "refusal", ""),
        case("overlong prompt", "refusal", "rain " * 20_000),
        case("overlong ids", "refusal", [7] * 50_000),
        case("floats as ids", "refusal", [7.0] * 50_000),
        case("a few floats as ids", "refusal", [7.5, 8.0]),
        case("id beyond the vocabulary", "refusal", [7, 10**30]),
        case("huge min_tokens", "any", min_tokens=10**400, max_tokens=None),
        case("huge min_tokens and max_tokens", "any", min_tokens=10**400, max_tokens=10**401),
        case("huge top_k", "any", temperature=1, top_k=10**400),
        case("tiny top_p", "any", temperature=1, top_p=5e-324),
        case("tiny temperature", "any", temperature=1.1e-5),
        case("special token in a regex", "any", regex=re.escape(END)),
        attrs.evolve(
            case("big number in a schema", "any", json_schema={"enum": [BIG_NUMBER]}),
            holds=lambda text: text.strip() == str(BIG_NUMBER),
        ),
        attrs.evolve(
            case("500 optional fields", "any", json_schema=many_fields),
            holds=lambda text: isinstance(json.loads(text), dict),
        ),
        attrs.evolve(
            case("ambiguous regex", "any", regex=words), holds=lambda text: re.fullmatch(r"[\w\s]+", text)
        ),
        case("regex that fails late", "any", regex=f"[ab]{{100}}{MISSING}", max_tokens=120),
        attrs.evolve(case("raising processor", "error", ignore_eos=True), processors=lambda: [_raises]),
        attrs.evolve(case("NaN from a processor", "error"), processors=lambda: [_not_a_number]),
    ]
