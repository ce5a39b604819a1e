"""A request's dealings with the prefix cache: taking pages when it is admitted, and offering its own."""

from typing import TYPE_CHECKING

from phases.kv.prefix_cache import extend_keys
from phases.requests import Request

if TYPE_CHECKING:
    from phases.scheduler import Scheduler


def take_pages(scheduler: "Scheduler", request: Request) -> bool:
    """Give a waiting request pages for all its tokens, with as many as possible already filled."""
    ledger, ahead = scheduler.ledger, _ahead(scheduler)
    # The last token is always computed, for its logits.
    full = (len(request.tokens) - 1) // ledger.page_size if scheduler.config.prefix_cache else 0
    extend_keys(request.page_keys, request.tokens, full, ledger.page_size, ahead, request.params.cache_salt)
    # A head cannot catch up later: the target's features are not kept.
    known = ledger.cache.match(request.page_keys, drafted=bool(ahead and scheduler.draft_room(request)))
    if not ledger.start(request.id, known, len(request.tokens)):
        return False
    drafted = len(ledger.cache.match(request.page_keys[: len(known)], drafted=True))
    request.offered, request.offered_drafts = len(known), drafted
    request.prefilled = len(known) * ledger.page_size
    request.drafter_len = drafted * ledger.page_size + ahead if drafted else 0
    if request.admitted_at is None:
        request.cached_tokens = request.prefilled
    return True


def offer_pages(scheduler: "Scheduler", request: Request, kv_len: int) -> None:
    """Publish the pages that have filled, or have gained their drafter KV, since the last time."""
    if not scheduler.config.prefix_cache:
        return
    ledger, ahead, drafter = scheduler.ledger, _ahead(scheduler), scheduler.capabilities.drafter
    full = kv_len // ledger.page_size
    covered = max(0, request.drafter_len - ahead) if drafter and drafter.state_in_pages else 0
    drafted = min(full, covered // ledger.page_size)
    extend_keys(request.page_keys, request.tokens, full, ledger.page_size, ahead, request.params.cache_salt)
    pages = ledger.pages(request.id)
    for index in (*range(request.offered_drafts, drafted), *range(request.offered, full)):
        ledger.publish(request.page_keys[index], pages[index], drafted=index < drafted)
    request.offered, request.offered_drafts = full, drafted


def _ahead(scheduler: "Scheduler") -> int:
    return 1 if scheduler.feature_size else 0
