"""A record of what a block drafter gives the sampler, and of what it proposes, inside an engine."""

import attrs
from torch import Tensor

from executor.drafters.block import BlockDrafter
from executor.sampling.rows import Rows
from executor.sampling.sampler import Sampler


@attrs.frozen
class Guess:
    text: tuple[int, ...]  # The committed tokens.
    drafted: tuple[int, ...]  # The path from the root to this node.
    logits: Tensor
    confidence: Tensor | None


@attrs.define
class Record:
    guesses: list[Guess] = attrs.Factory(list)
    proposals: list = attrs.Factory(list)  # Each is an entry, and its nodes' tokens.


def record_blocks(monkeypatch):
    record, frontiers = Record(), []
    children, propose = BlockDrafter._children, BlockDrafter.propose

    def noting_children(self, tokens, states):
        frontiers[:] = [children(self, tokens, states)]
        return frontiers[0]

    def noting_propose(self, plan):
        drafts = propose(self, plan)
        for entry, tokens in zip(plan.entries, drafts.tokens, strict=True):
            record.proposals.append((entry, [int(token) for token in tokens[: entry.rows]]))
        return drafts

    def noting(pick):
        def noting_pick(self, logits, entries, counts, uncommitted, candidates):
            confidence = frontiers[0].confidence
            for row, owner in enumerate(Rows(self.backend, entries, counts).owners.tolist()):
                path = uncommitted.tokens[owner][uncommitted.visible[row]].tolist() if uncommitted else []
                sure = None if confidence is None else confidence[row]
                record.guesses.append(
                    Guess(tuple(entries[owner].tokens), tuple(path), logits[row].clone(), sure)
                )
            return pick(self, logits, entries, counts, uncommitted, candidates)

        return noting_pick

    monkeypatch.setattr(BlockDrafter, "_children", noting_children)
    monkeypatch.setattr(BlockDrafter, "propose", noting_propose)
    monkeypatch.setattr(Sampler, "choose", noting(Sampler.choose))
    monkeypatch.setattr(Sampler, "rank", noting(Sampler.rank))
    return record
