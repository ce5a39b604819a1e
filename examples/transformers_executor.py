"""`phases` alone, driving someone else's kernels: greedy speculation with a transformers model.

Each request has transformers' own cache, so the plans' pages only set how much may run at once.
"""

import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import phases
from phases import Attention, Entry, Forward, Pick, Report


class TransformersExecutor:
    def __init__(self, model: Any) -> None:
        self.model, self.caches = model, dict[int, Any]()
        drafter = phases.DrafterCapabilities()
        self.capabilities = phases.Capabilities(vocab_size=model.config.vocab_size, drafter=drafter)

    def extend(self, plan: phases.ExtendPlan) -> phases.ExtendOutcome:
        logits = {e.request: self._forward(e, list(e.tokens[e.start : e.end]))[-1] for e in plan.entries}
        picks = [Pick((int(logits[entry.request].argmax()),)) for entry in plan.picking]
        return phases.ExtendOutcome(report=_report(plan, len(picks)), wait=lambda: picks)

    def decode(self, plan: phases.DecodePlan) -> phases.DecodeOutcome:
        picks = [self._accept(entry, []) for entry in plan.entries]
        return phases.DecodeOutcome(report=_report(plan, len(picks)), wait=lambda: picks)

    def draft(self, plan: phases.DraftPlan) -> phases.DraftOutcome:
        """Guess what followed the newest token when it first occurred."""
        drafts = {e.request: e.tokens[e.tokens.index(e.tokens[-1]) + 1 :][: e.rows] for e in plan.entries}
        proposal = phases.Proposal({request: len(draft) for request, draft in drafts.items()}, handle=drafts)
        return phases.DraftOutcome(report=Report(plan.buffer_shapes), proposal=proposal)

    def verify(self, plan: phases.VerifyPlan) -> phases.VerifyOutcome:
        drafts: Any = plan.proposal.handle
        picks = [self._accept(entry, drafts.get(entry.request, [])) for entry in plan.entries]
        return phases.VerifyOutcome(report=_report(plan, plan.rows), wait=lambda: picks)

    def draft_extend(self, plan: phases.DraftExtendPlan) -> phases.DraftExtendOutcome:
        return phases.DraftExtendOutcome()  # A drafter with no state is never behind.

    def idle(self, plan: phases.IdlePlan) -> phases.IdleOutcome:
        return phases.IdleOutcome()

    def release(self, request: int) -> None:
        self.caches.pop(request, None)

    def _forward(self, entry: Entry, tokens: list[int]) -> Any:
        cache = self.caches.setdefault(entry.request, DynamicCache())
        if (rejected := cache.get_seq_length() - entry.start) > 0:
            cache.crop(-rejected)
        lacking = entry.tokens[cache.get_seq_length() : entry.start]  # A hit in the prefix cache skips these.
        with torch.no_grad():
            return self.model(torch.tensor([[*lacking, *tokens]]), cache=cache).logits[0, len(lacking) :]

    def _accept(self, entry: Entry, draft: list[int]) -> Pick:
        best = self._forward(entry, [entry.tokens[-1], *draft]).argmax(-1).tolist()
        agreed = next((node for node, token in enumerate(draft) if token != best[node]), len(draft))
        return Pick(tuple(best[: agreed + 1]), path=tuple(range(agreed)))


def _report(plan: phases.ExtendPlan | phases.DecodePlan | phases.VerifyPlan, logit_rows: int) -> Report:
    """An executor with batched tensors would give their real shapes, and have them checked."""
    if not plan.entries:
        return Report()
    attention = Attention(tuple(e.rows for e in plan.entries), tuple(e.end for e in plan.entries), ())
    buffers = {**plan.buffer_shapes, "logits": (logit_rows, plan.vocab_size)}
    return Report(buffers, (Forward("transformers", attention, attention),))


def generate(model: Any, prompts: list[list[int]], max_tokens: int, pages: int = 64) -> list[phases.Result]:
    loop = phases.Loop(
        TransformersExecutor(model), phases.Config(max_context=512, pages=pages, chunk_tokens=16)
    )
    requests = [loop.submit(prompt, phases.SamplingParams(max_tokens=max_tokens)) for prompt in prompts]
    results: dict[int, phases.Result] = {}
    while loop.busy:
        results |= {event.request_id: event.result for event in loop.step() if event.result}
    return [results[request] for request in requests]


if __name__ == "__main__":
    tokenizer: Any = AutoTokenizer.from_pretrained(sys.argv[1])
    loaded = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
    (result,) = generate(loaded, [tokenizer.encode("one two three one two three one")], 16)
    print(tokenizer.decode(result.token_ids), result.stats)
