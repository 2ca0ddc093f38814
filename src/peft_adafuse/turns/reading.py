"""A message's features: the mean of its tokens' states, for the whole and for each part that may be the request."""

import itertools
from collections.abc import Iterator, Sequence

import numpy
import torch
from torch import Tensor
from torch.nn import functional

from .finding import WINDOW, Finder, MessageIds
from .tokens import BLANK, ENDS_LINE, ENDS_SENTENCE, SPACED
from .trunk import Trunk, context_of, most_rows

CUTS, SHORTEST = 8, 3
"""A part starts and ends at one of the first or the last `CUTS` ends of sentences, and has `SHORTEST` tokens."""
_AT_ONCE = 128
"""Messages whose tokens' states are held together."""


def read(trunk: Trunk, finder: Finder, messages: Sequence[MessageIds], replays: bool = False) -> list[Tensor]:
    """For each message, fp32 `[parts, features]` on the model's device. The first part is the whole."""
    found: dict[int, Tensor] = {}
    by_length = sorted(range(len(messages)), key=lambda index: -len(messages[index]))
    size = max(1, min(WINDOW, context_of(trunk.model) - len(finder.marks.head)))
    for first in range(0, len(messages), _AT_ONCE):
        some = {index: messages[index] for index in by_length[first : first + _AT_ONCE]}
        windows = {(index, at): ids[at : at + size] for index, ids in some.items() for at in range(0, len(ids), size)}
        states = dict(_states(trunk, finder.marks.head, windows, replays))
        for index, ids in some.items():
            tokens = torch.cat([states[index, at] for at in range(0, len(ids), size)])
            parts = torch.from_numpy(_parts(finder.kinds[ids])).float().to(tokens.device, non_blocking=tokens.is_cuda)
            with torch.autocast(tokens.device.type, enabled=False):
                sums = parts @ tokens.flatten(1)
            found[index] = functional.normalize(sums.unflatten(1, tokens.shape[1:]), dim=-1).flatten(1)
    return [found[index] for index in range(len(messages))]


def sample(trunk: Trunk) -> Tensor:
    """The states of a fixed run of tokens, which tell one base model from another."""
    ids = torch.arange(1, 9, device="cpu")[None] * min(100, trunk.model.config.get_text_config().vocab_size // 10)
    return trunk.states(ids, replays=False)[0, 1:].flatten(1).cpu()


def _states(
    trunk: Trunk, head: Sequence[int], windows: dict[tuple[int, int], MessageIds], replays: bool
) -> Iterator[tuple[tuple[int, int], Tensor]]:
    """Each window is read alone, after `head`, in a batch of others of like length."""
    waiting = sorted(windows, key=lambda key: -len(windows[key]))
    while waiting:
        width = len(head) + len(windows[waiting[0]])
        keys, waiting = waiting[: most_rows(width)], waiting[most_rows(width) :]
        ids = numpy.zeros((len(keys), width), dtype=numpy.int64)
        ids[:, : len(head)] = head
        for row, key in zip(ids, keys, strict=True):
            row[len(head) : len(head) + len(windows[key])] = windows[key]
        for key, states in zip(keys, trunk.states(torch.from_numpy(ids), replays), strict=True):
            yield key, states[len(head) : len(head) + len(windows[key])]


def _parts(kinds: numpy.ndarray) -> numpy.ndarray:
    """bool `[parts, tokens]`: the whole; and each start, each end, each line and each sentence."""
    count, solid = len(kinds), kinds & BLANK == 0
    lines = kinds[:-1] & ENDS_LINE > 0
    sentences = lines | (kinds[:-1] & ENDS_SENTENCE > 0) & (kinds[1:] & SPACED > 0)
    before = numpy.concatenate([[0], solid.cumsum()])  # cuts with only white space between them are one
    spans = [(0, before[-1])]
    for ends in (lines, sentences):
        cuts = sorted({0, before[-1], *before[1:count][ends]})
        outer = {*cuts[: CUTS + 1], *cuts[-CUTS - 1 :]}
        spans += [pair for pair in itertools.pairwise(cuts) if outer.issuperset(pair)]
        spans += [span for cut in sorted(outer) for span in ((0, cut), (cut, before[-1]))]
    starts, stops = numpy.array([*dict.fromkeys([spans[0], *(s for s in spans if s[1] - s[0] >= SHORTEST)])]).T
    return solid & (starts[:, None] <= before[:-1]) & (before[:-1] < stops[:, None])
