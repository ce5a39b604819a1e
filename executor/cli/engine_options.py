"""The options that choose an engine, shared by the commands that run one."""

import contextlib
import gc
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Unpack

import typer

from executor.cli.prompts_file import PromptLine
from executor.ranks.place import Place
from phases import Config, InvalidInputError, SamplingParams
from phases.scheduling.intake import check_request

if TYPE_CHECKING:
    from executor.drafters.base import Drafter
    from executor.engine.assembly import Options, Progress
    from executor.engine.engine import Engine

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"

ModelOption = Annotated[str, typer.Option(help="The target: a hub id or a directory.")]
DraftOption = Annotated[
    str,
    typer.Option(help="The drafter: a hub id, a directory, lookup or none. Separate several with commas."),
]
QuantizeOption = Annotated[str, typer.Option(help="The target's weights: none, int8 or int4.")]
DraftQuantizeOption = Annotated[str, typer.Option(help="The drafter's weights: auto, none, int8 or int4.")]
RankTimeoutOption = Annotated[float, typer.Option(help="Under torchrun: seconds to wait for another rank.")]
RawOption = Annotated[bool, typer.Option("--raw", help="Continue the text as it is, with no chat template.")]
MaxTokensOption = Annotated[int, typer.Option(help="The most new tokens for each prompt.")]
TemperatureOption = Annotated[float, typer.Option(help="0 is greedy.")]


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
    more_drafters: Sequence["Drafter"] = (),
    **options: Unpack["Options"],
) -> tuple["Engine", list[list[int]]]:
    """The engine, and the prompts as token ids. They are checked before any weights load."""
    # These imports make millions of objects that live on, and the collector would spend a second on them.
    gc.disable()
    import huggingface_hub.utils

    from executor.backends import open_backend
    from executor.engine.engine import Engine
    from executor.engine.pretrained import open_pretrained
    from executor.models.tokenization import encode

    gc.freeze()
    gc.enable()
    if not sys.stderr.isatty():
        huggingface_hub.utils.disable_progress_bars()  # type: ignore[attr-defined]
    place = Place.from_options(options)
    opened = open_backend(backend.strip().lower(), place)
    drafts = ["lookup" if keyword(name) == "lookup" else name for name in draft.split(",")]
    target, drafter, tokenizer = open_pretrained(
        model, [*(drafts if keyword(draft) else ()), *more_drafters] or None
    )
    context, vocab_size = target.description.max_context, target.description.vocab_size
    encoded = []
    for line in prompts:
        chat: Any = [{"role": "user", "content": line.content}]
        try:
            ids = encode(
                chat if isinstance(line.content, str) and not raw else line.content, tokenizer, context
            )
            encoded.append(
                check_request(ids, SamplingParams(), Config(max_context=context, pages=context), vocab_size)
            )
        except InvalidInputError as error:
            raise InvalidInputError(f"{line.where}: {error}" if line.where else str(error)) from None
    with _loading_bars(shown=sys.stderr.isatty() and place.rank == 0) as options["progress"]:
        return Engine(target, draft=drafter, backend=opened, tokenizer=tokenizer, **options), encoded


@contextlib.contextmanager
def _loading_bars(*, shown: bool) -> Iterator["Progress"]:
    import rich.console
    import rich.markup
    import rich.progress

    bars = rich.progress.Progress(
        console=rich.console.Console(stderr=True), transient=True, disable=not shown
    )
    tasks: dict[str, rich.progress.TaskID] = {}

    def report(name: str, done: int, total: int) -> None:
        if name not in tasks:
            bars.start()  # Not sooner: downloads draw their own bars.
            tasks[name] = bars.add_task(f"Loading {rich.markup.escape(name)}", total=total)
        bars.update(tasks[name], completed=done)

    try:
        yield report
    finally:
        if tasks:
            bars.stop()
