"""A drafter of your own that reads the target's hidden states, and needs no training.

Where the newest token has occurred several times, it copies from the place whose state was most like the
present one.

python examples/feature_drafter.py
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from executor import Backlog, Drafter, Drafts, Engine, SamplingParams
from phases import Chain, DrafterCapabilities, DraftExtendPlan, DraftPlan, Entry, Forward


class NearestState(Drafter):
    name = "nearest"

    def __init__(self, layer: int, hidden_size: int) -> None:
        self.capabilities = DrafterCapabilities(feature_layers=(layer,), feature_size=hidden_size)
        self.states: dict[int, Tensor] = {}  # For each request, row p is the state that led to token p + 1.

    def catch_up(self, plan: DraftExtendPlan, backlog: Backlog) -> Sequence[Forward]:
        assert backlog.features is not None
        features = backlog.features.split([entry.rows for entry in plan.entries])
        for entry, new in zip(plan.entries, features, strict=True):
            known = self.states.get(entry.request, new)[: entry.start - 1]
            self.states[entry.request] = torch.cat([known, new])
        return ()

    def propose(self, plan: DraftPlan) -> Drafts:
        return Drafts([self._draft(entry) for entry in plan.entries])

    def release(self, request: int) -> None:
        self.states.pop(request, None)

    def _draft(self, entry: Entry) -> Sequence[int]:
        tokens, states = entry.tokens[:], self.states[entry.request]
        places = [place for place in range(len(tokens) - 2) if tokens[place + 1] == tokens[-1]]
        if not places:
            return []
        nearest = places[int(torch.cosine_similarity(states[places], states[-1:]).argmax())]
        return tokens[nearest + 2 : nearest + 2 + entry.rows]


if __name__ == "__main__":
    model, drafter = "HuggingFaceTB/SmolLM2-135M-Instruct", NearestState(layer=10, hidden_size=576)
    prompt = "the cat sat on the mat, the dog lay by the door. the cat sat on the mat, the dog"
    with Engine.from_pretrained(model, draft=drafter, shape=Chain(4)) as engine:
        (result,) = engine.generate([prompt], SamplingParams(max_tokens=12))
    print(f"{result.text!r}: {result.stats.accepted} of {len(result.token_ids)} tokens came from drafts")
