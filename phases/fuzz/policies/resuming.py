"""A model with a state or windows resumes only where the cache has those, so it must keep the right ones."""

from collections.abc import Collection, Mapping, Sequence

import attrs

from phases.fuzz.outputs import Expectation
from phases.fuzz.policies.pools import PoolModel
from phases.fuzz.policies.view import Content, View
from phases.fuzz.properties import Breaches, Property
from phases.kv.pool import RESERVED_PAGE
from phases.plans import DraftExtendPlan, DraftPlan, Entry, Plan


@attrs.define
class _Stay:
    """A stay lasts from a request's admission to its end or its preemption."""

    resumed: int  # It started after this many pages.
    tables: Mapping[int, tuple[int, ...]] = attrs.field(factory=dict)  # Its latest entry had these windows.
    passed: dict[int, int] = attrs.field(factory=dict)  # Each window has left so many pages behind.
    saves: dict[int, int] = attrs.field(factory=dict)  # Each position has a slot that is not yet cached.
    reply_save: Content | None = None


class ResumeModel:
    """It follows the target, or with `drafts` the drafter."""

    def __init__(self, view: View, *, drafts: bool) -> None:
        self._view, self._drafts, self._size = view, drafts, view.config.page_size
        self._memory = view.scheduler.ledger.drafter if drafts else view.scheduler.ledger.target
        self._windows = {w: PoolModel(group, "window page") for w, group in self._memory.windows.items()}
        self._states = PoolModel(self._memory.states, "saved state") if self._memory.states else None
        self._stays: dict[int, _Stay] = {}
        self.has_pools = bool(self._windows or self._states)
        self.has_lost_any = False

    def can_resume(self, request: Expectation, pages: int) -> bool:
        content = self._view.content
        if self._states and content(request, pages - 1) not in self._states.cached:
            return False
        return all(
            content(request, index) in pool.cached
            for window, pool in self._windows.items()
            for index in range(self._first_seen(window, pages), pages)
        )

    def admit(self, request: Expectation, pages: int) -> None:
        self._stays[request.id] = _Stay(pages, passed={w: self._first_seen(w, pages) for w in self._windows})

    def audit_plan(self, plan: Plan) -> Breaches:
        for entry in self._entries(plan):
            request, stay, use = self._view.requests[entry.request], self._stays[entry.request], entry.state
            stay.tables = entry.window_pages
            if use is None:
                continue
            runs = not isinstance(plan, DraftPlan)
            loads = runs and 0 < entry.start == stay.resumed * self._size
            due = runs and not loads and self._view.saves_at(request, entry.start, len(entry.tokens))
            saves = use.save is not None
            if (use.load is not None) != loads or (saves != due and (saves or self._view.can_always_save)):
                detail = f"has {use} at {entry.start}, where a load is {loads} and a save is {due}"
                yield Property.CACHE_REUSE, f"request {request.id} {detail}"
            if use.save is not None:
                stay.saves[entry.start] = use.save

    def audit_commit(self, request: Expectation, filled: range) -> Breaches:
        """A step of the request has been committed, and the model has `filled` these of its pages."""
        view, stay, length = self._view, self._stays[request.id], request.computed
        if self._drafts:
            length = min(length, max(0, request.drafter_len - view.lookahead))
        for window, pool in self._windows.items():
            for index in filled:
                if content := view.content(request, index):
                    pool.store(stay.tables[window][index], content)
            yield from self._audit_window(request, window, length)
        for position in [position for position in stay.saves if position < length]:
            content = view.content(request, position // self._size - 1)
            assert self._states is not None
            assert content is not None
            self._states.store(stay.saves.pop(position), content)
            if position // self._size not in view.kept_points(request):
                if stay.reply_save:  # A reply's newer save puts the one before it first in line.
                    self._states.put_first(stay.reply_save, surely=stay.reply_save in self._states.idle)
                stay.reply_save = content

    def audit_evictions(
        self, plan: Plan | None, moved: Mapping[Content, int | None], *, freed: bool
    ) -> Breaches:
        """`moved` has the contents that have left their main page, with the page that they have now.

        With `freed`, a preemption has let go of pages and states, which may have been evicted at once.
        """
        entries = self._entries(plan) if plan else ()
        for window, pool in self._windows.items():
            used = [page for entry in entries for page in entry.window_pages[window]]
            yield from self._audit_pool(pool, used, pool.cached if freed else ())
        if states := self._states:
            before = states.cached
            saves = [e.state.save for e in entries if e.state and e.state.save]
            yield from self._audit_pool(states, saves, before if freed else moved)
            for content in (content for content, page in moved.items() if page is None):
                if (slot := before.get(content)) and states.cached.get(content) == slot:
                    yield Property.CACHE_REUSE, f"saved state {slot} outlives its page"

    def _audit_pool(self, pool: PoolModel, used: Collection[int], excused: Collection[Content]) -> Breaches:
        before = pool.cached
        yield from pool.audit(used, excused)
        self.has_lost_any |= not before.keys() <= pool.cached.keys()

    def _audit_window(self, request: Expectation, window: int, length: int) -> Breaches:
        """A request keeps what the window sees from a margin before its end, and nothing earlier."""
        view, stay, pool = self._view, self._stays[request.id], self._windows[window]
        was = stay.passed[window]
        now = stay.passed[window] = max(was, self._first_seen(window, view.before_margin(length)))
        kept = [range(self._first_seen(window, point), point) for point in view.kept_points(request)]
        for index in (index for index in range(was, now) if not any(index in pages for pages in kept)):
            if content := view.content(request, index):
                pool.put_first(content, surely=pool.is_only_copy(content, stay.tables[window][index]))
        if request.ended:
            return
        table = self._memory.windows[window].held[request.id]
        held = [index for index, page in enumerate(table) if page != RESERVED_PAGE]
        if held != list(range(now, len(table))):
            detail = f"has {table} at {length} tokens, where a window of {window} has passed {now} pages"
            yield Property.SLIDING_WINDOW, f"request {request.id} {detail}"

    def _entries(self, plan: Plan) -> Sequence[Entry]:
        return plan.entries if isinstance(plan, DraftPlan | DraftExtendPlan) == self._drafts else ()

    def _first_seen(self, window: int, pages: int) -> int:
        """Return the first page that a row sees, if it comes after so many pages."""
        return max(0, pages * self._size - window + 1) // self._size
