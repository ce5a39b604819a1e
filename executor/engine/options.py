"""An engine's options become the loop's `Config`, with defaults from the model and the back end."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypedDict

from executor.backends.base import Backend
from executor.models.checkpoint import Checkpoint
from executor.models.lora import Lora
from executor.ranks.place import MAX_RANKS
from phases import TABLE, Chain, Config, DrafterCapabilities, DynamicTree, InvalidInputError, Table
from phases.host.params import LogprobsMode, checked_logprobs_mode
from phases.host.shapes import DraftShape
from phases.host.validation import whole_number

# It takes a model's name, the tensors read and the tensors in all.
Progress = Callable[[str, int, int], None]

DEFAULT_SLOWDOWN = 3.0
MAX_PAGE_SIZE = 4096
MAX_PAGES = 1 << 24


class Options(TypedDict, total=False):
    """The model and the back end decide any option that is left out, and any size that is None."""

    shape: DraftShape | None
    draft_len_schedule: Mapping[int, int] | None
    max_context: int | None
    max_batch: int | None
    kv_tokens: int | None
    page_size: int | None
    chunk_tokens: int | None
    max_slowdown: float | None  # None lets every chunk have `chunk_tokens` rows.
    overlap: bool | None
    mixed: bool | None
    prefix_cache: bool
    raise_drafter_errors: bool
    quantize: str | None
    draft_quantize: str | None
    kernels: Sequence[str] | None
    threads: int | None
    lora: Lora | None
    table: Table
    logprobs_mode: LogprobsMode | None
    distributed: bool | None
    rank_timeout: float
    progress: Progress | None
    tensor_parallel: int | None


def configure(target: Checkpoint, backend: Backend, options: Options) -> Config:
    """Settle everything but the default size of the pool, which is known only once the weights are loaded."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise InvalidInputError(
            f"unknown option {min(unknown)!r}; known: {', '.join(Options.__annotations__)}"
        )
    if not isinstance(table := options.get("table", TABLE), Table):
        raise InvalidInputError(f"table must be a Table, not {table!r:.40}")
    checked_logprobs_mode(options.get("logprobs_mode"))

    def number(name: str, default: int, low: int = 1, high: int | None = None) -> int:
        value = options.get(name)
        return default if value is None else whole_number(name, value, low, high)

    context, shape, overlap = target.description.max_context, options.get("shape"), options.get("overlap")
    page_size = number("page_size", 16, high=MAX_PAGE_SIZE)
    config = Config(
        max_context=number("max_context", context, 2, context),
        pages=-(-number("kv_tokens", 2, 2, MAX_PAGES * page_size) // page_size),
        page_size=page_size,
        max_batch=number("max_batch", backend.default_max_batch),
        chunk_tokens=number("chunk_tokens", backend.default_chunk_tokens),
        max_slowdown=options.get("max_slowdown", DEFAULT_SLOWDOWN),
        shape=Chain(1) if shape is None else shape,
        adapt=shape is None,
        draft_len_schedule=options.get("draft_len_schedule"),
        overlap=backend.is_asynchronous if overlap is None else overlap,
        # Another table may have its own way with prompts, which mixing would go around.
        mixed=table is TABLE if (mixed := options.get("mixed")) is None else mixed,
        prefix_cache=options.get("prefix_cache", True),
        raise_drafter_errors=options.get("raise_drafter_errors", False),
        eos_token_ids=target.eos_token_ids,
    )
    check_candidates(config.shape, target.description.vocab_size)
    return config


def tensor_parallel_size(options: Options) -> int:
    size = options.get("tensor_parallel")
    return 1 if size is None else whole_number("tensor_parallel", size, 1, MAX_RANKS)


def check_candidates(shape: DraftShape, vocab_size: int) -> None:
    ranks = shape.top_k if isinstance(shape, DynamicTree) else 1 + max(map(max, shape.paths))
    if ranks > vocab_size:
        raise InvalidInputError("the tree ranks more candidates than the vocabulary has tokens")


def quantization(backend: Backend, options: Options, *, of_drafter: bool) -> str | None:
    option = "draft_quantize" if of_drafter else "quantize"
    value = options.get("draft_quantize", "auto") if of_drafter else options.get("quantize")
    if of_drafter and value == "auto":
        return backend.draft_quantization
    if value is not None and value not in backend.quantizations:
        offered = " or ".join([*map(repr, backend.quantizations), "None"])
        raise InvalidInputError(
            f"on the {backend.name} back end, {option} must be {offered}, not {value!r:.40}"
        )
    return value


def largest_shape(drafter: DrafterCapabilities, backend: Backend) -> DraftShape:
    """Return the most that the planner may draft. A graph runs at its full width, so that stays small."""
    if backend.is_asynchronous:
        return Chain(5)
    return DynamicTree(depth=12, top_k=3, nodes=15) if drafter.cuts_by_confidence else Chain(15)
