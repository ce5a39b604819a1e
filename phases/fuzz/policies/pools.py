"""A window's pages and the saved states are cached in pools of their own, which evict only for room."""

from collections.abc import Collection

from phases.fuzz.policies.view import Content
from phases.fuzz.properties import Breaches, Property
from phases.kv.pool import Pool


class PoolModel:
    def __init__(self, pool: Pool, noun: str) -> None:
        self._pool, self._noun = pool, noun
        # These have happened since the last audit.
        self._stored: dict[int, Content] = {}
        self._put_first: dict[Content, bool] = {}
        # These are as the last audit found them.
        self.cached: dict[Content, int] = {}
        self.idle: set[Content] = set()
        self._shared: set[int] = set()
        self._free: set[int] = set()
        self._first: dict[int, bool] = {}  # These pages are first in line for eviction: surely, or maybe.

    def store(self, page: int, content: Content) -> None:
        self._stored[page] = content

    def put_first(self, content: Content, *, surely: bool) -> None:
        """Where another request holds the page too, the order in which the two let go decides."""
        self._put_first[content] = surely

    def is_only_copy(self, content: Content, page: int) -> bool:
        return self.cached.get(content) == page and page not in self._shared

    def audit(self, used: Collection[int], excused: Collection[Content]) -> Breaches:
        """`used` holds the last plan's pages. The `excused` may leave whether or not room is needed."""
        pool, noun = self._pool, self._noun
        contents = {page: content for content, page in self.cached.items()} | self._stored
        if strays := sorted(pool.cache.keys.keys() - contents.keys()):
            yield Property.CACHE_REUSE, f"{noun}s {strays} are cached, but nothing has filled them"
        cached = {contents[page]: page for page in pool.cache.keys if page in contents}
        for page in (page for page, content in self._stored.items() if content not in cached):
            yield Property.CACHE_REUSE, f"{noun} {page} has been filled, but is not cached"

        first = {
            page: sure for page, sure in self._first.items() if page in pool.cache.idle and page not in used
        }
        for content in self.cached.keys() - cached.keys() - set(excused):
            page = self.cached[content]
            if content not in self.idle or self._free.intersection(pool.free).difference(used):
                yield Property.CACHE_REUSE, f"{noun} {page} left the cache, though its room was not needed"
            elif page not in self._first and any(first.values()):
                yield Property.CACHE_REUSE, f"{noun} {page} was evicted before {sorted(first)}"
        for content, surely in self._put_first.items():
            if (page := cached.get(content, 0)) in pool.cache.idle:
                first[page] = surely and page == self.cached.get(content)

        self._stored, self._put_first, self._first, self.cached = {}, {}, first, cached
        self.idle = {content for content, page in cached.items() if page in pool.cache.idle}
        self._shared, self._free = set(pool.sharers), set(pool.free)
