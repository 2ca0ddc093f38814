"""Runs a plan, and sends what its protocol makes of the tokens."""

import asyncio
import json
import logging
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..client import ModelClient
from ..errors import Refusal
from ..link import Update
from ..settings import AUTO, BASE
from .choices import BaseChoice
from .planning import PlannedRequest
from .tally import Tally

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

logger = logging.getLogger(__name__)


class Envelope:
    """How a protocol wraps a plan's choices.

    Attributes:
        events: The text of a stream that is ready to be sent.
    """

    def __init__(self, plan: PlannedRequest, tally: Tally, id: str) -> None:
        self.plan, self.tally, self.id, self.streams = plan, tally, id, bool(plan.body.stream)
        self.model = plan.body.model or (AUTO if tally.is_routed else BASE)
        self.events: list[str] = []

    def advance(self, choice: BaseChoice) -> None:
        """After each of a choice's tokens."""
        raise NotImplementedError

    def end_stream(self, failure: Refusal | None) -> None:
        raise NotImplementedError

    def whole(self) -> dict[str, Any]:
        """The response, if it isn't streamed."""
        raise NotImplementedError


class Answer(Response):
    """The response to a request for tokens. `_take` gets each row as it arrives, and `__call__` sends what is ready.

    The headers wait for the first token, so that a stream whose LoRA or schema can't be used gets an error status too.
    """

    def __init__(self, envelope: Envelope, client: ModelClient) -> None:
        super().__init__()
        self._envelope, self._tally, self._client = envelope, envelope.tally, client
        self._changed = asyncio.Event()
        self._failure: Refusal | None = None
        self._open: dict[int, BaseChoice] = {}  # by their jobs' numbers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state, envelope, (_, jobs, choices) = scope["state"], self._envelope, self._envelope.plan
        self._client.submit(jobs, self._take)
        self._open = {job.number: choice for job, choice in zip(jobs, choices, strict=True)}
        try:
            await self._changed.wait()
            if self._failure is not None:
                raise self._failure
            if envelope.streams:
                await self._stream(send)
                state["status"] = 200 if self._failure is None else self._failure.status
            else:
                await Response(to_json(envelope.whole()), media_type="application/json")(scope, receive, send)
        finally:
            self._cancel_the_rest()
            state["summary"] = f", {envelope.id}, model {envelope.model!r}{self._tally.account(state['arrived'])}"

    async def _stream(self, send: Send) -> None:
        def ready() -> dict[str, Any]:
            events, self._envelope.events = self._envelope.events, []
            return {"type": "http.response.body", "body": "".join(events).encode()}

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while self._open:
            self._changed.clear()
            await send(ready() | {"more_body": True})
            await self._changed.wait()
        self._envelope.end_stream(self._failure)
        await send(ready())

    def _take(self, row: Update) -> None:
        """It runs in the task that reads the link for all requests, so it must neither wait nor raise."""
        try:
            self._advance(row)
        except Exception as error:
            if not isinstance(error, Refusal):
                logger.exception("A request failed.")
            self._failure = error if isinstance(error, Refusal) else Refusal.unexpected()
            self._cancel_the_rest()
        if self._envelope.streams or not self._open:
            self._changed.set()

    def _advance(self, row: Update) -> None:
        number, token, finish, route, logprobs, prompt_logprobs, cached = row
        if isinstance(finish, Refusal):
            raise finish
        if (choice := self._open.get(number)) is None:
            return
        if self._tally.add(choice, route, cached):
            choice.begin(prompt_logprobs)
        choice.add(token, logprobs, finish)
        if choice.finish is not None:
            self._client.release(number, cancel=finish is None)
            del self._open[number]
            self._tally.finish(choice)
        self._envelope.advance(choice)

    def _cancel_the_rest(self) -> None:
        while self._open:
            self._client.release(self._open.popitem()[0], cancel=True)
