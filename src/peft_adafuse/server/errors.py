"""Errors in OpenAI's shape."""

import re
from typing import Any

from starlette.responses import JSONResponse

from ..experts.importing.sources import LoraError

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_ABSOLUTE_PATH = re.compile(r"(?<![\w:/\]])/[^\s'\"`]*/")


class Refusal(Exception):
    """Ends a request with an error status. `param` names the field that is at fault."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(status, message, code, param)
        self.status, self.message, self.code, self.param = status, message, code, param

    @classmethod
    def unexpected(cls) -> "Refusal":
        """For a failure whose cause may hold the operator's paths."""
        return cls(500, "The request failed. The server's log says why.")

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))


def bad_field(param: str, message: str) -> Refusal:
    return Refusal(400, f"`{param}`: {message}", param=param)


def unusable_lora(error: LoraError, sources: list[str]) -> Refusal:
    """The cause without the operator's paths, which only the log shows."""
    message = str(error)
    for source in sorted(sources, key=len, reverse=True):
        message = message.replace(f" from {source}.", ".").replace(f"{source.rstrip('/')}/", "")
    return Refusal(400, _ABSOLUTE_PATH.sub("", message), "lora_unusable")
