"""A rig is all that the checks know of the machine, so that stand-ins can take a GPU's place."""

import contextlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from executor import Checkpoint, Engine, Head
from executor.backends.base import Backend
from executor.backends.cuda import CudaBackend
from executor.backends.cuda.gpu import Gpu
from executor.ranks.place import Place

Settings = Mapping[str, Any]  # These are the keys of a `config.json`.
Figures = dict[str, Any]  # A check fails if its figures have a false `passed`.


class Rig:
    module = "benchmarks.gpu_check"  # Each part runs in a process of this module.
    vocab_size = 128256
    max_batch = 4  # The checks have this limit, and the timings those below.
    batch_sizes: tuple[int, ...] = (1, 8, 64)
    prompt_tokens, timed_tokens, turns = 128, 192, 3
    profiled = torch.profiler.ProfilerActivity.CUDA

    def gpu(self) -> Gpu:
        return Gpu(Place.from_environment().local_rank)

    def name(self) -> str:
        return torch.cuda.get_device_name(self.gpu().device)

    def count_gpus(self) -> int:
        return torch.cuda.device_count()

    def backend(self, *, graphs: bool = True) -> CudaBackend:
        return CudaBackend(graphs=graphs, gpu=self.gpu())

    @contextlib.contextmanager
    def refusing_hidden_waits(self) -> Iterator[None]:
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def sized(self, settings: Settings) -> Settings:
        return settings

    def prompts(self, *lengths: int) -> list[list[int]]:
        generator = random.Random(0)
        return [[generator.randrange(self.vocab_size) for _ in range(length)] for length in lengths]

    @property
    def device(self) -> str:
        return str(self.gpu().device)

    def model(self, settings: Settings, seed: int = 0) -> Checkpoint:
        endless = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
        return Checkpoint.random(self.sized({**settings, **endless}), seed=seed, device=self.device)

    def head(self, settings: Settings) -> Head:
        return Head.random(self.sized(settings))

    def engine(self, target: Checkpoint, backend: Backend | None = None, **options: Any) -> Engine:
        sizes = {"max_context": 1024, "max_batch": self.max_batch, "kv_tokens": 2048, "chunk_tokens": 256}
        merged: dict[str, Any] = sizes | options
        return Engine(target, backend=backend or self.backend(), **merged)
