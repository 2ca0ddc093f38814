"""What surrounds every request: who may ask, the body's limits, a place in the queue, hanging up, and the log."""

import asyncio
import logging
import secrets
import time
from collections.abc import Collection

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .errors import Refusal
from .metrics import Metrics
from .origins import is_welcome

BODY_SECONDS = 30
HUNG_UP = 499
"""The status, in the log and the metrics, of a request whose client left. The number is nginx's."""
_POLLED = ("/health", "/metrics")

logger = logging.getLogger(__name__)


class Gate:
    """ASGI middleware. A request counts against `max_requests` if it posts something, once its body has arrived.

    A route finds the time of that arrival in `scope["state"]["arrived"]`. It may leave a `"summary"` there for the log,
    and a `"status"` if it fails after its headers have gone.
    """

    def __init__(
        self,
        app: ASGIApp,
        metrics: Metrics,
        key: str | None,
        max_body_bytes: int,
        max_requests: int,
        origins: Collection[str],
    ) -> None:
        self._app, self._metrics, self._key, self._origins = app, metrics, key, origins
        self._max_bytes, self._max_requests = max_body_bytes, max_requests
        self._requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, state, began = Request(scope, receive), scope.setdefault("state", {}), time.monotonic()

        async def send_and_note(message: Message) -> None:
            if "status" in message:
                state["status"] = message["status"]
            await send(message)

        try:
            self._check_origin(request)
            if scope["path"] != "/health" or request.method == "POST":
                self._check_key(request)
            body = await self._body(request)
            state["arrived"] = time.monotonic()
            await self._admit(scope, body, receive, send_and_note)
        except Refusal as refusal:
            await refusal.response()(scope, receive, send_and_note)
        except ClientDisconnect:
            state["status"] = HUNG_UP
        finally:
            if (status := state.get("status", 500)) != 200 or scope["path"] not in _POLLED:
                self._metrics.requests.labels(status).inc()
                seconds, summary = time.monotonic() - began, state.get("summary", "")
                logger.info("%s %.100r %d in %.3f s%s", request.method, scope["path"], status, seconds, summary)

    def _check_origin(self, request: Request) -> None:
        """A browser lets any page post to us, though not read the answer. With a key, that post fails anyway."""
        if self._key or (origin := request.headers.get("origin")) is None:
            return
        if not is_welcome(origin, request.headers.get("host", ""), self._origins):
            message = "Pages of this origin may not call the server. Its operator can name it with `--allow-origin`."
            raise Refusal(403, message, "origin_not_allowed")

    def _check_key(self, request: Request) -> None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if self._key and not (
            scheme.lower() == "bearer" and secrets.compare_digest(token.encode("latin-1"), self._key.encode())
        ):
            raise Refusal(401, "The request needs the server's key, as `Authorization: Bearer KEY`.", "invalid_api_key")

    async def _body(self, request: Request) -> bytes:
        too_large = Refusal(413, f"The body may have {self._max_bytes} bytes.", "request_too_large")
        if int(request.headers.get("content-length", 0)) > self._max_bytes:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > self._max_bytes:
                        raise too_large
        except TimeoutError:
            raise Refusal(408, f"The body didn't arrive within {BODY_SECONDS} seconds.") from None
        return bytes(body)

    async def _admit(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Run the route, and cancel it if the client hangs up."""
        posts, task = scope["method"] == "POST", asyncio.current_task()
        if posts and self._requests >= self._max_requests:
            raise Refusal(429, f"The server has {self._max_requests} requests already.", "rate_limit_exceeded")
        assert task is not None

        async def replay() -> Message:
            return {"type": "http.request", "body": body}

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            task.cancel()

        self._requests += posts
        watcher = asyncio.create_task(watch())
        try:
            await self._app(scope, replay, send)
        except asyncio.CancelledError:
            if not watcher.done():
                raise
            task.uncancel()
            raise ClientDisconnect from None
        finally:
            watcher.cancel()
            self._requests -= posts
