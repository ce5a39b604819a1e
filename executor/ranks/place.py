"""Where `torchrun` has put this process."""

import os
from collections.abc import Mapping

import attrs

from phases.errors import InvalidInputError
from phases.host.validation import whole_number

MAX_RANKS = 4096
DEFAULT_TIMEOUT = 60.0  # Seconds that a rank waits for another.


@attrs.frozen
class Place:
    """The defaults are those of a process on its own."""

    rank: int = 0
    ranks: int = 1
    local_rank: int = 0  # Among the ranks on this machine.
    local_ranks: int = 1

    @classmethod
    def from_options(cls, options: Mapping[str, object]) -> "Place":
        """The place of an engine with these options."""
        return cls.from_environment() if options.get("distributed", True) else cls()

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
