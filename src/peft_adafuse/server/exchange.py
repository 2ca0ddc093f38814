"""One request and its answer. Transformers' handlers render the prompt and write OpenAI's responses."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator
from typing import Any

from starlette.responses import Response

from .._compat.server import ChatHandler, Engine, EngineDeadError, StreamError, TextHandler
from .errors import Refusal
from .requests import AUTO, BASE, ChatRequest, Request
from .settings import Offer
from .text import Reader, Stopped, cut


class Exchange:
    """To a handler, this is the engine."""

    def __init__(self, engine: Engine, offer: Offer, request: Request) -> None:
        self._engine, self._offer, self._request, self._stops = engine, offer, request, request.stop or []
        self._choice = {"experts": request.choice(offer), "sampling": request.sampling(offer)}
        self._failure: Refusal | None = None
        self.processor, self.model_config = engine.processor, engine.model_config
        self.model_id = request.model or (AUTO if request.experts is None else BASE)

    async def respond(self) -> Response:
        chat = isinstance(self._request, ChatRequest)
        handler, body = (ChatHandler if chat else TextHandler)(self), self._request.model_dump(exclude_none=True)
        try:
            prompt = await handler.read_prompt(body)
        except Exception as error:  # a chat template may raise anything
            raise Refusal(400, f"The prompt can't be made: {error}") from error
        job = {"prompt": prompt, "max_new_tokens": self._request.new_tokens(prompt, self._offer), **self._choice}
        response = await handler.answer(f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}", job, body)
        if self._request.stream:
            await self._begin()
            response.body_iterator = _until_done(response.body_iterator)
        return response

    def trim(self, text: str) -> str:
        return cut(text, self._stops)

    @property
    def stopped(self) -> bool:
        return self._reader.pieces.stopped

    async def generate_non_streaming(self, inputs: Any, job: dict[str, Any]) -> tuple[str, int, list[int]]:
        self._reader = Reader(self.processor, self._stops)
        await self._run(job)
        if self._failure is not None:
            raise self._failure
        tokens = self._reader.tokens
        return self.trim(self.processor.decode(tokens, skip_special_tokens=True)), len(job["prompt"]), tokens

    def generate_streaming(self, inputs: Any, job: dict[str, Any], response_parser: Any = None) -> tuple[Any, Reader]:
        self._reader = Reader(self.processor, self._stops, response_parser)
        self._reader.task = asyncio.create_task(self._run(job))
        return self._reader.pieces, self._reader

    async def _run(self, job: dict[str, Any]) -> None:
        try:
            with contextlib.suppress(Stopped):
                await self._engine.run(job, self._reader)
            self._reader.end()
        except Exception as error:
            status = 400 if isinstance(error, ValueError) else 503 if isinstance(error, EngineDeadError) else 500
            self._failure = Refusal(status, str(error))
            self._reader.pieces.put_nowait(StreamError(self._failure.error))
        finally:
            self._reader.began.set()

    async def _begin(self) -> None:
        """Hold the headers back until the first token, so that a LoRA that can't be loaded gets an error status."""
        try:
            await self._reader.began.wait()
        except asyncio.CancelledError:
            self._reader.cancel()
            raise
        if self._failure is not None:
            raise self._failure
        if (task := asyncio.current_task()) is not None:  # a stream that is never read is never closed
            task.add_done_callback(lambda _: self._reader.cancel())


async def _until_done(events: AsyncIterator[str]) -> AsyncIterator[str]:
    async for event in events:
        yield event
    yield "data: [DONE]\n\n"
