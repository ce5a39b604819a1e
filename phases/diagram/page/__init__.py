"""A trace is drawn as one HTML page that needs no network."""

import base64
import hashlib
import json
import os
import string
import zlib
from importlib import resources
from pathlib import Path
from typing import Any

import attrs

from phases.check.trace import Finding, TraceChecker
from phases.check.trace.dialect import Dialect
from phases.check.trace.rules import draft_lens
from phases.check.trace.schema import Record
from phases.diagram.drawing import COLOURS
from phases.diagram.page.request_index import RequestIndex
from phases.errors import InvalidInputError
from phases.machine.rows import Table
from phases.machine.spec import MachineSpec

__all__ = ["trace_page"]

MAX_STEPS = 1_000_000
MAX_PHASES = 32
MAX_RANKS = 256
_CHUNK_STEPS = 512  # The page unpacks only the chunk that holds the step on show.
_SCRIPTS = ("dom", "data", "summary", "machine", "timeline", "tree", "step", "request", "address", "main")


def trace_page(
    path: str | os.PathLike[str],
    *other_ranks: str | os.PathLike[str],
    table: Table | MachineSpec | None = None,
) -> str:
    """A `table` takes the place of the machine that the header describes."""
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    data = _data(TraceChecker(path, *other_ranks, table=table), path) | {
        "name": Path(path).name + f" and {len(other_ranks)} more" * bool(other_ranks),
        "merged": bool(other_ranks),
    }
    return string.Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Without a "<", nothing in the data can close its element.
        data=_json(data).replace("<", "\\u003c"),
    )


def _data(checker: TraceChecker, path: str | os.PathLike[str]) -> dict[str, Any]:
    transitions = checker.dialect.transitions
    in_order = dict.fromkeys([*(phase for phase in COLOURS if phase in transitions), *transitions])
    phases = {phase: index for index, phase in enumerate(in_order)}
    ranks: set[int] = set()
    requests = RequestIndex()
    chunks: list[str] = []
    chunk: list[Record] = []
    # Each step has its line, rank, phase, time and seconds, and whether it broke a rule or failed.
    outline: list[tuple[Any, ...]] = []
    for line, step, findings in checker:
        rank, phase = step.get("rank", 0), phases.setdefault(step["phase"], len(phases))
        ranks.add(rank)
        chunk.append(_shown(step, findings, checker.dialect))
        requests.add(len(outline), chunk[-1])
        outline.append(
            (line, rank, phase, step.get("time"), step.get("seconds"), bool(findings), "error" in step)
        )
        _check_size(path, steps=len(outline), phases=len(phases), ranks=len(ranks))
        if len(chunk) == _CHUNK_STEPS:
            chunks.append(_packed(chunk))
            chunk = []
    _check_size(path, steps=len(outline), phases=len(phases), ranks=len(ranks))
    silent = [rank for rank in range(checker.dialect.header.get("ranks", 0)) if rank not in ranks]
    return {
        "header": checker.dialect.header,
        "transitions": list(transitions.items()),
        "phases": [{"name": phase, "colours": COLOURS.get(phase)} for phase in phases],
        "ranks": sorted([*ranks, *silent[: MAX_RANKS - len(ranks)]]),
        "report": attrs.asdict(checker.report(), filter=lambda field, _: field.name != "path"),
        "lateFindings": [(finding.rank, finding.rule, finding.detail) for finding in checker.late_findings],
        "outline": _packed(outline),
        "requests": _packed(requests.rows()),
        "chunkSteps": _CHUNK_STEPS,
        "chunks": [*chunks, _packed(chunk)],
    }


def _shown(step: Record, findings: list[Finding], dialect: Dialect) -> Record:
    """Add what the checker knows of a step. Ids and seeds become text, as JavaScript rounds long ones."""
    shown = step | {"findings": [(finding.rule, finding.detail) for finding in findings]}
    if "requests" in step:
        shown["requests"] = list(map(str, step["requests"]))
    if "seed_keys" in step:
        shown["seed_keys"] = [{name: str(value) for name, value in key.items()} for key in step["seed_keys"]]
    if "buffers" in step:
        declared = dialect.buffers(step)
        shown["buffers"] = [(name, shape, declared.get(name)) for name, shape in step["buffers"].items()]
    if nodes := [nodes for _, nodes in draft_lens(step, dialect)]:
        shown["draft_lens"] = nodes
    return shown


def _check_size(path: str | os.PathLike[str], *, steps: int, phases: int, ranks: int) -> None:
    if steps > MAX_STEPS or phases > MAX_PHASES or ranks > MAX_RANKS:
        limits = f"{MAX_STEPS:,} steps, {MAX_PHASES} phases and {MAX_RANKS} ranks"
        raise InvalidInputError(f"{os.fspath(path)} is too large for a page, which holds up to {limits}")


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _packed(value: object) -> str:
    return base64.b64encode(zlib.compress(_json(value).encode())).decode()


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
