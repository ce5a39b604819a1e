"""A request takes pages from the prefix cache when it is admitted, and offers its own as they fill."""

from collections.abc import Sequence

import attrs

from phases.kv.ledger import Ledger
from phases.kv.prefix_cache import extend_keys
from phases.requests import Request


@attrs.frozen
class Reuse:
    enabled: bool
    drafter_in_pages: bool  # The pages hold the drafter's KV too.
    lookahead: int  # A head pairs each position with the next token, so its KV depends on one token more.

    def is_being_computed(
        self, ledger: Ledger, request: Request, others: Sequence[Request], *, needs_drafter_kv: bool
    ) -> bool:
        """Say whether one of the others is about to fill the first page that a waiting request lacks."""
        if not others:
            return False
        index = len(self._cached_pages(ledger, request, needs_drafter_kv))
        lacking = request.page_keys[index : index + 1]
        return bool(lacking) and any(other.page_keys[index : index + 1] == lacking for other in others)

    def take_pages(self, ledger: Ledger, request: Request, *, needs_drafter_kv: bool) -> bool:
        """Give a waiting request pages for all its tokens, with as many as possible already filled."""
        known = self._cached_pages(ledger, request, needs_drafter_kv)
        if not ledger.start(request.id, known, len(request.tokens)):
            return False
        drafted = len(ledger.cache.match(request.page_keys[: len(known)], drafted=True))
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
        request.offered, request.offered_drafts = full, drafted

    def take_drafter_kv(self, ledger: Ledger, request: Request) -> None:
        """Skip the part of a backlog for which another request has filled the shared pages meanwhile."""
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

    def _hash_pages(self, request: Request, pages: int, page_size: int) -> None:
        salt = request.params.cache_salt
        extend_keys(request.page_keys, request.tokens, pages, page_size, self.lookahead, salt)
