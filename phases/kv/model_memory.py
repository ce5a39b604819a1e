"""Beside the main pages, a model may have page groups for its windows, and state slots.

Target and drafter each have their own, since a drafter may lag far behind the target.
"""

from collections.abc import Sequence

import attrs

from phases.host.config import Config
from phases.kv.states import StateSlots
from phases.kv.windows import WindowGroup


@attrs.define
class ModelMemory:
    windows: dict[int, WindowGroup] = attrs.field(factory=dict)
    states: StateSlots | None = None

    @classmethod
    def of(cls, config: Config, windows: Sequence[int], *, recurrent: bool) -> "ModelMemory":
        groups = {
            window: WindowGroup(
                config.window_pool_pages(window),
                config.window_reach(window),
                config.window_pages_held(window),
            )
            for window in windows
        }
        saved = config.state_slots - config.max_batch
        return cls(groups, StateSlots(saved, config.max_batch) if recurrent else None)

    @property
    def pools(self) -> list[WindowGroup | StateSlots]:
        return [*self.windows.values(), *([self.states] if self.states else [])]

    @property
    def has_free_slot(self) -> bool:
        return self.states is None or bool(self.states.unowned)

    def resumable(self, keys: Sequence[bytes]) -> set[int]:
        """Return each number of the leading pages after which the model can resume."""
        return set(range(1, len(keys) + 1)).intersection(*(pool.resumable(keys) for pool in self.pools))

    def start(self, request: int, keys: Sequence[bytes]) -> None:
        for pool in self.pools:
            pool.start(request, keys)

    def cover(self, request: int, pages: int) -> dict[int, tuple[int, ...]]:
        return {window: group.cover(request, pages) for window, group in self.windows.items()}

    def truncate(self, request: int, pages: int) -> None:
        """Follow the request's main table, which has shrunk. With no pages, it holds nothing."""
        for group in self.windows.values():
            group.truncate(request, pages)
        if self.states and not pages:
            self.states.release(request)

    def emptied(self) -> "ModelMemory":
        groups = {window: WindowGroup(g.total, g.reach, g.most_held) for window, g in self.windows.items()}
        return ModelMemory(groups, self.states and StateSlots(self.states.total, self.states.owners))
