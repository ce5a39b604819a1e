"""The checker copies ranks, and compares keys to tell when two ranks have the same future."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import attrs

from phases.check.rank import Rank
from phases.kv.model_memory import ModelMemory
from phases.kv.pool import Pool
from phases.loop import Loop
from phases.plans import Entry
from phases.requests import Request
from phases.scheduler import Scheduler
from phases.toy.device import Results
from phases.toy.memory import Memory

T = TypeVar("T")
_ATOMS = frozenset({int, bool, float, str, tuple, type(None)})


def clone(value: T) -> T:
    """Make a deep copy that shares all that is frozen, at a fraction of the cost of `copy.deepcopy`.

    No mutable object in a rank is reached by two routes, so there is no need to track identities.
    """
    kind: type = type(value)
    copier = _copier(kind)
    return value if copier is None else copier(value)


@functools.cache
def _copier(kind: type) -> Callable[[Any], Any] | None:
    if kind in (list, set):
        return lambda items: kind([item if type(item) in _ATOMS else clone(item) for item in items])
    if kind in (dict, OrderedDict):
        return _copy_mapping
    if kind is ModelMemory:  # One with no pools never changes.
        return lambda memory: _copy(memory, ("windows", "states")) if memory.pools else memory
    if kind is Loop:
        return lambda loop: _copy(loop, tuple(vars(loop)))
    # The toy never changes a job's results once it has run.
    if attrs.has(kind) and kind is not Results and _is_mutable(kind):
        return functools.partial(_copy, names=tuple(attrs.fields_dict(kind)))
    return None


def _copy_mapping(items: dict[Any, Any]) -> dict[Any, Any]:
    copy = items.copy()
    for name, item in items.items():
        if type(item) not in _ATOMS:
            copy[name] = clone(item)
    return copy


def _copy(value: T, names: tuple[str, ...]) -> T:
    copy = object.__new__(type(value))
    for name in names:
        item = getattr(value, name)
        object.__setattr__(copy, name, item if type(item) in _ATOMS else clone(item))
    return copy


def _is_mutable(kind: type) -> bool:
    try:
        object.__new__(kind).__delattr__("nothing")
    except AttributeError as error:
        return not isinstance(error, attrs.exceptions.FrozenInstanceError)
    return True


def _fields_but(kind: type, names: str) -> tuple[str, ...]:
    return tuple(name for name in attrs.fields_dict(kind) if name not in names.split())


# A field that is not named here is part of the key as it stands, so that a new one is never overlooked.
_SCHEDULER = _fields_but(
    Scheduler,
    "config capabilities clock shape reuse ledger waiting active "
    "proposal agreed_depth carry in_flight events",
)
_REQUEST = _fields_but(
    Request,
    "tokens prefilled params stream _cursor lifecycle page_keys "
    "pieces logprobs runs drafts cached_tokens preemptions admitted_at first_token_at",
)


def key(rank: Rank) -> Hashable:
    """Return all that can affect a later step.

    It omits statistics, step numbers, the names of pages, and leftovers in slots that are not committed.
    """
    scheduler, executor = rank.loop.scheduler, rank.executor
    proposal = scheduler.proposal
    features = scheduler.carry.features if isinstance(scheduler.carry, Results) else {}
    return (
        rank.loop.phase,
        rank.after_chunk,
        key(rank.follower) if rank.follower else None,
        tuple(rank.loop.mirror.changes) if rank.loop.mirror else None,
        tuple((request, c.number, c.tiny, c.received, c.state) for request, c in rank.clients.items()),
        tuple(getattr(scheduler, name) for name in _SCHEDULER),
        tuple(_request_key(rank, request) for request in scheduler.active.values()),
        tuple(_request_key(rank, request) for request in scheduler.waiting.values()),
        tuple(event.request_id for event in scheduler.events),
        tuple((owner, len(pages)) for owner, pages in sorted(scheduler.ledger.held.items())),
        proposal and frozenset(item for item in proposal.counts.items() if item[0] in scheduler.active),
        _cache_key(rank),
        _windows_and_states_key(scheduler, scheduler.ledger.target, executor.kv),
        _windows_and_states_key(scheduler, scheduler.ledger.drafter, executor.draft_kv),
        frozenset(executor.paths.items()),
        tuple(frozenset(features.get(request.id, {}).items()) for request in scheduler.with_features()),
        tuple(
            (
                job.plan.phase,
                *((e.request, e.start, e.rows, bool(e.state and e.state.save)) for e in job.plan.entries),
                *job.results.picks.values(),
            )
            for job in executor.in_flight
        ),
    )


def _cache_key(rank: Rank) -> Hashable:
    ledger, executor = rank.loop.scheduler.ledger, rank.executor
    cache, offsets = ledger.cache, range(ledger.page_size)
    if not cache.keys and not ledger.sharers:
        return None
    contents = {
        page: (
            *(executor.kv.cells.get((page, offset)) for offset in offsets),
            *(executor.draft_kv.cells.get((page, offset)) for offset in offsets if page in cache.drafted),
        )
        for page in cache.keys
    }
    return _pool_key(ledger, [table for _, table in sorted(ledger.held.items())], contents)


def _windows_and_states_key(scheduler: Scheduler, accounts: ModelMemory, memory: Memory) -> Hashable:
    if not accounts.pools:
        return None
    size, cells, parts = scheduler.ledger.page_size, memory.window_cells, list[Hashable]()
    active = scheduler.active.values()
    if accounts is scheduler.ledger.target:
        lengths = {request.id: request.kv_len for request in active}
    else:
        lengths = {r.id: _drafter_slots(scheduler, r) for r in active if _drafts(scheduler, r)}
    # What the others hold matters only if it goes to the cache.
    owners = sorted(scheduler.ledger.held if scheduler.config.prefix_cache else lengths)
    for window, group in accounts.windows.items():
        for owner, length in lengths.items():
            addresses = ((window, group.held[owner][slot // size], slot % size) for slot in range(length))
            parts.append(tuple(map(cells.get, addresses)))
        cached = {p: tuple(cells.get((window, p, slot)) for slot in range(size)) for p in group.cache.keys}
        parts.append(_pool_key(group, [group.held[owner] for owner in owners], cached))
    if states := accounts.states:
        holdings = [states.held[owner] for owner in owners]
        parts += (
            (memory.states.get(own.slot), own.decided, tuple(own.loading), tuple(own.saving), own.passing_key)
            for own in holdings
        )
        parts.append(_pool_key(states, [own.saved for own in holdings], memory.states))
    return tuple(parts)


def _pool_key(pool: Pool, tables: Sequence[Sequence[int]], contents: Mapping[int, Hashable]) -> Hashable:
    """Pages are named by their keys, and by their place in the first table that has them."""
    keys, holdings = pool.cache.keys, [page for table in tables for page in table]
    held = tuple(tuple(page and (holdings.index(page), keys.get(page)) for page in table) for table in tables)
    cached = frozenset((key, contents.get(page)) for page, key in keys.items())
    return cached, held, tuple(keys[page] for page in pool.cache.idle)


def _drafts(scheduler: Scheduler, request: Request) -> bool:
    """Once a request has no room for a draft it never has again, and the drafter's state is of no account."""
    return scheduler.draft_room(request) > 0 or scheduler.config.prefix_cache


def _drafter_slots(scheduler: Scheduler, request: Request) -> int:
    return request.drafter_len - (1 if scheduler.feature_size else 0) if _drafts(scheduler, request) else 0


def _request_key(rank: Rank, request: Request) -> Hashable:
    scheduler, executor = rank.loop.scheduler, rank.executor
    # An entry from the scheduler would take window pages.
    entry = Entry(request.id, 0, 0, scheduler.ledger.pages(request.id), (), 0, request.params, 0)
    slots, drafts = len(entry.pages) * scheduler.ledger.page_size, _drafts(scheduler, request)
    return (
        request.state,
        tuple(request.tokens),
        request.kv_len,
        tuple(
            getattr(request, name)
            for name in _REQUEST
            if drafts or name not in ("drafter_len", "drafter_failed")
        ),
        tuple(executor.kv.read(entry, range(min(request.kv_len, slots)))),
        tuple(executor.draft_kv.read(entry, range(min(_drafter_slots(scheduler, request), slots)))),
    )
