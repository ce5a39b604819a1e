"""Drafts from `SamplingParams.prediction`: text that the caller expects the output to resemble."""

from executor.drafters.base import Drafter, Drafts
from executor.drafters.suffix_index import MAX_MATCH, MIN_WINDOW, SuffixIndex
from phases.plans import DraftPlan, Entry


class PredictionDrafter(Drafter):
    """Follows the prediction from its start, and finds its place again where the output departs from it."""

    name = "prediction"

    def __init__(self) -> None:
        self._indexes: dict[int, SuffixIndex] = {}

    def propose(self, plan: DraftPlan) -> Drafts:
        return Drafts([self._draft(entry) if entry.params.prediction else [] for entry in plan.entries])

    def release(self, request: int) -> None:
        self._indexes.pop(request, None)

    def _draft(self, entry: Entry) -> list[int]:
        prediction, written = entry.params.prediction, len(entry.tokens) - entry.prompt_len
        recent = list(entry.tokens[-min(written, MAX_MATCH) :])
        if list(prediction[written - len(recent) : written]) == recent:
            return list(prediction[written : written + entry.rows])
        if (index := self._indexes.get(entry.request)) is None:
            index = self._indexes[entry.request] = SuffixIndex(max(len(prediction), MIN_WINDOW))
            index.extend(prediction)
        return list(index.match(recent, entry.rows).following)
