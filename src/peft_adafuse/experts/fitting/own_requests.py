"""Finds requests for experts that have no examples. An expert can write answers, but has never learned to ask.

So the search starts from general requests. Each expert keeps those that it responds to most, and the base writes more
like them, a few times over.
"""

import random
from collections.abc import Callable, Sequence

import torch

from ...tuner.state import State
from ...turns.background import background
from ...turns.finding import Finder
from ..examples import Encoder, Tokens
from .responses import respond, standardised

ROUNDS, KEPT, SHOWN, WRITTEN = 3, 24, 4, 16
"""In each round, the base continues `WRITTEN` lists for each expert, each of `SHOWN` of the requests that it kept."""
LENGTH, SHORTEST = 20, 12
"""The most tokens and the fewest characters of a new request."""


def find_requests(
    state: State,
    adapter: str,
    experts: Sequence[int],
    encoder: Encoder,
    finder: Finder,
    continued: Callable[[list[list[int]], int], list[list[int]]],
) -> list[list[str]]:
    """For each of `experts`. `continued` gives so many tokens that the bare base writes after each prompt."""
    tokenizer, head, draw = encoder.tokenizer, finder.marks.head, random.Random(0)

    def responses(texts: list[str]) -> torch.Tensor:
        tokens = [[*head, *finder.encode(text, tokenizer).tolist()] for text in texts]
        return respond(state, adapter, [Tokens(ids, min(len(head), len(ids) - 1)) for ids in tokens])

    def leads(found: torch.Tensor) -> torch.Tensor:
        """`[experts, texts]`. Odd text excites all experts, so each counts by its lead over the others."""
        scores = standardised(found, usual).mean(0)
        return (scores - scores.mean(0) * (len(scores) > 1))[list(experts)]

    def best() -> list[list[str]]:
        return [[texts[index] for index in own] for own in scores.topk(KEPT).indices.tolist()]

    texts = [text for kind in background()["requests"] for text in kind]
    usual = responses(texts)
    typed = [text.lower().rstrip(".?!") for text in texts]
    texts, scores = texts + typed, leads(torch.cat([usual, responses(typed)], 2))
    for _ in range(ROUNDS):
        lists = [draw.sample(own[: KEPT // 2], SHOWN) for own in best() for _ in range(WRITTEN)]
        prompts = ["\n- ".join(["Requests:", *shown]) + "\n-" for shown in lists]
        written = continued(tokenizer(prompts)["input_ids"], LENGTH)
        lines = (tokenizer.decode(ids).split(tokenizer.eos_token or "\n")[0].strip().split("\n")[0] for ids in written)
        if new := [line for line in dict.fromkeys(lines) if len(line) >= SHORTEST and line not in texts]:
            texts, scores = texts + new, torch.cat([scores, leads(responses(new))], 1)
    return best()
