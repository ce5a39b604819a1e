"""The probe reaches an engine over HTTP, or by calling a function."""

import contextlib
import itertools
import json
import os
import shlex
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import httpx2

from phases.errors import InvalidInputError
from phases.probe.replies import Body, BrokenError, GoneError, Reply, SkippedError, read_reply

MAX_REPLY_BYTES = 8 << 20

# It takes a request's body, and returns text, OpenAI's response, or that response's chunks.
Generate = Callable[[Body], Any]


class Server:
    """Only the given address is contacted: redirects, proxies and `.netrc` are all ignored."""

    def __init__(self, url: str, key_variable: str, timeout: float) -> None:
        self.name = _checked_url(url)
        self._key_variable, self._timeout = key_variable, timeout
        self._key = os.environ.get(key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InvalidInputError(f"{key_variable} must be printable ASCII")
        self._client = httpx2.Client(
            # A connection that is kept may be closed by the server just as it is reused.
            headers={"Connection": "close"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
            timeout=timeout,
            follow_redirects=False,
            trust_env=False,
        )
        self.model: str | None = None
        self.max_context: int | None = None

    def close(self) -> None:
        self._client.close()

    def choose_model(self, model: str | None) -> None:
        """With a name given, the list of models is needed only for the context's size."""
        self.model = model
        try:
            with self._open("/models", None) as response:
                cards = json.loads(response.read())["data"]
            card = cards[0] if model is None else next(card for card in cards if card["id"] == model)
            self.model = str(card["id"])
            self.max_context = int(card.get("max_model_len") or card["meta"]["n_ctx"])
        except (SkippedError, BrokenError, LookupError, TypeError, ValueError, StopIteration) as error:
            if self.model is None:
                cause = error if isinstance(error, SkippedError | BrokenError) else "it lists none"
                raise InvalidInputError(f"cannot get a model from {self.name}/models: {cause}") from None

    def generate(self, body: Body) -> Reply:
        with self._open(_route(body), body) as response:
            return read_reply(_chunks(response) if body.get("stream") else [_json(response.read())])

    def abandon(self, body: Body, chunks: int) -> None:
        """Hang up on a stream after so many chunks."""
        with self._open(_route(body), body) as response:
            list(itertools.islice(_chunks(response), chunks))

    def command(self, body: Body, *, together: bool = False, hang_up_after: int | None = None) -> str:
        words = ["curl", "-sN", self.name + _route(body), "-H", "Content-Type: application/json"]
        key = f' -H "Authorization: Bearer ${self._key_variable}"' if self._key else ""
        data = shlex.quote(json.dumps({"model": self.model} | body))
        end = " &" * together if hang_up_after is None else f" | head -n {2 * hang_up_after}"
        return f"{shlex.join(words)}{key} -d {data}{end}"

    def _hide_key(self, text: str) -> str:
        return text.replace(self._key, f"${self._key_variable}") if self._key else text

    @contextlib.contextmanager
    def _open(self, route: str, body: Body | None) -> Iterator[httpx2.Response]:
        method, content = ("GET", None) if body is None else ("POST", {"model": self.model} | body)
        deadline = time.monotonic() + self._timeout
        try:
            with self._client.stream(method, self.name + route, json=content) as raw:
                pieces = self._bounded(raw, deadline)
                if (status := raw.status_code) != 200:
                    text = self._hide_key(b"".join(pieces).decode(errors="replace"))
                    kind = SkippedError if 300 <= status < 500 or status == 501 else BrokenError
                    advice = f"; the key is read from {self._key_variable}" * (status == 401)
                    raise kind(f"HTTP {status}: {_error_message(text)!r:.200}{advice}")
                headers = {b"content-type": raw.headers.get("content-type", "").encode(errors="replace")}
                yield httpx2.Response(200, headers=headers, content=pieces, request=raw.request)
        except httpx2.TimeoutException:
            raise GoneError(f"no whole reply within {self._timeout:g} seconds") from None
        except httpx2.HTTPError as error:
            kind = GoneError if isinstance(error, httpx2.ConnectError) else BrokenError
            raise kind(self._hide_key(f"{type(error).__name__}: {error}")) from None
        except BrokenError as error:
            error.args = (self._hide_key(str(error))[:400],)  # Cutting first could leave half a key.
            raise

    def _bounded(self, response: httpx2.Response, deadline: float) -> Iterator[bytes]:
        """The client's own timeout starts afresh with every byte, so it would not end an endless stream."""
        size = 0
        for piece in response.iter_bytes():
            if (size := size + len(piece)) > MAX_REPLY_BYTES:
                raise BrokenError(f"the reply is longer than {MAX_REPLY_BYTES} bytes")
            if time.monotonic() > deadline:
                raise httpx2.ReadTimeout("")
            yield piece


class Function:
    """A function refuses a request by raising `NotImplementedError` or `ValueError`."""

    model = max_context = None

    def __init__(self, generate: Generate, name: str) -> None:
        self._generate, self.name = generate, name

    def generate(self, body: Body) -> Reply:
        with _calling():
            result = self._generate(json.loads(json.dumps(body)))  # The function may change its copy.
            if isinstance(result, str):
                return Reply(result)
            return read_reply([result] if isinstance(result, Mapping) else result)

    def abandon(self, body: Body, chunks: int) -> None:
        with _calling():
            result = self._generate(json.loads(json.dumps(body)))
            if not hasattr(result, "close"):
                raise SkippedError("the function returns no stream that can be closed")
            with contextlib.closing(result):
                list(itertools.islice(result, chunks))

    def command(self, body: Body, *, together: bool = False, hang_up_after: int | None = None) -> str:
        note = "  # in a thread" * together if hang_up_after is None else f"  # read {hang_up_after} chunks"
        return f"{self.name}({body!r}){note}"


Engine = Server | Function


@contextlib.contextmanager
def _calling() -> Iterator[None]:
    try:
        yield
    except (SkippedError, BrokenError):
        raise
    except Exception as error:
        kind = SkippedError if isinstance(error, NotImplementedError | ValueError) else BrokenError
        raise kind(f"{error!r:.200}") from error


def _checked_url(url: str) -> str:
    try:
        parsed = httpx2.URL(url.strip().rstrip("/"))
    except httpx2.InvalidURL:
        parsed = httpx2.URL()
    # The messages leave the URL out, since it may hold a secret.
    if parsed.userinfo or parsed.query or parsed.fragment:
        raise InvalidInputError("a server's URL takes no password or query; a key goes in SPECPHASE_API_KEY")
    is_http = parsed.scheme in ("http", "https") and parsed.host and 0 <= (parsed.port or 0) < 1 << 16
    if not (is_http and parsed.path.endswith("/v1")):
        raise InvalidInputError("a server's URL starts with http:// or https://, and ends in /v1")
    return str(parsed)


def _route(body: Body) -> str:
    return "/chat/completions" if "messages" in body else "/completions"


def _json(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise BrokenError(f"a reply is not JSON in UTF-8: {text!r}") from None


def _chunks(response: httpx2.Response) -> Iterator[Any]:
    for event in httpx2.EventSource(response):
        if event.data.strip() == "[DONE]":
            return
        if event.data:
            yield _json(event.data)


def _error_message(text: str) -> object:
    try:
        return json.loads(text)["error"]["message"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return text
