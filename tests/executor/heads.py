"""A small target and head, and a record of every logit that a head gives inside an engine."""

import attrs
from torch import Tensor

from executor import Checkpoint, Head, SamplingParams
from executor.drafters.head import HeadDrafter
from tests.executor.tiny import CONFIG

TARGET_CONFIG = CONFIG | {"num_hidden_layers": 8}
HEAD_CONFIG = CONFIG | {"num_hidden_layers": 1, "draft_vocab_size": 48}
TARGET = Checkpoint.random(TARGET_CONFIG)
HEAD = Head.random(HEAD_CONFIG, seed=1)
# The head shares the target's noise, so at a high temperature even a random one is often accepted.
HOT = SamplingParams(max_tokens=14, temperature=2.0, seed=3)


@attrs.frozen
class Guess:
    text: list[int]  # The committed tokens.
    drafted: list[int]  # The path from the root to this node.
    logits: Tensor


def record_guesses(monkeypatch):
    """One for each root that is drafted from, and for each node that is expanded."""
    guesses, roots, entries, scratch, latest = [], {}, {}, {}, []
    forward, catch_up, propose = HeadDrafter.forward, HeadDrafter.catch_up, HeadDrafter.propose

    def noting_catch_up(self, plan, backlog):
        forwards = catch_up(self, plan, backlog)
        roots.update(zip((entry.request for entry in plan.entries), latest, strict=True))
        return forwards

    def noting_propose(self, plan):
        for entry in plan.entries:
            entries[entry.pages], scratch[entry.pages] = entry, {}
            guesses.append(Guess(list(entry.tokens), [], roots[entry.request]))
        return propose(self, plan)

    def noting_forward(self, batch, tokens, states, mask, logit_rows):
        frontier, report = forward(self, batch, tokens, states, mask, logit_rows)
        latest[:] = frontier.logits.clone()
        if batch.level:
            requests = zip(batch.pages, batch.rows, batch.kv_lens, strict=True)
            places = [(pages, slot) for pages, rows, end in requests for slot in range(end - rows, end)]
            for row, (pages, slot) in enumerate(places):
                text, held = list(entries[pages].tokens), scratch[pages]
                held[slot - (len(text) - 1)] = int(tokens[row])
                path = [token for column, token in held.items() if mask is None or mask[row, column]]
                guesses.append(Guess(text, path, latest[row]))
        return frontier, report

    monkeypatch.setattr(HeadDrafter, "catch_up", noting_catch_up)
    monkeypatch.setattr(HeadDrafter, "propose", noting_propose)
    monkeypatch.setattr(HeadDrafter, "forward", noting_forward)
    return guesses
