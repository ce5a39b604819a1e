"""The prefix cache stores each page that fills, keeps it until its room is needed, and finds it again.

The model knows a page by the tokens that were computed into it, and never by its hash.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from phases.fuzz.outputs import Expectation
from phases.fuzz.policies.resuming import ResumeModel
from phases.fuzz.policies.view import Content, View
from phases.fuzz.properties import Breaches, Property
from phases.plans import Plan


class _Release(NamedTuple):
    moment: int
    holders: frozenset[int]
    depth: int

    def precedes(self, other: "_Release") -> bool:
        """Requests that let go of several pages at once let go of the deepest first."""
        together = self.moment == other.moment and self.holders <= other.holders
        return self.moment < other.moment or (together and self.depth > other.depth)


class CacheModel:
    def __init__(self, view: View) -> None:
        self._view, self._size = view, view.config.page_size
        self._lookahead = view.lookahead
        self._target, self._drafter = ResumeModel(view, drafts=False), ResumeModel(view, drafts=True)
        self._resumed: dict[int, int] = {}  # Each request last started after this many tokens.
        self._has_lost_any = False
        self._contents: dict[int, Content] = {}  # Each page that filled has its latest content here.
        self._drafted: set[int] = set()  # The drafter has filled these too.
        self._progress: dict[int, tuple[int, int]] = {}  # Each request has filled and drafted so many pages.
        self._idle: dict[int, _Release] = {}
        self._moment = 0
        # These are as the last audit found them.
        self._cached: dict[Content, int] = {}
        self._tables: Mapping[int, tuple[int, ...]] = {}
        self._free: set[int] = set()
        self._cached_before: dict[Content, int] = {}  # The audit before that one found these.

    def matches(self, request: Expectation, cached: Mapping[Content, int] | None = None) -> list[int]:
        """List the cached pages that the request begins with. For a head, they need its KV too."""
        view, cached = self._view, self._cached if cached is None else cached
        pages: list[int] = []
        while (content := view.content(request, len(pages))) and (page := cached.get(content)):
            if view.needs_head_kv(request) and page not in self._drafted:
                break
            pages.append(page)
        return pages

    def hits(self, request: Expectation) -> list[int]:
        """List the matching pages up to the last point at which the request can resume."""
        models = (self._target, self._drafter) if self._view.needs_head_kv(request) else (self._target,)
        pages = self.matches(request)
        while pages and not all(model.can_resume(request, len(pages)) for model in models):
            pages.pop()
        return pages

    def matched_as_before(self, request: Expectation) -> bool:
        """An admission may evict the pages that matched beyond its own hit."""
        has_pools = self._target.has_pools or self._drafter.has_pools
        return not has_pools or self.matches(request) == self.matches(request, self._cached_before)

    def audit_admission(self, request: Expectation) -> Breaches:
        pages = self.hits(request)
        drafted = next((index for index, page in enumerate(pages) if page not in self._drafted), len(pages))
        while drafted and not self._drafter.can_resume(request, drafted):
            drafted -= 1
        self._progress[request.id] = len(pages), drafted
        self._target.admit(request, len(pages))
        self._drafter.admit(request, drafted)
        yield from self._audit_stretch(request)
        self._resumed[request.id] = request.computed
        expected = len(pages) * self._size, drafted and drafted * self._size + self._lookahead
        if (found := (request.computed, request.drafter_len)) != expected:
            detail = f"starts with {found} tokens of target and drafter KV, but the cache has {expected}"
            yield Property.CACHE_REUSE, f"request {request.id} {detail}"
        # A request that computes many cached pages again leaves a point to resume at after them.
        matched = range(len(self.matches(request)), len(self.matches(request, self._cached_before)) + 1)
        far = len(pages) + self._view.config.save_interval // self._size
        if request.junction not in (junctions := {n if n > far else len(pages) for n in matched}):
            detail = f"has its junction after {request.junction} pages, not {junctions}"
            yield Property.CACHE_REUSE, f"request {request.id} {detail}"

    def _audit_stretch(self, request: Expectation) -> Breaches:
        """While nothing is evicted, a later turn repeats only a bounded stretch of an earlier one's work."""
        view, config = self._view, self._view.config
        unsure = self._has_lost_any or self._target.has_lost_any or view.needs_head_kv(request)
        if unsure or not config.prefix_cache or (view.capabilities.recurrent and not view.can_always_save):
            return
        most = view.save_interval + config.resume_margin + self._size
        for number, resumed in self._resumed.items():
            other, (pages, _) = view.requests[number], self._progress[number]
            while pages and view.content(request, pages - 1) != view.content(other, pages - 1):
                pages -= 1
            # The state after the last page is saved by the step that follows.
            shared = pages * self._size - 1
            is_a_later_turn = shared >= max(resumed, len(other.prompt) - config.resume_margin)
            if is_a_later_turn and shared - request.computed > most:
                detail = f"starts at {request.computed}, though request {number} got as far as {shared}"
                yield Property.SHORT_RESUME, f"request {request.id} {detail}"

    def audit_stores(self, plan: Plan, advanced: Iterable[Expectation], *, caught_up: bool) -> Breaches:
        """The `advanced` requests have had steps committed. `caught_up` says that one was a catch-up."""
        view, cache, due = self._view, self._view.scheduler.ledger.cache, []
        for model in (self._target, self._drafter):
            yield from model.audit_plan(plan)
        for request in advanced:
            full = request.computed // self._size
            covered = max(0, request.drafter_len - self._lookahead) if view.drafter.state_in_pages else 0
            drafted = min(full, covered // self._size)
            was_full, was_drafted = self._progress[request.id]
            self._progress[request.id] = full, drafted
            yield from self._target.audit_commit(request, range(was_full, full))
            yield from self._drafter.audit_commit(request, range(was_drafted, drafted))
            if not view.config.prefix_cache:
                continue
            table = self._tables[request.id]
            for index in range(was_full, full):
                self._contents[table[index]] = view.content(request, index) or (None, ())
                self._drafted.discard(table[index])
                due.append((request.id, table[index], False))
            self._drafted.update(table[was_drafted:drafted])
            due += ((request.id, page, True) for page in table[was_drafted:drafted])
        cached = {self._contents.get(page): page for page in cache.keys}
        for number, own, with_drafter in due:
            page = cached.get(self._contents[own])
            if page is None or (with_drafter and page not in self._drafted):
                kind = "drafter" if with_drafter else "target"
                yield Property.CACHE_REUSE, f"request {number} has filled page {own} with {kind} KV, uncached"
        if cache.drafted != (drafted_pages := self._drafted & cache.keys.keys()):
            yield Property.CACHE_REUSE, f"pages {drafted_pages} have drafter KV, not {cache.drafted}"
        for request in view.active if caught_up and not (self._lookahead or self._drafter.has_pools) else ():
            index = request.drafter_len // self._size
            if cache.drafted.intersection(view.table(request)[index : index + 1]):
                yield Property.CACHE_REUSE, f"request {request.id} ignores drafter KV in its page {index}"

    def audit_evictions(self, plan: Plan | None = None, *, freed: bool = False) -> Breaches:
        """`plan` has just been launched. With `freed`, pages came back between those that were taken."""
        ledger = self._view.scheduler.ledger
        used = [page for entry in plan.entries for page in entry.pages] if plan else []
        if not (self._view.config.prefix_cache or ledger.cache.keys):
            return
        if strays := sorted(ledger.cache.keys.keys() - self._contents.keys()):
            yield Property.CACHE_REUSE, f"pages {strays} are cached, but nothing may be taken from them"
        cached = {self._contents[page]: page for page in ledger.cache.keys if page in self._contents}
        held = self._view.held
        idle = set(cached.values()) - held
        for page in (page for content, page in self._cached.items() if content not in cached and not freed):
            if page not in self._idle or self._free.difference(held, used):
                yield Property.CACHE_REUSE, f"page {page} left the cache, though its room was not needed"
            elif older := [p for p in idle & self._idle.keys() if self._idle[p].precedes(self._idle[page])]:
                yield Property.CACHE_REUSE, f"page {page} was evicted before the longer unused {older}"
        moved = {key: cached.get(key) for key, page in self._cached.items() if cached.get(key) != page}
        for model in (self._target, self._drafter):
            yield from model.audit_evictions(plan, moved, freed=freed)
        self._has_lost_any |= None in moved.values()
        self._cached_before = self._cached
        self._moment += 1
        self._idle = {page: self._idle.get(page) or self._release(page) for page in idle}
        self._cached, self._tables, self._free = cached, dict(ledger.held), set(ledger.free)

    def _release(self, page: int) -> _Release:
        holders = frozenset(request for request, table in self._tables.items() if page in table)
        return _Release(self._moment, holders, len(self._contents[page][1]))
