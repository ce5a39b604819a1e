import inspect
import textwrap

import pytest

from tests.speculation import drafters_must_work


@pytest.fixture(autouse=True)
def _drafters_must_work(request):
    marks = {mark.name for mark in request.node.iter_markers()}
    with drafters_must_work(may_fail="drafter_fails" in marks, may_draft_nothing="drafts_nothing" in marks):
        yield


@pytest.fixture
def plant(monkeypatch):
    """Replaces a piece of a function's source, until the test ends."""

    def substitute(function, right, wrong):
        source = textwrap.dedent(inspect.getsource(function))
        assert source.count(right) == 1, f"{function.__qualname__} no longer has {right!r} exactly once"
        scope = {}
        exec(
            "from __future__ import annotations\n" + source.replace(right, wrong), function.__globals__, scope
        )
        monkeypatch.setattr(function, "__code__", inspect.unwrap(scope[function.__name__]).__code__)

    return substitute
