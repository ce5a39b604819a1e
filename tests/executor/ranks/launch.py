"""Runs a function as each rank of a group of real processes on this machine."""

import contextlib
import multiprocessing
import os
import socket
import traceback

import torch

from tests.speculation import drafters_must_work

SECONDS = 180  # Only a hang takes this long.
LOOPBACK = {
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
    "OMP_NUM_THREADS": "1",
}

# Each rank is forked from a server that has done the slow imports once.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["executor.engine.engine", "executor.cli", "flashinfer", "tests.executor.models.quantized_checkpoints"]
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def environment(rank, ranks, port):
    """What torchrun sets."""
    place = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": ranks,
        "LOCAL_WORLD_SIZE": ranks,
        "MASTER_PORT": port,
    }
    return LOOPBACK | {name: str(value) for name, value in place.items()}


def _as_rank(variables, pipe, function, arguments):
    torch.set_num_threads(1)
    os.environ.update(variables, TORCHELASTIC_USE_AGENT_STORE="True")
    try:
        # Only rank 0 is sure to have requests that draft.
        with drafters_must_work(may_draft_nothing=variables["RANK"] != "0"):
            result = function(int(variables["RANK"]), *arguments)
        pipe.send(result)
    except Exception as error:
        error.add_note(traceback.format_exc())
        pipe.send(error)
    pipe.poll(SECONDS)  # Until it is killed: no other rank may depend on this one's exit.


@contextlib.contextmanager
def started(ranks, function, *arguments):
    """Gives each rank's process, and a function that waits for its result: an exception, if it raised one."""
    # As under torchrun, the launcher has the store at which the ranks meet.
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    port, running = store.port, []

    def result(pipe):
        assert pipe.poll(SECONDS), "a rank hangs"
        return pipe.recv()

    try:
        for rank in range(ranks):
            ours, theirs = _CONTEXT.Pipe()
            process = _CONTEXT.Process(
                target=_as_rank, args=(environment(rank, ranks, port), theirs, function, arguments)
            )
            process.start()
            theirs.close()
            running.append((process, lambda pipe=ours: result(pipe)))
        yield running
    finally:
        for process, _ in running:
            process.kill()
            process.join()


def outcomes(ranks, function, *arguments):
    with started(ranks, function, *arguments) as running:
        return [result() for _, result in running]


def results(ranks, function, *arguments):
    for outcome in (everyone := outcomes(ranks, function, *arguments)):
        if isinstance(outcome, Exception):
            raise outcome
    return everyone
