"""Who uses which page of the cache, and which prefixes the pages hold."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Sequence

PrefixKey = tuple[Hashable, bytes]
"""What a full page holds: whatever besides tokens decides its contents, and a hash of all tokens up to its end."""


class Pages:
    """Hands out pages 1 to `count`. One that holds a prefix keeps it after its last user, until its room is needed."""

    def __init__(self, count: int, size: int) -> None:
        self.count, self.size = count, size
        self._unused = 1  # pages from here on have never been handed out
        self._free: list[int] = []
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # with a prefix and no user, the least recently used first
        self._by_prefix: dict[PrefixKey, int] = {}
        self._prefix_of: dict[int, PrefixKey] = {}

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def available(self) -> int:
        return self.count - self.used

    def needed_for(self, tokens: int) -> int:
        return -(-tokens // self.size)

    def take(self) -> int:
        """One of the `available` pages, for a single user."""
        if self._free:
            page = self._free.pop()
        elif self._unused <= self.count:
            page, self._unused = self._unused, self._unused + 1
        else:
            page, _ = self._idle.popitem(last=False)
            del self._by_prefix[self._prefix_of.pop(page)]
        self._users[page] = 1
        return page

    def find(self, keys: Iterable[PrefixKey]) -> list[int]:
        """The pages of the longest start of `keys` that is held."""
        pages = []
        for key in keys:
            if (page := self._by_prefix.get(key)) is None:
                break
            pages.append(page)
        return pages

    def count_idle(self, pages: Iterable[int]) -> int:
        """How many of `pages` count as `available` until they are shared."""
        return sum(page in self._idle for page in pages)

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._users[page] = self._users.get(page, 0) + 1

    def publish(self, page: int, key: PrefixKey) -> None:
        """Offer a full page to others. If two users have computed the same prefix, the first one's page serves."""
        if key not in self._by_prefix and page not in self._prefix_of:
            self._by_prefix[key], self._prefix_of[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        """A sequence's last pages are given up first, because a prefix is of no use without its start."""
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._prefix_of:
                    self._idle[page] = None
                else:
                    self._free.append(page)

    def forget_prefixes(self) -> None:
        self._free += self._idle
        for table in (self._idle, self._by_prefix, self._prefix_of):
            table.clear()

    def is_private(self, page: int) -> bool:
        return self._users[page] == 1 and page not in self._prefix_of

    def check_integrity(self, held: Iterable[int]) -> None:
        """Raises `AssertionError` if the books are wrong. `held` has each page once for each of its users."""
        assert Counter(held) == Counter(self._users), "a page's users are miscounted"
        known = sorted([*self._users, *self._idle, *self._free])
        assert known == list(range(1, self._unused)) and len(known) <= self.count, "a page is lost or doubled"
        assert self._by_prefix == {key: page for page, key in self._prefix_of.items()}, "a prefix has another's page"
        assert self._prefix_of.keys() - self._users.keys() == self._idle.keys(), "a free page has a prefix"


def extend_keys(keys: list[PrefixKey], origin: Hashable, tokens: Sequence[int], size: int) -> None:
    """Give `keys` an entry for each full page of `tokens`. The hash is one that no client can make collide."""
    for start in range(len(keys) * size, len(tokens) - size + 1, size):
        data = (keys[-1][1] if keys else b"") + array("i", tokens[start : start + size]).tobytes()
        keys.append((origin, hashlib.blake2b(data, digest_size=20).digest()))
