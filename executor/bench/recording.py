"""A recording holds a target's outputs and what its forwards cost. It is a stored format, with a version."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import attrs
import numpy as np

from executor.bench.report import MAX_FILE_CHARS, Setup, converter, read_json
from phases.errors import InvalidInputError
from phases.host.files import write_text
from phases.host.validation import token_ids


@attrs.frozen(kw_only=True)
class Text:
    task: str
    prompt: list[Any]  # Both hold token ids.
    output: list[Any]
    options: dict[str, Any]  # These are sampling options, spelt as in a prompts file.


@attrs.frozen(kw_only=True)
class TargetCosts:
    prefill_s_per_token: float
    # A `DECODE` or `VERIFY` of one request takes these seconds, by its context and then by its rows.
    round_s: dict[int, dict[int, float]]

    def round_seconds(self, context: int, rows: int) -> float:
        contexts = sorted(self.round_s)
        return float(np.interp(context, contexts, [_at(self.round_s[own], rows) for own in contexts]))


def _at(seconds: Mapping[int, float], rows: int) -> float:
    """Past the most rows that were measured, the time grows in proportion."""
    counts = sorted(seconds)
    return float(np.interp(rows, counts, [seconds[count] for count in counts])) * max(1, rows / counts[-1])


@attrs.frozen(kw_only=True)
class Recording:
    specphase_recording: Literal[1] = 1
    setup: Setup
    quantize: str | None
    vocab_size: int
    eos_token_ids: list[int]
    # These two decide where a request ends, and how long a drafter takes to read a prompt.
    max_context: int
    chunk_tokens: int
    costs: TargetCosts
    texts: list[Text]


def write_recording(path: Path, recording: Recording) -> None:
    text = json.dumps(attrs.asdict(recording), separators=(",", ":")) + "\n"
    write_text(path, text)
    if len(text) >= MAX_FILE_CHARS:
        raise InvalidInputError(f"{path} is too long to replay: the limit is {MAX_FILE_CHARS} characters")


def read_recording(path: Path) -> Recording:
    def parse(fields: dict[str, Any]) -> Recording:
        if fields.get("specphase_recording") != 1:
            raise InvalidInputError(f"{path} is not a version 1 recording; bench --record makes one")
        return converter.structure(fields, Recording)

    recording = read_json(path, parse)
    curves = recording.costs.round_s.values()
    if not curves or not all(own and min(own) > 0 and min(own.values()) > 0 for own in curves):
        raise InvalidInputError(f"{path}: $.costs.round_s must give seconds for one row or more")
    if not recording.setup.model.isprintable():
        raise InvalidInputError(f"{path}: {recording.setup.model!r:.60} is not a model's name")
    if not recording.texts:
        raise InvalidInputError(f"{path} holds no texts")
    for number, text in enumerate(recording.texts, 1):
        for name, ids in (("prompt", text.prompt), ("output", text.output)):
            if not token_ids(f"{path}: the {name} of text {number}", ids, recording.vocab_size):
                raise InvalidInputError(f"{path}: the {name} of text {number} is empty")
    return recording
