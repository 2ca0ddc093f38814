"""An answer's text on its way to the client, cut at the first stop string."""

import asyncio
from typing import Any

from .._compat.server import Detokenizer


class Stopped(Exception):
    """Ends a request whose text has reached a stop string."""


def cut(text: str, stops: list[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


class Pieces(asyncio.Queue):
    """Holds back an ending that may grow into a stop string. Reasoning, tool calls and the end pass as they are."""

    def __init__(self, stops: list[str]) -> None:
        super().__init__()
        self._stops, self._held, self.stopped = stops, "", False

    def put_nowait(self, piece: Any) -> None:
        if type(piece) is not str:
            self._release(len(self._held))
            super().put_nowait(piece)
        elif not self.stopped:
            text = self._held + piece
            self._held = cut(text, self._stops)
            self.stopped = self._held != text
            open_ends = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
            self._release(len(text) if self.stopped else next(open_ends, len(text)))

    def _release(self, count: int) -> None:
        ready, self._held = self._held[:count], self._held[count:]
        if ready:
            super().put_nowait(ready)


class Reader(Detokenizer):
    """
    Attributes:
        began: Set at the first token.
    """

    def __init__(self, tokenizer: Any, stops: list[str], response_parser: Any = None) -> None:
        self.pieces, self.began = Pieces(stops), asyncio.Event()
        self.tokens: list[int] = []
        super().__init__(tokenizer.backend_tokenizer, self.pieces, response_parser)

    def put_token(self, token_id: int) -> None:
        self.tokens.append(token_id)
        self.began.set()
        super().put_token(token_id)
        if self.pieces.stopped:
            raise Stopped
