"""This module decides who gets in, and whose requests may share the prefix cache."""

import hashlib
import ipaddress
import json
import re
import secrets
import urllib.parse
from collections.abc import Iterable, Sequence

import attrs
from fastapi import Request

from executor.serve.errors import ApiError
from phases import InvalidInputError


def is_loopback(host: str) -> bool:
    """No name is looked up, since whoever owns a name decides what it resolves to."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def checked_key(key: str | None) -> str | None:
    """A key that was read from a file may end in a line break, which no header can carry."""
    if key is not None and not key.strip():
        raise InvalidInputError(
            "the API key is empty: give --api-key or SPECPHASE_API_KEY a value, or neither"
        )
    return key and key.strip()


def checked_origins(origins: Iterable[str], api_key: str | None) -> tuple[str, ...]:
    """Return them as browsers spell them."""
    spelled = tuple(origin.lower().removesuffix("/") for origin in origins)
    for origin in spelled:
        if origin == "*" and api_key is None:
            raise InvalidInputError("--cors-origin '*' lets every web page in, so it needs an API key")
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/?#*@,\s]+", origin):
            raise InvalidInputError(
                f"--cors-origin takes a scheme, a host and perhaps a port, with no path: not {origin!r}"
            )
    return spelled


@attrs.frozen
class Access:
    api_key: str | None = attrs.field(converter=checked_key, repr=False)
    allow_unauthenticated: bool
    share_prefix_cache: bool
    cors_origins: tuple[str, ...]

    async def require_key(self, request: Request) -> None:
        if self.api_key is None:
            return
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        keys = (bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
        if not any(secrets.compare_digest(key.encode("latin-1"), self.api_key.encode()) for key in keys):
            raise ApiError(401, "the API key is missing or wrong", "invalid_api_key")

    async def refuse_web_pages(self, request: Request) -> None:
        """Any page in a browser can reach loopback. It cannot know a key, so a key is guard enough."""
        if self.api_key is not None:
            return
        headers, origin = request.headers, request.headers.get("origin")
        if origin is None:  # A page's images and links have none.
            is_foreign = headers.get("sec-fetch-site") == "cross-site"
        else:
            is_foreign = not (origin in self.cors_origins or _is_local(origin))
        if is_foreign:
            raise ApiError(403, "a server with no API key refuses requests from other sites' web pages")
        # After DNS rebinding, a browser takes this server for the page's own site, and sends that name.
        if not self.allow_unauthenticated and not _is_local(f"//{headers.get('host', '')}"):
            raise ApiError(
                403,
                "a server with no API key answers only as localhost or a loopback address; "
                "for another Host, start it with --api-key or --allow-unauthenticated",
            )
        # A page must ask before it sends JSON to another origin, and only `cors_origins` get a yes.
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        if request.method == "POST" and media_type != "application/json":
            raise ApiError(415, "a server with no API key needs the header Content-Type: application/json")

    def cache_salt(self, request: Request, user: Sequence[str], own_salt: str | None) -> str:
        """A cache hit shows that someone has sent the same beginning, so each caller gets its own salt."""
        caller = [
            request.headers.getlist("authorization"),
            request.headers.getlist("x-api-key"),
            request.client and request.client.host,
            # Behind a proxy, only these tell addresses apart.
            request.headers.getlist("x-forwarded-for"),
            request.headers.getlist("forwarded"),
            user,
        ]
        parts = [own_salt] if self.share_prefix_cache else [own_salt, *caller]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _is_local(url: str) -> bool:
    try:
        return is_loopback(urllib.parse.urlsplit(url).hostname or "")
    except ValueError:
        return False
