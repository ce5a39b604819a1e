"""Puts an executor together: checks first, then weights, then the KV pool, then warm-up."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

import attrs

from executor.backends.base import Backend, Model
from executor.backends.kernel_table import DRAFTER_PHASES, TARGET_PHASES
from executor.drafters.base import Drafter
from executor.drafters.eagle import EagleDrafter
from executor.drafters.ensemble import Ensemble, check_members, keeps_state
from executor.drafters.lookup import LookupDrafter
from executor.drafters.model import ModelDrafter
from executor.engine.warm_up import warm_up
from executor.models.checkpoint import Checkpoint
from executor.models.head import Head, HeadWeights
from executor.models.tokenization import Tokenizer
from executor.models.vocabulary import TokenizerVocabulary
from executor.models.weights import Stored, Weight, WeightSource
from executor.ranks.peers import Peers
from executor.ranks.settings import settings_of, weights_checksum
from executor.runner.runner import Runner
from executor.runner.sharded import ShardedRunner
from executor.sampling.constraints import Constraints
from executor.sampling.sampler import Sampler
from phases import TABLE, Chain, Config, DrafterCapabilities, DynamicTree, InvalidInputError, Table
from phases.host.shapes import DraftShape
from phases.host.validation import whole_number

OneDraft = Checkpoint | Head | Drafter | str
Draft = OneDraft | Sequence[OneDraft] | None
Progress = Callable[[str, int, int], None]  # A model's name, tensors read, tensors in all.

DEFAULT_SLOWDOWN = 3.0
MAX_PAGE_SIZE = 4096
MAX_PAGES = 1 << 24


class Options(TypedDict, total=False):
    """Leaving one out, or None for a size, lets the model and the back end decide."""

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
    quantize: str | None
    draft_quantize: str | None
    kernels: Sequence[str] | None
    table: Table
    distributed: bool | None
    rank_timeout: float
    progress: Progress | None


def configure(target: Checkpoint, backend: Backend, options: Options) -> Config:
    """Everything but the default size of the pool, which is known only once the weights are loaded."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise InvalidInputError(
            f"unknown option {min(unknown)!r}; known: {', '.join(Options.__annotations__)}"
        )

    if not isinstance(table := options.get("table", TABLE), Table):
        raise InvalidInputError(f"table must be a Table, not {table!r:.40}")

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
        eos_token_ids=target.eos_token_ids,
    )
    _check_candidates(config.shape, target.description.vocab_size)
    return config


def _check_candidates(shape: DraftShape, vocab_size: int) -> None:
    ranks = shape.top_k if isinstance(shape, DynamicTree) else 1 + max(map(max, shape.paths))
    if ranks > vocab_size:
        raise InvalidInputError("the tree ranks more candidates than the vocabulary has tokens")


def assemble(
    target: Checkpoint,
    draft: Draft,
    backend: Backend,
    options: Options,
    tokenizer: Tokenizer | None = None,
    peers: Peers | None = None,
) -> tuple[Runner, Config]:
    options = {"draft_quantize": "auto", "table": TABLE, **options}
    config = configure(target, backend, options)
    wanted, whole = _wanted_drafters(draft), target
    if peers:
        peers.check_same(settings_of(target, wanted, config, backend.name, options))
        peers.check_same({f"row {index}": row for index, row in enumerate(options["table"].rows)})
        share = target.description.sharded(peers.place.rank, peers.place.ranks)
        target = attrs.evolve(target, description=share)
    checkpoints = [target, *(member for member in wanted if isinstance(member, Checkpoint))]
    if head := next((member for member in wanted if isinstance(member, Head)), None):
        checkpoints = list(head.pair_with(target))
        _check_candidates(config.shape, head.config.draft_vocab_size)
    formats = [_quantization(backend, "quantize", options.get("quantize"))]
    formats += [_quantization(backend, "draft_quantize", options["draft_quantize"])]
    kernels = [backend.choose_kernels(target.description, TARGET_PHASES, options.get("kernels"))]
    kernels += [backend.choose_kernels(drafter.description, DRAFTER_PHASES) for drafter in checkpoints[1:]]
    backend.check_fits([checkpoint.description for checkpoint in checkpoints], formats)
    backend.prepare([checkpoint.description for checkpoint in checkpoints])
    sources = [_Counted(c, c.open_weights(), options.get("progress")) for c in checkpoints]
    if peers:
        peers.check_same({"the checksum of the weights": weights_checksum(whole, sources[0].weights)})
        if target.description.is_sharded:
            backend.connect(peers)

    with backend.allocating("the weights"):
        models = [
            backend.load(source.checkpoint.description, source, quantize, own)
            for source, quantize, own in zip(sources, formats, kernels, strict=False)
        ]
    if options.get("kv_tokens") is None:
        pages = _default_pages(checkpoints, backend, config)
        # Equal pools make every rank take the same prompts, and warm up alike.
        config = attrs.evolve(config, pages=min(peers.share(pages)) if peers else pages)
    with backend.allocating(f"a KV pool of {config.kv_tokens} tokens"):
        for model in models:
            model.allocate(1 + config.pages, config.page_size, config.max_context)

    vocabulary = target.description.vocab_size, config.eos_token_ids
    token_table = None if tokenizer is None else TokenizerVocabulary(tokenizer)
    sampler = Sampler(backend, *vocabulary, Constraints(token_table, *vocabulary))
    members = [
        _neural_drafter(models[1], sources[1].weights, sampler) if isinstance(m, Checkpoint | Head) else m
        for m in wanted
    ]
    drafter = Ensemble(members, backend) if len(members) > 1 else next(iter(members), None)
    if drafter is not None and config.adapt:
        config = attrs.evolve(config, shape=largest_shape(drafter.capabilities, backend))
    kind = ShardedRunner if target.description.is_sharded else Runner
    drafter_kernels = [kernel for choice in kernels[1:] for kernel in choice.values()]
    runner = kind(models[0], drafter, sampler, config.page_size, drafter_kernels)
    shape = None if drafter is None else drafter.capabilities.drafted_shape(config.shape)
    with backend.warming_up(shape, config.max_batch) as batch_sizes:
        for batch_size in batch_sizes:
            warm_up(runner, config, options["table"], batch_size, peers.poll if peers else None)
    return runner, config


def _neural_drafter(model: Model[Any], weights: WeightSource, sampler: Sampler) -> Drafter:
    if isinstance(weights, HeadWeights):
        return EagleDrafter(model, weights.token_ids, sampler)
    return ModelDrafter(model, sampler)


def _quantization(backend: Backend, option: str, value: str | None) -> str | None:
    if (option, value) == ("draft_quantize", "auto"):
        return backend.draft_quantization
    if value is not None and value not in backend.quantizations:
        offered = " or ".join([*map(repr, backend.quantizations), "None"])
        raise InvalidInputError(
            f"on the {backend.name} back end, {option} must be {offered}, not {value!r:.40}"
        )
    return value


def largest_shape(drafter: DrafterCapabilities, backend: Backend) -> DraftShape:
    """The most that the planner may draft. A graph always runs at its full width, so that stays small."""
    if backend.is_asynchronous:
        return Chain(5)
    return DynamicTree(depth=12, top_k=3, nodes=15) if drafter.cuts_by_confidence else Chain(15)


def _wanted_drafters(draft: Draft) -> list[Checkpoint | Head | Drafter]:
    if draft is None:
        return []
    listed = draft if isinstance(draft, list | tuple) else [draft]
    wanted = [
        member if isinstance(member, Checkpoint | Head) else _drafter_without_weights(member)
        for member in listed
    ]
    check_members([isinstance(member, Checkpoint | Head) or keeps_state(member) for member in wanted])
    return wanted


def _drafter_without_weights(draft: object) -> Drafter:
    if draft == "lookup":
        return LookupDrafter()
    if not isinstance(draft, Drafter):
        raise InvalidInputError(
            f"draft must be a model, 'lookup', a Drafter, a list of those or None, not {draft!r:.60}"
        )
    if draft.capabilities.needs_target_features:
        raise InvalidInputError("the drafter needs target features, which only an EAGLE-3 head is given")
    return draft


def _default_pages(checkpoints: Sequence[Checkpoint], backend: Backend, config: Config) -> int:
    values = sum(checkpoint.description.kv_values_per_token for checkpoint in checkpoints)
    context = -(-config.max_context // config.page_size) * config.page_size
    tokens = backend.default_kv_tokens(values * backend.kv_dtype.itemsize, context, config.max_batch)
    return max(1, min(tokens // config.page_size, MAX_PAGES))


@attrs.define
class _Counted:
    """Reports progress as a back end reads the weights."""

    checkpoint: Checkpoint
    weights: WeightSource
    _progress: Progress | None
    _read: int = 0

    def read(self, weight: Weight) -> Stored:
        self._read += 1
        if self._progress:
            self._progress(self.checkpoint.name, self._read, len(self.checkpoint.description.weights))
        return self.weights.read(weight)
