"""These tests read from the kernel which addresses ranks listen on."""

import contextlib
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

from executor.ranks.group import Group, open_store
from executor.ranks.place import Place
from tests.executor.ranks.launch import environment, free_port

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def listeners():
    """Returns the address of each TCP socket on which this process listens, by inode."""
    own = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            own.add(os.readlink(descriptor))
    rows = [
        line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()
    ]
    packed = {row[9]: row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}
    return {
        inode: socket.inet_ntoa(int(address, 16).to_bytes(4, sys.byteorder)) if len(address) == 8 else address
        for inode, address in packed.items()
    }


@pytest.fixture
def variables():
    # Gloo would fail if it consulted the interface.
    with mock.patch.dict(os.environ, environment(0, 2, free_port()), GLOO_SOCKET_IFNAME="no-such-one"):
        yield os.environ


def meet(name, local_ranks):
    def join(rank):
        place = Place(rank, 2, rank, local_ranks)
        store = open_store(place, 20)
        group = Group.gloo(torch.distributed.PrefixStore(name, store), place, 20)
        group.all_gather(everyone := torch.empty(2), torch.tensor([rank + 5.0]))
        assert everyone.tolist() == [5, 6]
        return store, group

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(join, range(2)))


@pytest.mark.parametrize("told_by", ["LOCAL_WORLD_SIZE", "MASTER_ADDR"])
def test_ranks_on_one_machine_listen_on_loopback_only(variables, told_by):
    if told_by == "MASTER_ADDR":
        del variables["LOCAL_WORLD_SIZE"]
    before, unchanged = listeners(), dict(variables)
    # The second engine of each process finds the store's port taken by the first.
    engines = [meet(name, int(variables.get("LOCAL_WORLD_SIZE", 1))) for name in ("first", "second")]
    opened = [address for inode, address in listeners().items() if inode not in before]
    assert opened == ["127.0.0.1"] * (1 + 2 * len(engines))
    assert dict(variables) == unchanged


def test_ranks_on_several_machines_take_the_interface_that_is_named(variables):
    variables["LOCAL_WORLD_SIZE"] = "1"
    with pytest.raises(RuntimeError, match="no-such-one"):
        Group.gloo(torch.distributed.HashStore(), Place(0, 2, 0, 1), 1)
