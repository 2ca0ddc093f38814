"""Reads one example, under the column names that people use."""

import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ...chats.messages import Messages, Tools
from .messages import parsed, read_history, read_messages, read_tools

KINDS = "a string, or a row with `text`, with `prompt` and `completion`, or with chat `messages`"

# The first name of each kind is the standard one, which wins if a row has several.
_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "query", "problem")
_INPUTS = ("input", "context")
_ANSWERS = ("completion", "response", "answer", "output", "solution", "target")
_SYSTEMS = ("system", "system_prompt")
_TOOLS = ("tools", "functions")
MAIN_COLUMNS = frozenset([*_CHATS, *_PROMPTS, "input", "text"])
"""Every example has one of these."""
_BOOKKEEPING = re.compile(
    r"|unnamed: \d+|__\w+__|(.*[_ ])?(id|idx|index|source)|uuid|url|split|dataset|category|lang|language|license"
    r"|meta|metadata|parallel_tool_calls"
)
"""Columns that describe an example, and are left out without a word."""


class Example(NamedTuple):
    """A text and perhaps its answer. If it came as a chat, `messages` hold both too.

    Attributes:
        variables: For the chat template, as a request's `chat_template_kwargs` are.
    """

    prompt: str
    answer: str | None = None
    messages: Messages | None = None
    tools: Tools | None = None
    variables: dict[str, Any] | None = None

    @classmethod
    def of(cls, given: Any) -> "Example":
        """It warns of the columns that it leaves out."""
        row: Any = {"text": given} if isinstance(given, str) else given
        if not isinstance(row, Mapping):
            raise TypeError(f"It must be {KINDS}; got {given!r:.80}.")
        columns = _Columns(row)
        example = _read(columns)
        texts = [message["content"] for message in example.messages or ()] or [example.prompt, example.answer or ""]
        if not any(map(str.strip, texts)) and not any("tool_calls" in one for one in example.messages or ()):
            raise ValueError("It is empty.")
        if left_out := columns.left_out(texts):
            advice = "" if example.answer else " If one holds the answer, name it `completion`."
            warnings.warn(f"These columns of the examples are left out: {_listed(left_out)}.{advice}", stacklevel=1)
        return example


def column_name(key: Any) -> str:
    return str(key).strip().lower()


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, list | dict) and not value)


class _Columns:
    """A row's values, by names in lower case. Reading one takes it out, so that what remains was left out.

    Attributes:
        names: Those of `all_names` that have a value, be it blank.
    """

    def __init__(self, row: Mapping[Any, Any]) -> None:
        self._values: dict[str, Any] = {}
        self._spelled: dict[str, Any] = {}
        self.all_names = {*map(column_name, row)}
        self.names = {column_name(key) for key, value in row.items() if value is not None}
        for key, value in row.items():
            if not is_blank(value):
                if self._values.setdefault(name := column_name(key), value) != value:
                    raise ValueError(f"It has both {_listed([self._spelled[name], key])}. Keep one of them.")
                self._spelled[name] = key

    def find(self, names: tuple[str, ...]) -> str | None:
        """The one of `names` that has a value."""
        found = [name for name in names if name in self._values]
        if found and found[0] != names[0] and any(self._values[name] != self._values[found[0]] for name in found):
            raise ValueError(
                f"Any of {_listed(map(self._spelled.get, found))} could be its {names[0]}. Name that one `{names[0]}`."
            )
        return next(iter(found), None)

    def holds_messages(self, name: str | None) -> bool:
        return name is not None and isinstance(self._values[name], list)

    def take(self, name: str) -> Any:
        return self._values.pop(name)

    def text(self, name: str) -> str:
        if not isinstance(value := self.take(name), str):
            raise TypeError(f"Its `{self._spelled[name]}` must be text; got {value!r:.80}.")
        return value

    def messages(self, name: str, role: str) -> Messages:
        """A text is one message of that role."""
        if self.holds_messages(name):
            return read_messages(name, self.take(name))
        return [{"role": role, "content": self.text(name).strip()}]

    def left_out(self, texts: list[str]) -> list[Any]:
        """But for copies: Alpaca has the whole example in `text` again, and UltraChat its first message in `prompt`."""

        def is_copy(name: str, value: Any) -> bool:
            return isinstance(value, str) and (value in texts or (name == "text" and texts[-1].strip() in value))

        rest = (name for name, value in self._values.items() if not is_copy(name, value))
        return [self._spelled[name] for name in rest if not _BOOKKEEPING.fullmatch(name)]

    def refusal(self) -> ValueError:
        if not self._spelled:
            return ValueError("It is empty.")
        return ValueError(f"It must be {KINDS}, and has values for {list(self._spelled.values())!r:.200}.")


def _read(columns: _Columns) -> Example:
    if chat := columns.find(_CHATS):
        messages = read_messages(chat, columns.take(chat))
        if messages and messages[-1]["role"] != "assistant" and (answer := columns.find(_ANSWERS)):
            messages += columns.messages(answer, "assistant")
        return _as_chat(columns, messages)

    answer, text = columns.find(_ANSWERS), columns.find(("text",))
    if text and not answer:
        return Example(columns.text(text))
    prompt = columns.find(_PROMPTS) or columns.find(("input",)) or text
    has_answer = bool(columns.names.intersection(_ANSWERS))  # perhaps a blank one
    is_pair = (prompt and has_answer) or (answer and "prompt" in columns.names)
    if not is_pair and prompt not in ("prompt", "instruction"):
        raise columns.refusal()
    if prompt and columns.holds_messages(prompt):
        messages = columns.messages(prompt, "user")
        return _as_chat(columns, messages + (columns.messages(answer, "assistant") if answer else []))

    parts = [columns.text(prompt)] if prompt else []
    parts += [columns.text(name) for name in _INPUTS if columns.find((name,))]
    question = "\n\n".join(parts)
    if columns.holds_messages(answer) or any(map(columns.find, (_SYSTEMS, _TOOLS, ("history",)))):
        messages = read_history(columns.take("history")) if columns.find(("history",)) else []
        messages.append({"role": "user", "content": question.strip()})
        return _as_chat(columns, messages + (columns.messages(answer, "assistant") if answer else []))
    if question and not answer and (blank := [name for name in _ANSWERS if name in columns.all_names]):
        warnings.warn(f"Some examples have a prompt, and nothing in `{blank[0]}`.", stacklevel=1)
    return Example(question, columns.text(answer) if answer else "" if has_answer else None)


def _as_chat(columns: _Columns, messages: Messages) -> Example:
    if not messages:
        raise ValueError("It is empty.")
    if messages[0]["role"] not in ("system", "developer") and (system := columns.find(_SYSTEMS)):
        messages = [{"role": "system", "content": columns.text(system)}, *messages]
    tools = read_tools(name, columns.take(name)) if (name := columns.find(_TOOLS)) else None
    variables = parsed(name, columns.take(name)) if (name := columns.find(("chat_template_kwargs",))) else None
    if not isinstance(variables, dict | None):
        raise TypeError(f"Its `chat_template_kwargs` must be a dict; got {variables!r:.80}.")
    texts = [message["content"] for message in messages]
    if len(messages) > 1 and messages[-1]["role"] == "assistant":
        return Example("\n".join([*texts[:-1], ""]), texts[-1], messages, tools, variables)
    return Example("\n".join(texts), None, messages, tools, variables)


def _listed(names: Iterable[Any]) -> str:
    return ", ".join(f"`{name}`" for name in names)
