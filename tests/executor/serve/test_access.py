"""These tests cover who gets in, and who shares the prefix cache."""

import json
import socket
import uuid

import pytest

from executor.cli.serve import serve
from phases import InvalidInputError

POSTED = [
    *(f"/v1/{name}" for name in ("completions", "chat/completions", "responses", "messages")),
    *("/v1/messages/count_tokens", "/tokenize", "/detokenize"),
]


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
@pytest.mark.slow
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
    {"headers": {"x-api-key": "a"}},
    {"headers": {"x-api-key": "b"}},
    {"safety_identifier": "ab"},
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


@pytest.mark.slow
def test_a_shared_cache_is_divided_only_by_the_salt_that_a_request_gives(caller_of):
    first, again = hits(caller_of(share_prefix_cache=True))
    assert first == [bool(own) and "cache_salt" not in own for own in CALLERS]
    assert all(again)


@pytest.mark.slow
def test_every_route_that_takes_a_body_has_every_guard(caller_of):
    keyless, keyed = caller_of(), caller_of(api_key="key")
    for path in POSTED:
        assert keyless.post(path, json={}, headers={"origin": "https://page.invalid"}).status_code == 403
        assert keyless.post(path, json={}, headers={"host": "page.invalid"}).status_code == 403
        assert keyless.post(path, content="{}").status_code == 415
        assert keyless.post(path, json={"prompt": "x" * (2 << 20)}).status_code == 413
        assert "65536" in keyless.post(path, json={"x": [[]] * 70_000}).json()["error"]["message"]
        for wrong in ({}, {"x-api-key": ""}, {"x-api-key": "other"}, {"authorization": "Basic key"}):
            assert keyed.post(path, json={}, headers=wrong).status_code == 401
        for right in ({"x-api-key": "key"}, {"authorization": "Bearer key", "x-api-key": "other"}):
            assert keyed.post(path, json={}, headers=right).status_code == 400


@pytest.mark.parametrize(
    ("api", "others"),
    [
        ("chat", [{"user": "b"}]),
        ("responses", [{"user": "b"}, {"safety_identifier": "b"}]),
        ("messages", [{"metadata": {"user_id": "b"}}]),
    ],
)
def test_each_chat_api_keeps_callers_apart(clients, api, others):
    def is_hit(options):
        return getattr(clients, api)(most=1, extra_body={"cache_salt": api} | options).cached > 0

    assert [is_hit(own) for own in ({}, {}, *others, {"cache_salt": api * 2})] == [
        False,
        True,
        *[False] * (len(others) + 1),
    ]


def test_only_a_named_origin_may_read_replies(caller_of):
    def allowed(caller, origin, **headers):
        asking = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}
        preflight = caller.options("/v1/messages", headers={"origin": origin} | asking)
        reply = caller.complete({"origin": origin} | headers)
        return [
            reply.status_code,
            *(r.headers.get("access-control-allow-origin") for r in (preflight, reply)),
        ]

    page, named = "https://page.invalid", caller_of(cors_origins=["https://Page.invalid/"])
    assert allowed(caller_of(), page) == [403, None, None]
    assert allowed(caller_of(), "http://localhost:3000") == [200, None, None]
    assert allowed(named, page) == [200, page, page]
    assert allowed(named, f"{page}.other.invalid") == [403, None, None]
    assert allowed(named, page, host="page.invalid") == [403, page, page]
    assert allowed(caller_of(api_key="key", cors_origins=["*"]), page) == [401, "*", "*"]


@pytest.mark.usefixtures("never_listening")
@pytest.mark.parametrize(
    "origin", ["*", "null", "", "page.invalid", "https://page.invalid/chat", "https://*.invalid"]
)
def test_an_origin_that_is_unsafe_or_could_never_match_is_refused(origin):
    with pytest.raises(InvalidInputError, match="--cors-origin"):
        serve(cors_origin=[origin])
