"""One line can break these rules by itself.

Each check yields once for every comparison that the line's fields allow: what is wrong, or None. A check that
yields nothing in a whole trace is reported as not made.
"""

from collections.abc import Callable, Iterator
from typing import Any

import attrs

from phases.check.trace.dialect import Dialect
from phases.check.trace.schema import PER_REQUEST, Record
from phases.errors import Rule
from phases.machine.rows import Phase

Verdicts = Iterator[str | None]


@attrs.frozen(eq=False)
class Check:
    rule: Rule
    subject: str
    needs: str  # These fields switch it on.


STEP_CHECKS: dict[Check, Callable[[Record, Dialect], Verdicts]] = {}


def _check(rule: Rule, subject: str, needs: str) -> Callable[[Callable[[Record, Dialect], Verdicts]], None]:
    return lambda function: STEP_CHECKS.update({Check(rule, subject, needs): function})


def per_request(step: Record, *fields: str) -> Iterator[tuple[Any, ...]]:
    """Yield each request with its item of each field, or nothing when a field is missing."""
    if not all(field in step for field in fields):
        return iter(())
    requests = step.get("requests", range(len(step[fields[0]])))
    return zip(requests, *(step[field] for field in fields), strict=True)


def derived_sizes(step: Record) -> dict[str, int]:
    """Return the dimensions that follow from a step's own fields."""
    column = next((step[name] for name in PER_REQUEST if name in step), None)
    sizes = {} if column is None else {"batch": len(column)}
    if "rows" in step:
        sizes |= {"rows": sum(step["rows"]), "budget": max(step["rows"], default=0)}
    if "runtime_draft_len" in step:
        sizes |= {"runtime_draft_len": step["runtime_draft_len"], "width": 1 + step["runtime_draft_len"]}
    return sizes


def draft_lens(step: Record, dialect: Dialect) -> Iterator[tuple[Any, ...]]:
    """Yield each request with its draft nodes, which a verify's rows also tell."""
    if "draft_lens" in step or dialect.role(step) != Phase.VERIFY:
        return per_request(step, "draft_lens")
    return ((request, rows - 1) for request, rows in per_request(step, "rows"))


@_check(Rule.DRAFT_LEN, "runtime_draft_len", "runtime_draft_len, with draft_lens or rows, in VERIFY")
def _runtime_draft_len(step: Record, dialect: Dialect) -> Verdicts:
    if dialect.role(step) not in (Phase.VERIFY, Phase.MIXED):
        return
    stated, widest = (
        step.get("runtime_draft_len"),
        max((nodes for _, nodes in draft_lens(step, dialect)), default=None),
    )
    if stated is not None and widest is not None:
        yield None if stated == widest else f"runtime_draft_len is {stated}, but the draft has {widest} nodes"


@_check(Rule.DRAFT_LEN, "rows per draft", "draft_lens and rows")
def _rows_per_draft(step: Record, dialect: Dialect) -> Verdicts:
    for request, nodes, rows in per_request(step, "draft_lens", "rows"):
        if dialect.role(step) == Phase.VERIFY:
            yield None if rows == 1 + nodes else f"request {request} has {rows} rows for {nodes} draft nodes"
        elif dialect.role(step) == Phase.DRAFT and "model" not in step:
            yield None if nodes <= rows else f"request {request} has {nodes} nodes, for a budget of {rows}"


@_check(Rule.DRAFT_LEN, "node limit", "draft_lens or runtime_draft_len, and max_total_draft_tokens")
def _node_limit(step: Record, dialect: Dialect) -> Verdicts:
    limit = dialect.header.get("max_total_draft_tokens")
    nodes = max((nodes for _, nodes in draft_lens(step, dialect)), default=step.get("runtime_draft_len"))
    if limit is not None and nodes is not None:
        yield None if nodes <= limit else f"a draft has {nodes} nodes, but max_total_draft_tokens is {limit}"


@_check(Rule.DRAFT_LEN, "context limit", "starts and rows in VERIFY, and max_context")
def _context_limit(step: Record, dialect: Dialect) -> Verdicts:
    limit = dialect.header.get("max_context")
    if limit is not None and dialect.role(step) == Phase.VERIFY:
        for request, start, rows in per_request(step, "starts", "rows"):
            fits = start + rows <= limit
            yield None if fits else f"request {request} needs {start + rows} slots; max_context is {limit}"


@_check(Rule.DRAFT_LEN, "accepted paths", "accepted, with draft_lens or rows, in VERIFY")
def _accepted_paths(step: Record, dialect: Dialect) -> Verdicts:
    for (request, nodes), path in zip(draft_lens(step, dialect), step.get("accepted", ()), strict=False):
        depth = min(nodes, dialect.header.get("max_draft_len", nodes))
        fits = len(set(path)) == len(path) <= depth and max(path, default=-1) < nodes
        yield None if fits else f"request {request} accepted {path} of {nodes} nodes, at most {depth} deep"


@_check(Rule.BUFFER_SHAPE, "", "buffers, under declared names")
def _buffer_shapes(step: Record, dialect: Dialect) -> Verdicts:
    if not step.get("buffers"):
        return
    declared = dialect.buffers(step)
    sizes = dialect.header.get("sizes", {}) | derived_sizes(step) | step.get("sizes", {})
    for name, shape in step["buffers"].items():
        if (dimensions := declared.get(name)) is None:
            continue
        if len(shape) == len(dimensions) and all(
            sizes.get(dimension, size) == size for dimension, size in zip(dimensions, shape, strict=True)
        ):
            yield None
        else:
            expected = ", ".join(f"{d}={sizes[d]}" if d in sizes else d for d in dimensions)
            yield f"{name} is {shape}, but is declared as [{expected}]"


@_check(Rule.PLAN_BEFORE_RUN, "", "planned and ran, in forwards")
def _planned_as_run(step: Record, dialect: Dialect) -> Verdicts:
    for forward in step.get("forwards", ()):
        planned, ran = forward.get("planned", {}), forward.get("ran") or {}
        if planned is None:
            yield "a forward ran with no attention metadata planned for it"
            continue
        for name, before, after in _shared_fields(planned, ran):
            yield None if before == after else f"planned {name} {before}, but ran {after}"


def _shared_fields(planned: Record, ran: Record) -> Iterator[tuple[str, Any, Any]]:
    for name in ("rows", "kv_lens"):
        if name in planned and name in ran:
            yield name, planned[name], ran[name]
    if "settings" in planned and "settings" in ran:
        yield "groups of layers", len(planned["settings"]), len(ran["settings"])
        for before, after in zip(planned["settings"], ran["settings"], strict=False):
            # A setting that only one side was given is the very mistake to catch.
            yield from ((name, before.get(name), after.get(name)) for name in ("scale", "window", "soft_cap"))
            yield "causal", before.get("causal", True), after.get("causal", True)


@_check(Rule.PADDING, "filler rows", "rows, and filler_rows and ran.rows in forwards")
def _filler_rows(step: Record, dialect: Dialect) -> Verdicts:
    if "rows" not in step or dialect.role(step) == Phase.DRAFT:
        return
    for forward in step.get("forwards", ()):
        if "filler_rows" in forward and "rows" in (forward.get("ran") or ()):
            ran, real, filler = sum(forward["ran"]["rows"]), sum(step["rows"]), forward["filler_rows"]
            yield None if ran == real + filler else f"ran {ran} rows for {real} real and {filler} filler rows"


@_check(Rule.PADDING, "filler pages", "filler_pages in forwards, and reserved_page")
def _filler_pages(step: Record, dialect: Dialect) -> Verdicts:
    reserved = dialect.header.get("reserved_page")
    for forward in step.get("forwards", ()):
        if reserved is not None and "filler_pages" in forward:
            stray = sorted(set(forward["filler_pages"]) - {reserved})
            yield f"filler rows wrote to pages {stray}, not only to page {reserved}" if stray else None


@_check(Rule.PAGE_LEDGER, "", "pages, in the header and in steps")
def _page_ledger(step: Record, dialect: Dialect) -> Verdicts:
    if "pages" in step and "pages" in dialect.header:
        pages, pool = step["pages"], dialect.header["pages"]
        yield None if sum(pages.values()) == pool else f"the pages are {pages}, in a pool of {pool}"


@_check(Rule.CAUGHT_UP, "", "drafter_lens and starts in DRAFT")
def _caught_up(step: Record, dialect: Dialect) -> Verdicts:
    if dialect.role(step) == Phase.DRAFT:
        for request, drafter_len, tokens in per_request(step, "drafter_lens", "starts"):
            yield (
                None
                if drafter_len >= tokens
                else f"request {request}: the drafter has seen {drafter_len} of {tokens} tokens"
            )


@_check(Rule.STATE_COMMIT, "lengths", "starts, and state_lens in forwards")
def _state_lens(step: Record, dialect: Dialect) -> Verdicts:
    for forward in step.get("forwards", ()) if "starts" in step else ():
        if lengths := forward.get("state_lens"):
            starts, remaining = step["starts"], iter(step["starts"])
            # A draft's deeper levels leave some requests out.
            is_a_level = dialect.role(step) == Phase.DRAFT
            fits = all(length in remaining for length in lengths) if is_a_level else lengths == starts
            yield None if fits else f"the states cover {lengths} tokens, but the rows start at {starts}"


@_check(Rule.KERNEL_PHASE, "", "kernel in forwards, and kernels")
def _kernel_phase(step: Record, dialect: Dialect) -> Verdicts:
    for forward in step.get("forwards", ()) if dialect.header.get("kernels") else ():
        layout = forward.get("layout") or dialect.header.get("weight_layout")
        if (name := forward.get("kernel")) is None:
            continue
        if (kernel := dialect.header["kernels"].get(name)) is None:
            yield f"{name} is not among the header's kernels"
        elif {*map(dialect.phase, kernel["phases"])}.isdisjoint((step["phase"], dialect.role(step))):
            yield f"{name} serves only {', '.join(kernel['phases'])}"
        elif layout is not None and kernel.get("layout", layout) != layout:
            yield f"{name} takes {kernel['layout']} weights, but they are {layout}"
        else:
            yield None


@_check(Rule.CAPABILITY, "", "tree, and supports_trees, max_draft_len and max_total_draft_tokens")
def _capability(step: Record, dialect: Dialect) -> Verdicts:
    fields = ("supports_trees", "max_draft_len", "max_total_draft_tokens")
    if "tree" not in step or not all(field in dialect.header for field in fields):
        return
    able, depth, nodes = (dialect.header[field] for field in fields)
    if step["tree"]:
        yield None if able else "took the path for trees, which the drafter does not support"
    elif able and nodes > depth:
        yield f"took the path for chains, though the drafter supports the tree ({nodes} nodes, depth {depth})"
    else:
        yield None


@_check(Rule.SEED_STREAM, "positions", "seed_keys and starts")
def _seed_positions(step: Record, dialect: Dialect) -> Verdicts:
    if not step.get("seed_keys"):
        return
    phase = dialect.role(step)
    if phase == Phase.EXTEND:
        chunks = per_request(step, "starts", "rows", "picked")
        first = {request: start + rows for request, start, rows, picked in chunks if picked}
    elif phase == Phase.MIXED:
        spans = per_request(step, "starts", "rows", "draft_lens")
        first = {request: start + rows - nodes for request, start, rows, nodes in spans}
    elif phase in (Phase.DECODE, Phase.VERIFY):
        first = {request: start + 1 for request, start in per_request(step, "starts")}
    else:
        first = dict(per_request(step, "starts")) if phase == Phase.DRAFT and "model" not in step else {}
    for key in step["seed_keys"]:
        request, used = key["request"], key["position"]
        if request in first:
            due = first[request]
            yield (
                None if used == due else f"request {request} drew token {due} with the noise of token {used}"
            )


@_check(Rule.ONE_COMMIT, "tokens per path", "accepted and picked in VERIFY")
def _tokens_per_path(step: Record, dialect: Dialect) -> Verdicts:
    if dialect.role(step) == Phase.VERIFY:
        for request, path, picked in per_request(step, "accepted", "picked"):
            fits = picked == len(path) + 1
            yield None if fits else f"request {request} has {picked} tokens for {len(path)} accepted nodes"
