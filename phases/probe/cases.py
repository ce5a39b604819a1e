"""A case is the raw material of one check. Hypothesis draws it, and a few plain steps shrink it."""

import functools
import itertools
from collections.abc import Callable, Iterator

import attrs
import hypothesis
from hypothesis import strategies as st

_BATCH = 40
# Drafters do best on repeats, lists and code, so these get long accepted runs. Some replies end early.
_OPENINGS = (
    "1, 2, 3, 4, 5, 6, 7,",
    "Repeat this twice: the quick brown fox jumps over the lazy dog",
    "Monday, Tuesday, Wednesday,",
    "def add(a, b):\n    return a + b\n\ndef subtract(a, b):\n",
    "What is 2 + 2? Answer in one word.",
    "Once upon a time",
    "Say hello.",
    "Write a short poem about the sea.",
    '{"name": "Ada", "age": 36}\n{"name": "Bob",',
    "Copy this: café, naïve, 東京, 🙂, café, naïve, 東京, 🙂, café,",
)
_WORDS = ("red", "green", "cat", "dog", "one", "two", "and", "the", "42", "it's", "né", "猫", "🙂")


@attrs.frozen(kw_only=True)
class Case:
    prompt: str
    chat: bool = False
    stream: bool = False
    logprobs: bool = False  # Some engines stop speculating when asked for these, so not every request asks.
    max_tokens: int = 16
    offset: int = 0  # This many tokens come before the first ending that is tried.
    width: int = 1  # A stop string has this many characters.
    seed: int = 0
    mates: tuple[str, ...] = ()


def _repeated(words: list[str], times: int) -> str:
    return " ".join(words * times)


_PROMPTS = st.sampled_from(_OPENINGS) | st.builds(
    _repeated, st.lists(st.sampled_from(_WORDS), min_size=2, max_size=5), st.integers(2, 4)
)
CASES = st.builds(
    Case,
    prompt=_PROMPTS,
    chat=st.booleans(),
    stream=st.booleans(),
    logprobs=st.booleans(),
    max_tokens=st.sampled_from((24, 16, 32)),
    offset=st.integers(0, 23),
    width=st.integers(1, 9),
    seed=st.integers(0, 9999),
    mates=st.lists(_PROMPTS, min_size=1, max_size=7).map(tuple),
)


def draw_cases(seed: int) -> Iterator[Case]:
    """Hypothesis only draws. Its own shrinker would spend hundreds of requests, and needs a steady server."""
    for batch in itertools.count():
        # Hypothesis follows an example with close variations, and a stride keeps those from one check.
        yield from _draw_batch(f"{seed} {batch}")[::-3]


@functools.lru_cache(32)  # A test suite probes many times with one seed.
def _draw_batch(seed: str) -> list[Case]:
    drawn: list[Case] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=_BATCH,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        verbosity=hypothesis.Verbosity.quiet,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(CASES)
    def collect(case: Case) -> None:
        drawn.append(case)

    collect()
    return drawn


def _half(prompt: str, which: int) -> str:
    words = prompt.split(" ")
    middle = len(words) // 2
    half = " ".join((words[:middle], words[middle:])[which])
    return half if half.strip() else prompt


# Each step makes a case simpler, and is repeated while the case still fails. The most helpful come first.
STEPS: tuple[Callable[[Case], Case], ...] = (
    lambda case: attrs.evolve(case, stream=False, logprobs=False, mates=case.mates[:1]),
    lambda case: attrs.evolve(case, max_tokens=max(2, case.max_tokens // 2)),
    lambda case: attrs.evolve(case, chat=False),
    lambda case: attrs.evolve(case, prompt=_half(case.prompt, 0)),
    lambda case: attrs.evolve(case, prompt=_half(case.prompt, 1)),
    lambda case: attrs.evolve(case, logprobs=False),
    lambda case: attrs.evolve(case, stream=False),
    lambda case: attrs.evolve(case, mates=case.mates[:1]),
    lambda case: attrs.evolve(case, offset=case.offset // 2),
    lambda case: attrs.evolve(case, max_tokens=max(2, case.max_tokens - 1)),
    lambda case: attrs.evolve(case, width=(case.width + 1) // 2),
)
