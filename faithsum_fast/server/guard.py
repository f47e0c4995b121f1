"""Stands before every route: who may call, how much they may send, and what happens when they leave."""

import asyncio
import hmac
import ipaddress
from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from faithsum_fast.kvcache.budget import format_size
from faithsum_fast.server.config import BODIES_AT_ONCE, STALL_SECONDS, Access, Limits
from faithsum_fast.server.errors import ApiError
from faithsum_fast.server.metrics import Metrics

OPEN_PATHS = ("/", "/health", "/docs", "/openapi.json")  # they do no work and show no data
LEFT = 499  # the status that is counted for a client that went away


class Guard:
    """Owns the count of requests and bytes in hand.

    In `request.state` a route finds its whole `body`, and `hold` to count the text that it takes out of files. What it
    puts on `cleanup` runs when the request ends in any way.
    """

    def __init__(self, app: ASGIApp, access: Access, limits: Limits, metrics: Metrics) -> None:
        self._app, self._limits, self._metrics = app, limits, metrics
        self._key, self._hosts = access.api_key, {"localhost", *(name.lower() for name in access.hosts)}
        self._requests = self._bytes = 0
        metrics.in_flight.set_function(lambda: self._requests)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = None

        async def send_in_time(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            try:
                async with asyncio.timeout(STALL_SECONDS):
                    await send(message)
            except TimeoutError:
                raise ClientDisconnect from None

        with ExitStack() as cleanup:
            try:
                self._check_caller(scope["path"], Headers(scope=scope))
                scope["state"] = (
                    await self._admit(Request(scope, receive), cleanup) if scope["method"] == "POST" else {}
                )
                await _while_connected(self._app, scope, receive, send_in_time)
            except ClientDisconnect:
                status = LEFT
            except Exception as error:
                refusal = ApiError.of(error)
                if status is None:
                    await refusal.response()(scope, receive, send_in_time)
        self._metrics.requests.labels(getattr(scope.get("route"), "path", "other"), status).inc()

    def _check_caller(self, path: str, headers: Headers) -> None:
        """A web page can reach this machine under a name of its own site, or send a request that names its origin."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not ("*" in self._hosts or (name := _name_in(f"//{host}")) in self._hosts or _is_address(name)):
            raise ApiError(403, f"this server does not answer to the host {host!r}: add it with --allow-host")
        if origin is not None and origin.lower().partition("://")[2] != host:
            raise ApiError(403, f"a page at {origin!r} may not call this server")
        if self._key is not None and path not in OPEN_PATHS:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if not (scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), self._key.encode())):
                raise ApiError(401, "send the API key as `Authorization: Bearer KEY`", code="invalid_api_key")

    async def _admit(self, request: Request, cleanup: ExitStack) -> dict[str, Any]:
        """Takes a place in the queue and reads the body. A refusal comes before the bytes that it is about."""
        self._check_size("body", int(request.headers.get("content-length", 0)))
        if self._requests >= self._limits.requests:
            raise ApiError(429, f"the queue is full, with {self._requests} requests", code="queue_full")
        sizes, body = Counter[str](), list[bytes]()

        def hold(what: str, size: int) -> None:
            self._check_size(what, sizes[what] + size)
            if self._bytes + size > BODIES_AT_ONCE * self._limits.body_bytes:
                raise ApiError(429, "the queue holds as many bytes as it may", code="queue_full")
            sizes[what] += size
            self._bytes += size

        def release() -> None:
            self._requests, self._bytes = self._requests - 1, self._bytes - sizes.total()

        self._requests += 1
        cleanup.callback(release)
        try:
            async with asyncio.timeout(STALL_SECONDS):
                async for piece in request.stream():
                    hold("body", len(piece))
                    body.append(piece)
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {STALL_SECONDS} seconds") from None
        return {"body": b"".join(body), "hold": partial(hold, "text of the files"), "cleanup": cleanup}

    def _check_size(self, what: str, size: int) -> None:
        if size > (most := self._limits.body_bytes):
            raise ApiError(413, f"the {what} is over the limit of {format_size(most)}", code="body_too_large")


async def _while_connected(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Runs the route, and cancels it if the client leaves before the answer is complete."""
    answered = False

    async def noting(message: Message) -> None:
        nonlocal answered
        answered = message["type"] == "http.response.body" and not message.get("more_body")
        await send(message)

    async def disconnection() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    route, left = asyncio.ensure_future(app(scope, asyncio.Future, noting)), asyncio.ensure_future(disconnection())
    try:
        await asyncio.wait([route, left], return_when=asyncio.FIRST_COMPLETED)
        if not (route.done() or answered):
            raise ClientDisconnect
        await route
    finally:
        route.cancel()
        left.cancel()


def _name_in(url: str) -> str | None:
    try:
        return urlsplit(url).hostname
    except ValueError:
        return None


def _is_address(name: str | None) -> bool:
    try:
        return bool(ipaddress.ip_address(name or ""))
    except ValueError:
        return False
