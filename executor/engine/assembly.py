"""An executor is put together in order: checks, weights, the drafter, the pools and warm-up."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from executor.backends.base import Backend, Model
from executor.backends.kernel_table import DRAFTER_PHASES, TARGET_PHASES, Choice
from executor.drafters.logits import USERS_KERNEL, LogitsDrafter
from executor.engine.drafters import Draft, Member, Unloaded, build_drafter, members_of
from executor.engine.options import (
    Options,
    Progress,
    check_candidates,
    configure,
    largest_shape,
    quantization,
    tensor_parallel_size,
)
from executor.engine.pools import allocate_pools, grouped_windows, size_pools
from executor.engine.warm_up import narrower_chains, warm_up
from executor.models.checkpoint import Checkpoint
from executor.models.description import Description
from executor.models.division import divided
from executor.models.head import Head
from executor.models.shares import Shares
from executor.models.tokenization import Tokenizer
from executor.models.vocabulary import TokenizerVocabulary
from executor.models.weights import Stored, Weight, WeightSource
from executor.ranks.peers import Peers
from executor.ranks.place import Place
from executor.ranks.settings import settings_of, weights_checksum
from executor.runner.runner import Runner
from executor.runner.sharded import ShardedRunner
from executor.sampling.constraints import Constraints
from executor.sampling.sampler import Sampler
from phases import TABLE, Config, DrafterCapabilities, InvalidInputError
from phases.host.validation import whole_number


@attrs.frozen
class _ModelSpec:
    """A spec says how to load the target, or the drafter that has weights."""

    checkpoint: Checkpoint
    quantize: str | None
    kernels: Choice


def assemble(
    target: Checkpoint,
    draft: Draft,
    backend: Backend,
    options: Options,
    tokenizer: Tokenizer | None = None,
    peers: Peers | None = None,
    on_load: Callable[[Checkpoint, WeightSource, Model[Any]], None] = lambda *_: None,
) -> tuple[Runner, Config]:
    """`on_load` is told of the target, and then of the drafter if that has weights."""
    config = configure(target, backend, options)
    members, table = members_of(draft), options.get("table", TABLE)
    own_share = target
    if peers:
        settings = settings_of(target, members, config, backend.name, {"draft_quantize": "auto", **options})
        settings["tensor_parallel"] = tensor_parallel_size(options)
        peers.check_same(settings | {f"row {index}": row for index, row in enumerate(table.rows)})
        own_share = _own_share(target, members, backend, options, peers.place)

    # Whatever can be refused is refused before any weights load.
    specs = _specify_models(own_share, members, config, backend, options)
    descriptions = [spec.checkpoint.description for spec in specs]
    backend.check_fits(descriptions, [spec.quantize for spec in specs])
    backend.prepare(descriptions)
    weights = [spec.checkpoint.open_weights() for spec in specs]
    if peers:
        checksum = weights_checksum(target, weights[0], lightly=own_share.description.is_divided)
        peers.check_same({"the checksum of the weights": checksum})
        if own_share.description.is_sharded:
            backend.connect(peers)

    models: list[Model[Any]] = []
    for spec, own in zip(specs, weights, strict=True):
        models.append(_load(spec, own, backend, options.get("progress"), next(iter(models), None)))
        on_load(spec.checkpoint, own, models[-1])
    windows = [grouped_windows(description, config, options) for description in descriptions]
    sampler = _sampler(backend, target.description.vocab_size, config, tokenizer)
    drafter = build_drafter(members, (models[1], weights[1]) if models[1:] else None, sampler, windows[-1])
    if drafter is not None and config.adapt:
        config = attrs.evolve(config, shape=largest_shape(drafter.capabilities, backend))
    if drafter is not None and drafter.capabilities.block_rows > config.max_rows and windows[-1]:
        config = attrs.evolve(config, max_draft_rows=drafter.capabilities.block_rows)
    config = size_pools(descriptions, config, backend, options, peers)
    with backend.allocating(f"a KV pool of {config.kv_tokens} tokens"):
        for model, own_windows in zip(models, windows, strict=True):
            allocate_pools(model, config, windows[0] if model.description.reads_target_kv else own_windows)

    runner_type = ShardedRunner if own_share.description.is_sharded else Runner
    drafter_kernels = [kernel for spec in specs[1:] for kernel in spec.kernels.values()]
    drafter_kernels += [USERS_KERNEL for member in members if isinstance(member, LogitsDrafter)]
    runner = runner_type(models[0], drafter, sampler, config.page_size, drafter_kernels, windows[0])

    shape = None if drafter is None else drafter.capabilities.drafted_shape(config.shape)
    narrower = narrower_chains(shape) if shape is not None and config.adapt else []
    configs = [config, *(attrs.evolve(config, shape=own) for own in narrower)]
    with backend.warming_up(shape, config.max_batch, narrower) as batch_sizes:
        for batch_size, own_config in itertools.product(batch_sizes, configs):
            warm_up(runner, own_config, table, batch_size, peers.poll if peers else None)
    runner.capabilities = attrs.evolve(runner.capabilities, buckets=backend.buckets)
    return runner, config


def _own_share(
    target: Checkpoint, members: Sequence[Member], backend: Backend, options: Options, place: Place
) -> Checkpoint:
    if tensor_parallel_size(options) == 1:
        return attrs.evolve(target, description=target.description.sharded(place.rank, place.ranks))
    for member in members:
        if isinstance(member, Head) and member.config.describe().reads_target_kv:
            raise InvalidInputError(
                f"{member.name} reads all of the target's KV, which tensor parallelism divides"
            )
    description = divided(target.description, place.rank, place.ranks, splits_sums=backend.splits_sums)
    return attrs.evolve(target, description=description, open_weights=lambda: Shares(target.open_weights()))


def _specify_models(
    target: Checkpoint, members: Sequence[Member], config: Config, backend: Backend, options: Options
) -> list[_ModelSpec]:
    """Return the specs of the models to load, with the target's first."""
    drafter = next((member for member in members if isinstance(member, Unloaded)), None)
    if isinstance(drafter, Head):
        check_candidates(config.shape, drafter.config.draft_vocab_size)
    if drafter is not None and not isinstance(drafter, Checkpoint):
        target, drafter = drafter.pair_with(target)
    for own in (member.capabilities for member in members if not isinstance(member, Unloaded)):
        if own.feature_layers:
            target = attrs.evolve(target, description=_with_features(target.description, own))
    quantize = quantization(backend, options, of_drafter=False)
    draft_quantize = quantization(backend, options, of_drafter=True)
    kernels = backend.choose_kernels(target.description, TARGET_PHASES, options.get("kernels"))
    specs = [_ModelSpec(target, quantize, kernels)]
    if drafter is not None:
        drafter = attrs.evolve(drafter, description=attrs.evolve(drafter.description, only_drafts=True))
        specs.append(
            _ModelSpec(drafter, draft_quantize, backend.choose_kernels(drafter.description, DRAFTER_PHASES))
        )
    return specs


def _with_features(target: Description, drafter: DrafterCapabilities) -> Description:
    """As in transformers' `hidden_states`, 0 is the embedding, and the last comes after the final norm."""
    layers = [whole_number("a feature layer", layer, 0, target.layers) for layer in drafter.feature_layers]
    if layers != sorted(set(layers)):
        raise InvalidInputError(f"feature_layers must be in rising order, and {layers} are not")
    tapped = target.tapped([layer for layer in layers if layer < target.layers])
    tapped = tapped.tapped_at_the_end() if target.layers in layers else tapped
    if tapped.feature_size != drafter.feature_size:
        raise InvalidInputError(
            f"the drafter's feature_size is {drafter.feature_size}, but layers {layers} of the target "
            f"give {tapped.feature_size} features"
        )
    return tapped


def _load(
    spec: _ModelSpec,
    weights: WeightSource,
    backend: Backend,
    progress: Progress | None,
    target: Model[Any] | None,
) -> Model[Any]:
    source = weights if progress is None else _Counted(spec.checkpoint, weights, progress)
    with backend.allocating("the weights"):
        return backend.load(spec.checkpoint.description, source, spec.quantize, spec.kernels, target)


def _sampler(backend: Backend, vocab_size: int, config: Config, tokenizer: Tokenizer | None) -> Sampler:
    vocabulary = None if tokenizer is None else TokenizerVocabulary(tokenizer)
    constraints = Constraints(vocabulary, vocab_size, config.eos_token_ids)
    return Sampler(backend, vocab_size, config.eos_token_ids, constraints)


@attrs.define
class _Counted:
    """This wrapper reports progress as a back end reads the weights."""

    _checkpoint: Checkpoint
    _weights: WeightSource
    _progress: Progress
    _read: int = 0

    def read(self, weight: Weight) -> Stored:
        self._read += 1
        self._progress(self._checkpoint.name, self._read, len(self._checkpoint.description.weights))
        return self._weights.read(weight)
