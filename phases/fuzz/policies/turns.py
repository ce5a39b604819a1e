"""Requests are served in order, and a running one is in every round and waits for one chunk at most."""

from collections import Counter
from collections.abc import Sequence

from phases.fuzz.properties import Breaches, Property
from phases.plans import DecodePlan, ExtendPlan, Plan, VerifyPlan


class Turns:
    def __init__(self, chunk_tokens: int) -> None:
        self._chunk_tokens = chunk_tokens
        self._chunks_waited: Counter[int] = Counter()  # It counts from each running request's last round.

    def audit(self, plan: Plan, running: Sequence[int]) -> Breaches:
        first, last = plan.parts[0], plan.parts[-1]
        if isinstance(last, ExtendPlan) and last.rows > self._chunk_tokens:
            yield Property.NO_STALL, f"a chunk has {last.rows} rows, not {self._chunk_tokens}"
        if isinstance(first, DecodePlan | VerifyPlan):
            self._chunks_waited.clear()
            if left_out := set(running) - {entry.request for entry in first.entries}:
                yield Property.NO_STARVATION, f"{first.phase} leaves out requests {sorted(left_out)}"
        elif isinstance(first, ExtendPlan):
            self._chunks_waited = Counter({request: self._chunks_waited[request] + 1 for request in running})
            if stalled := [request for request, chunks in self._chunks_waited.items() if chunks > 1]:
                yield Property.NO_STALL, f"running requests {stalled} wait for a second chunk"
