"""`generate --prompts FILE --output OUT` is a batch job, which does only what its output still lacks."""

import contextlib
import itertools
import pickle
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import attrs

from executor.cli.engine_options import advising_raw
from executor.cli.job_output import MAX_PROMPTS, JobOutput, open_output, prompt_hash, short_hash
from executor.cli.prompts_file import PromptLine, located, numbered_lines, parse_line
from executor.cli.terminal import note
from executor.engine.progress import ProgressBar
from phases import InvalidInputError, Result, SamplingParams
from phases.host.files import check_output, writing_to

if TYPE_CHECKING:
    from executor.engine.engine import Engine

BATCHES_AHEAD = 2  # The engine holds this many batches of requests, so that a free place is filled at once.
_SPOOL_BYTES = 1 << 20


class _Line(NamedTuple):
    place: int  # It counts the lines that are not blank, from 0, and is the `index` of the results.
    where: str
    text: str


class _Request(NamedTuple):
    place: int
    line: PromptLine
    choice: int
    params: SamplingParams
    ends_line: bool


@attrs.frozen(kw_only=True)
class BatchJob:
    prompts: Path
    output: Path
    flags: Mapping[str, Any]  # A line's own sampling parameters override these.
    system: str | None
    raw: bool
    engine_settings: Mapping[str, Any]  # These are the engine's options that can change a result.

    @contextlib.contextmanager
    def checked(self) -> Iterator["Remaining | None"]:
        """Lock the output and hold it to the prompts, which needs no weights. None means that all is done."""
        check_output(self.output, [self.prompts])
        read = (_Line(place, *line) for place, line in enumerate(numbered_lines(self.prompts)))
        lines = itertools.chain([next(read)], read)  # An unreadable file must not leave an output behind.
        settings = {
            **self.engine_settings,
            **self.flags,
            "system": self.system or None,
            "raw": self.raw or None,
        }
        with (
            open_output(self.output, settings) as output,
            tempfile.SpooledTemporaryFile(_SPOOL_BYTES) as gaps,
        ):
            complete = self._verify(lines, output, gaps)
            output.repair()
            missing = itertools.chain(_unspooled(gaps), lines)
            if (first := next(missing, None)) is None:
                note(f"{self.output} has all {output.earlier_results} results already")
                yield None
                return
            # A pipe can be read only once, so its bar has no total.
            total = (
                sum(1 for _ in numbered_lines(self.prompts)) - complete if self.prompts.is_file() else None
            )
            yield Remaining(self, output, itertools.chain([first], missing), total)

    def _verify(self, lines: Iterator[_Line], output: JobOutput, gaps: IO[bytes]) -> int:
        """Hold every earlier result to its line, and return how many lines are complete.

        The other lines that were read on the way go to `gaps`, since there may be any number of them.
        """
        complete = read = 0
        for line in itertools.islice(lines, output.prompts_reached):
            read += 1
            if answered := output.answered(line.place):
                try:
                    parsed = parse_line(line.text, line.where)
                    is_same = output.holds(line.place, parsed)
                except InvalidInputError:
                    is_same = False
                if not is_same:
                    raise output.refusal(
                        f"other prompts wrote the output: {line.where} is not what it answered"
                    )
                if answered.bit_count() == parsed.sampling.get("n", 1):
                    complete += 1
                    continue
            with writing_to("a temporary file"):
                pickle.dump(line, gaps)
        if read < output.prompts_reached:
            raise output.refusal(
                f"other prompts wrote the output: it answers prompt {output.prompts_reached}, "
                f"and {self.prompts} has only {read}"
            )
        return complete


def _unspooled(spool: IO[bytes]) -> Iterator[_Line]:
    spool.seek(0)
    with contextlib.suppress(EOFError):
        while True:
            yield pickle.load(spool)


class Remaining:
    """It keeps an engine fed from the missing lines, and writes each result as it ends."""

    def __init__(self, job: BatchJob, output: JobOutput, lines: Iterator[_Line], total: int | None) -> None:
        self._job, self._output, self._lines, self._total = job, output, lines, total
        self._written = self._tokens = self._cut = self._failed = 0

    def answer(self, engine: "Engine") -> bool:
        """Say whether every line has its result now."""
        engine.check([0], SamplingParams(**self._job.flags))  # A wrong flag is no line's fault.
        self._engine, self._config = engine, engine.loop.scheduler.config
        self._bar = ProgressBar(self._total, None)
        submitted, running = self._submitted(), dict[int, _Request]()
        try:
            while True:
                running.update(
                    itertools.islice(submitted, BATCHES_AHEAD * self._config.max_batch - len(running))
                )
                if not (running or self._engine.busy):
                    break
                for event in self._engine.step():
                    self._bar.advance(0, len(event.token_ids))
                    if event.result is not None:
                        self._finish(running.pop(event.request_id), event.result)
        except BaseException:
            self._close("; the same command goes on from here")
            raise
        self._close(
            f"; {self._failed} failed, and the same command tries those again" if self._failed else ""
        )
        return not self._failed

    def _submitted(self) -> Iterator[tuple[int, _Request]]:
        """Each item that is taken submits one more request."""
        for place, where, text in self._lines:
            if place >= MAX_PROMPTS:
                raise InvalidInputError(f"{where}: a job has at most {MAX_PROMPTS} prompts")
            try:
                line = parse_line(text, where)
                prompt_hash(line)  # A line that cannot be recorded must fail before it runs.
                ids, choices = self._prepare(place, line)
            except InvalidInputError as error:
                self._fail(str(error))
                self._bar.advance(1, 0)
                continue
            missing = [
                choice for choice in range(len(choices)) if not self._output.answered(place) >> choice & 1
            ]
            for choice in missing:
                request = _Request(place, line, choice, choices[choice], choice == missing[-1])
                yield self._engine.submit(ids, request.params), request

    def _prepare(self, place: int, line: PromptLine) -> tuple[list[int], list[SamplingParams]]:
        params, line = line.params(self._job.flags), line.with_default_system(self._job.system)
        if params.seed is None and not params.greedy:
            # Every run draws the same for this line, and equal prompts draw independently.
            # Any reader of JSON keeps the seed's 52 bits.
            params = attrs.evolve(params, seed=int(short_hash(place), 16) >> 12)
        choices = params.choices()
        with located(line.where), advising_raw(line):
            return self._engine.check(line.prompt(raw=self._job.raw), choices[0]), choices

    def _finish(self, request: _Request, result: Result) -> None:
        self._bar.advance(request.ends_line, 0)
        where, config, tokens = request.line.where, self._config, len(result.token_ids)
        is_cut = result.finish_reason == "length"
        if result.finish_reason == "error":
            self._fail(f"{where}: the request failed: {result.error}")
        elif is_cut and tokens != request.params.max_tokens and config.kv_tokens < config.max_context:
            # The pool's size follows the free memory, so another run would cut this answer elsewhere.
            self._fail(
                f"{where}: the answer outgrew the KV pool of {config.kv_tokens} tokens: "
                'raise --kv-tokens, or give the line a "max_tokens"'
            )
        else:
            self._output.write(request.place, request.line, request.choice, result)
            self._written, self._tokens, self._cut = (
                self._written + 1,
                self._tokens + tokens,
                self._cut + is_cut,
            )

    def _fail(self, message: str) -> None:
        """Nothing is written, so the next run meets the line again, corrected or not."""
        self._failed += 1
        self._bar.print(f"specphase: {message}")

    def _close(self, advice: str) -> None:
        self._bar.close()
        parts = [f"{self._tokens} tokens on {self._engine.backend.name}"]
        parts += [f"{self._cut} cut at their limit"] * bool(self._cut)
        earlier = f", after {count} from earlier runs" if (count := self._output.earlier_results) else ""
        with contextlib.suppress(OSError):  # The log may be on the disk that has just filled up.
            note(
                f"wrote {self._written} results to {self._output.path}{earlier} ({', '.join(parts)}){advice}"
            )
