"""The routes, and the server's life."""

import ipaddress
import os
import signal
import socket
import sys
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from .._compat.server import CancelOnDisconnect, Engine
from .errors import Refusal
from .exchange import Exchange
from .gate import Gate
from .process import running_model
from .requests import AUTO, BASE, ChatRequest, TextRequest, model_names, unknown_model
from .settings import Offer, Settings

KEY_VARIABLE = "ADAFUSE_API_KEY"


def serve(settings: Settings) -> None:
    """Returns once a signal has stopped the server, and its last request has been answered."""
    key = os.environ.get(KEY_VARIABLE)
    if key is not None and (not key or key != key.strip()):
        raise ValueError(
            f"{KEY_VARIABLE} is empty, or starts or ends with white space. Unset it to serve without a key."
        )
    for stop in (signal.SIGINT, signal.SIGTERM):  # while loading; uvicorn then handles them, and raises them again
        signal.signal(stop, lambda *_: sys.exit(0))
    with _bind(settings.host, settings.port) as listener, running_model(settings) as (engine, offer):
        app = Gate(CancelOnDisconnect(_routes(engine, offer)), key, settings.max_body_bytes, settings.max_requests)

        async def watch() -> None:
            server.should_exit |= engine.is_dead

        options: dict[str, Any] = {"lifespan": "off", "ws": "none", "log_level": "warning"}
        server = uvicorn.Server(uvicorn.Config(app, callback_notify=watch, timeout_notify=1, **options))
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, server.handle_exit)
        listener.listen()
        print(*offer.notes, *_notes(listener, offer, key), sep="\n", flush=True)
        server.run([listener])
        if engine.is_dead:
            raise OSError(engine.fatal_error)


def _bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a taken port fails at once. Connections are refused until `listen`."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise OSError(f"Can't listen on {host}, port {port}: {error.strerror}.") from error
    return listener


def _notes(listener: socket.socket, offer: Offer, key: str | None) -> list[str]:
    host, port, *_ = listener.getsockname()
    notes = [
        f"The expert {name!r} can be had only through `experts`." for name in (AUTO, BASE) if name in offer.experts
    ]
    if key is None and not ipaddress.ip_address(host).is_loopback:
        notes.append(f"Warning: anyone who can reach {host} can use this server. Set {KEY_VARIABLE} to require a key.")
    return [*notes, f"Listening on http://{f'[{host}]' if ':' in host else host}:{port}"]


def _routes(engine: Engine, offer: Offer) -> Starlette:
    models = {name: {"id": name, "object": "model", "created": 0, "owned_by": "local"} for name in model_names(offer)}

    async def health(request: Request) -> Response:
        if engine.is_dead:
            raise Refusal(503, "The model has stopped.")
        return JSONResponse({"status": "ok"})

    async def list_models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [*models.values()]})

    async def one_model(request: Request) -> Response:
        if (name := request.path_params["name"]) not in models:
            raise unknown_model(name)
        return JSONResponse(models[name])

    async def chat(request: Request) -> Response:
        return await Exchange(engine, offer, ChatRequest.read(await request.body())).respond()

    async def complete(request: Request) -> Response:
        return await Exchange(engine, offer, TextRequest.read(await request.body())).respond()

    async def refuse(request: Request, error: Any) -> Response:
        return (error if isinstance(error, Refusal) else Refusal(error.status_code, error.detail)).response()

    routes = [
        Route("/health", health),
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", one_model),
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/v1/completions", complete, methods=["POST"]),
    ]
    return Starlette(routes=routes, exception_handlers={Refusal: refuse, HTTPException: refuse})
