"""A pool's LoRAs on the host: what each name resolved to, and a cache of their packed copies."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from ..experts.lora_reader import naming
from ..experts.sources import LoraError, LoraFiles, Source
from .slots import Packed

MAX_CACHED_BYTES = 8 << 30
CACHED_PER_SLOT = 4


@dataclass(eq=False)
class Entry:
    """One registration of a name. Its first use fixes its `files` and `version`."""

    name: str
    source: Source
    files: LoraFiles | None = None
    version: str | None = None
    replaced: bool = False
    reading: threading.Lock = field(default_factory=threading.Lock)


class Catalogue:
    def __init__(self, read: Callable[[LoraFiles], Packed], slots: int, token: str | bool | None) -> None:
        self._read, self._most, self._token = read, CACHED_PER_SLOT * slots, token
        self._lock = threading.Lock()
        self._entries: dict[str, Entry] = {}
        self._cache: OrderedDict[Entry, Packed] = OrderedDict()

    def register(self, name: str, source: Source) -> None:
        with self._lock:
            if (old := self._entries.get(name)) is not None:
                old.replaced = True
                self._cache.pop(old, None)
            self._entries[name] = Entry(name, source)

    def entries(self) -> dict[str, Entry]:
        with self._lock:
            return dict(self._entries)

    def fetch(self, entry: Entry) -> Packed:
        """Threads that want one LoRA share one read, and don't hold up those that want another."""
        with entry.reading:
            with self._lock:
                if entry in self._cache:
                    self._cache.move_to_end(entry)
                    return self._cache[entry]
            packed = self._load(entry)
            with self._lock:
                if not entry.replaced:
                    self._cache[entry] = packed
                while len(self._cache) > self._most or sum(p.nbytes for p in self._cache.values()) > MAX_CACHED_BYTES:
                    self._cache.popitem(last=False)
            return packed

    def _load(self, entry: Entry) -> Packed:
        with naming(entry.name, entry.source):
            try:
                files = entry.files or LoraFiles.find(entry.source, self._token)
                packed, version = self._read(files), files.version()
            except OSError as error:
                raise LoraError(f"Its files can't be read: {error}") from error
            if entry.version not in (None, version):
                raise LoraError("Its files have changed since it was first used. Register it again to serve them.")
        entry.files, entry.version = files, version
        return packed
