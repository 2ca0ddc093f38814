"""The routes."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from .client import ModelClient
from .errors import Refusal
from .metrics import Metrics
from .models import Models
from .protocol.answer import Answer
from .protocol.bodies import LoadBody, TextBody, UnloadBody
from .protocol.chat_body import ChatBody
from .protocol.planning import Planner, Speaker

INLINE_BYTES = 4096
"""A larger body is tokenized on a thread, since it would hold up every stream for over a millisecond."""


def make_app(client: ModelClient, models: Models, metrics: Metrics, loads_loras: bool) -> FastAPI:
    """Bodies are read by `bodies.py` and not by FastAPI, which would insist on a `Content-Type`."""
    app, started = FastAPI(openapi_url=None), int(time.time())

    def describe(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": started, "owned_by": "local"}

    async def answer(request: Request, kind: type[TextBody | ChatBody]) -> Response:
        body = kind.read(data := await request.body())
        mix, among = models.choose(body.model, body.experts), body.experts if isinstance(body.experts, list) else None
        planner = Planner(body, models.served, models.vocabulary)

        async def work(function: Callable[..., Any], *arguments: Any) -> Any:
            return function(*arguments) if len(data) <= INLINE_BYTES else await asyncio.to_thread(function, *arguments)

        by_turn = mix is None and (among is not None or models.served.route_by == "turn")
        mixes = await models.route(client, await work(planner.routing, among)) if by_turn else [mix]
        plan = await work(planner.plan, [Speaker(own, await models.template(own)) for own in mixes])
        return Answer(plan, client, metrics, models.candidates(among, by_turn) if mix is None else None)

    def check_loading() -> None:
        if not loads_loras:
            raise Refusal(404, "This route is off. Start the server with `--lora-root DIR` to turn it on.")

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await answer(request, TextBody)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, ChatBody)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [*map(describe, models.names())]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        models.check_name(name)
        return JSONResponse(describe(name))

    @app.post("/v1/load_lora_adapter")
    async def load_lora(request: Request) -> Response:
        """A client that hangs up mustn't leave the two processes with different LoRAs, hence the shields."""
        check_loading()
        body = LoadBody.read(await request.body())
        replace = body.load_inplace is not False
        await asyncio.shield(models.load(client, body.lora_name, body.lora_path, replace, body.examples))
        return PlainTextResponse(f"Success: the LoRA {body.lora_name!r} is loaded.")

    @app.post("/v1/unload_lora_adapter")
    async def unload_lora(request: Request) -> Response:
        check_loading()
        body = UnloadBody.read(await request.body())
        await asyncio.shield(models.unload(client, body.lora_name))
        return PlainTextResponse(f"Success: the LoRA {body.lora_name!r} is removed.")

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        client.check()
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(metrics.render(await client.call("stats")), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(Refusal)
    @app.exception_handler(HTTPException)
    @app.exception_handler(Exception)
    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = Refusal(error.status_code, error.detail)
        return (error if isinstance(error, Refusal) else Refusal.unexpected()).response()

    return app
