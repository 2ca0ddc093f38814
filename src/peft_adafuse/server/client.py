"""The HTTP process's end of the link to the model."""

import asyncio
import itertools
import pickle
import socket
from collections.abc import Callable
from typing import Any

from .errors import Refusal
from .link import LENGTH_BYTES, Job, Update, pack

CRASHED = "The model's process has crashed. The server's log may say why."


class ModelClient:
    """Sends jobs to the model's process, and hands each row of a step to its job's listener.

    Attributes:
        ended: The task that reads the link. It ends when the model's process does.
    """

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._numbers = itertools.count()
        self._listeners: dict[int, Callable[[Update], None]] = {}
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self.ended = asyncio.create_task(self._listen())

    @classmethod
    async def open(cls, link: socket.socket) -> "ModelClient":
        return cls(*await asyncio.open_connection(sock=link))

    def submit(self, jobs: list[Job], listener: Callable[[Update], None]) -> None:
        """Number the jobs and start them. `release` must follow for each."""
        self.check()
        for job in jobs:
            job.number = next(self._numbers)
            self._listeners[job.number] = listener
        self._writer.write(pack(("submit", jobs)))

    def release(self, number: int, cancel: bool) -> None:
        """Hear no more of a job. One that hasn't ended by itself needs `cancel`."""
        if self._listeners.pop(number, None) is not None and cancel and not self.ended.done():
            self._writer.write(pack(("cancel", number)))

    async def call(self, method: str, *arguments: Any) -> Any:
        """The result of one of the `Worker`'s methods."""
        self.check()
        result = self._calls[number := next(self._numbers)] = asyncio.get_running_loop().create_future()
        self._writer.write(pack(("call", number, method, arguments)))
        if isinstance(value := await asyncio.shield(result), Refusal):
            raise value
        return value

    def check(self) -> None:
        if self.ended.done():
            raise Refusal(503, CRASHED)

    async def _listen(self) -> None:
        try:
            while True:
                length = int.from_bytes(await self._reader.readexactly(LENGTH_BYTES))
                match pickle.loads(await self._reader.readexactly(length)):
                    case "step", rows:
                        for row in rows:
                            if (listener := self._listeners.get(row[0])) is not None:
                                listener(row)
                    case "return", number, result:
                        self._calls.pop(number).set_result(result)
        except (asyncio.IncompleteReadError, ConnectionError):
            for number, listener in list(self._listeners.items()):
                listener((number, None, Refusal(503, CRASHED), None, None, None, 0))
            for call in self._calls.values():
                call.set_result(Refusal(503, CRASHED))
        finally:
            self._writer.close()
