"""`specphase chat` holds a conversation in the terminal."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from executor.cli import engine_options as options
from executor.cli import sampling_options as sampling
from executor.cli.prompts_file import PromptLine
from executor.cli.terminal import note, show_reasoning, show_text, summary
from phases import ContextLengthError, InvalidInputError, SamplingParams
from phases.cli.backend_options import BackendOption
from phases.cli.flags import naming_flags
from phases.cli.shape_option import ShapeOption, parse_shape

if TYPE_CHECKING:
    from executor.chat.conversation import Conversation
    from executor.engine.engine import Engine

_CLEAR, _EXIT = "/clear", "/exit"


def chat(
    model: options.ModelOption = options.DEFAULT_MODEL,
    system: sampling.System = None,
    reasoning_effort: Annotated[
        str | None, typer.Option(help="none, low, medium or high, for a model that reasons.")
    ] = None,
    draft: options.DraftOption = options.DEFAULT_DRAFT,
    shape: ShapeOption = "auto",
    backend: BackendOption = "auto",
    quantize: options.QuantizeOption = "none",
    draft_quantize: options.DraftQuantizeOption = "auto",
    revision: options.RevisionOption = None,
    cache_dir: options.CacheDirOption = None,
    tokenizer: options.TokenizerOption = None,
    threads: options.ThreadsOption = None,
    max_context: options.MaxContextOption = None,
    kv_tokens: options.KvTokensOption = None,
    max_tokens: sampling.MaxTokens = None,
    temperature: sampling.Temperature = None,
    top_p: sampling.TopP = None,
    top_k: sampling.TopK = None,
    min_p: sampling.MinP = None,
    repetition_penalty: sampling.RepetitionPenalty = None,
    frequency_penalty: sampling.FrequencyPenalty = None,
    presence_penalty: sampling.PresencePenalty = None,
    seed: sampling.Seed = None,
    stop: sampling.Stop = None,
) -> None:
    """Talk with a model. Its reasoning is dim, and tokens that came from a draft are green.

    Sampling follows the checkpoint's generation_config.json, and is greedy if that recommends nothing.
    """
    from executor.chat.conversation import Conversation

    flags = sampling.sampling_flags(
        max_tokens, temperature, seed, top_p=top_p, top_k=top_k, min_p=min_p, stop=stop,
        repetition_penalty=repetition_penalty, frequency_penalty=frequency_penalty,
        presence_penalty=presence_penalty,
    )  # fmt: skip
    opening = [{"role": "system", "content": system}] if system else []
    greeting = [*opening, {"role": "user", "content": "Hello"}]  # It shows mistakes before any weights load.
    with naming_flags(["reasoning_effort"]):
        Conversation(greeting, reasoning_effort=reasoning_effort)
    if sys.stdin is None:
        raise InvalidInputError("standard input is closed")
    engine, _ = options.open_engine(
        model,
        draft,
        backend,
        [PromptLine(content=greeting)],
        source=options.Source(revision, cache_dir, tokenizer),
        threads=threads,
        shape=parse_shape(shape),
        quantize=options.keyword(quantize),
        draft_quantize=options.keyword(draft_quantize),
        max_batch=1,
        max_context=max_context,
        kv_tokens=kv_tokens,
        distributed=False,
    )
    flags["max_tokens"] = max_tokens or engine.sampling_defaults.get("max_tokens")
    params = SamplingParams(**engine.sampling_defaults | flags)
    messages: list[dict[str, Any]] = opening
    with engine:
        for line in _lines():
            if line.strip() == _CLEAR:
                messages = opening
                continue
            asked = [*messages, {"role": "user", "content": line}]
            try:
                if reply := _answer(engine, Conversation(asked, reasoning_effort=reasoning_effort), params):
                    messages = [*asked, reply]
            except InvalidInputError as error:
                note(
                    f"{error}; {_CLEAR} starts again" if isinstance(error, ContextLengthError) else str(error)
                )


def _lines() -> Iterator[str]:
    """Yield what the user says, until the input ends."""
    if is_typed := sys.stdin.isatty():
        import readline  # Importing it gives `input` line editing and a history.

        readline.parse_and_bind("set enable-bracketed-paste on")  # Pasted lines then make one message.
        note(f"Ctrl-C stops an answer, {_CLEAR} starts again, and {_EXIT} or Ctrl-D leaves")
    while True:
        try:
            line = input("> " if is_typed else "")
        except KeyboardInterrupt:
            if not is_typed:
                raise
            print()
            continue
        except EOFError:
            print(end="\n" if is_typed else "")
            return
        except UnicodeDecodeError as error:
            raise InvalidInputError(f"standard input is not UTF-8 text: {error.reason}") from None
        if line.strip() == _EXIT:
            return
        if line.strip():
            yield line


def _answer(engine: "Engine", conversation: "Conversation", params: SamplingParams) -> dict[str, Any] | None:
    """Show a reply, and return as much of it as was shown. Without any text, the turn is forgotten."""
    reasoning, text, result = "", "", None
    try:
        with contextlib.closing(engine.stream(conversation, params)) as events:
            for event in events:
                show_reasoning(event.reasoning)
                reasoning += event.reasoning
                if event.text and reasoning and not text:
                    show_reasoning("\n\n")
                show_text(event)
                text, result = text + event.text, event.result
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
    print(flush=True)
    if result is None:
        note("the answer was stopped")
    elif result.finish_reason == "error":
        note(f"the request failed: {result.error}")
    else:
        cut = "cut off at " if result.finish_reason == "length" else ""
        typer.secho(cut + summary([result], engine.backend.name), dim=True, err=True)
    return {"role": "assistant", "content": text, "reasoning_content": reasoning} if text else None
