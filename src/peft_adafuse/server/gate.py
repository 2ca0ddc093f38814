"""What a request must pass before anything is parsed: the key, a place in the queue, and the body's limit."""

import asyncio
import secrets

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .errors import Refusal

BODY_SECONDS = 30


class Gate:
    """ASGI middleware. Only requests that post something count against `max_requests`."""

    def __init__(self, app: ASGIApp, key: str | None, max_body_bytes: int, max_requests: int) -> None:
        self._app, self._key, self._max_bytes, self._max_requests = app, key, max_body_bytes, max_requests
        self._requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        posts = request.method == "POST"
        self._requests += posts
        try:
            if scope["path"] != "/health" or posts:
                self._check_key(request)
            if posts and self._requests > self._max_requests:
                raise Refusal(429, f"The server has {self._max_requests} requests already.", "rate_limit_exceeded")
            pending: list[Message] = [{"type": "http.request", "body": await self._body(request)}]

            async def replay() -> Message:
                return pending.pop() if pending else await receive()

            await self._app(scope, replay, send)
        except Refusal as refusal:
            await refusal.response()(scope, receive, send)
        except ClientDisconnect:
            pass
        finally:
            self._requests -= posts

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
