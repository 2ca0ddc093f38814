"""Finds the rewrites that a template needs in order to show a whole chat.

Each mend has a probe: a small chat with the feature that some templates drop or refuse. A template gets the mend if it
fails that probe without it, and passes with it. Every chat is then mended alike, so its turns keep their prefix.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from . import rewrites
from .formats import Calls
from .messages import Chat, Message, Messages
from .rewrites import Mend

_WORD = re.compile(r"probe[A-Z]")


def find_mends(write: Callable[[Chat], str], calls: Calls | None, roles: tuple[str, ...]) -> list[Mend]:
    """In the order in which they apply. `write` renders a chat, and `roles` are those that may instruct."""
    mends: list[Mend] = []

    def passes(probe: Chat, *trial: Mend) -> bool:
        try:
            text = write(mended(probe, [*trial, *mends]))
        except Exception:  # a chat template may raise anything
            return False
        return "{'probe" not in text and all(word in text for word in _WORD.findall(repr(probe)))

    for probe, candidates in _probes(calls, roles):
        if not passes(probe):
            mends[:0] = itertools.islice((mend for mend in candidates if mend not in mends and passes(probe, mend)), 1)
    return mends


def mended(chat: Chat, mends: list[Mend]) -> Chat:
    return functools.reduce(lambda so_far, mend: mend(so_far), mends, chat)


def _probes(calls: Calls | None, roles: tuple[str, ...]) -> Iterator[tuple[Chat, list[Mend]]]:
    """Each word like `probeA` must show. A later mend applies before an earlier one, and may rely on it."""

    def said(role: str, text: str = "a", **fields: Any) -> Message:
        return {"role": role, "content": text, **fields}

    def tool(**function: Any) -> list[dict[str, Any]]:
        parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": ["a"]}
        return [
            {"type": "function", "function": {"name": "f", "description": "a", "parameters": parameters} | function}
        ]

    def used(*results: str, text: str = "", prefix: str = "call0000") -> Messages:
        ids = [f"{prefix}{index}" for index in range(len(results))]
        functions = [{"name": "f", "arguments": {f"probe{letter}": 1}} for letter in "XY"]
        made = [
            {"id": id, "type": "function", "function": function} for id, function in zip(ids, functions, strict=False)
        ]
        answers = [said("tool", result, tool_call_id=id, name="f") for id, result in zip(ids, results, strict=True)]
        return [said("user"), said("assistant", text, tool_calls=made), *answers]

    user, system, answer = said("user", "probeU"), said("system", "probeS"), said("assistant")
    writable = [calls] if calls is not None and calls.written is not None else []
    yield Chat([said("user", "probeA"), user]), [rewrites.join_neighbours]
    yield Chat([system, user]), [functools.partial(rewrites.system_in_user, 0)]
    in_fields = [functools.partial(rewrites.tools_in_field, field) for field in ("tools", "functions")]
    yield (
        Chat([user], tool(name="probeT")),
        [*in_fields, *(functools.partial(rewrites.tools_as_text, own) for own in writable)],
    )
    yield Chat([user], tool(name="probeT", description=None, parameters=None)), [rewrites.complete_tools]
    defined = {"type": "object", "properties": {"probeP": {"type": "string"}}}
    referring = {"type": "object", "properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": defined}}
    yield Chat([user], tool(parameters=referring)), [rewrites.inline_references]
    listing = {"type": "object", "properties": {"probeP": {"type": "integer", "enum": [1, 2], "default": 1}}}
    yield Chat([user], tool(parameters=listing)), [rewrites.defaults_as_text]
    yield Chat([system, said("assistant", "probeA"), user]), [rewrites.user_first]
    yield Chat([said("user"), said("assistant", ""), user]), [rewrites.fill_empty_answers]
    yield Chat([said("user"), said("assistant", "probeA </think> a"), user]), [rewrites.spell_mentioned_tags]
    yield (
        Chat(used("a")),
        [*(functools.partial(rewrites.calls_as_text, own) for own in writable), rewrites.arguments_as_text],
    )
    yield Chat(used("probeR")), [rewrites.results_from_environment]
    yield Chat(used("a", prefix="call_with_a_long_id")), [rewrites.short_ids]
    yield Chat(used("probeQ", "probeR")), [rewrites.one_call_each]
    yield Chat([*used("a"), user]), [rewrites.answer_results]
    yield Chat([*used("a", text="probeA"), answer, user]), [rewrites.text_aside] * (calls is not None)
    yield Chat([system, *used("a")]), [rewrites.system_before_results]
    for other in (said(role, "probeA") for role in roles):
        yield Chat([system, other, user]), [rewrites.one_system]
        yield Chat([system, said("user"), answer, other, user]), [rewrites.one_system]
    yield Chat([said("user", name="probeA"), said("assistant", name="probeB"), user]), [rewrites.names_in_text]
