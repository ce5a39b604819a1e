"""These tests cover who gets in, and who shares the prefix cache."""

import json
import socket
import uuid

import pytest

from executor.cli.serve import serve
from phases import InvalidInputError


class ReachedError(Exception):
    pass


@pytest.fixture
def never_listening(monkeypatch):
    def stop(address, **options):
        raise ReachedError

    monkeypatch.setattr(socket, "create_server", stop)
    monkeypatch.delenv("SPECPHASE_API_KEY", raising=False)


@pytest.mark.usefixtures("never_listening")
@pytest.mark.parametrize("key", ["", " ", "\r\n"])
def test_an_empty_key_is_refused(key, monkeypatch, caller_of):
    with pytest.raises(InvalidInputError, match="key is empty"):
        serve(api_key=key)
    with pytest.raises(InvalidInputError, match="key is empty"):
        caller_of(api_key=key)
    monkeypatch.setenv("SPECPHASE_API_KEY", key)
    with pytest.raises(InvalidInputError, match="key is empty"):
        serve(allow_unauthenticated=True)


@pytest.mark.usefixtures("never_listening")
@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "0", "192.0.2.1", "box.invalid", "localhost.invalid"])
def test_a_host_beyond_loopback_needs_a_key_or_the_flag(host, monkeypatch):
    with pytest.raises(InvalidInputError, match="--allow-unauthenticated"):
        serve(host=host)
    for options in ({"api_key": "secret"}, {"allow_unauthenticated": True}):
        with pytest.raises(ReachedError):
            serve(host=host, **options)
    monkeypatch.setenv("SPECPHASE_API_KEY", "secret")
    with pytest.raises(ReachedError):
        serve(host=host)


@pytest.mark.usefixtures("never_listening")
@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "::1", "localhost", "LocalHost"])
def test_loopback_needs_no_key(host):
    with pytest.raises(ReachedError):
        serve(host=host)


def test_a_key_that_ends_in_a_line_break_works(caller_of):
    caller = caller_of(api_key="secret\r\n")
    assert caller.complete({"authorization": "Bearer secret"}).status_code == 200
    assert caller.complete({"authorization": "Bearer "}).status_code == 401


@pytest.mark.parametrize(
    ("headers", "status", "with_the_flag"),
    [
        ({}, 200, 200),
        ({"host": "LOCALHOST:8000", "content-type": "Application/JSON; charset=utf-8"}, 200, 200),
        ({"host": "[::1]:8000"}, 200, 200),
        ({"origin": "http://localhost:3000", "sec-fetch-site": "cross-site"}, 200, 200),
        ({"sec-fetch-site": "none"}, 200, 200),
        ({"sec-fetch-site": "cross-site"}, 403, 403),
        ({"origin": "https://page.invalid"}, 403, 403),
        ({"origin": "http://localhost.page.invalid"}, 403, 403),
        ({"origin": "http://[broken"}, 403, 403),
        ({"origin": "null"}, 403, 403),
        ({"origin": "http://page.invalid:8000", "host": "page.invalid:8000"}, 403, 403),
        ({"host": "page.invalid:8000"}, 403, 200),
        ({"host": "127.0.0.1.page.invalid"}, 403, 200),
        ({"host": "0.0.0.0:8000"}, 403, 200),
        ({"content-type": "text/plain"}, 415, 415),
        ({"content-type": "text/plain; application/json"}, 415, 415),
        ({"content-type": "application/x-www-form-urlencoded"}, 415, 415),
        ({"content-type": "multipart/form-data; boundary=a"}, 415, 415),
    ],
    ids=str,
)
def test_with_no_key_a_web_page_is_refused(caller_of, headers, status, with_the_flag):
    caller = caller_of()
    reply = caller.complete(headers)
    assert reply.status_code == status
    assert status == 200 or reply.json()["error"]["type"] == "invalid_request_error"
    for path in ("/v1/models", "/v1/models/tiny", "/metrics", "/health"):
        assert caller.get(path, headers=headers).status_code == (403 if status == 403 else 200)
    assert caller_of(allow_unauthenticated=True).complete(headers).status_code == with_the_flag
    assert caller_of(api_key="key").complete(headers | {"authorization": "Bearer key"}).status_code == 200


def test_with_no_key_a_body_of_no_type_is_refused(caller_of):
    body = json.dumps({"model": "tiny", "prompt": "a"})
    assert caller_of().post("/v1/completions", content=body).status_code == 415


CALLERS = [
    {},
    {"address": "127.0.0.2"},
    {"headers": {"authorization": "Bearer a"}},
    {"headers": {"authorization": "Bearer b"}},
    {"headers": {"x-forwarded-for": "127.0.0.2"}},
    {"headers": {"forwarded": "for=127.0.0.2"}},
    {"user": "ab"},
    {"cache_salt": "ab"},
    {"user": "a", "cache_salt": "b"},
    {"user": "b", "cache_salt": "a"},
    {"cache_salt": ""},
    {"user": "x" * 5000, "cache_salt": "y" * 5000},
]


def hits(caller):
    """Says for each of `CALLERS` in turn whether one new prompt was found in the cache, twice over."""
    prompt = [100 + byte for byte in uuid.uuid4().bytes]

    def is_hit(address="127.0.0.1", **options):
        usage = caller.at(address).complete(prompt=prompt, **options).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    return [[is_hit(**own) for own in CALLERS] for _ in range(2)]


def test_the_cache_serves_each_caller_and_never_another(caller_of):
    assert hits(caller_of()) == [[False] * len(CALLERS), [True] * len(CALLERS)]


def test_a_shared_cache_is_divided_only_by_the_salt_that_a_request_gives(caller_of):
    first, again = hits(caller_of(share_prefix_cache=True))
    assert first == [bool(own) and "cache_salt" not in own for own in CALLERS]
    assert all(again)
