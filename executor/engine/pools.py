"""The main KV pool, the windows' page groups and the state slots are sized together, and then allocated."""

import logging
import sys
from collections.abc import Sequence
from typing import Any

import attrs

from executor.backends.base import Backend, Model
from executor.backends.sizes import format_bytes
from executor.engine.options import MAX_PAGES, Options
from executor.models.description import Description
from executor.ranks.peers import Peers
from phases import TABLE, Config
from phases.host.config import CACHED_WINDOWS

# Each of these may take so much of the memory for pools.
OWNED_STATES_SHARE = 0.4
SAVED_STATES_SHARE = 0.25
WINDOWS_SHARE = 0.5
ONLY_WINDOWS_SHARE = 0.9  # This one holds where no layer has full attention.

SAVES_OF_A_CHAT = 3  # It saves at the end of a shared prefix, of its prompt and of its reply.
SIZES = ("pages", "max_batch", "saved_states", "window_requests")


def grouped_windows(description: Description, config: Config, options: Options) -> tuple[int, ...]:
    """List the windows that get page groups. The layers of any other keep their KV in the main pool."""
    if options.get("table", TABLE).stages:  # Such a stage may run more than a chunk at once.
        return ()
    return tuple(
        window for window in description.kv_values_by_window if window and window < config.max_context
    )


def size_pools(
    descriptions: Sequence[Description],
    config: Config,
    backend: Backend,
    options: Options,
    peers: Peers | None,
) -> Config:
    """Settle the sizes that the options leave open, from the memory that the weights leave free."""
    groups = [(d, window) for d in descriptions for window in grouped_windows(d, config, options)]
    slot_bytes = sum(description.state_slot_bytes(config.draft_rows) for description in descriptions)
    if (
        slot_bytes or groups
    ):  # A slot keeps the inputs of a draft's rows. A group has room for a chunk anyway.
        config = attrs.evolve(config, max_draft_rows=config.draft_rows if slot_bytes else config.max_rows)
    if slot_bytes:
        config = _with_state_slots(config, slot_bytes, backend, options)
    if options.get("kv_tokens") is None:
        config = _with_default_pages(descriptions, groups, config.state_slots * slot_bytes, config, backend)
    if peers:  # Equal pools make every rank take the same prompts, and warm up alike.
        shared = zip(SIZES, *peers.share([getattr(config, name) for name in SIZES]), strict=True)
        least: dict[str, Any] = {
            name: min((size for size in sizes if size is not None), default=None) for name, *sizes in shared
        }
        config = attrs.evolve(config, **least)
    return config


def allocate_pools(model: Model[Any], config: Config, windows: Sequence[int]) -> None:
    recurrent = bool(model.description.recurrences)
    model.allocate(
        1 + config.pages,
        config.page_size,
        config.max_context,
        window_pages={window: 1 + config.window_pool_pages(window) for window in windows},
        state_slots=1 + config.state_slots if recurrent else 0,
        kept_columns=config.draft_rows if recurrent else 0,
    )


def _with_state_slots(config: Config, slot_bytes: int, backend: Backend, options: Options) -> Config:
    fitting = max(1, int(OWNED_STATES_SHARE * backend.pool_budget(sys.maxsize)) // slot_bytes)
    if options.get("max_batch") is None and fitting < config.max_batch:
        config = attrs.evolve(config, max_batch=fitting)
        logging.getLogger("specphase").warning(
            f"{fitting} requests run at once, since each needs {format_bytes(slot_bytes)} for its recurrent "
            "state; set max_batch to run more"
        )
    saved = min(
        SAVES_OF_A_CHAT * config.max_batch, int(SAVED_STATES_SHARE * backend.pool_budget()) // slot_bytes
    )
    # A reply's next save is made before its last one goes.
    return attrs.evolve(config, saved_states=1 + max(SAVES_OF_A_CHAT, saved))


def _with_default_pages(
    descriptions: Sequence[Description],
    groups: Sequence[tuple[Description, int]],
    state_bytes: int,
    config: Config,
    backend: Backend,
) -> Config:
    """States and groups take a fixed amount, however long the requests are. The main pool gets the rest."""
    item_bytes, page_size = backend.kv_dtype.itemsize, config.page_size
    token_bytes = item_bytes * sum(description.kv_values_per_token for description in descriptions)
    fixed_bytes = state_bytes
    if groups:
        grouped = [(item_bytes * d.kv_values_by_window[window], window) for d, window in groups]
        main_token_bytes = token_bytes - sum(size for size, _ in grouped)
        request_bytes = page_size * sum(size * config.window_pages_held(window) for size, window in grouped)
        room = int(
            (backend.pool_budget() - state_bytes)
            * (WINDOWS_SHARE if main_token_bytes else ONLY_WINDOWS_SHARE)
        )
        requests = min(config.max_batch + CACHED_WINDOWS, room // request_bytes)
        # If not one window fits, every token counts in full: no group is larger than the main pool.
        if requests > 0:
            config = attrs.evolve(config, window_requests=requests)
            token_bytes, fixed_bytes = main_token_bytes, state_bytes + requests * request_bytes
    context = -(-config.max_context // page_size) * page_size
    tokens = backend.default_kv_tokens(max(1, token_bytes), context, config.max_batch, fixed_bytes)
    return attrs.evolve(config, pages=max(1, min(tokens // page_size, MAX_PAGES)))
