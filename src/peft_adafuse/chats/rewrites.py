"""Ways to rewrite a chat, each for one thing that some chat templates drop or refuse."""

import hashlib
import itertools
import re
import uuid
from collections.abc import Callable
from typing import Any

from .formats import Calls, as_json
from .messages import REASONING_NAMES, Chat, Message, Messages, Tools, join_texts, with_function

Mend = Callable[[Chat], Chat]
ASIDE = uuid.uuid4().hex
"""A call's name starts with this, an index into `Chat.asides`, and an `x`."""
_INSTRUCTING = ("system", "developer")
_INLINED_NODES = 4096


def with_instruction(messages: Messages, text: str, **fields: Any) -> Messages:
    """With more text and fields in the first system message, which is made if there is none."""
    first, *rest = messages if messages[0]["role"] in _INSTRUCTING else [{"role": "system", "content": ""}, *messages]
    return [first | {"content": join_texts(first["content"], text), **fields}, *rest]


def describe_tools(calls: Calls, tools: Tools) -> str:
    listed = "\n".join(as_json(tool["function"]) for tool in tools)
    example = calls.write([{"name": "tool_name", "arguments": {"argument": "value"}}])
    return f"## Tools\n\nYou can call these tools:\n{listed}\n\nTo call one, write exactly this form:\n{example}"


def _each(change: Callable[[Message], Message]) -> Mend:
    return lambda chat: chat._replace(messages=[*map(change, chat.messages)])


def _without(message: Message, *fields: str) -> Message:
    return {name: value for name, value in message.items() if name not in fields}


def join_neighbours(chat: Chat) -> Chat:
    """For templates whose roles must alternate."""
    messages: Messages = []
    for role, group in itertools.groupby(chat.messages, lambda one: "tool" if "tool_calls" in one else one["role"]):
        run = list(group)
        joins = role in ("user", "assistant")
        messages += [run[-1] | {"content": join_texts(*(one["content"] for one in run))}] if joins else run
    return chat._replace(messages=messages)


def one_system(chat: Chat) -> Chat:
    if not (found := [one for one in chat.messages if one["role"] in _INSTRUCTING]):
        return chat
    first = found[0] | {"content": join_texts(*(one["content"] for one in found))}
    return chat._replace(messages=[first, *(one for one in chat.messages if one["role"] not in _INSTRUCTING)])


def system_in_user(which: int, chat: Chat) -> Chat:
    first, *rest = chat.messages
    if first["role"] not in _INSTRUCTING:
        return chat
    if not (users := [index for index, one in enumerate(rest) if one["role"] == "user"]):
        return chat._replace(messages=[first | {"role": "user"}, *rest])
    host = rest[users[which]]
    rest[users[which]] = host | {"content": join_texts(first["content"], host["content"])}
    return chat._replace(messages=rest)


def system_before_results(chat: Chat) -> Chat:
    """Mistral's older templates put the system text in the last message, and only if that is a user's."""
    return chat if chat.messages[-1]["role"] == "user" else system_in_user(-1, chat)


def tools_in_field(field: str, chat: Chat) -> Chat:
    """Phi-4-mini has functions in its system message's `tools`, and OLMo 3 Think has tools in its `functions`."""
    if not chat.tools:
        return chat
    listed = as_json([tool["function"] for tool in chat.tools] if field == "tools" else chat.tools)
    return chat._replace(messages=with_instruction(chat.messages, "", **{field: listed}), tools=None)


def tools_as_text(calls: Calls, chat: Chat) -> Chat:
    if not chat.tools:
        return chat
    return chat._replace(messages=with_instruction(chat.messages, describe_tools(calls, chat.tools)))


def complete_tools(chat: Chat) -> Chat:
    def complete(tool: dict[str, Any]) -> dict[str, Any]:
        defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
        return with_function(tool, **{key: tool["function"].get(key) or value for key, value in defaults.items()})

    return chat._replace(tools=chat.tools and [*map(complete, chat.tools)])


def inline_references(chat: Chat) -> Chat:
    """For templates that describe a schema in their own words, and don't follow a `$ref`."""
    budget = _INLINED_NODES

    def inline(node: Any, root: dict[str, Any], within: tuple[str, ...] = ()) -> Any:
        nonlocal budget
        budget -= bool(within)
        if not isinstance(node, dict):
            return [inline(child, root, within) for child in node] if isinstance(node, list) else node
        if isinstance(target := node.get("$ref"), str) and target not in within and budget > 0 and len(within) < 8:
            section, _, name = target.removeprefix("#/").partition("/")
            if isinstance(root.get(section), dict) and isinstance(found := root[section].get(name), dict):
                return inline(found | _without(node, "$ref"), root, (*within, target))
        return {
            key: value if key in ("$defs", "definitions") else inline(value, root, within)
            for key, value in node.items()
        }

    def inlined(tool: dict[str, Any]) -> dict[str, Any]:
        schema = tool["function"].get("parameters")
        return with_function(tool, parameters=inline(schema, schema)) if isinstance(schema, dict) else tool

    return chat._replace(tools=chat.tools and [*map(inlined, chat.tools)])


def defaults_as_text(chat: Chat) -> Chat:
    """gpt-oss's template adds the default of an `enum` or a `oneOf` to a string."""

    def changed(node: Any) -> Any:
        if not isinstance(node, dict):
            return [*map(changed, node)] if isinstance(node, list) else node
        if node.keys() & {"enum", "oneOf"} and not isinstance(node.get("default", ""), str):
            node = node | {"default": as_json(node["default"])}
        return {key: changed(value) for key, value in node.items()}

    return chat._replace(tools=changed(chat.tools))


def user_first(chat: Chat) -> Chat:
    """For a chat that opens with the assistant's greeting."""
    at = next((index for index, one in enumerate(chat.messages) if one["role"] not in _INSTRUCTING), None)
    if at is None or chat.messages[at]["role"] != "assistant":
        return chat
    return chat._replace(messages=[*chat.messages[:at], {"role": "user", "content": " "}, *chat.messages[at:]])


@_each
def fill_empty_answers(message: Message) -> Message:
    is_empty = message["role"] == "assistant" and not message["content"] and "tool_calls" not in message
    return message | {"content": " "} if is_empty else message


@_each
def spell_mentioned_tags(message: Message) -> Message:
    """A template takes all before `</think>` for old reasoning, and drops it. Within a line the tag is only text."""
    if message["role"] != "assistant" or message["content"].lstrip().startswith("<think>"):
        return message
    return message | {"content": re.sub(r"""(?<=[ `'"(*])</think>(?!\n)""", "</think >", message["content"])}


def calls_as_text(calls: Calls, chat: Chat) -> Chat:
    def written(message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        text = calls.write([call["function"] for call in message["tool_calls"]])
        return _without(message, "tool_calls") | {"content": message["content"] + text}

    return _each(written)(chat)


def _with_calls(message: Message, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Message:
    return message | {"tool_calls": [*map(change, message["tool_calls"])]} if "tool_calls" in message else message


@_each
def arguments_as_text(message: Message) -> Message:
    return _with_calls(message, lambda call: with_function(call, arguments=as_json(call["function"]["arguments"])))


@_each
def results_from_environment(message: Message) -> Message:
    return message | {"role": "environment"} if message["role"] == "tool" else message


@_each
def short_ids(message: Message) -> Message:
    """Mistral's templates take only nine letters and digits."""

    def short(given: Any) -> str:
        fits = re.fullmatch(r"[0-9A-Za-z]{9}", text := str(given))
        return text if fits else hashlib.blake2b(ascii(text).encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id"))}
    return _with_calls(message, lambda call: call | {"id": short(call.get("id"))})


def one_call_each(chat: Chat) -> Chat:
    """Calls that were made together become turns of their own, each with its result."""
    messages: Messages = []
    waiting: Messages = []
    for message in chat.messages:
        if message["role"] != "tool":
            messages += waiting[::-1]
            waiting = []
        if calls := message.get("tool_calls"):
            later = _without(message, *REASONING_NAMES) | {"content": ""}
            waiting = [later | {"tool_calls": [one]} for one in calls[:0:-1]]
            message = message | {"tool_calls": calls[:1]}
        elif waiting and messages[-1]["role"] == "tool":
            messages.append(waiting.pop())
        messages.append(message)
    return chat._replace(messages=messages + waiting[::-1])


def answer_results(chat: Chat) -> Chat:
    """For templates that want an answer between a tool's result and the user's next message."""
    messages = chat.messages[:1]
    for before, message in itertools.pairwise(chat.messages):
        lacking = (before["role"], message["role"]) == ("tool", "user")
        messages += [{"role": "assistant", "content": " "}] * lacking + [message]
    return chat._replace(messages=messages)


def text_aside(chat: Chat) -> Chat:
    asides = [*chat.asides]

    def moved(message: Message) -> Message:
        if "tool_calls" not in message or not message["content"]:
            return message
        first, *rest = message["tool_calls"]
        marked = with_function(first, name=f"{ASIDE}{len(asides)}x{first['function']['name']}")
        asides.append(message["content"])
        return message | {"content": "", "tool_calls": [marked, *rest]}

    return _each(moved)(chat)._replace(asides=tuple(asides))


@_each
def names_in_text(message: Message) -> Message:
    if message["role"] == "tool" or not message.get("name"):
        return message
    return _without(message, "name") | {"content": f"{message['name']}: {message['content']}"}
