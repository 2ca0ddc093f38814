"""What the turn router needs to know of a tokenizer, so that it can work on ids alone afterwards."""

import contextlib
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor

from ..chats.probes import probe_message, shared_length, shared_start
from ..routing.turn_fit import Ids, Marks

BLANK, SPECIAL, SPACED, ENDS_LINE, ENDS_SENTENCE = (1 << bit for bit in range(5))
"""A token's flags. One that is `SPACED` starts with white space."""
_MARK_TOKENS = 4
"""So many tokens tell a tool's result or a preamble from what a user writes."""
_TOOL = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}, "required": []}}


def token_kinds(tokenizer: Any, size: int) -> Tensor:
    """uint8 `[size]`. Each token is decoded after a word, since some tokenizers drop a leading space."""
    (word, _), count = _two_words(tokenizer), min(len(tokenizer), size)
    ahead = tokenizer.encode(word, add_special_tokens=False)
    texts = tokenizer.batch_decode([[*ahead, token] for token in range(count)], clean_up_tokenization_spaces=False)
    skip = len(tokenizer.decode(ahead))
    kinds = [*(_kind(text[skip:]) for text in texts), *[SPECIAL] * (size - count)]
    for token, added in tokenizer.added_tokens_decoder.items():
        if added.special and token < size and token != tokenizer.unk_token_id:
            kinds[token] = SPECIAL
    return torch.tensor(kinds, dtype=torch.uint8, device="cpu")


def _kind(text: str) -> int:
    bare = text.strip().rstrip("\"'”’)]*")
    ends_line = "\n" in text or bare.endswith(("。", "？", "！"))  # no space follows these
    flags = {BLANK: text.isspace(), SPACED: text[:1].isspace(), ENDS_LINE: ends_line}
    return sum(flag for flag, holds in flags.items() if holds) + ENDS_SENTENCE * bare.endswith((".", "?", "!", ":"))


def find_marks(tokenizer: Any, kinds: Tensor) -> Marks:
    """From the gaps that the chat template leaves between the messages of a few short chats."""
    start = tuple(tokenizer("")["input_ids"][:1])
    if not getattr(tokenizer, "chat_template", None):
        return Marks(start or tuple(token for token in [tokenizer.eos_token_id] if token is not None))
    template, blank = _Template(tokenizer), (kinds & BLANK).bool().tolist()

    def trimmed(ids: Sequence[int]) -> Ids:
        """White space at a mark's ends may merge with the message into another token."""
        solid = [place for place, token in enumerate(ids) if not blank[token]]
        return tuple(ids[solid[0] : solid[-1] + 1]) if solid else ()

    try:
        first, to_answer, to_question, prompt = template.gaps("user", "assistant", "user", asks=True)
    except (TemplateError, ValueError) as error:
        warnings.warn(
            f"The turn router reads each prompt as one message, as the chat template fails: {error}", stacklevel=1
        )
        return Marks(start)
    user_end = shared_start(template.gaps("user")[-1], to_answer, prompt)
    assistant_end = shared_start(template.gaps("user", "assistant")[-1], to_question)
    opening = shared_start(first[::-1], to_question[len(assistant_end) :][::-1])[::-1]
    if not trimmed(opening):  # only the end of an answer tells where the next question starts
        opening, assistant_end = to_question, []
    user, assistant = trimmed(opening), trimmed(shared_start(to_answer, prompt)[len(user_end) :])

    def inside_user(gap: list[int]) -> Ids:
        """The start of what the template writes between its last `user` mark and the message."""
        places = [end for end in range(len(gap) + 1) if tuple(gap[end - len(user) : end]) == user]
        return trimmed(trimmed(gap[places[-1] :])[:_MARK_TOKENS]) if user and places else ()

    result: Ids = ()
    preambles = []
    with contextlib.suppress(Exception):  # a template that has no such role may raise anything
        result = inside_user(template.gaps("user", "call", "tool", asks=True, tools=True)[1])
    with contextlib.suppress(Exception):
        preambles.append(inside_user(template.gaps("system", "user", asks=True)[0]))
    with contextlib.suppress(Exception):
        preambles.append(inside_user(template.gaps("user", asks=True, tools=True)[0]))
    head = tuple(opening) if tuple(opening[:1]) == start else (*start, *opening)
    ends = trimmed(user_end), trimmed(assistant_end)
    return Marks(head, user, ends[0], assistant, ends[1], result, tuple(filter(None, preambles)))


class _Template:
    """Renders chats whose every message is one word."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._words = tokenizer, _two_words(tokenizer)

    def gaps(self, *roles: str, asks: bool = False, tools: bool = False) -> list[list[int]]:
        """The ids before, between and after the words. A message is where the ids change with its word."""
        ids, bounds = self._render(roles, None, asks, tools), [0]
        for index in (index for index, role in enumerate(roles) if role != "call"):
            if (other := self._render(roles, index, asks, tools)) == ids:
                raise ValueError(f"It drops the {roles[index]}'s messages.")
            bounds += shared_length(ids, other), len(ids) - shared_length(ids[::-1], other[::-1])
        return [ids[start:end] for start, end in zip(bounds[::2], [*bounds[1::2], len(ids)], strict=True)]

    def _render(self, roles: Sequence[str], changed: int | None, asks: bool, tools: bool) -> list[int]:
        messages = [probe_message(role, self._words[index == changed]) for index, role in enumerate(roles)]
        options: dict[str, Any] = {"tools": [{"type": "function", "function": _TOOL}]} if tools else {}
        options |= {"add_generation_prompt": asks, "return_dict": True}
        return list(self._tokenizer.apply_chat_template(messages, **options)["input_ids"])


def _two_words(tokenizer: Any) -> tuple[str, str]:
    """Words whose ids start and end differently. A small vocabulary may lack the usual ones."""
    own = (tokenizer.decode([token]).strip() for token in range(len(tokenizer)))
    found: dict[str, list[int]] = {}
    for word in filter(str.isalnum, itertools.chain(("cat", "dog"), own)):
        if (ids := tokenizer.encode(word, add_special_tokens=False)) and tokenizer.unk_token_id not in ids:
            for earlier, other in found.items():
                if other[0] != ids[0] and other[-1] != ids[-1]:
                    return earlier, word
            found[word] = ids
    raise ValueError("The tokenizer has no two words that differ, so the turn router can't read its text.")
