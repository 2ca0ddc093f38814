"""The server's life: it starts the model's process, listens, and stops."""

import asyncio
import contextlib
import gc
import ipaddress
import multiprocessing
import os
import signal
import socket
import sys
from collections.abc import Iterator
from typing import Any

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from ..loading import Sources
from . import link
from .client import CRASHED, ModelClient
from .connection import Connection
from .gate import Gate
from .log import start_logging
from .metrics import Metrics
from .models import Models
from .routes import make_app
from .settings import AUTO, BASE, Settings
from .vocabulary import Vocabulary
from .worker.main import run_worker

KEY_VARIABLE = "ADAFUSE_API_KEY"
STOP_SECONDS = 10
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_CROSS_ORIGIN: dict[str, Any] = {
    "allow_methods": ("GET", "POST"),
    "allow_headers": ("*",),
    "allow_private_network": True,
    "expose_headers": ("Retry-After",),
}


def serve(settings: Settings) -> None:
    """Returns once a signal has stopped the server, and its last request has been answered."""
    key = os.environ.get(KEY_VARIABLE)
    if key is not None and (not key or key != key.strip()):
        raise ValueError(
            f"{KEY_VARIABLE} is empty, or starts or ends with white space. Unset it to serve without a key."
        )
    for stop in _STOP_SIGNALS:  # while loading; uvicorn then handles them, and raises them again
        signal.signal(stop, lambda *_: sys.exit(0))
    with _bind(settings.host, settings.port) as listener:
        sources = Sources.find(settings.adapter, settings.base, settings.loading)
        with _model_process(settings, sources) as to_model:
            vocabulary = Vocabulary(sources.load_tokenizer())
            models = Models(settings, _wait_until_loaded(to_model), vocabulary)
            notes = [*models.served.notes, *models.check_local_loras(), *_notes(listener, models.served.experts, key)]
            start_logging()
            with asyncio.Runner(loop_factory=uvicorn.Config("").get_loop_factory()) as runner:
                runner.run(_listen(settings, key, models, listener, to_model, notes))


async def _listen(
    settings: Settings,
    key: str | None,
    models: Models,
    listener: socket.socket,
    to_model: socket.socket,
    notes: list[str],
) -> None:
    client, metrics = await ModelClient.open(to_model), Metrics()
    app = make_app(client, models, metrics, settings.lora_root is not None)
    gate: ASGIApp = Gate(app, metrics, key, settings.max_body_bytes, settings.max_requests, settings.origins)
    if settings.origins:  # outermost, since a preflight has no key, and a page should be able to read a refusal
        gate = CORSMiddleware(gate, settings.origins, **_CROSS_ORIGIN)
    config = uvicorn.Config(gate, http=Connection, lifespan="off", ws="none", log_level="warning", access_log=False)
    server = uvicorn.Server(config)
    client.ended.add_done_callback(lambda _: setattr(server, "should_exit", True))
    for stop in _STOP_SIGNALS:
        signal.signal(stop, server.handle_exit)
    gc.collect()
    gc.freeze()  # a full collection of PyTorch's and Transformers' objects would pause every stream
    listener.listen()
    print(*notes, sep="\n", flush=True)
    await server.serve([listener])
    if client.ended.done():
        raise OSError(CRASHED) from client.ended.exception()


@contextlib.contextmanager
def _model_process(settings: Settings, sources: Sources) -> Iterator[socket.socket]:
    """Yields our end of the link. The process stops when that is closed."""
    ours, theirs = socket.socketpair()
    spawn = multiprocessing.get_context("spawn")
    with ours:
        with theirs:
            (process := spawn.Process(target=run_worker, args=(settings, sources, theirs), name="model")).start()
        try:
            yield ours
            process.join(STOP_SECONDS)
        finally:
            process.kill()
            process.join()


def _wait_until_loaded(to_model: socket.socket) -> link.Served:
    try:
        with to_model.makefile("rb") as stream:
            served = link.read(stream)
    except EOFError:
        raise OSError("The model's process ended while it was loading. It may have run out of memory.") from None
    if isinstance(served, str):
        raise ValueError(served)
    return served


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


def _notes(listener: socket.socket, experts: list[str], key: str | None) -> list[str]:
    host, port, *_ = listener.getsockname()
    notes = [f"The expert {name!r} can be had only through `experts`." for name in (AUTO, BASE) if name in experts]
    if key is None and not ipaddress.ip_address(host).is_loopback:
        notes.append(f"Warning: anyone who can reach {host} can use this server. Set {KEY_VARIABLE} to require a key.")
    return [*notes, f"Listening on http://{f'[{host}]' if ':' in host else host}:{port}"]
