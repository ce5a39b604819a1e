"""The prefix cache stores each page that fills, keeps it until its room is needed, and finds it again.

The model knows a page by the tokens that were computed into it, and never by its hash.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from phases.fuzz.outputs import Expectation
from phases.fuzz.policies.view import View
from phases.fuzz.properties import Breaches, Property

Content = tuple[str | None, tuple[int, ...]]  # It has the salt, and every token that the KV depends on.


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
        self._lookahead = 1 if view.drafter.feature_size else 0
        self._contents: dict[int, Content] = {}  # Each page that filled has its latest content here.
        self._drafted: set[int] = set()  # The drafter has filled these too.
        self._progress: dict[int, tuple[int, int]] = {}  # Each request has filled and drafted so many pages.
        self._idle: dict[int, _Release] = {}
        self._moment = 0
        # These are as the last audit found them.
        self._cached: dict[Content, int] = {}
        self._tables: Mapping[int, tuple[int, ...]] = {}
        self._free: set[int] = set()

    def content(self, request: Expectation, index: int) -> Content | None:
        """The last token is always computed, so a page that holds it cannot be shared."""
        end = (index + 1) * self._size
        if not self._view.config.prefix_cache or end >= request.length:
            return None
        return request.params.cache_salt, (*request.prompt, *request.tokens)[: end + self._lookahead]

    def hits(self, request: Expectation, *, drafted: bool) -> list[int]:
        pages: list[int] = []
        while (content := self.content(request, len(pages))) and (page := self._cached.get(content)):
            if drafted and page not in self._drafted:
                break
            pages.append(page)
        return pages

    def audit_admission(self, request: Expectation) -> Breaches:
        pages = self.hits(request, drafted=self._view.feeds_a_head(request))
        drafted = min(len(pages), len(self.hits(request, drafted=True)))
        self._progress[request.id] = len(pages), drafted
        expected = len(pages) * self._size, drafted and drafted * self._size + self._lookahead
        if (found := (request.computed, request.drafter_len)) != expected:
            detail = f"starts with {found} tokens of target and drafter KV, but the cache has {expected}"
            yield Property.CACHE_REUSE, f"request {request.id} {detail}"

    def audit_stores(self, advanced: Iterable[Expectation], *, caught_up: bool) -> Breaches:
        """The `advanced` requests have had steps committed. `caught_up` says that one was a catch-up."""
        view, cache, due = self._view, self._view.scheduler.ledger.cache, []
        for request in advanced if view.config.prefix_cache else ():
            table, full = self._tables[request.id], request.computed // self._size
            covered = max(0, request.drafter_len - self._lookahead) if view.drafter.state_in_pages else 0
            drafted = min(full, covered // self._size)
            was_full, was_drafted = self._progress[request.id]
            self._progress[request.id] = full, drafted
            for index in range(was_full, full):
                self._contents[table[index]] = self.content(request, index) or (None, ())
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
        for request in view.active if caught_up and not self._lookahead else ():
            index = request.drafter_len // self._size
            if cache.drafted.intersection(view.table(request)[index : index + 1]):
                yield Property.CACHE_REUSE, f"request {request.id} ignores drafter KV in its page {index}"

    def audit_evictions(self, used: Collection[int] = (), *, freed: bool = False) -> Breaches:
        """`used` holds the last plan's pages. With `freed`, pages came back between those that were taken."""
        ledger = self._view.scheduler.ledger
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
        self._moment += 1
        self._idle = {page: self._idle.get(page) or self._release(page) for page in idle}
        self._cached, self._tables, self._free = cached, dict(ledger.held), set(ledger.free)

    def _release(self, page: int) -> _Release:
        holders = frozenset(request for request, table in self._tables.items() if page in table)
        return _Release(self._moment, holders, len(self._contents[page][1]))
