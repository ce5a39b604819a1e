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

from phases.check.trace import TraceChecker
from phases.diagram.drawing import COLOURS
from phases.errors import InvalidInputError

__all__ = ["trace_page"]

MAX_STEPS = 1_000_000
MAX_PHASES = 32
MAX_RANKS = 256
_CHUNK_STEPS = 512  # The page unpacks only the chunk that holds the step on show.


def trace_page(path: str | os.PathLike[str], *other_ranks: str | os.PathLike[str]) -> str:
    script = "\n".join(_asset(f"{name}.js") for name in ("dom", "machine", "timeline", "step", "main"))
    return string.Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Without a "<", nothing in the data can close its element.
        data=_json(_data(path, *other_ranks)).replace("<", "\\u003c"),
    )


def _data(path: str | os.PathLike[str], *other_ranks: str | os.PathLike[str]) -> dict[str, Any]:
    checker = TraceChecker(path, *other_ranks)
    transitions = checker.dialect.transitions
    named = dict.fromkeys([*transitions, *(phase for targets in transitions.values() for phase in targets)])
    in_order = dict.fromkeys([*(phase for phase in COLOURS if phase in named), *named])
    phases = {phase: index for index, phase in enumerate(in_order)}
    ranks: set[int] = set()
    chunks: list[str] = []
    chunk: list[dict[str, Any]] = []
    outline = []  # Each step has its line, rank, phase, time, seconds and whether it broke a rule.
    for line, step, findings in checker:
        rank, phase = step.get("rank", 0), phases.setdefault(step["phase"], len(phases))
        ranks.add(rank)
        outline.append((line, rank, phase, step.get("time"), step.get("seconds"), bool(findings)))
        _check_size(path, steps=len(outline), phases=len(phases), ranks=len(ranks))
        chunk.append(step | {"findings": [(finding.rule, finding.detail) for finding in findings]})
        if len(chunk) == _CHUNK_STEPS:
            chunks.append(_packed(chunk))
            chunk = []
    _check_size(path, steps=len(outline), phases=len(phases), ranks=len(ranks))
    return {
        "name": Path(path).name + f" and {len(other_ranks)} more" * bool(other_ranks),
        "merged": bool(other_ranks),
        "header": checker.dialect.header,
        "transitions": list(transitions.items()),
        "buffers": checker.dialect.buffers,
        "phases": [{"name": phase, "colours": COLOURS.get(phase)} for phase in phases],
        "report": attrs.asdict(checker.report(), filter=lambda field, _: field.name != "path"),
        "outline": _packed(outline),
        "chunkSteps": _CHUNK_STEPS,
        "chunks": [*chunks, _packed(chunk)],
    }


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
