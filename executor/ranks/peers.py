"""One rank's dealings with the others: meeting them, comparing settings, voting and parting."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
import torch.distributed as dist

from executor.ranks.group import Group, describe_loss, open_store
from executor.ranks.place import Place
from phases import Facts, InvalidInputError, Load, Phase, RankError
from phases.contract.lockstep import Terms, Vote

START_UP_FACTOR = 10  # Ranks may take this many timeouts to start, since one may have to download.

_PHASES = tuple(Phase)
_FLAGS = tuple(name for name in attrs.fields_dict(Facts) if name != "extra")
# Gloo ends the process when two ranks' messages differ in size, so every opening message has this one.
_WORDS = 10 + len(_FLAGS)
_VOTE, _SHARE = 0, 1


class Peers:
    def __init__(self, place: Place, timeout: float) -> None:
        """Waits for every rank to get here. They must build their engines in the same order."""
        self.place, self.timeout = place, timeout
        self.is_leaving = False  # This rank has no more requests to come, and stays only for the others.
        self.all_leaving = False  # As of the last vote.
        seconds = START_UP_FACTOR * timeout
        try:
            store = open_store(place, seconds)
            # The launcher's store outlives an engine, and a restart of the ranks too.
            prefix = f"specphase/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
            self.store = dist.PrefixStore(f"{prefix}/{store.add(f'{prefix}/engines/{place.rank}', 1)}", store)
            self.group = Group.gloo(dist.PrefixStore("gloo", self.store), place, seconds)
        except ValueError as error:
            raise InvalidInputError(f"cannot meet the other ranks: {error}") from None
        except RuntimeError as error:
            raise RankError(f"at start-up, {describe_loss(place.rank, seconds, error)}") from None

    def finish_starting(self) -> None:
        self.share(None)
        self.group.seconds = self.timeout

    def share(self, value: Any) -> list[Any]:
        """Every rank's value, by way of JSON."""
        data = bytearray(json.dumps(value).encode())
        sizes = [words[0] for words in self._open(_SHARE, [len(data)])]
        everyone = torch.empty(len(sizes), max(sizes), dtype=torch.uint8)
        self.group.all_gather(everyone, torch.frombuffer(data.ljust(max(sizes)), dtype=torch.uint8)[None])
        return [json.loads(row.numpy().tobytes()) for row in everyone]

    def check_same(self, settings: Mapping[str, object]) -> None:
        """Raises on every rank, if any setting differs."""
        first, *others = self.share({name: str(value) for name, value in settings.items()})
        for rank, other in enumerate(others, 1):
            for name in first | other:
                if first.get(name) != other.get(name):
                    raise InvalidInputError(
                        f"the ranks were started with different settings: {name} is "
                        f"{first.get(name)!s:.200} on rank 0, but {other.get(name)!s:.200} on rank {rank}"
                    )

    def poll(self, vote: Vote) -> list[Vote]:
        """The one all-gather of a step."""
        everyone = self._open(_VOTE, [self.is_leaving, *_encode(vote)])
        self.all_leaving = all(words[0] for words in everyone)
        return [_decode(words[1:]) for words in everyone]

    def _open(self, kind: int, words: Sequence[int]) -> list[list[int]]:
        everyone = torch.empty(self.place.ranks, 1 + _WORDS, dtype=torch.int64, device="cpu")
        self.group.all_gather(
            everyone, torch.tensor([[kind, *words] + [0] * (_WORDS - len(words))], device="cpu")
        )
        if (kinds := everyone[:, 0].tolist()) != [kind] * len(kinds):
            failure = f"rank {kinds.index(_VOTE)} took a step while rank {kinds.index(_SHARE)} shared a value"
            self.group.close(failure)
            raise RankError(failure)
        rest: list[list[int]] = everyone[:, 1:].tolist()
        return rest


def _encode(vote: Vote) -> list[int]:
    terms = vote.terms
    loads = (*attrs.astuple(terms.chunk), *attrs.astuple(terms.round))
    flags = (getattr(terms.facts, name) for name in _FLAGS)
    return [vote.step, _PHASES.index(Phase(vote.phase)), terms.depth, *loads, *flags]


def _decode(words: Sequence[int]) -> Vote:
    step, phase, depth = words[:3]
    flags: dict[str, Any] = {name: bool(word) for name, word in zip(_FLAGS, words[9:], strict=True)}
    return Vote(step, _PHASES[phase], Terms(Facts(**flags), depth, Load(*words[3:6]), Load(*words[6:9])))
