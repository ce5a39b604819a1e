"""This module holds and stores a benchmark's results. Later releases may add fields with defaults."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import attrs
import cattrs

from phases.errors import InvalidInputError

MAX_FILE_CHARS = 64 << 20
PLAIN = "plain"
RATES = {"decode_tok_s": "decode", "prefill_tok_s": "prefill", "throughput_tok_s": "throughput"}

Parsed = TypeVar("Parsed")


@attrs.frozen(kw_only=True)
class Ratio:
    overall: float
    # These are the lowest and highest of the single turns.
    least: float
    most: float


@attrs.frozen(kw_only=True)
class Figures:
    """These describe one mode on one workload. None stands for what was not measured, or does not apply."""

    decode_tok_s: float | None = None
    prefill_tok_s: float | None = None
    throughput_tok_s: float | None = None
    first_token_ms: float | None = None
    acceptance: float | None = None
    tokens_per_pass: float | None = None
    mean_batch: float | None = None
    host_share: float | None = None
    host_ms_per_round: float | None = None
    host_ms_per_request: float | None = None
    read_gb_s: float | None = None
    phase_s: dict[str, float] = attrs.field(factory=dict)
    same_output: bool | None = None
    # The keys are another mode, which took turns with this one, and then the name of a rate.
    over: dict[str, dict[str, Ratio]] = attrs.field(factory=dict)
    # Only a mode that speculates has the rest. The first two are shares of its rounds.
    drafted_share: float | None = None
    drafted_by: dict[str, float] = attrs.field(factory=dict)
    accepted_by_depth: list[float] = attrs.field(factory=list)  # These are shares of its drafts.
    drafter_failures: int = 0


@attrs.frozen(kw_only=True)
class RowCost:
    """One forward of the target took `ms`. The other two are the least that each resource allows."""

    ms: float
    memory_ms: float
    arithmetic_ms: float


ByMode = dict[str, Figures]


@attrs.frozen(kw_only=True)
class Setup:
    """These are shown beside the figures, so that a comparison of unlike runs is plain to see."""

    model: str
    prompts: str | None = None
    prompt_count: int = 0
    max_tokens: int
    temperature: float
    threads: int | None = None
    repeats: int = 1
    draft: str | None = None
    backend: str | None = None


@attrs.frozen(kw_only=True)
class Report:
    version: Literal[1] = 1
    name: str
    setup: Setup
    peer: bool = False
    overall: ByMode = attrs.field(factory=dict)
    per_task: dict[str, ByMode] = attrs.field(factory=dict)
    per_batch: dict[int, ByMode] = attrs.field(factory=dict)
    per_context: dict[int, ByMode] = attrs.field(factory=dict)
    start_up_s: float | None = None
    peak_rss_mib: float | None = None
    bandwidth_gb_s: float | None = None
    peak_gmac_s: dict[str, float] = attrs.field(factory=dict)  # The key is the type that is multiplied.
    per_rows: dict[int, RowCost] = attrs.field(factory=dict)
    peer_modes: list[str] = attrs.field(factory=list)  # Another engine ran these modes.
    replayed: bool = False  # Its counts come from a recording, and its times are predicted.
    best_trees: dict[str, str] = attrs.field(factory=dict)  # These modes have their trees, as for `--shape`.

    def label(self, mode: str) -> str:
        sampling = f"T = {self.setup.temperature:g}" if self.setup.temperature else ""
        name = None if mode in self.peer_modes else self.name
        return ", ".join(filter(None, [name, mode, sampling, "replayed" if self.replayed else ""]))


@attrs.frozen
class _Several:
    reports: list[Report]


@attrs.frozen
class Row:
    report: Report
    mode: str
    figures: Figures


Key = TypeVar("Key", str, int)


def grouped(reports: Sequence[Report], part: Callable[[Report], dict[Key, ByMode]]) -> dict[Key, list[Row]]:
    """Gathers every report's rows for each task, batch size or context length."""
    groups: dict[Key, list[Row]] = {}
    for report in reports:
        for key, modes in part(report).items():
            groups.setdefault(key, []).extend(Row(report, *item) for item in modes.items())
    return {key: rows for key, rows in groups.items() if rows}


def _figure(value: Any, _: type) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1e15:
        raise ValueError("not a figure")
    return float(value)


def _text(value: Any, _: type) -> str:
    if not isinstance(value, str):
        raise ValueError("not text")
    return value


converter = cattrs.Converter()
converter.register_structure_hook(float, _figure)
converter.register_structure_hook(str, _text)


def to_json(*reports: Report) -> str:
    """A run with several drafters has a report for each, and lists them."""
    listed = [attrs.asdict(report) for report in reports]
    return json.dumps(listed[0] if len(listed) == 1 else {"version": 1, "reports": listed})


def read_reports(path: Path) -> list[Report]:
    def parse(fields: dict[str, Any]) -> list[Report]:
        if fields.get("version") != 1:
            raise InvalidInputError(
                f"{path} is not a version 1 report of specphase bench; a peer's file goes with --peer"
            )
        if "reports" in fields:
            return converter.structure(fields, _Several).reports
        return [converter.structure(fields, Report)]

    return read_json(path, parse)


def read_json(path: Path, parse: Callable[[dict[str, Any]], Parsed]) -> Parsed:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_CHARS)
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"{path} is not UTF-8 text: {error.reason}") from None
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from None
    if len(text) == MAX_FILE_CHARS:
        raise InvalidInputError(f"{path} is longer than {MAX_FILE_CHARS} characters")
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InvalidInputError(f"{path} must hold one JSON object")
    try:
        return parse(fields)
    except cattrs.BaseValidationError as error:
        raise InvalidInputError(f"{path}: {cattrs.transform_error(error)[0]}") from None


def printable(text: str) -> str:
    """Names come from users' files, and must not drive a terminal or break an SVG file."""
    return "".join(character if character.isprintable() else "\ufffd" for character in text)
