"""`torchrun` tells each process its place through the environment."""

import logging
import os

import attrs

from phases.errors import InvalidInputError
from phases.host.validation import whole_number

MAX_RANKS = 4096
DEFAULT_TIMEOUT = 60.0  # A rank waits this many seconds for another.


@attrs.frozen
class Place:
    """The defaults are those of a process on its own."""

    rank: int = 0
    ranks: int = 1
    local_rank: int = 0  # This counts only the ranks on this machine.
    local_ranks: int = 1

    @classmethod
    def for_engine(cls, distributed: object, *, has_experts: bool) -> "Place":
        """Unless told, an engine joins only to divide its experts, since the job may be the user's own."""
        if not isinstance(distributed, bool | None):
            raise InvalidInputError(f"distributed must be True, False or None, not {distributed!r:.40}")
        place = cls.from_environment() if (has_experts if distributed is None else distributed) else cls()
        if place.ranks > 1:
            # As a warning, it shows even in a program that has not set up logging.
            logging.getLogger("specphase").warning(
                "rank %d waits for all %d ranks to build this engine%s",
                place.rank,
                place.ranks,
                "" if distributed else ", to divide its experts; distributed=False builds it here alone",
            )
        return place

    @classmethod
    def for_tensor_parallel(cls, ranks: int, distributed: object) -> "Place":
        if distributed is False:
            raise InvalidInputError(
                f"tensor_parallel is {ranks}, which needs the other ranks: drop distributed"
            )
        if (started := cls.from_environment().ranks) != ranks:
            raise InvalidInputError(
                f"tensor_parallel is {ranks}, but this job has {started} rank(s): "
                f"start it with torchrun --nproc-per-node {ranks}"
            )
        return cls.for_engine(True if distributed is None else distributed, has_experts=False)

    @classmethod
    def from_environment(cls) -> "Place":
        if (ranks := _variable("WORLD_SIZE", 1, 1, MAX_RANKS)) == 1:
            return cls()
        if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
            raise InvalidInputError(
                f"WORLD_SIZE is {ranks}, but {missing[0]} is not set: start with torchrun, or unset it"
            )
        return cls(
            rank=_variable("RANK", 0, 0, ranks - 1),
            ranks=ranks,
            local_rank=_variable("LOCAL_RANK", 0, 0, ranks - 1),
            local_ranks=_variable("LOCAL_WORLD_SIZE", 1, 1, ranks),
        )


def _variable(name: str, default: int, low: int, high: int) -> int:
    text = os.environ.get(name) or str(default)
    return whole_number(name, int(text) if text.isdecimal() else text, low, high)
