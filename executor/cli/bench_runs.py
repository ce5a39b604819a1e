"""These are the runs of `specphase bench`. Each drafter gets an engine of its own, and gives a report."""

import contextlib
import functools
import json
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

import attrs
import rich.console
import rich.progress
import typer

from executor.backends.cpu import CpuBackend
from executor.bench.best_tree import best_tree, ranks_of
from executor.bench.limits import traffic_of, with_limits
from executor.bench.llama_cpp import check_params, parse_command, serving
from executor.bench.measure import Mode, Workload, measure
from executor.bench.process import peak_rss_mib, seconds_since_start
from executor.bench.recording import Recording, Text, read_recording, write_recording
from executor.bench.replay import ReplayEngine
from executor.bench.report import PLAIN, Report, Setup
from executor.bench.target_costs import measure_costs
from executor.bench.timing import RequestFailedError
from executor.cli import engine_options as options
from executor.cli.draft_option import parse_drafters
from executor.cli.prompts_file import PromptLine, located, prompt_line
from executor.cli.questions import answers, chosen, with_later_turns
from executor.drafters.base import Drafter
from executor.engine.drafters import members_of
from executor.engine.engine import Engine
from executor.engine.options import Options
from executor.engine.pretrained import open_pretrained
from executor.models.checkpoint import Checkpoint
from phases import Chain, InvalidInputError, SamplingParams
from phases.host.shapes import MAX_DRAFT_TOKENS, DraftShape

LLAMA_CPP_DRAFT_ROOM = 64

_log = logging.getLogger("specphase")


@attrs.frozen(kw_only=True)
class Job:
    """A job holds the command's options, once they are checked."""

    name: str | None
    model: str | None
    drafters: Sequence[tuple[str | None, str]]  # Each has its name, if any, and its text.
    shapes: Mapping[str, DraftShape | None]  # Without any, the one speculative mode is the planner's.
    plain: bool
    repeats: int
    backend: str
    quantize: str | None
    draft_quantize: str
    source: options.Source
    threads: int | None
    # Only a live run has the rest.
    prompts: Path | None
    lines: Sequence[PromptLine]
    flags: Mapping[str, Any]
    raw: bool
    single: bool
    batches: Sequence[int]
    lengths: Sequence[int]
    bandwidth: bool
    llama_cpp: Sequence[str]
    max_batch: int | None
    max_context: int | None
    kv_tokens: int | None

    @property
    def target(self) -> str:
        return self.model or options.DEFAULT_MODEL

    @property
    def weights(self) -> str | None:
        return options.keyword(self.quantize or "none")

    def modes(self, draft: str, own_shape: DraftShape | None) -> list[Mode]:
        """The engine's own loop keeps what it learns from one request to the next, which `auto` relies on."""
        shapes = (self.shapes or {"speculative": None}) if options.keyword(draft) else {}
        speculative = [Mode(text, None if shape is own_shape else shape) for text, shape in shapes.items()]
        return [Mode(PLAIN)] * self.plain + speculative

    def blank_report(self, drafter: str | None, setup: Setup, engine: Engine, draft: str) -> Report:
        threads, backend = getattr(engine.backend, "threads", None), engine.backend.name
        setup = attrs.evolve(
            setup, threads=threads, backend=backend, repeats=self.repeats, draft=draft or None
        )
        name = ", ".join(filter(None, [self.name, drafter])) or f"specphase {self.weights or ''}".strip()
        return Report(name=name, setup=setup)

    def engine_options(self, **others: Unpack[Options]) -> Options:
        return {
            "distributed": False,
            "prefix_cache": False,  # Every mode must read its prompt.
            "quantize": self.weights,
            "draft_quantize": options.keyword(self.draft_quantize),
            "threads": self.threads,
            **others,
        }

    def open_live(
        self, draft: str, shape: DraftShape | None, filler: Sequence[PromptLine] = ()
    ) -> tuple[Engine, options.Resolved]:
        own = self.engine_options(
            shape=shape, max_batch=self.max_batch, max_context=self.max_context, kv_tokens=self.kv_tokens
        )
        return options.open_engine(
            self.target, draft, self.backend, [*self.lines, *filler], raw=self.raw, source=self.source, **own
        )

    def live_setup(self, turns: Sequence[PromptLine]) -> Setup:
        return Setup(
            model=self.target,
            prompts=self.prompts.name if self.prompts else None,
            prompt_count=len(turns),
            max_tokens=self.flags["max_tokens"],
            temperature=self.flags.get("temperature", 0.0),
        )


def run_live(job: Job, record: Path | None) -> list[Report]:
    """What needs no drafter runs on the first engine alone."""
    commands = [parse_command(command) for command in job.llama_cpp]
    for line in job.lines if commands else ():
        params = line.params(job.flags)
        with located(line.where):
            check_params(params)
    runs_prompts = bool(job.batches or (job.lines and job.single))  # Contexts run plain.
    drafters = job.drafters if runs_prompts else [(None, "none")] if job.lengths else []
    _check_drafters(job.target, job.source, drafters if record else drafters[1:])
    turns = _record(job, record) if record else None
    own_shape = None if "auto" in job.shapes else next(iter(job.shapes.values()), None)
    filler = [PromptLine(where=f"--context {n}", content=[at % 50 for at in range(n)]) for n in job.lengths]
    reports = list[Report]()
    for name, draft in drafters:
        engine, resolved = job.open_live(draft, own_shape, filler)
        with engine, _failing_cleanly(), contextlib.ExitStack() as servers:
            start_up, is_first = None if record else seconds_since_start(), not reports
            if job.bandwidth and not isinstance(engine.backend, CpuBackend):
                raise InvalidInputError(f"--bandwidth needs the cpu back end, not {engine.backend.name}")
            contexts = [_ids(own) for own in with_later_turns(engine, filler, job.flags, raw=True)]
            turns = turns or with_later_turns(engine, job.lines, job.flags, raw=job.raw)
            report = job.blank_report(name, job.live_setup(turns), engine, resolved.draft)
            workload = _workload(job, turns, job.flags, job.modes(draft, own_shape))
            if is_first:
                workload, threads = attrs.evolve(workload, contexts=contexts), report.setup.threads
                workload = _with_llama_cpp(workload, commands, Path(job.target), threads, servers)
            traffic = traffic_of(engine) if isinstance(engine.backend, CpuBackend) else None
            report = measure(engine, workload, report, traffic, _progress())
            if is_first:  # The peak is read first, since the bandwidth probe takes memory of its own.
                report = attrs.evolve(report, start_up_s=start_up, peak_rss_mib=peak_rss_mib())
                report = with_limits(engine, report, job.repeats) if job.bandwidth else report
            reports.append(report)
    return reports


def run_replay(
    job: Job, path: Path, limit: int | None, per_task: int | None, budgets: Sequence[int]
) -> list[Report]:
    """Each of the `budgets` adds a mode, with the best static tree of so many nodes."""
    recording = read_recording(path)
    every = [
        prompt_line(text.options | {"prompt": text.prompt, "task": text.task}, f"{path}, text {number}")
        for number, text in enumerate(recording.texts, 1)
    ]
    params, lines = [line.params({}) for line in every], chosen(every, limit, per_task)
    job = attrs.evolve(job, quantize=job.quantize or recording.quantize)
    setup = attrs.evolve(recording.setup, model=job.model or recording.setup.model, prompt_count=len(lines))
    build = functools.partial(ReplayEngine, recording=recording, params=params)
    # States and windows get room for the shape that an engine starts with.
    shapes = [*filter(None, job.shapes.values()), *map(Chain, budgets)]
    adapts = not job.shapes or "auto" in job.shapes
    own_shape = None if adapts else max(shapes, key=lambda shape: len(shape.paths))
    _check_drafters(setup.model, job.source, job.drafters[1:])
    reports = []
    for name, draft in job.drafters:
        own = job.engine_options(shape=own_shape)
        engine, resolved = options.open_engine(
            setup.model, draft, job.backend, source=job.source, build=build, **own
        )
        assert isinstance(engine, ReplayEngine)
        with engine, _failing_cleanly():
            blank = job.blank_report(name, setup, engine, resolved.draft)
            if (blank.setup.backend, blank.setup.threads) != (setup.backend, setup.threads):
                _log.warning(
                    "the target was timed on another back end or thread count, so speeds will be off"
                )
            trees = _best_trees(engine, lines, budgets, blank.name)
            modes = [*job.modes(draft, own_shape), *(Mode(*item) for item in trees.items())]
            spelt = {
                mode: f"tree:{json.dumps(tree.paths, separators=(',', ':'))}" for mode, tree in trees.items()
            }
            blank = attrs.evolve(blank, replayed=True, best_trees=spelt)
            reports.append(measure(engine, _workload(job, lines, {}, modes), blank, progress=_progress()))
    return reports


def _check_drafters(model: str, source: options.Source, drafters: Sequence[tuple[str | None, str]]) -> None:
    """A mistake in a later drafter's name must not come after minutes of measuring."""
    for _, draft in drafters:
        if options.keyword(draft):
            target, opened, _ = open_pretrained(model, parse_drafters(draft), source.hub, source.tokenizer)
            for member in members_of(opened):
                if not isinstance(member, Checkpoint | Drafter):
                    member.pair_with(target)


def _workload(
    job: Job, lines: Sequence[PromptLine], flags: Mapping[str, Any], modes: Sequence[Mode]
) -> Workload:
    return Workload(
        modes=modes,
        params=SamplingParams(**flags),
        prompts=[_ids(line) for line in lines],
        prompt_params=[line.params(flags) for line in lines],
        tasks=[line.task for line in lines] if job.single else [],
        batches=job.batches,
        repeats=job.repeats,
    )


def _ids(line: PromptLine) -> list[int]:
    """Once its turns are spread out, or if it was recorded, a line holds token ids."""
    assert isinstance(line.content, list)
    return line.content


def _record(job: Job, path: Path) -> list[PromptLine]:
    """Return the turns that were recorded."""
    for line in job.lines:
        if (params := line.params(job.flags)).seed is None and not params.greedy:
            raise InvalidInputError(
                f"{line.where}: --record needs a seed, since a replay draws the same noise"
            )
    # States and windows get room for this shape, so that rounds of every size can be timed.
    engine, _ = job.open_live("none", Chain(MAX_DRAFT_TOKENS))
    with engine, _failing_cleanly():
        config, turns = (
            engine.loop.scheduler.config,
            with_later_turns(engine, job.lines, job.flags, raw=job.raw),
        )
        texts = [
            Text(
                task=line.task,
                prompt=_ids(line),
                output=own.token_ids,
                options={**job.flags, **line.sampling},
            )
            for line, own in zip(turns, answers(engine, turns, job.flags), strict=True)
        ]
        recording = Recording(
            setup=job.blank_report(None, job.live_setup(turns), engine, "").setup,
            quantize=job.weights,
            vocab_size=engine.description.vocab_size,
            eos_token_ids=sorted(config.eos_token_ids),
            max_context=min(config.max_context, config.kv_tokens),
            chunk_tokens=config.chunk_tokens,
            costs=measure_costs(engine, texts, SamplingParams(**job.flags)),
            texts=texts,
        )
    write_recording(path, recording)
    return turns


def _best_trees(
    engine: ReplayEngine, lines: Sequence[PromptLine], budgets: Sequence[int], name: str
) -> dict[str, DraftShape]:
    ranked = lines if budgets and engine.has_one_drafter else ()
    texts = [ranks_of(engine, _ids(line), line.params({}), max(budgets)) for line in ranked]
    trees = {f"best tree of {nodes}": tree for nodes in budgets if (tree := best_tree(texts, nodes))}
    if budgets and not trees:
        _log.warning("%.80r gets no best tree, which needs a single drafter that has logits", name)
    return dict(trees)


def _with_llama_cpp(
    workload: Workload,
    commands: list[list[str]],
    file: Path,
    threads: int | None,
    servers: contextlib.ExitStack,
) -> Workload:
    longest = max(map(len, [*workload.prompts, *workload.contexts]))
    most_new = max(own.max_tokens or 0 for own in [workload.params, *workload.prompt_params])
    modes = list(workload.modes)
    for number, command in enumerate(commands, 1):
        name = " ".join(["llama.cpp", *command[1:]])
        name += f" ({number})" if any(mode.name == name for mode in modes) else ""
        server = serving(command, file, threads, longest + most_new + LLAMA_CPP_DRAFT_ROOM)
        modes.append(Mode(name, peer=servers.enter_context(server)))
    return attrs.evolve(workload, modes=modes)


def _progress() -> Any:
    return functools.partial(
        rich.progress.track,
        description="Measuring",
        auto_refresh=False,  # A thread that redraws would take time from the kernels.
        console=rich.console.Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
    )


@contextlib.contextmanager
def _failing_cleanly() -> Iterator[None]:
    try:
        yield
    except RequestFailedError as error:
        print(f"specphase: a request failed: {error}", file=sys.stderr)
        raise typer.Exit(1) from None
