import os
import resource
from pathlib import Path

import pytest

from phases import InvalidInputError
from phases.host.files import replacing, write_text


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents():
    return {name: Path(name).read_text() for name in os.listdir()}


@pytest.mark.parametrize(
    ("before", "keep_partial", "after"),
    [
        ({}, False, {}),
        ({}, True, {"a": "new"}),
        ({"a": "old"}, False, {"a": "old"}),
        ({"a": "old"}, True, {"a": "old", "a.partial": "new"}),
        ({"a": "old", "a.partial": "older"}, True, {"a": "old", "a.partial": "older", "a-2.partial": "new"}),
    ],
)
def test_an_interrupt_loses_nothing_that_was_there(before, keep_partial, after):
    def write():
        with replacing(Path("a"), keep_partial=keep_partial) as file:
            file.write("new")
            raise KeyboardInterrupt

    for name, text in before.items():
        Path(name).write_text(text)
    with pytest.raises(KeyboardInterrupt):
        write()
    assert contents() == after


@pytest.mark.parametrize("size", [100, 100_000])
def test_a_write_that_runs_out_of_room_leaves_the_earlier_file(size):
    Path("a").write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(InvalidInputError, match="cannot write a: File too large"):  # noqa: PT012
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
        try:
            write_text(Path("a"), "x" * size)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents() == {"a": "old"}


def test_a_replaced_file_keeps_its_link_and_its_permissions():
    Path("a").touch(0o600)
    Path("link").symlink_to("a")
    write_text(Path("link"), "雨")
    assert (Path("link").is_symlink(), Path("a").stat().st_mode & 0o777) == (True, 0o600)
    assert (sorted(os.listdir()), Path("a").read_bytes()) == (["a", "link"], "雨".encode())
