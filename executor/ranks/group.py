"""Ranks connect over gloo or NCCL, with none of torch's process-wide groups."""

import contextlib
import datetime
import os
import re
import socket
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from executor.ranks.place import Place
from phases.errors import RankError
from phases.host.validation import whole_number

LOOPBACK = "127.0.0.1"


def open_store(place: Place, seconds: float) -> Any:
    """Return the store at which the ranks meet. Torchrun hosts it, or else rank 0 does."""
    timeout = datetime.timedelta(seconds=seconds)
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" or not _all_on_this_machine(place):
        return next(dist.rendezvous("env://", timeout=timeout))[0]
    port, listener = whole_number("MASTER_PORT", int(os.environ["MASTER_PORT"]), 1, 65535), None
    if place.rank == 0:
        # A socket of torch's own would listen on every interface. If the port is taken, torch either shares
        # the store that this process already has there, or reports the clash.
        with contextlib.suppress(OSError):
            listener = socket.create_server((LOOPBACK, port)).detach()
    return dist.TCPStore(
        LOOPBACK, port, place.ranks, place.rank == 0, timeout, multi_tenant=True, master_listen_fd=listener
    )


def _all_on_this_machine(place: Place) -> bool:
    if os.environ.get("LOCAL_WORLD_SIZE"):
        return place.local_ranks == place.ranks
    return os.environ.get("MASTER_ADDR", "").lower() in ("localhost", LOOPBACK, "::1")


class Group:
    """Once an operation has failed, every later one fails at once."""

    def __init__(self, backend: Any, place: Place, seconds: float) -> None:
        self.rank, self.size = place.rank, place.ranks
        self.seconds = seconds  # An operation may take this long.
        self._backend = backend
        self._failure = "this rank has left the others"

    @classmethod
    def gloo(cls, store: Any, place: Place, seconds: float) -> "Group":
        timeout = datetime.timedelta(seconds=seconds)
        gloo: Any = dist.ProcessGroupGloo
        if not _all_on_this_machine(place):
            return cls(gloo(store, place.rank, place.ranks, timeout), place, seconds)
        options = gloo._Options()
        options._timeout, options._devices = timeout, [gloo.create_device(hostname=LOOPBACK)]
        return cls(gloo(store, place.rank, place.ranks, options), place, seconds)

    @classmethod
    def nccl(cls, store: Any, place: Place, seconds: float) -> "Group":
        return cls(dist.ProcessGroupNCCL(store, place.rank, place.ranks), place, seconds)  # type: ignore[call-arg]

    @property
    def is_open(self) -> bool:
        return self._backend is not None

    def all_gather(self, everyone: Tensor, own: Tensor) -> None:
        """`everyone` becomes each rank's `own` in turn, along the first axis."""
        options = dist.distributed_c10d.AllgatherOptions()
        self._run(options, lambda backend: backend._allgather_base(everyone, own, options))

    def stacked(self, own: Tensor) -> Tensor:
        """Turn [rows, width] into every rank's, as [ranks, rows, width]."""
        everyone = own.new_empty(self.size * len(own), own.shape[1])
        if len(own):
            self.all_gather(everyone, own.contiguous())
        return everyone.view(self.size, *own.shape)

    def all_reduce(self, own: Tensor) -> None:
        """`own` becomes the sum of every rank's."""
        options = dist.AllreduceOptions()
        self._run(options, lambda backend: backend.allreduce([own], options))

    def broadcast(self, own: Tensor) -> None:
        """`own` becomes rank 0's."""
        options = dist.BroadcastOptions()
        options.rootRank = options.rootTensor = 0
        self._run(options, lambda backend: backend.broadcast([own], options))

    def all_to_all(
        self, received: Tensor, sent: Tensor, from_each: Sequence[int] = (), to_each: Sequence[int] = ()
    ) -> None:
        """The counts are of rows. Without them, the shares are equal."""
        options = dist.AllToAllOptions()
        self._run(options, lambda backend: backend.alltoall_base(received, sent, from_each, to_each, options))

    def close(self, failure: str | None = None) -> None:
        """Drop the connections, so that the other ranks need not wait for their timeout."""
        backend, self._backend = self._backend, None
        if backend is not None:
            self._failure = failure or self._failure
            backend.abort()

    def check(self) -> None:
        if not self.is_open:
            raise RankError(self._failure)

    def _run(self, options: Any, start: Callable[[Any], Any]) -> None:
        self.check()
        options.timeout = datetime.timedelta(seconds=self.seconds)
        try:
            start(self._backend).wait()
            return
        except RuntimeError as error:
            failure = describe_loss(self.rank, self.seconds, error)
        # The group closes outside the handler, whose traceback would keep the connections alive.
        self.close(failure)
        raise RankError(failure)


def describe_loss(rank: int, seconds: float, error: Exception) -> str:
    if re.search("timed out|timeout", str(error), re.IGNORECASE):
        return f"rank {rank} waited {seconds:g} s for another rank, which has stalled or is not stepping"
    # Gloo's messages begin with a place in its source.
    reason = re.sub(r"^\[.*?\] ", "", str(error)).split(". ")[0].partition("\n")[0]
    return f"rank {rank} has lost another rank, which has died or failed ({reason:.200})"
