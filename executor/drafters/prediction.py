"""Drafts can come from `SamplingParams.prediction`, which the caller expects the output to resemble."""

from executor.drafters.base import Drafter, Drafts
from executor.drafters.suffix_search import MAX_MATCH, find_suffix, pack
from phases.plans import DraftPlan, Entry


class PredictionDrafter(Drafter):
    """This drafter follows the prediction from its start, and finds its place again after a departure."""

    name = "prediction"

    def __init__(self) -> None:
        self._packed: dict[int, str] = {}  # The key is the request.

    def propose(self, plan: DraftPlan) -> Drafts:
        return Drafts([self._draft(entry) if entry.params.prediction else [] for entry in plan.entries])

    def release(self, request: int) -> None:
        self._packed.pop(request, None)

    def _draft(self, entry: Entry) -> list[int]:
        prediction, written = entry.params.prediction, len(entry.tokens) - entry.prompt_len
        recent = list(entry.tokens[-min(written, MAX_MATCH) :])
        if list(prediction[written - len(recent) : written]) == recent:
            return list(prediction[written : written + entry.rows])
        if entry.request not in self._packed:
            self._packed[entry.request] = pack(prediction)
        return list(find_suffix(pack(recent), self._packed[entry.request], entry.rows).following)
