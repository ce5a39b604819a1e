"""A rank meets the others, compares settings with them, agrees on each step, and parts from them."""

import json
import os
import struct
from collections.abc import Mapping
from typing import Any

import attrs
import torch
import torch.distributed as dist

from executor.ranks.group import Group, describe_loss, open_store
from executor.ranks.place import Place
from phases import Facts, InvalidInputError, Load, RankError
from phases.contract.lockstep import SyncInfo

START_UP_FACTOR = 10  # Ranks may take this many timeouts to start, since one may have to download.

# Gloo ends the process when two ranks' messages differ in size, so every exchange opens with this many bytes.
_OPENING_BYTES = 512
_HEADER = struct.Struct("<?Q")  # It says whether the message is a vote, and how long its JSON is.


class Peers:
    def __init__(self, place: Place, timeout: float) -> None:
        """Wait for every rank to get here. They must build their engines in the same order."""
        self.place, self.timeout = place, timeout
        self.is_leaving = False  # This rank has no more requests to come, and stays only for the others.
        self.all_leaving = False  # The last vote decided this.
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
        """Return every rank's value, sent as JSON."""
        return self._exchange(value, is_vote=False)

    def check_same(self, settings: Mapping[str, object]) -> None:
        """Raise on every rank if any setting differs."""
        first, *others = self.share({name: str(value) for name, value in settings.items()})
        for rank, other in enumerate(others, 1):
            for name in first | other:
                if first.get(name) != other.get(name):
                    raise InvalidInputError(
                        f"the ranks were started with different settings: {name} is "
                        f"{first.get(name)!s:.200} on rank 0, but {other.get(name)!s:.200} on rank {rank}"
                    )

    def poll(self, vote: SyncInfo) -> list[SyncInfo]:
        """Return every rank's vote. A step needs only this one all-gather."""
        everyone = self._exchange([self.is_leaving, _encode(vote)], is_vote=True)
        self.all_leaving = all(is_leaving for is_leaving, _ in everyone)
        return [_decode(*encoded) for _, encoded in everyone]

    def _exchange(self, value: Any, *, is_vote: bool) -> list[Any]:
        data = json.dumps(value, separators=(",", ":")).encode()
        message = _HEADER.pack(is_vote, len(data)) + data
        messages = self._gather(message, _OPENING_BYTES)
        voted, sizes = zip(*map(_HEADER.unpack_from, messages), strict=True)
        if len(set(voted)) > 1:
            failure = f"rank {voted.index(True)} took a step while rank {voted.index(False)} shared a value"
            self.group.close(failure)
            raise RankError(failure)
        if (longest := _HEADER.size + max(sizes)) > _OPENING_BYTES:
            messages = self._gather(message, longest)
        return [json.loads(message[_HEADER.size :]) for message in messages]

    def _gather(self, message: bytes, size: int) -> list[bytes]:
        """Each rank's message is cut to `size` bytes, or filled up with spaces, which JSON ignores."""
        everyone = torch.empty(self.place.ranks, size, dtype=torch.uint8, device="cpu")
        own = torch.frombuffer(bytearray(message[:size].ljust(size)), dtype=torch.uint8)
        self.group.all_gather(everyone, own[None])
        return [row.tobytes() for row in everyone.numpy()]


def _encode(vote: SyncInfo) -> list[Any]:
    loads = {phase: attrs.astuple(load) for phase, load in vote.loads.items()}
    return [vote.step, vote.phase, list(vote.facts.holding), vote.max_depth, loads, vote.fingerprint]


def _decode(
    step: int,
    phase: str,
    facts: list[str],
    max_depth: int,
    loads: dict[str, list[int]],
    fingerprint: int | None,
) -> SyncInfo:
    by_phase = {name: Load(*sizes) for name, sizes in loads.items()}
    return SyncInfo(step, phase, Facts.of(frozenset(facts)), max_depth, by_phase, fingerprint)
