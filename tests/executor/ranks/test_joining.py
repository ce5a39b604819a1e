"""These engines are built on one rank of a user's own torchrun job."""

import pytest

from phases import InvalidInputError
from tests.executor.ranks.launch import environment, free_port
from tests.executor.ranks.test_lockstep import MIXTURE
from tests.executor.tiny import TARGET, tiny_engine


class WaitedError(Exception):
    pass


@pytest.fixture(autouse=True)
def on_one_rank(monkeypatch):
    def wait(*arguments, **options):
        raise WaitedError

    monkeypatch.setattr("executor.ranks.peers.open_store", wait)
    for name, value in environment(1, 2, free_port()).items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    ("target", "options"),
    [(TARGET, {}), (TARGET, {"distributed": None}), (MIXTURE, {"distributed": False})],
    ids=["default", "none", "false"],
)
def test_an_engine_with_nothing_to_divide_stays_alone(caplog, target, options):
    with tiny_engine("cpu", target, **options) as engine:
        assert (engine.rank, engine.ranks, caplog.messages) == (0, 1, [])


@pytest.mark.parametrize(
    ("target", "options"), [(MIXTURE, {}), (TARGET, {"distributed": True})], ids=["experts", "asked"]
)
def test_an_engine_that_joins_says_so_before_it_waits(caplog, target, options):
    with pytest.raises(WaitedError):
        tiny_engine("cpu", target, **options)
    (message,) = caplog.messages
    assert message.startswith("rank 1 waits for all 2 ranks")
    assert ("distributed=False" in message) == (not options)


def test_distributed_is_not_read_from_text():
    with pytest.raises(InvalidInputError, match="distributed must be True, False or None"):
        tiny_engine(distributed="false")
