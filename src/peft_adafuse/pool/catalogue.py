"""A pool's LoRAs on the host: what each name resolved to, and a cache of their packed copies."""

import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..experts.importing.lora_reader import naming
from ..experts.importing.sources import LoraContents, LoraError, LoraFiles, Source
from ..routing.choice import Choice
from .slots import PackedLora

MAX_CACHED_BYTES = 8 << 30
CACHED_PER_SLOT = 4


@dataclass(eq=False)
class Entry:
    """One registration of a name. Its first use fixes its `files` and `version`.

    Attributes:
        replaced: Whether the name has since been registered again, or removed.
    """

    name: str
    source: Source
    files: LoraFiles | None = None
    version: str | None = None
    replaced: bool = False
    reading: threading.Lock = field(default_factory=threading.Lock)


class Catalogue:
    """The LoRAs that a pool can serve. Each registration has a number, which stands for it in a `Choice`."""

    def __init__(self, read: Callable[[LoraContents], PackedLora], slots: int, token: str | bool | None) -> None:
        self._read, self._most, self._token = read, CACHED_PER_SLOT * slots, token
        self._lock = threading.Lock()
        self._next_number = itertools.count()
        self._numbers: dict[str, int] = {}
        self._entries: dict[int, Entry] = {}
        self._cache: OrderedDict[Entry, PackedLora] = OrderedDict()

    def __contains__(self, name: object) -> bool:
        return name in self._numbers

    def __iter__(self) -> Iterator[str]:
        return iter(self._numbers.copy())

    def __len__(self) -> int:
        return len(self._numbers)

    def register(self, name: str, source: Source, read_now: bool = False) -> None:
        """With `read_now`, this fixes the LoRA's version, and a broken LoRA raises before it has replaced another."""
        entry = Entry(name, source)
        if read_now:
            self.fetch(entry)
        with self._lock:
            if name in self._numbers:
                self._retire(self._numbers[name])
            self._numbers[name] = number = next(self._next_number)
            self._entries[number] = entry

    def remove(self, name: str) -> None:
        """Requests that have begun keep the version that they chose. An unknown name raises `KeyError`."""
        with self._lock:
            self._retire(self._numbers.pop(name))

    def rename(self, old: str, new: str) -> None:
        with self._lock:
            self._numbers[new] = number = self._numbers.pop(old)
            self._entries[number].name = new

    def _retire(self, number: int) -> None:
        entry = self._entries.pop(number)
        entry.replaced = True
        self._cache.pop(entry, None)

    def entries(self) -> dict[str, Entry]:
        with self._lock:
            return {name: self._entries[number] for name, number in self._numbers.items()}

    def choose(self, experts: Any) -> tuple[Choice, dict[int, Entry]]:
        """Check `experts=`, and give the entry for each number in it. The catalogue's size adds nothing to the cost."""
        with self._lock:
            choice = Choice.parse(experts, self._numbers)
            return choice, {number: self._entries[number] for number in choice.used}

    def fetch(self, entry: Entry) -> PackedLora:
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

    def _load(self, entry: Entry) -> PackedLora:
        with naming(entry.name, entry.source):
            try:
                files = entry.files or LoraFiles.find(entry.source, self._token)
            except OSError as error:
                raise LoraError(f"Its files can't be read: {error}") from error
            version = (contents := files.read()).version()
            if entry.version not in (None, version):
                raise LoraError("Its files have changed since it was first used. Register it again to serve them.")
            packed = self._read(contents)
        entry.files, entry.version = files, version
        return packed
