"""Clients that stall. The gate and the connection run in this process, with short limits, before a stand-in route."""

import asyncio
import contextlib
import socket
import threading

import pytest

pytest.importorskip("openai")
import uvicorn
from running import wait_until

from peft_adafuse.server import connection, gate
from peft_adafuse.server.metrics import Metrics

POST = b"POST /%s HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\n"


@pytest.fixture
def server(monkeypatch):
    """It has one place. `/endless` streams until it is cancelled, and `/large` writes more than any buffer holds."""

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        while scope["path"] == "/endless":
            await send({"type": "http.response.body", "body": bytes(1 << 16), "more_body": True})
            await asyncio.sleep(0)
        await send({"type": "http.response.body", "body": bytes(1 << 24 if scope["path"] == "/large" else 1)})

    for module, name in ((connection, "HEADER_SECONDS"), (connection, "READ_SECONDS"), (gate, "BODY_SECONDS")):
        monkeypatch.setattr(module, name, 0.5)
    options = {"http": connection.Connection, "lifespan": "off", "ws": "none", "log_config": None}
    server = uvicorn.Server(uvicorn.Config(gate.Gate(app, Metrics(), None, 100, 1, ()), **options))
    listener = socket.create_server(("127.0.0.1", 0))
    server.address, server.thread = listener.getsockname(), threading.Thread(target=server.run, args=([listener],))
    server.thread.start()
    wait_until(lambda: server.started)
    yield server
    server.should_exit = server.force_exit = True
    server.thread.join()


def connect(server, data):
    client = socket.create_connection(server.address, timeout=30)
    client.sendall(data)
    return client


def status(server):
    with connect(server, POST % b"" + b"{}") as client:
        return int(client.recv(100).split()[1])


def until_closed(client):
    return b"".join(iter(lambda: client.recv(1 << 16), b""))


@pytest.mark.parametrize("sent", [b"", b"POST / HTTP/1.1\r\nHost", POST % b"" + b"{}POST / HT"])
def test_unfinished_headers_are_hung_up_on(server, sent):
    with connect(server, sent) as client:
        assert until_closed(client).count(b"HTTP/1.1") == (b"{}" in sent)


def test_endless_headers_are_refused(server, monkeypatch):
    monkeypatch.setattr(connection, "HEADER_SECONDS", 60)
    with connect(server, b"GET / HTTP/1.1\r\nLong: ") as client, contextlib.suppress(ConnectionError):
        for _ in range(1000):
            client.sendall(b"x" * (1 << 16))
        pytest.fail("The server took 64 MB of headers.")


def test_a_stalled_body_takes_no_place_and_times_out(server):
    with connect(server, POST % b"" + b"{") as stalled:
        assert status(server) == 200
        assert until_closed(stalled).startswith(b"HTTP/1.1 408")


def test_a_client_that_stops_reading_loses_its_place(server):
    with connect(server, POST % b"endless" + b"{}") as stalled:
        assert stalled.recv(12) == b"HTTP/1.1 200" and status(server) == 429
        wait_until(lambda: status(server) == 200)


@pytest.mark.parametrize("path", [b"endless", b"large"])
def test_a_client_that_stops_reading_cant_keep_the_server_running(server, path):
    with connect(server, POST % path + b"{}") as stalled:
        assert stalled.recv(12) == b"HTTP/1.1 200"
        server.should_exit = True
        server.thread.join(30)
        assert not server.thread.is_alive()
