"""Defines what every back end provides."""

import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, get_args

import attrs
import torch
from torch import Tensor

from executor.backends import gumbel, host
from executor.backends.batch import Batch
from executor.backends.gumbel import Draws
from executor.backends.kernel_table import MODEL_PHASES, Capability, Choice, choose_kernels
from executor.backends.picks import FusedSampler
from executor.backends.sizes import count_values, format_bytes
from executor.models.description import Description
from executor.models.operations import Operation
from executor.models.weights import Weight, WeightSource
from executor.ranks.group import Group
from executor.ranks.peers import Peers
from phases.contract.buckets import Buckets
from phases.contract.reports import Attention, Forward
from phases.errors import InvalidInputError, Rule, RuleViolationError
from phases.host.shapes import DraftShape
from phases.loop import Reading
from phases.plans import Entry

HOST_POOL_BYTES = 4 << 30  # A default pool on the host is larger only to hold one whole context.
HOST_POOL_SHARE = 0.5  # The rest of the free memory is for activations and for other programs.
POOL_STEP = 256  # A pool that is smaller than the context has a multiple of this many tokens.

Metadata = TypeVar("Metadata")


class Contents(NamedTuple):
    """These are a forward's inputs, on the device."""

    tokens: Tensor  # [rows] int64
    mask: Tensor | None  # [rows, tree columns] bool. It comes with `batch.tree_starts`.
    logit_rows: Tensor | None  # [any number] int64. These rows get logits; None stands for all.
    states: Tensor | None  # [rows, state size]. A draft head takes features from this back end here.


class Outputs(NamedTuple):
    """The caller owns both tensors."""

    logits: Tensor  # [logit rows, vocab] float32
    features: Tensor | None  # [rows, feature size]. Only a model with taps gives them.


class Pools(NamedTuple):
    """These are the sizes of what a model holds for its requests. Each count includes the reserved one."""

    pages: int
    page_size: int
    max_context: int  # No position will reach this.
    window_pages: Mapping[int, int]  # The caches of each of these windows form a page group of this size.
    state_slots: int
    kept_columns: int  # A frozen state keeps the inputs of this many rows.

    def group(self, window: int | None) -> int | None:
        """Names the page group of a window's caches. None is the main one, which has all the others."""
        return window if window in self.window_pages else None

    def pages_for(self, window: int | None) -> int:
        return self.pages if window is None else self.window_pages.get(window, self.pages)


class Model(ABC, Generic[Metadata]):
    """Holds a description, its weights, its KV pools and its recurrent states on one back end.

    As in FlashInfer, `plan` takes host lengths and `run` takes device contents. A plan serves one run.
    """

    has_cheap_head = False  # It only approximates the logits of unlikely tokens.

    def __init__(self, description: Description, kernels: Choice) -> None:
        self.description, self.kernels = description, kernels
        self._held: tuple[Batch, Metadata] | None = None

    def plan(self, batch: Batch) -> None:
        self._held = batch, self._plan(batch)

    def run(
        self, batch: Batch, tokens: Tensor, mask: Tensor | None = None, logit_rows: Tensor | None = None
    ) -> tuple[Tensor, Forward]:
        """Gives the logits alone, for a model that takes no states."""
        outputs, forward = self.run_with_features(batch, Contents(tokens, mask, logit_rows, None))
        return outputs.logits, forward

    def run_with_features(self, batch: Batch, contents: Contents) -> tuple[Outputs, Forward]:
        held, self._held = self._held, None
        if held is None or held[0] != batch:
            detail = f"planned {held[0] if held else 'nothing'}, but ran {batch}"
            raise RuleViolationError(Rule.PLAN_BEFORE_RUN, batch.phase, detail)
        outputs, forward = self._run(batch, held[1], contents)
        if only_appends := self.description.only_appends(batch.level):
            outputs = Outputs(outputs.logits.new_empty(0, self.description.vocab_size), None)
        # Without attention nothing is planned. Recurrent states report their own lengths.
        if only_appends or not self.description.attentions:
            bare = Attention(batch.rows, batch.kv_lens, ())
            forward = attrs.evolve(forward, planned=bare, ran=bare, filler_rows=0)
        return outputs, forward

    @abstractmethod
    def serve(self, batch: Batch) -> None:
        """Run this rank's experts for the other ranks' forward. `batch` has padding, and no rows."""

    def allocate(
        self,
        pages: int,
        page_size: int,
        max_context: int,
        *,
        window_pages: Mapping[int, int] | None = None,
        state_slots: int = 0,
        kept_columns: int = 0,
    ) -> None:
        """Make the KV pools and the state slots. See `Pools`."""
        self._allocate(Pools(pages, page_size, max_context, window_pages or {}, state_slots, kept_columns))

    @abstractmethod
    def move(self, source: Tensor, destination: Tensor, group: int | None = None) -> None:
        """Copy KV in every cache of a page group, as if all were read before any is written.

        Both are [slots] int64, as `page * page_size + offset`.
        """

    @abstractmethod
    def commit(self, slots: Sequence[int], paths: Tensor, lengths: Tensor) -> None:
        """Advance each frozen state by the first `lengths[i]` of the kept columns `paths[i]`, in order.

        `paths` is [slots, any depth] and `lengths` is [slots], both int64 and on the device.
        """

    @abstractmethod
    def copy_states(self, source: Sequence[int], destination: Sequence[int]) -> None:
        """Copy state slots with their lengths but without their kept columns, reading before writing."""

    def check_update(self, weights: Sequence[Weight], source: WeightSource) -> None:
        """Refuses new weights that `update` could not take. Most back ends take any."""

    @abstractmethod
    def update(self, weights: Sequence[Weight], source: WeightSource) -> None:
        """Replace these weights, and whatever was made from them. The KV and the states may be lost.

        A model that borrows from one that was updated must be updated next, if only with no weights.
        """

    def load_and_save_states(self, entries: Sequence[Entry]) -> None:
        """Make the copies that the entries ask for before their forward."""
        uses = [entry.state for entry in entries if entry.state]
        loads = [(use.load, use.slot) for use in uses if use.load]
        if copies := loads + [(use.slot, use.save) for use in uses if use.save]:
            self.copy_states([source for source, _ in copies], [destination for _, destination in copies])

    @abstractmethod
    def _allocate(self, pools: Pools) -> None: ...

    @abstractmethod
    def _plan(self, batch: Batch) -> Metadata: ...

    @abstractmethod
    def _run(self, batch: Batch, metadata: Metadata, contents: Contents, /) -> tuple[Outputs, Forward]:
        """The report's `kernel` and `ran` must come from the code that did the work, never from the plan.

        Its `state_lens` are the slots' own counts of their tokens, from before the rows were added.
        """


class Backend(ABC):
    name: ClassVar[str]
    kv_dtype: ClassVar[torch.dtype]
    device: torch.device
    gpu_capability: Capability | None = None
    group: Group | None = None  # The ranks that share a model exchange its rows in this group.
    local_ranks = 1  # This many ranks share the host's memory.
    operations: ClassVar[tuple[type, ...]] = get_args(Operation)  # It can run these kinds of operation.
    quantizations: ClassVar[tuple[str, ...]] = ()
    draft_quantization: ClassVar[str | None] = None  # `draft_quantize="auto"` stands for this.
    default_max_batch: ClassVar[int] = 32
    default_chunk_tokens: ClassVar[int] = 128
    # Under tensor parallelism, ranks may each take a part of a sum. That halves the collectives, and rounds.
    splits_sums: ClassVar[bool] = True
    supports_mixed = True  # A chunk may share a round's forward.
    is_asynchronous: ClassVar[bool] = False  # Kernels run while the host goes on, so overlap pays.
    fused_sampler: FusedSampler | None = None

    def prepare(self, descriptions: Sequence[Description]) -> None:
        """Refuses a model that this back end cannot run, before any weights load."""
        for description in descriptions:
            self._check_operations(description)

    def _check_operations(self, description: Description) -> None:
        # A subclass is refused too, since it would run as its parent.
        for kind in map(type, description.operations):
            if kind not in self.operations:
                raise InvalidInputError(f"the {self.name} back end cannot run the operation {kind.__name__}")

    def check_fits(self, descriptions: Sequence[Description], quantizations: Sequence[str | None]) -> None:
        """Refuses models whose weights cannot fit, before any load. The target comes first in both."""
        target, *drafters = map(self.weight_bytes, descriptions, quantizations)
        room = self.free_bytes() - sum(drafters)
        if target <= room:
            return
        fitting = [name for name in self.quantizations if self.weight_bytes(descriptions[0], name) <= room]
        advice = f"set quantize to {fitting[0]}, or use" if fitting else "use"
        raise InvalidInputError(
            f"out of memory on {self.device}: the weights need {format_bytes(target + sum(drafters))}, and "
            f"{format_bytes(room + sum(drafters))} are free: {advice} a smaller model"
        )

    def weight_bytes(self, description: Description, quantize: str | None) -> int:
        """Estimates what the loaded weights take. It errs low, so that no model that fits is refused."""
        return self.kv_dtype.itemsize * count_values(description.weights)

    def free_bytes(self) -> int:
        """Counts the memory that this rank may still take on the device."""
        return host.free_memory() // self.local_ranks

    def connect(self, peers: Peers) -> None:
        """Every rank calls this before it loads a model that is sharded."""
        self.group = peers.group

    def choose_kernels(
        self,
        description: Description,
        phases: Sequence[str] = MODEL_PHASES,
        allowed: Collection[str] | None = None,
    ) -> Choice:
        return choose_kernels(description, self.name, self.gpu_capability, phases, allowed)

    def load(
        self,
        description: Description,
        weights: WeightSource,
        quantize: str | None = None,
        kernels: Choice | None = None,
        target: Model[Any] | None = None,
    ) -> Model[Any]:
        """`quantize` is one of `quantizations`.

        A head that borrows weights or reads KV gets them from `target`, whose pools are allocated first.
        """
        self._check_operations(description)
        return self._load(description, weights, quantize, kernels or self.choose_kernels(description), target)

    @abstractmethod
    def _load(
        self,
        description: Description,
        weights: WeightSource,
        quantize: str | None,
        kernels: Choice,
        target: Any,
    ) -> Model[Any]: ...

    def in_use(self) -> contextlib.AbstractContextManager[object]:
        """Surrounds start-up and each step, on whichever thread takes them."""
        return torch.inference_mode()

    def default_kv_tokens(
        self, bytes_per_token: int, max_context: int, max_batch: int, fixed_bytes: int = 0
    ) -> int:
        """Sizes the pool from what the weights leave free, since the prefix cache fills it all in time.

        State slots and the windows' page groups take `fixed_bytes` of the same budget.
        """
        free = self.free_bytes()
        budget = self._pool_bytes(free, fixed_bytes + max_context * bytes_per_token)
        tokens = (budget - fixed_bytes) // bytes_per_token
        if tokens >= max_context:
            return min(tokens, max_batch * max_context)
        if tokens < POOL_STEP:
            raise InvalidInputError(
                f"out of memory on {self.device}: the weights leave {format_bytes(free)}, too little for KV"
            )
        tokens -= tokens % POOL_STEP
        logging.getLogger("specphase").warning(
            f"a context of {tokens} tokens fits, not the whole {max_context}: the KV pool takes "
            f"{format_bytes(tokens * bytes_per_token)} of the {format_bytes(free)} that are free on "
            f"{self.device}; set kv_tokens to give it more"
        )
        return tokens

    def pool_budget(self, needed_bytes: int = 0) -> int:
        """Counts the bytes that all pools may take by default. A need can raise that, if memory allows."""
        return self._pool_bytes(self.free_bytes(), needed_bytes)

    def _pool_bytes(self, free: int, context_bytes: int) -> int:
        return min(int(free * HOST_POOL_SHARE), max(context_bytes, HOST_POOL_BYTES))

    @property
    def buckets(self) -> Buckets:
        """Warm-up has captured graphs of these sizes."""
        return Buckets()

    @contextlib.contextmanager
    def warming_up(
        self, shape: DraftShape | None, max_batch: int, narrower: Sequence[DraftShape] = ()
    ) -> Iterator[Sequence[int]]:
        """Gives the batch sizes to run through the table before the first request, in each shape."""
        yield ()

    @contextlib.contextmanager
    def allocating(self, what: str) -> Iterator[None]:
        """Turn a lack of memory at start-up into a message."""
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            # Torch's host allocator raises a plain RuntimeError.
            if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
                advice = "lower kv_tokens or max_batch, or use a smaller model"
                raise InvalidInputError(f"out of memory on {self.device} for {what}: {advice}") from error
            raise

    def choose(self, logits: Tensor, draws: Draws | None, count: int) -> Tensor:
        """Gives each row's best tokens as [rows, count] int64, best first. `draws` adds the noise."""
        return gumbel.choose(logits, draws, count)

    def log_normalizers(self, logits: Tensor) -> Tensor:
        """Gives what each row's logits exceed its log-probabilities by, as [rows] float32."""
        return logits.logsumexp(-1)

    def finite_rows(self, logits: Tensor) -> Tensor:
        """Says which rows have a finite logit and no NaN or +inf, as [rows] bool on the device."""
        return logits.amax(-1).isfinite()  # A maximum is NaN if any value is.

    def upload(self, values: Sequence[Any], dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)

    def download(self, *tensors: Tensor) -> Callable[[], list[Any]]:
        """Start a copy to the host. Calling the result waits for it and gives nested lists."""
        return lambda: [tensor.tolist() for tensor in tensors]

    def stopwatch(self) -> Callable[[], Reading]:
        """See `phases.loop.Stopwatch`. Only an asynchronous back end is asked."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027 - Most back ends hold nothing beyond their models.
        """Give back threads and workspaces."""
