"""How a model marks its reasoning and its tool calls, as a response template for Transformers' parser.

A tokenizer may bring its own. The families below publish tokenizers without one.
"""

import json
import re
from typing import Any

from ..link import Thinking
from ..vocabulary import Vocabulary

CONTENT, REASONING, CALLS = "content", "reasoning_content", "tool_calls"
FIELDS = {CONTENT: CONTENT, CALLS: CALLS, REASONING: REASONING, "thinking": REASONING, "reasoning": REASONING}
"""Our name for each field of a response template."""
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
_CALL_TAG = re.compile(r"[<\[][^>\]]*call[^>\]]*[>\]]", re.IGNORECASE)


def _template(turn: str, reasoning: tuple[str, str], calls: dict[str, Any]) -> dict[str, Any]:
    fields = {
        CONTENT: {"content": "text"},
        REASONING: {"open": reasoning[0], "close": reasoning[1], "content": "text"},
        CALLS: {"repeats": True, **calls},
    }
    return {"start_anchor": turn, "fields": fields}


_CHATML = ("<|im_start|>assistant\n", ("<think>", "</think>"))
_NAME_THEN_ARGUMENTS = {"function": {"name": "{name}", "arguments": "{content}"}}
_JSON_CALLS = _template(
    *_CHATML, {"open": CALL_OPEN, "close": CALL_CLOSE, "content": "json", "transform": {"function": "{content}"}}
)
_XML_CALLS = _template(
    *_CHATML,
    {
        "open_pattern": CALL_OPEN + r"\s*<function=(?P<name>[^<>\s]+)>",
        "close": CALL_CLOSE,
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
        "transform": _NAME_THEN_ARGUMENTS,
    },
)
_GEMMA_4 = _template(
    "<|turn>model\n",
    ("<|channel>thought\n", "<channel|>"),
    {
        "open_pattern": r"<\|tool_call>call:(?P<name>[\w.-]+)",
        "close": "<tool_call|>",
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>'] * 2]},
        "transform": _NAME_THEN_ARGUMENTS,
    },
)


def known_template(model_type: str, chat_template: str) -> dict[str, Any] | None:
    if model_type.startswith("gemma4"):
        return _GEMMA_4
    if model_type.startswith("qwen3_5") or (CALL_OPEN in chat_template and "<function=" in chat_template):
        return _XML_CALLS
    if model_type.startswith(("qwen2", "qwen3")) or CALL_CLOSE in chat_template or "</think>" in chat_template:
        return _JSON_CALLS
    return None


class Markup:
    """A response template, and the tokens that it is made of.

    Attributes:
        markers: The special tokens that the parser must see.
        call_tag: The tag that begins a tool call, if one does. `call_openers` has its token, if it is one.
        strips: Whether white space around the content is dropped.
    """

    def __init__(self, template: dict[str, Any], vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        fields = {name: {**field, "optional": True} for name, field in template["fields"].items()}  # if cut off
        self._template = {**template, "fields": fields}
        spelled = json.dumps(fields, ensure_ascii=False).replace("\\", "")
        self.markers = frozenset(token for token, text in vocabulary.special.items() if text in spelled)
        self.strips = fields.get(CONTENT, {}).get("content_args", {}).get("strip", True)
        calls = fields.get(CALLS, {})
        opener = str(calls.get("open") or calls.get("open_pattern", "")).replace("\\s*", "").replace("\\", "")
        self.call_tag = tag[0] if (tag := _CALL_TAG.match(opener)) else None
        self.call_openers = [vocabulary.added[self.call_tag]] if self.call_tag in vocabulary.added else []
        self._reasoning = next((field for name, field in fields.items() if FIELDS.get(name) == REASONING), {})
        self.parser("", None, True)  # raises if Transformers doesn't accept the template

    def parser(self, opening: str, tools: list[dict[str, Any]] | None, reads_calls: bool) -> Any:
        """`opening` is what the chat template wrote after the last message."""
        fields = {name: field for name, field in self._template["fields"].items() if reads_calls or name != CALLS}
        template = {**self._template, "fields": fields}
        return self._vocabulary.tokenizer.get_response_parser(template, prefix=opening, tools=tools)

    def thinking(self, opening: str) -> Thinking | None:
        """`None` unless the model can still reason, between markers that have tokens of their own."""
        start, end = str(self._reasoning.get("open", "")), str(self._reasoning.get("close", "")).strip()
        added = self._vocabulary.added
        first = next((text for text in added if start.startswith(text)), None)
        if first is None or end not in added or opening.rstrip().endswith(end):
            return None
        return Thinking(added[first], added[end], begun=opening.rfind(first) > opening.rfind(end))
