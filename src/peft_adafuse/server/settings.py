"""The command line, as data. It imports none of the `serve` extra."""

from dataclasses import dataclass
from pathlib import Path

from ..loading import Loading
from ..schedule.request import Limits

AUTO, BASE = "auto", "base"
"""The names of the routed model, and of the model without experts."""


@dataclass(frozen=True)
class Settings:
    """What the operator asked for. Without an `adapter`, the server has a pool.

    Attributes:
        lora_root: The folder from which requests may load LoRAs.
        router: Where a pool's turn router is.
        origins: Those of the web pages that may call the server.
    """

    adapter: str | None
    base: str | None
    loras: dict[str, str]
    lora_root: Path | None
    max_resident: int
    max_rank: int
    loading: Loading
    limits: Limits
    host: str
    port: int
    max_body_bytes: int
    max_requests: int
    router: str | None = None
    origins: tuple[str, ...] = ()
