"""The routes."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.routing import Route

from .client import ModelClient
from .errors import Refusal
from .metrics import Metrics
from .models import Models
from .protocol.answer import Answer
from .protocol.bodies import LoadBody, TextBody, UnloadBody
from .protocol.chat_body import ChatBody
from .protocol.completions import Completion
from .protocol.planning import PlannedRequest, Planner, Speaker
from .protocol.responses.body import ResponsesBody
from .protocol.responses.events import ResponseEvents
from .protocol.tally import Tally
from .protocol.tokenizing import DetokenizeBody, TokenizeBody
from .settings import BASE

INLINE_BYTES = 4096
"""A larger body is tokenized on a thread, since it would hold up every stream for over a millisecond."""
_Result = TypeVar("_Result")


def make_app(client: ModelClient, models: Models, metrics: Metrics, loads_loras: bool) -> FastAPI:
    """Bodies are read by `bodies.py` and not by FastAPI, which would insist on a `Content-Type`."""
    app, started = FastAPI(openapi_url=None), int(time.time())

    def describe(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": started, "owned_by": "local"}

    async def plan(body: TextBody | ChatBody, size: int) -> tuple[PlannedRequest, Tally]:
        planner = Planner(body, models.served, models.vocabulary)
        speakers, candidates = await choose(body, planner, size)
        has_tools = isinstance(body, ChatBody) and bool(body.tools)  # a small schema can make a large grammar
        planned = await _work(math.inf if has_tools else size, planner.plan, speakers)
        return planned, Tally(planned, metrics, candidates)

    async def choose(body: TextBody | ChatBody, planner: Planner, size: int) -> tuple[list[Speaker], list[str] | None]:
        """Who answers, and whom a router could have chosen."""
        mix, among = models.choose(body.model, body.experts), body.experts if isinstance(body.experts, list) else None
        by_turn = mix is None and (among is not None or models.served.route_by == "turn")
        mixes = await models.route(client, await _work(size, planner.routing, among)) if by_turn else [mix]
        speakers = [Speaker(own, await models.template(own)) for own in mixes]
        return speakers, models.candidates(among, by_turn) if mix is None else None

    def check_loading() -> None:
        if not loads_loras:
            raise Refusal(404, "This route is off. Start the server with `--lora-root DIR` to turn it on.")

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        data = await request.body()
        return Answer(Completion(*await plan(TextBody.read(data), len(data))), client)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        data = await request.body()
        return Answer(Completion(*await plan(ChatBody.read(data), len(data))), client)

    @app.post("/v1/responses")
    async def respond(request: Request) -> Response:
        body = ResponsesBody.read(data := await request.body())
        with body.own_names():
            return Answer(ResponseEvents(body, *await plan(body.chat(), len(data))), client)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        """A chat is routed, as the LoRA that would answer it may have a template of its own."""
        body = TokenizeBody.read(data := await request.body())
        if body.messages and (body.model or body.experts or models.served.route_by):
            ((_, template),), _ = await choose(body, Planner(body, models.served, models.vocabulary), len(data))
        else:
            models.check_name(body.model or BASE)
            template = await models.template(None)
        return JSONResponse(await _work(len(data), body.answer, models.vocabulary, template, models.served.context))

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = DetokenizeBody.read(data := await request.body())
        models.check_name(body.model or BASE)
        return JSONResponse(await _work(len(data), body.answer, models.vocabulary, models.served.vocabulary_size))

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
            error = Refusal(error.status_code, f"{error.detail}. This server has {_list_routes(app)}.")
        return (error if isinstance(error, Refusal) else Refusal.unexpected()).response()

    return app


async def _work(size: float, function: Callable[..., _Result], *arguments: Any) -> _Result:
    """For a body of this size."""
    return function(*arguments) if size <= INLINE_BYTES else await asyncio.to_thread(function, *arguments)


def _list_routes(app: FastAPI) -> str:
    routes = (route for route in app.routes if isinstance(route, Route))
    return ", ".join(f"{min(route.methods or ())} {route.path_format}" for route in routes)
