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
    had = {request: len(table) for request, table in tables.items() if request not in gone}
    needs = [max(count, view.pages_for(slots.get(request, 0))) for request, count in had.items()]
    if len(pages) + sum(needs) - sum(had.values()) <= view.config.pages and view.windows_fit(needs):
        yield Property.FULL_BATCH, f"request {spared} was preempted, though the pool had room for it"


def audit_admission(view: View, cache: CacheModel, admitted: Sequence[Expectation]) -> Breaches:
    for request in admitted:
        if cache.matched_as_before(request) and _has_a_page_coming(view, cache, request):
            yield Property.CACHE_REUSE, f"request {request.id} computes a page that another is about to fill"
    if view.scheduler.waiting and len(view.active) < view.config.max_batch:
        request, held = view.requests[next(iter(view.scheduler.waiting))], view.held
        pages, holdings = view.pages_for(request.length), view.holdings
        fits = len(held) + pages - len(held.intersection(cache.hits(request))) <= view.config.pages
        fits &= view.windows_fit([*holdings.values(), pages])
        # A request that has ended keeps its state slot while it has a step in flight.
        if view.capabilities.recurrent or view.drafter.recurrent:
            fits &= len(holdings) < view.config.max_batch
        if fits and not _has_a_page_coming(view, cache, request):
            yield Property.FULL_BATCH, f"request {request.id} waits, though the batch and the pool have room"


def _has_a_page_coming(view: View, cache: CacheModel, request: Expectation) -> bool:
    """That is the first page that the cache lacks, or else a point to resume at in the pages that it has."""
    resumed, matched = len(cache.hits(request)), len(cache.matches(request))
    for other in (r for r in view.active if r.id < request.id and (not r.running or view.has_features(r))):
        ahead = view.kept_points(other) - set(range(view.pages_for(other.computed)))
        for index in (matched, *(point - 1 for point in ahead if resumed < point <= matched)):
            if (lacking := view.content(request, index)) and view.content(other, index) == lacking:
                return True
    return False
