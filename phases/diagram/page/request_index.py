"""The page finds a request through an index, which has one entry for each and none for each step."""

import attrs

from phases.check.trace.schema import Record


@attrs.define
class _Request:
    rank: int
    id: str
    first: int  # This and `last` count steps in the order of the whole trace.
    last: int = 0
    steps: int = 0
    picked: int = 0
    drafted: int = 0
    accepted: int = 0


class RequestIndex:
    """Each rank numbers its own requests, so a request is a rank and an id."""

    def __init__(self) -> None:
        self._requests: dict[tuple[int, str], _Request] = {}

    def add(self, index: int, step: Record) -> None:
        rank = step.get("rank", 0)
        for at, name in enumerate(step.get("requests", ())):
            if (request := self._requests.get((rank, name))) is None:
                request = self._requests[rank, name] = _Request(rank, name, index)
            request.last = index
            request.steps += 1
            request.picked += step["picked"][at] if "picked" in step else 0
            if "accepted" in step and "draft_lens" in step:
                request.drafted += step["draft_lens"][at]
                request.accepted += len(step["accepted"][at])

    def rows(self) -> list[tuple[object, ...]]:
        return [attrs.astuple(request) for request in self._requests.values()]
