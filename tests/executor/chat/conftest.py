import functools

import pytest

from tests.executor.chat.scripted import ScriptedEngine


@pytest.fixture(scope="package")
def engine_of():
    """It gives one engine for each markup, which tests share."""
    return functools.cache(ScriptedEngine)
