"""Examples for an expert that has none: it writes them, prompted with its cues. The base writes for `None`."""

import functools
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ...routing.choice import BASE, Choice
from ...tuner.state import State
from ...turns.finding import Finder
from ...turns.trunk import context_of
from ..examples import Encoder, Tokens
from ..reports import Name
from .lessons import Lesson
from .own_requests import find_requests
from .responses import find_cues

TEXTS, LENGTH, LIKELIEST, TEMPERATURE = 32, 64, 50, 0.7
LINE, CUED = 16, 0.7
"""Left alone, an expert drifts into general prose. So a line is ended after `LINE` tokens on average, and this share of
all lines starts with a cue."""
ROWS_AT_ONCE = 64


def written_lessons(state: State, encoder: Encoder | None, finder: Finder, names: list[Name]) -> dict[Name, Lesson]:
    """They are the same every time, and the caller's random numbers stay as they were."""
    if not names:
        return {}
    adapter, experts = state.active_adapter(), [name for name in names if name is not None]
    assert adapter is not None
    at_once = state.config(adapter).num_experts  # for a pool, its slots
    lessons: dict[Name, Lesson] = {}

    def lesson(texts: list[Tokens], requests: list[str]) -> Lesson:
        chats = [finder.in_ids(text.ids[text.start :])[:1] for text in texts]
        chats += [finder.in_messages([("user", text)], encoder.tokenizer) for text in requests if encoder]
        return Lesson([[text] for text in texts], [], [pair for pair in enumerate(chats) if pair[1]], written=True)

    progress = tqdm(total=len(names), desc="Experts are writing examples", leave=False)
    with progress, state.guard.hold(exclusive=True):
        for some in (experts[first : first + at_once] for first in range(0, len(experts), at_once)):
            with state.lease(state.select(some)) as choice:
                places = [mix[0][0] for mix in choice.mixes if mix]
                cues, requests = find_cues(state, adapter)[places], [[]] * len(some)  # type: ignore[var-annotated]
                if encoder is not None:
                    by_base = functools.partial(_continued, state, BASE, _Steering(None, [], state.model.device))
                    requests = find_requests(state, adapter, places, encoder, finder, by_base)
                for row, name in enumerate(some):
                    lessons[name] = lesson(_write(state, encoder, choice.row(row), cues[row]), requests[row])
                    progress.update()
        if None in names:
            lessons[None] = lesson(_write(state, encoder, BASE, None), [])
    return lessons


def _write(state: State, encoder: Encoder | None, choice: Choice, cues: Tensor | None) -> list[Tokens]:
    """Half of the texts are chats, if there is a template. The model then writes the user's turn too."""
    model = state.model
    preamble = encoder.preamble if encoder and encoder.preamble else []
    line_break = encoder.tokenizer("\n", add_special_tokens=False)["input_ids"][-1:] if encoder else []
    steer = _Steering(cues, line_break, model.device)
    count = TEXTS if cues is not None else 2 * TEXTS  # general text is more varied than any expert's
    heads = [preamble if row % 4 < 2 else [] for row in range(count)]
    if cues is None:
        starts = [head or [_start_token(model)] for head in heads]
    else:
        starts = [[*head, cue] for head, cue in zip(heads, steer.draw_cues(count).tolist(), strict=True)]
    texts = _continued(state, choice, steer, starts, LENGTH)
    return [Tokens(start + text, len(head)) for head, start, text in zip(heads, starts, texts, strict=True)]


def _continued(state: State, choice: Choice, steer: "_Steering", starts: list[list[int]], new: int) -> list[list[int]]:
    """So many tokens after each of `starts`, as far as the context allows."""
    model, found = state.model, []
    options: dict[str, Any] = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "eos_token_id": None}
    options |= {"max_length": None, "return_dict_in_generate": False, "experts": choice, "logits_processor": [steer]}
    new = min(new, context_of(model) // 2)
    for first in range(0, len(starts), ROWS_AT_ONCE):
        some = [start[new - context_of(model) :] for start in starts[first : first + ROWS_AT_ONCE]]
        width = max(map(len, some))
        ids = torch.tensor([[0] * (width - len(start)) + start for start in some], device=model.device)
        mask = torch.tensor([[0] * (width - len(start)) + [1] * len(start) for start in some], device=model.device)
        found += model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=new, **options)[:, width:].tolist()
    return found


def _start_token(model: Any) -> int:
    config = model.generation_config
    token = next((token for token in (config.bos_token_id, config.eos_token_id) if token is not None), 0)
    return token[0] if isinstance(token, list) else token


class _Steering:
    """A logits processor that draws each next token itself, from a random stream of its own."""

    def __init__(self, cues: Tensor | None, line_break: list[int], device: torch.device) -> None:
        self._cues, self._line_break = None if cues is None else cues.to(device), line_break
        self._temperature = 1 if cues is None else TEMPERATURE
        self._random = torch.Generator(device).manual_seed(0)

    def draw_cues(self, count: int) -> Tensor:
        """The stronger ones more often."""
        assert self._cues is not None
        weights = 1 / torch.arange(1, len(self._cues) + 1, device=self._cues.device)
        return self._cues[torch.multinomial(weights, count, replacement=True, generator=self._random)]

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        best, likeliest = scores.nan_to_num(0).topk(min(LIKELIEST, scores.shape[1]))
        tokens = likeliest.gather(
            1, torch.multinomial((best / self._temperature).softmax(-1), 1, generator=self._random)
        )[:, 0]
        if self._cues is not None:
            chance = torch.rand(len(ids), generator=self._random, device=scores.device)
            cued = chance < 1 / LINE
            for line_break in self._line_break:
                tokens = tokens.masked_fill(cued, line_break)
                cued = (ids[:, -1] == line_break) & (chance < CUED)
            tokens = torch.where(cued, self.draw_cues(len(ids)), tokens)
        return torch.full_like(scores, -torch.inf).scatter(1, tokens[:, None], 0.0)
