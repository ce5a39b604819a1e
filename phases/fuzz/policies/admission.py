"""A request waits or is preempted only for want of room, or for a page that another is about to compute."""

from collections.abc import Mapping, Sequence

from phases.fuzz.outputs import Expectation
from phases.fuzz.policies.cache import CacheModel
from phases.fuzz.policies.view import View
from phases.fuzz.properties import Breaches, Property


def audit_preemption(
    view: View, preempted: Sequence[int], tables: Mapping[int, Sequence[int]], slots: Mapping[int, int]
) -> Breaches:
    """`tables` has each holder's pages, and `slots` each active request's needs, from before the vote."""
    spared, *gone = preempted
    pages = {page for request, table in tables.items() if request not in gone for page in table}
    lacking = (view.pages_for(slots[r]) - len(tables.get(r, ())) for r in slots if r not in gone)
    if len(pages) + sum(max(0, count) for count in lacking) <= view.config.pages:
        yield Property.FULL_BATCH, f"request {spared} was preempted, though the pool had room for it"


def audit_admission(view: View, cache: CacheModel, admitted: Sequence[Expectation]) -> Breaches:
    for request in admitted:
        if _has_a_page_coming(view, cache, request):
            yield Property.CACHE_REUSE, f"request {request.id} computes a page that another is about to fill"
    if view.scheduler.waiting and len(view.active) < view.config.max_batch:
        request, held = view.requests[next(iter(view.scheduler.waiting))], view.held
        shared = held.intersection(cache.hits(request, drafted=view.feeds_a_head(request)))
        fits = len(held) + view.pages_for(request.length) - len(shared) <= view.config.pages
        if fits and not _has_a_page_coming(view, cache, request):
            yield Property.FULL_BATCH, f"request {request.id} waits, though the batch and the pool have room"


def _has_a_page_coming(view: View, cache: CacheModel, request: Expectation) -> bool:
    index = len(cache.hits(request, drafted=view.feeds_a_head(request)))
    lacking = cache.content(request, index)
    filling = (r for r in view.active if r.id < request.id and (not r.running or view.has_features(r)))
    return lacking is not None and any(cache.content(other, index) == lacking for other in filling)
