"""The engine takes prompts and gives results."""

import contextlib
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Self, Unpack

import attrs
import numpy as np
from torch import Tensor
from torch.nn import Module

from executor.backends import open_backend
from executor.backends.base import Backend
from executor.chat.reader import ReplyReader
from executor.engine.assembly import assemble
from executor.engine.drafters import Draft
from executor.engine.in_memory import open_in_memory
from executor.engine.intake import Array, Intake, Prepared, Prompt, each_choice
from executor.engine.options import Options, largest_shape, tensor_parallel_size
from executor.engine.pretrained import NamedDraft, open_pretrained, resolve_auto
from executor.engine.progress import ProgressBar
from executor.engine.scoring import Completion, score
from executor.engine.turns import Turns
from executor.engine.updater import Updater
from executor.models.checkpoint import Checkpoint
from executor.models.hub import HubOptions
from executor.models.lora import Lora, adapter_folder
from executor.models.tensor_weights import Tensors
from executor.models.tokenization import Tokenizer
from executor.ranks.peers import Peers
from executor.ranks.place import DEFAULT_TIMEOUT, Place
from executor.ranks.relay import relay
from phases import (
    TABLE,
    Config,
    ContextLengthError,
    DrafterCapabilities,
    Event,
    Executor,
    InvalidInputError,
    Loop,
    PoolUse,
    RankError,
    Result,
    SamplingParams,
    Step,
    Table,
    TokenLogprob,
)
from phases.host.shapes import DraftShape
from phases.host.validation import real_number
from phases.mirror import Mirror

_DEFAULT_PARAMS = SamplingParams()


class Engine:
    """Built from parts, it needs no download; without a tokenizer it takes token ids and gives no text.

    Any number of threads may use it. Under `torchrun` it is one rank, and every rank must take each step.
    """

    def __init__(
        self,
        target: Checkpoint,
        *,
        draft: Draft = None,
        backend: str | Backend = "auto",
        tokenizer: Tokenizer | None = None,
        **options: Unpack[Options],
    ) -> None:
        if not isinstance(target, Checkpoint):
            raise InvalidInputError("Engine takes a Checkpoint; for a hub id use Engine.from_pretrained")
        target, draft = target.with_eos_of(tokenizer), resolve_auto(draft, target, tokenizer)
        updater, target = Updater.starting_with(target, options.get("lora"))
        self.description, self.tokenizer = target.description, tokenizer
        self.sampling_defaults = dict(target.sampling_defaults)  # The engine itself never applies them.
        self.tensor_parallel, distributed = tensor_parallel_size(options), options.get("distributed")
        if self.tensor_parallel > 1:
            place = Place.for_tensor_parallel(self.tensor_parallel, distributed)
        else:
            place = Place.for_engine(distributed, has_experts=bool(target.description.mixtures))
        timeout = real_number("rank_timeout", options.get("rank_timeout", DEFAULT_TIMEOUT), 0.1, 1e6)
        self.rank, self.ranks = place.rank, place.ranks
        self.peers: Peers | None = None
        if (threads := options.get("threads")) is not None and isinstance(backend, Backend):
            raise InvalidInputError("a back end that is built has its threads: give CpuBackend(threads=)")
        self.backend = backend if isinstance(backend, Backend) else open_backend(backend, place, threads)
        try:
            self.peers = Peers(place, timeout) if place.ranks > 1 else None
            with self.backend.in_use():
                runner, config = assemble(
                    target, draft, self.backend, options, tokenizer, self.peers, updater.add
                )
            if self.peers:
                self.peers.finish_starting()
        except BaseException:
            self._drop_out()
            self.backend.close()
            raise
        self.constraints, self._vocabulary = runner.constraints, runner.constraints.vocabulary
        self.intake = Intake(tokenizer, runner.constraints, options.get("logprobs_mode"))
        self._loop: Loop | None = self._new_loop(runner, config, options.get("table", TABLE))
        self.loop.mirror = Mirror() if self.tensor_parallel > 1 else None
        self._undelivered: list[Event] = []  # `step` has yet to return these.
        self._inboxes: dict[int, deque[Event]] = {}  # Calls of `generate` and `stream` read these requests.
        self._readers: dict[int, ReplyReader] = {}
        self._updater: Updater | None = updater
        self._turns = Turns()

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        *,
        draft: NamedDraft = None,
        backend: str | Backend = "auto",
        revision: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        tokenizer: Tokenizer | str | os.PathLike[str] | None = None,
        **options: Unpack[Options],
    ) -> Self:
        """`model`, and `draft` unless it is "lookup", name a hub id, a directory or a GGUF file.

        `revision` is the target's alone, and `cache_dir` keeps everything that is downloaded.
        """
        target, opened, loaded = open_pretrained(model, draft, HubOptions(revision, cache_dir), tokenizer)
        if cache_dir and isinstance(lora := options.get("lora"), str | os.PathLike):
            options["lora"] = adapter_folder(lora, HubOptions(cache_dir=cache_dir))
        return cls(target, draft=opened, backend=backend, tokenizer=loaded, **options)

    @classmethod
    def from_model(
        cls,
        model: Module,
        tokenizer: Tokenizer | None = None,
        *,
        draft: NamedDraft | Module = None,
        backend: str | Backend = "auto",
        **options: Unpack[Options],
    ) -> Self:
        """Copy the weights of a transformers or PEFT model in memory. `draft` may be a transformers model."""
        target, opened, adapter = open_in_memory(model, draft, tokenizer, options.get("lora"))
        options["lora"] = adapter
        return cls(target, draft=opened, backend=backend, tokenizer=tokenizer, **options)

    @property
    def loop(self) -> Loop:
        """Return the state machine, for observers such as `TraceWriter`."""
        if self._loop is None:
            raise InvalidInputError("the engine is closed")
        return self._loop

    @property
    def phase(self) -> str:
        """Return the phase of the last step."""
        return self.loop.phase

    @property
    def busy(self) -> bool:
        """Say whether `step` has anything to do or report. Only a step tells of another rank's new work."""
        return self.loop.busy or bool(self._undelivered)

    @property
    def pool(self) -> PoolUse:
        return self.loop.scheduler.ledger.use

    def observe(self, observer: Callable[[Step], None]) -> None:
        """From now on, call `observer` with each transition, its plan, its outcome and its picks."""
        self.loop.observers.append(observer)

    def check(self, prompt: Prompt, params: SamplingParams = _DEFAULT_PARAMS) -> list[int]:
        """Return the prompt's token ids, if `submit` would take the request. It never waits for a step."""
        return self.intake.prepare([(prompt, params)], self.loop)[0].prompt

    def encode(self, prompt: Prompt, *, limit: int | None = None) -> list[int]:
        """Return the prompt's token ids, whether or not they fit. Past `limit`, it is refused early."""
        ids = self.intake.encode(prompt, sys.maxsize if limit is None else limit)
        if limit is not None and len(ids) > limit:
            raise ContextLengthError(f"the prompt has {len(ids)} tokens; the limit is {limit}")
        return ids

    def token_bytes(self, token: int) -> bytes:
        """Return the bytes that a token adds to the text, which may be part of a character."""
        if self._vocabulary is None:
            raise InvalidInputError("this engine has no tokenizer")
        return self._vocabulary.token_bytes(token)

    def generate(
        self,
        prompts: Sequence[Prompt] | Array,
        params: SamplingParams | Sequence[SamplingParams] = _DEFAULT_PARAMS,
        *,
        progress: bool | None = None,
    ) -> list[Result]:
        """Return results in the prompts' order, `n` for each. If any prompt is refused, none runs.

        Unless `progress` says otherwise, a batch that takes long shows a bar in a terminal.
        """
        if isinstance(prompts, Tensor | np.ndarray) and prompts.ndim == 2:
            prompts = prompts.tolist()
        if not isinstance(prompts, list | tuple):
            raise InvalidInputError(f"generate takes a list of prompts, not {type(prompts).__name__}")
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise InvalidInputError(f"there are {len(prompts)} prompts but {len(each)} SamplingParams")
        requests = each_choice(zip(prompts, each, strict=True))
        running = self._run(self.intake.prepare(requests, self.loop))
        bar, results = ProgressBar(len(requests), progress if self.rank == 0 else False), {}
        with contextlib.closing(bar), contextlib.closing(running):
            for event in running:
                bar.advance(event.result is not None, len(event.token_ids))
                if event.result is not None:
                    results[event.request_id] = event.result
        return [results[request] for request in sorted(results)]

    def score(self, prompt: Prompt, completion: Completion, *, top: int = 0) -> list[TokenLogprob]:
        """Return the raw logprob of each token of the completion, with `top` alternatives."""
        return self.score_batch([(prompt, completion)], top=top)[0]

    def score_batch(
        self, pairs: Iterable[tuple[Prompt, Completion]], *, top: int = 0
    ) -> list[list[TokenLogprob]]:
        return score(self, pairs, top)

    def stream(
        self, prompt: Prompt, params: SamplingParams = _DEFAULT_PARAMS
    ) -> Generator[Event, None, None]:
        """Yield one request's events. Closing or dropping the iterator aborts the request."""
        return self._run(self.intake.prepare([(prompt, params)], self.loop))

    def submit(self, prompt: Prompt, params: SamplingParams = _DEFAULT_PARAMS) -> int:
        return self.submit_prepared(self.intake.prepare([(prompt, params)], self.loop))[0]

    def submit_prepared(self, prepared: Sequence[Prepared]) -> list[int]:
        """Queue what `intake.prepare` has made, which may have run on another thread."""
        with self._turns.take():
            requests = self.loop.submit_all([(own.prompt, own.params) for own in prepared])
            self._readers |= {r: own.reader for r, own in zip(requests, prepared, strict=True) if own.reader}
        return requests

    def step(self) -> list[Event]:
        """Take one transition. Some phases give no events."""
        self._step()
        with self._turns.lock:
            events, self._undelivered = self._undelivered, []
        return events

    def abort(self, request_id: int) -> None:
        """The next step reports the result. A request that has ended already is left alone."""
        with self._turns.take():
            self.loop.abort(request_id)

    @property
    def is_follower(self) -> bool:
        """Say whether this rank only runs rank 0's requests, as the others do under tensor parallelism."""
        return self.tensor_parallel > 1 and self.rank > 0

    def follow(self) -> None:
        """Take every step with the other ranks, until they close their engines."""
        if (peers := self.peers) is not None:
            peers.is_leaving = True
            while not peers.all_leaving:
                self._step()

    def update_weights(
        self, tensors: Tensors = (), *, lora: Lora | None = None, drafter: bool = False
    ) -> None:
        """Replace some or all of the target's weights, or the drafter's, and forget the prefix cache.

        An adapter takes the place of the one before. A refusal changes nothing.
        """
        self._refuse_if_divided("update_weights")
        with self._turns.take():
            if self.loop.has_requests:
                raise InvalidInputError("weights cannot change while a request is unfinished")
            assert self._updater is not None
            write = self._updater.prepare(tensors, lora, drafter=drafter)
            self._wind_down()
            self.loop.scheduler.ledger.clear()
            try:
                with self.backend.in_use():
                    write()
            except BaseException as error:
                error.add_note("The engine was closed, since it holds only part of the new weights.")
                self.__exit__(type(error))
                raise

    @contextlib.contextmanager
    def with_shape(self, shape: DraftShape | None) -> Iterator[None]:
        """Draft in another shape for a while, on an idle engine. Graphs exist only for the first shape."""
        self._refuse_if_divided("with_shape")
        if self.busy:
            raise InvalidInputError("the shape can change only while the engine is idle")
        usual, drafter = self.loop, self.loop.scheduler.capabilities.drafter or DrafterCapabilities()
        largest = largest_shape(drafter, self.backend) if shape is None else shape
        config = attrs.evolve(usual.scheduler.config, shape=largest, adapt=shape is None)
        self._loop = other = self._new_loop(usual.executor, config, usual.machine.table)
        other.submitted = usual.submitted
        other.observers, other.scheduler.ledger = usual.observers, usual.scheduler.ledger
        other.scheduler.costs, other.scheduler.acceptance = usual.scheduler.costs, usual.scheduler.acceptance
        try:
            yield
        finally:
            usual.scheduler.costs, usual.scheduler.acceptance = (
                other.scheduler.costs,
                other.scheduler.acceptance,
            )
            usual.submitted = other.submitted
            self._loop = self._loop and usual

    def close(self) -> None:
        """Drop the requests, and give back the weights, the KV pool and the threads.

        One of several ranks first goes on stepping until all are closing, since they need it.
        """
        try:
            self._stay_for_the_others()
        finally:
            with self._turns.take():
                if self._loop is not None:
                    self._loop = self._updater = None
                    self._drop_out()
                    self.backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is not None:
            self._drop_out()
        self.close()

    def _new_loop(self, executor: Executor, config: Config, table: Table) -> Loop:
        return Loop(
            executor,
            config,
            table,
            decode=self._vocabulary,
            clock=time.perf_counter,
            stopwatch=self.backend.stopwatch if self.backend.is_asynchronous else None,
            rank=self.rank,
            poll=self.peers.poll if self.peers else None,
        )

    def _refuse_if_divided(self, method: str) -> None:
        if self.tensor_parallel > 1:
            raise InvalidInputError(f"{method} cannot be used with tensor parallelism")

    def _advance(self) -> list[Event]:
        loop, peers = self.loop, self.peers
        # A GPU's watchdog times whatever is `in_use`, and rank 0 may take any time to give its orders.
        orders = relay(peers, loop.mirror.take_orders()) if peers and loop.mirror else None
        with self.backend.in_use():
            if orders:
                loop.follow(orders)
            events = loop.step()
        return [] if self.is_follower else events

    def _step(self) -> None:
        """Take one transition, and put each event where its reader will look for it."""
        try:
            with self._turns.take():
                for event in self._advance():
                    if reader := self._readers.get(event.request_id):
                        event = reader.read(event)
                        if event.result is not None:
                            del self._readers[event.request_id]
                    self._inboxes.get(event.request_id, self._undelivered).append(event)
        except BaseException:
            self._drop_out()  # The others may be in the middle of a step that this rank will never finish.
            raise

    def _run(self, prepared: Sequence[Prepared]) -> Generator[Event, None, None]:
        """Step until these requests have ended, and yield their events, which `step` never returns."""
        requests, inbox = range(0), deque[Event]()
        try:
            with self._turns.take():
                # The ids are noted first, so that no interrupt can leave a request without an owner.
                requests = range(self.loop.submitted, self.loop.submitted + len(prepared))
                self._inboxes |= dict.fromkeys(requests, inbox)
                self.submit_prepared(prepared)
            if self.peers:
                self._step()  # Even with no prompts here, another rank may have some.
            unfinished = len(requests)
            while unfinished:
                event = self._next_event(inbox)
                unfinished -= event.result is not None
                yield event
            self._wind_down()
        except BaseException:
            self._abandon(requests)
            raise
        finally:
            for request in requests:
                self._inboxes.pop(request, None)

    def _next_event(self, inbox: deque[Event]) -> Event:
        while not inbox:
            with self._turns.lock:
                if not inbox and not self.loop.busy:
                    raise RuntimeError("the result was lost when another thread's step was interrupted")
            self._step()
        return inbox.popleft()

    def _wind_down(self) -> None:
        """Go back to idle if no request is left. Among ranks, that includes serving the others' requests."""
        while self.loop.busy and not self.loop.has_requests:
            self._step()

    def _abandon(self, requests: Sequence[int]) -> None:
        with self._turns.take():
            if (loop := self._loop) is None:
                return
            for request in requests:
                loop.abort(request)
                self._readers.pop(request, None)
            scheduler = loop.scheduler
            scheduler.events = [event for event in scheduler.events if event.request_id not in requests]
            if not self.peers:
                # The caller must see the first error, and not one that it has led to.
                with contextlib.suppress(Exception):
                    self._wind_down()

    def _stay_for_the_others(self) -> None:
        if (peers := self.peers) is None or not peers.group.is_open:
            return
        scheduler = self.loop.scheduler
        for request in () if self.is_follower else [*scheduler.active, *scheduler.waiting]:
            self.abort(request)
        with contextlib.suppress(RankError):  # Nobody is left to stay for.
            self.follow()

    def _drop_out(self) -> None:
        for group in (self.peers and self.peers.group, self.backend.group):
            if group:
                group.close()
