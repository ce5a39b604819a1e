"""A drafter of your own: it guesses that the answer is a text that you already have.

python examples/custom_drafter.py
"""

from collections.abc import Sequence

from executor import Drafter, Drafts, Engine, SamplingParams
from phases import Chain, DraftPlan


class ExpectedText(Drafter):
    """Proposes whatever follows the newest two tokens in `expected`. A wrong guess costs only time."""

    name = "expected"

    def __init__(self, expected: Sequence[int]) -> None:
        self._expected = expected
        self._ends = {tuple(expected[end - 2 : end]): end for end in range(2, len(expected))}

    def propose(self, plan: DraftPlan) -> Drafts:
        drafts = []
        for entry in plan.entries:  # One for each request; `rows` is the most tokens that it may be given.
            start = self._ends.get(tuple(entry.tokens[-2:]), len(self._expected))
            drafts.append(self._expected[start : start + entry.rows])
        return Drafts(drafts)


if __name__ == "__main__":
    from transformers import AutoTokenizer

    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    drafter = ExpectedText(
        AutoTokenizer.from_pretrained(model).encode("Monday, Tuesday, Wednesday, Thursday, Friday, Saturday")
    )
    with Engine.from_pretrained(model, draft=drafter, shape=Chain(4)) as engine:
        (result,) = engine.generate(["Monday, Tuesday, Wednesday,"], SamplingParams(max_tokens=5))
    print(f"{result.text!r}: {result.stats.accepted} of {len(result.token_ids)} tokens came from drafts")
