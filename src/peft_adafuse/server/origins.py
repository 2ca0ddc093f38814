"""Which web pages may call the server. It imports none of the `serve` extra."""

import contextlib
import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

ANY = "*"
_DEFAULT_PORTS = {"http": 80, "https": 443}


def read_origin(text: str) -> str:
    """As a browser would send it."""
    if text == ANY:
        return text
    parts = urlsplit(text.lower())
    if not (parts.scheme and parts.hostname) or parts.path.strip("/") or any(sign in text for sign in "?#@* "):
        raise ValueError(f"{text!r} isn't an origin, such as https://example.com or http://localhost:3000")
    host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname.encode("idna").decode()
    port = "" if parts.port in (None, _DEFAULT_PORTS.get(parts.scheme)) else f":{parts.port}"
    return f"{parts.scheme}://{host}{port}"


def is_welcome(origin: str, host: str, allowed: Collection[str]) -> bool:
    """From a request's `Origin` and `Host`. Any website can point its name at us, so only an address is our own."""
    if origin in allowed or ANY in allowed:
        return True
    with contextlib.suppress(ValueError):
        name = urlsplit(origin).hostname or ""
        return origin == f"http://{host}" and (name == "localhost" or bool(ipaddress.ip_address(name)))
    return False
