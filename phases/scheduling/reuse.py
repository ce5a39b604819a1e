"""A request takes pages from the prefix cache when it is admitted, and offers its own as they fill."""

from collections.abc import Sequence

import attrs

from phases.kv.ledger import Ledger
from phases.kv.prefix_cache import extend_keys
from phases.requests import Request
from phases.scheduling.resume_points import ResumePoints


@attrs.frozen
class Reuse:
    enabled: bool
    drafter_in_pages: bool  # The pages hold the drafter's KV too.
    lookahead: int  # A head pairs each position with the next token, so its KV depends on one token more.
    points: ResumePoints

    def is_being_computed(
        self, ledger: Ledger, request: Request, others: Sequence[Request], *, needs_drafter_kv: bool
    ) -> bool:
        """Say whether one of the others is about to give the cache what a waiting request lacks next."""
        if not others:
            return False
        keys, matched = request.page_keys, len(self._cached_pages(ledger, request, needs_drafter_kv))
        resumed = self._resumable_pages(ledger, keys[:matched], needs_drafter_kv)
        for other in others:
            # Beside the next page, that may be a resume point among the pages that are cached.
            lacking = range(max(resumed + 1, ledger.pages_for(other.prefilled)), matched + 1)
            for end in (matched + 1, *(point for point in self.points.kept(other) if point in lacking)):
                if end <= len(keys) and other.page_keys[end - 1 : end] == keys[end - 1 : end]:
                    return True
        return False

    def take_pages(self, ledger: Ledger, request: Request, *, needs_drafter_kv: bool) -> bool:
        """Give a waiting request pages for all its tokens, with as many as possible already filled."""
        keys, matched = request.page_keys, self._cached_pages(ledger, request, needs_drafter_kv)
        known = matched[: self._resumable_pages(ledger, keys[: len(matched)], needs_drafter_kv)]
        if not ledger.start(request.id, known, len(request.tokens)):
            return False
        with_drafter_kv = len(ledger.cache.match(keys[: len(known)], drafted=True))
        drafted = max(ledger.drafter.resumable(keys[:with_drafter_kv]), default=0)
        ledger.target.start(request.id, keys[: len(known)])
        ledger.drafter.start(request.id, keys[:drafted])
        request.junction = self.points.junction(len(known), len(matched))
        request.offered, request.offered_drafts = len(known), drafted
        request.prefilled = len(known) * ledger.page_size
        request.drafter_len = drafted * ledger.page_size + self.lookahead if drafted else 0
        if request.admitted_at is None:
            request.cached_tokens = request.prefilled
        return True

    def offer_pages(self, ledger: Ledger, request: Request, kv_len: int) -> None:
        """Publish the pages that have filled, or have gained their drafter KV, since the last time."""
        if not self.enabled:
            return
        full = kv_len // ledger.page_size
        covered = max(0, request.drafter_len - self.lookahead) if self.drafter_in_pages else 0
        drafted = min(full, covered // ledger.page_size)
        self._hash_pages(request, full, ledger.page_size)
        pages = ledger.pages(request.id)
        for index in (*range(request.offered_drafts, drafted), *range(request.offered, full)):
            ledger.publish(request.page_keys[index], pages[index], drafted=index < drafted)
        for group in ledger.target.windows.values():
            group.offer(request.id, request.page_keys, range(request.offered, full))
        for group in ledger.drafter.windows.values():
            group.offer(request.id, request.page_keys, range(request.offered_drafts, drafted))
        request.offered, request.offered_drafts = full, drafted

    def move_on(self, ledger: Ledger, request: Request, kv_len: int) -> None:
        """Publish the states that have been saved, and give back the pages that the windows have passed."""
        drafter_len = min(kv_len, max(0, request.drafter_len - self.lookahead))
        kept = self.points.kept(request)
        for memory, length in ((ledger.target, kv_len), (ledger.drafter, drafter_len)):
            for group in memory.windows.values():
                group.slide(request.id, self.points.before(length), kept)
            if memory.states:
                memory.states.settle(request.id, ledger.pages_for(length), request.page_keys, kept)

    def take_drafter_kv(self, ledger: Ledger, request: Request) -> None:
        """Skip the part of a backlog for which another request has filled the shared pages meanwhile."""
        if ledger.drafter.pools:  # The drafter would lack its state, or its windows.
            return
        pages, drafted = ledger.pages(request.id), request.offered_drafts
        while drafted < request.offered and pages[drafted] in ledger.cache.drafted and not self.lookahead:
            drafted += 1
            request.offered_drafts = drafted
            request.drafter_len = max(request.drafter_len, drafted * ledger.page_size)

    def _cached_pages(self, ledger: Ledger, request: Request, needs_drafter_kv: bool) -> list[int]:
        if request.is_scoring:  # The cache keeps no logits.
            return []
        # The last token is always computed, for its logits.
        full = (len(request.tokens) - 1) // ledger.page_size if self.enabled else 0
        self._hash_pages(request, full, ledger.page_size)
        return ledger.cache.match(request.page_keys, drafted=needs_drafter_kv)

    def _resumable_pages(self, ledger: Ledger, keys: Sequence[bytes], needs_drafter_kv: bool) -> int:
        """A hit ends where the cache also has the model's state, and all that its windows see."""
        counts = ledger.target.resumable(keys)
        return max(counts & ledger.drafter.resumable(keys) if needs_drafter_kv else counts, default=0)

    def _hash_pages(self, request: Request, pages: int, page_size: int) -> None:
        salt = request.params.cache_salt
        extend_keys(request.page_keys, request.tokens, pages, page_size, self.lookahead, salt)
