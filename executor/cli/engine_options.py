"""These options choose an engine, and the commands that run one share them."""

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Unpack

import attrs
import typer

from executor.cli.draft_option import parse_drafters
from executor.cli.prompts_file import PromptLine, located
from executor.ranks.place import Place
from phases import Config, InvalidInputError, SamplingParams
from phases.cli.flags import naming_flags
from phases.scheduling.intake import check_request

if TYPE_CHECKING:
    from executor.drafters.base import Drafter
    from executor.engine.engine import Engine
    from executor.engine.options import Options, Progress
    from executor.models.hub import HubOptions

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "auto"
# Every command that opens an engine has these as flags, so the engine's advice may name them.
ENGINE_FLAGS = (
    "model", "draft", "shape", "backend", "quantize", "draft_quantize", "max_batch", "max_context",
    "kv_tokens", "revision", "cache_dir", "threads",
)  # fmt: skip

ModelOption = Annotated[
    str, typer.Option(help="The target: a hub id, a directory, a GGUF file or organisation/model:Q4_K_M.")
]
DraftOption = Annotated[
    str,
    typer.Option(
        help="The drafter: auto, lookup, lookup:FILE, mtp, self:0-7,20-23, module:name, none, or a model "
        "as for --model. Commas join several."
    ),
]
QuantizeOption = Annotated[str, typer.Option(help="The target's weights: none, int8, q4_k or int4.")]
DraftQuantizeOption = Annotated[str, typer.Option(help="The drafter's weights: auto, or as for --quantize.")]
RevisionOption = Annotated[str | None, typer.Option(help="The target's branch, tag or commit on the hub.")]
CacheDirOption = Annotated[Path | None, typer.Option(help="Keep what comes from the hub in this folder.")]
TokenizerOption = Annotated[
    str | None, typer.Option(help="Take the tokenizer from here, named as --model is.")
]
ThreadsOption = Annotated[
    int | None, typer.Option(help="The cpu back end's threads.", show_default="the cores")
]
RankTimeoutOption = Annotated[float, typer.Option(help="Under torchrun: seconds to wait for another rank.")]
TensorParallelOption = Annotated[
    int | None, typer.Option(help="Under torchrun: divide the model among this many ranks, which is all.")
]
RawOption = Annotated[bool, typer.Option("--raw", help="Continue the text as it is, with no chat template.")]
MaxBatchOption = Annotated[int | None, typer.Option(help="Requests that run at once.")]
MaxContextOption = Annotated[int | None, typer.Option(help="The most tokens of a request, prompt included.")]
KvTokensOption = Annotated[int | None, typer.Option(help="The size of the KV pool.")]
TemperatureOption = Annotated[float | None, typer.Option(help="0 is greedy.", show_default="0")]


@attrs.frozen
class Resolved:
    prompts: list[list[int]]
    draft: str  # This names the drafters that `auto` stood for.


@attrs.frozen
class Source:
    """These flags say where a model's files come from."""

    revision: str | None = None
    cache_dir: Path | None = None
    tokenizer: str | None = None

    @property
    def hub(self) -> "HubOptions":
        from executor.models.hub import HubOptions

        return HubOptions(self.revision, self.cache_dir)

    def fingerprints(self, model: str) -> dict[str, str | None]:
        with _importing():
            from executor.models.fingerprint import fingerprint
            from executor.models.gguf.locate import open_files, open_tokenizer_files
        with naming_flags(ENGINE_FLAGS):
            files = open_files(model, self.hub)
            others = None if self.tokenizer is None else open_tokenizer_files(self.tokenizer, model, self.hub)
        tokenizer = None if others is None else fingerprint(others, with_weights=False)
        return {"model": fingerprint(files), "tokenizer": tokenizer}


_USUAL_SOURCE = Source()


def keyword(value: str) -> str | None:
    word = value.strip().lower()
    return None if word == "none" else word


def open_engine(
    model: str,
    draft: str,
    backend: str,
    prompts: Sequence[PromptLine] = (),
    *,
    raw: bool = False,
    source: Source = _USUAL_SOURCE,
    more_drafters: Sequence["Drafter"] = (),
    build: Callable[..., "Engine"] | None = None,
    **options: Unpack["Options"],
) -> tuple["Engine", Resolved]:
    """The prompts are checked before any weights load. Under torchrun, a command joins the other ranks."""
    with _importing():
        from executor.backends import open_backend
        from executor.engine.engine import Engine
        from executor.engine.pretrained import open_pretrained
        from executor.models.tokenization import encode
    place = Place.from_environment() if options.setdefault("distributed", True) else Place()
    flags = {*ENGINE_FLAGS, *options} - {"distributed"}
    wanted = parse_drafters(draft) if keyword(draft) is not None else []
    with naming_flags(flags):
        opened = open_backend(backend.strip().lower(), place, options.pop("threads", None))
        target, drafters, tokenizer = open_pretrained(
            model, [*wanted, *more_drafters] or None, source.hub, source.tokenizer
        )
    context, vocab_size = target.description.max_context, target.description.vocab_size
    config, encoded = Config(max_context=context, pages=context), []
    for line in prompts:
        with located(line.where), advising_raw(line):
            ids = encode(line.prompt(raw=raw), tokenizer, context)
            encoded.append(check_request(ids, SamplingParams(), config, vocab_size))
    shown = sys.stderr.isatty() and place.rank == 0
    with naming_flags(flags), _loading_bars(shown=shown) as options["progress"]:
        engine = (build or Engine)(target, draft=drafters, backend=opened, tokenizer=tokenizer, **options)
    listed = drafters if isinstance(drafters, list) else []
    return engine, Resolved(encoded, ",".join(str(getattr(each, "name", each)) for each in listed))


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """The engine's imports make millions of lasting objects, on which the collector would spend a second."""
    gc.disable()
    import huggingface_hub.utils

    yield
    gc.freeze()
    gc.enable()
    if not sys.stderr.isatty():
        huggingface_hub.utils.disable_progress_bars()  # type: ignore[attr-defined]


@contextlib.contextmanager
def advising_raw(line: PromptLine) -> Iterator[None]:
    try:
        yield
    except InvalidInputError as error:
        if isinstance(line.content, str) and line.system is None and "chat template" in str(error):
            error.args = (f"{error} (--raw leaves the template out)",)
        raise


@contextlib.contextmanager
def _loading_bars(*, shown: bool) -> Iterator["Progress | None"]:
    if not shown:
        yield None
        return
    import rich.console
    import rich.markup
    import rich.progress

    bars = rich.progress.Progress(console=rich.console.Console(stderr=True), transient=True)
    tasks: dict[str, rich.progress.TaskID] = {}

    def report(name: str, done: int, total: int) -> None:
        if name not in tasks:
            bars.start()  # It starts no sooner, since downloads draw their own bars.
            tasks[name] = bars.add_task(f"Loading {rich.markup.escape(name)}", total=total)
        bars.update(tasks[name], completed=done)

    try:
        yield report
    finally:
        if tasks:
            bars.stop()
