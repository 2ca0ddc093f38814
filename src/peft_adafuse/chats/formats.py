"""How each family of models marks its reasoning and its tool calls, as data.

The server makes a template for Transformers' response parser from a format, and a grammar for llguidance. So patterns
keep to what both Python's and Rust's regular expressions have, with no lookaround.
"""

import json
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

NAME, KEY = "{name}", "{key}"
"""Where a pattern has a function's name, or an argument's."""


class Literals(NamedTuple):
    """Arguments as one value, in JSON or a dialect of it.

    Attributes:
        quote: Stands on both sides of a string that has no escapes.
    """

    brackets: str = "{}"
    assign: str = ":"
    quote: str | None = None


class Tags(NamedTuple):
    """Arguments between tags. A string has no quotes there, so only its schema tells it from a number.

    Attributes:
        key: The pattern before a value. Its group `is_text` may say that the value is a string.
        close: The text after a value.
        padded: Whether a line break on each side of a value belongs to the tags.
    """

    key: str
    close: str
    padded: bool = False


JSON = Literals()


@dataclass(frozen=True)
class Calls:
    """A run of calls is `opens`, a call, `again` and a call any number of times, and `closes`.

    Attributes:
        head: What a call has before its arguments. With `None` a call is a JSON object with a `name` and `arguments`,
            whose first brace is part of `opens` and `again`.
        written: For a template that leaves calls out: the text before a run, a call, what parts two, and the end.
        aside: How text before a call is written, for a chat template that leaves that out.
        slip: The pattern of an opener that the model writes by mistake.
        bare: For a call that is a JSON object with no tags: the pattern that may precede it, and its arguments' field.
    """

    opens: str
    closes: str
    head: str | None = None
    arguments: Literals | Tags = JSON
    again: str | None = None
    written: tuple[str, str, str, str] | None = None
    aside: str = "{}"
    slip: str | None = None
    bare: tuple[str, str] | None = None

    @property
    def any_opener(self) -> str:
        return self.opens if self.slip is None else f"(?:{self.opens}|{self.slip})"

    def write(self, functions: list[dict[str, Any]]) -> str:
        assert self.written is not None
        before, each, between, after = self.written
        return before + between.join(each.format(**_spellings(**function)) for function in functions) + after


@dataclass(frozen=True)
class Format:
    """An answer is reasoning, and then content with runs of calls in it.

    Attributes:
        reasoning: The texts around it.
        channels: The pattern of the headers that part an answer, if it has any. Reasoning may then come anywhere.
        answer: The pattern of the header before content.
        ends: Tokens with which the model waits for a tool. Some generation configs lack them.
    """

    calls: Calls | None = None
    reasoning: tuple[str, str] | None = None
    channels: str | None = None
    answer: str | None = None
    ends: tuple[str, ...] = ()


def _spellings(name: str, arguments: Any) -> dict[str, str]:
    pairs = arguments.items() if isinstance(arguments, dict) else [("arguments", arguments)]
    keywords = ", ".join(f"{key}={as_json(value)}" for key, value in pairs)
    whole = as_json({"name": name, "arguments": arguments})
    return {"name": name, "arguments": as_json(arguments), "keywords": keywords, "object": whole}


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


PLAIN = Calls(r"\{", "", written=("", "{object}", "\n", ""))
"""Any model can write this, if a grammar holds it to it."""
HERMES = Calls(r"<tool_call>\s*\{", r"\s*</tool_call>", written=("", "<tool_call>\n{object}\n</tool_call>", "\n", ""))
_QWEN_XML = Calls(
    r"<tool_call>\s*<function=",
    r"\s*(?:</function>(?:\s*</tool_call>)?|</tool_call>)",
    NAME + ">",
    Tags(rf"\s*<parameter={KEY}>", "</parameter>", padded=True),
    slip="<function=",
)
_GLM = Calls(
    "<tool_call>", r"\s*</tool_call>", NAME, Tags(rf"\s*<arg_key>{KEY}</arg_key>\s*<arg_value>", "</arg_value>")
)
_GEMMA_4 = Calls(r"<\|tool_call>call:", r"\s*<tool_call\|>", NAME, Literals(quote='<|"|>'))
_FUNCTION_GEMMA = Calls("<start_function_call>call:", r"\s*<end_function_call>", NAME, Literals(quote="<escape>"))
_LLAMA = Calls(
    r'(?:<\|python_tag\|>)?\{\s*(?:"type":\s*"function",\s*)?"name"\s*:\s*"',
    r"\s*\};?",
    NAME + r'"\s*,\s*"(?:parameters|arguments)"\s*:\s*',
    bare=(r"<\|python_tag\|>", "parameters"),
)
_MISTRAL_LIST = Calls(r"\[TOOL_CALLS\]\s*\[\s*\{", r"\s*\]", again=r"\s*,\s*\{")
_MISTRAL = Calls(r"\[TOOL_CALLS\]", "", NAME + r"(?:\[CALL_ID\][0-9A-Za-z]{1,32})?\[ARGS\]")
_GRANITE_3 = replace(
    _MISTRAL_LIST, opens=r"<(?:\|tool_call\||tool_call)>\s*\[\s*\{", written=("<|tool_call|>[", "{object}", ", ", "]")
)
_PHI_4 = replace(
    _MISTRAL_LIST,
    opens=r"(?:<\|tool_calls?\|>|functools)\s*\[\s*\{",
    closes=r"\s*\](?:<\|/tool_calls?\|>)?",
    written=("<|tool_call|>[", "{object}", ", ", "]<|/tool_call|>"),
)
_OLMO_3 = Calls(
    "<function_calls>",
    r"\s*</function_calls>",
    r"\s*" + NAME,
    Literals("()", "="),
    again=r"\n",
    written=("<function_calls>", "{name}({keywords})", "\n", "</function_calls>"),
)
_LFM_2 = Calls(r"<\|tool_call_start\|>\[", r"\]<\|tool_call_end\|>", NAME, Literals("()", "="), again=r",\s*")
_DEEPSEEK_3_1 = Calls(
    r"<｜tool▁calls▁begin｜>\s*<｜tool▁call▁begin｜>",
    r"\s*<｜tool▁call▁end｜>\s*<｜tool▁calls▁end｜>",
    NAME + "<｜tool▁sep｜>",
    again=r"\s*<｜tool▁call▁end｜>\s*<｜tool▁call▁begin｜>",
    written=(
        *("<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{arguments}<｜tool▁call▁end｜>"),
        *("", "<｜tool▁calls▁end｜>"),
    ),
)
_DEEPSEEK_3 = Calls(
    _DEEPSEEK_3_1.opens + "function<｜tool▁sep｜>",
    r"\s*```" + _DEEPSEEK_3_1.closes,
    NAME + r"\n```json\n",
    again=rf"\s*```{_DEEPSEEK_3_1.again}function<｜tool▁sep｜>",
    written=(
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n{arguments}\n```<｜tool▁call▁end｜>",
        "\n",
        "<｜tool▁calls▁end｜>",
    ),
)
_HARMONY_TURN, _HARMONY_CHANNEL = r"(?:<\|start\|>assistant)?", r"(?:<\|channel\|>(?:commentary|analysis))?"
_HARMONY_BODY = r"(?: ?<\|constrain\|> ?json| json| code)? ?<\|message\|>"
_HARMONY = Format(
    Calls(
        rf"{_HARMONY_TURN}{_HARMONY_CHANNEL} to=functions\.",
        "",
        rf"{NAME} ?{_HARMONY_CHANNEL}{_HARMONY_BODY}",
        aside="<|start|>assistant<|channel|>commentary<|message|>{}<|end|>",
    ),
    ("<|channel|>analysis<|message|>", "<|end|>"),
    channels=r"<\|start\|>assistant|<\|end\|>|(?: to=[^<]+)?<\|channel\|>[^<]*(?:<\|constrain\|>[^<]*)?<\|message\|>",
    answer=rf"{_HARMONY_TURN}<\|channel\|>final{_HARMONY_BODY}",
    ends=("<|call|>", "<|return|>"),
)


def _dsml(space: str) -> Calls:
    tag = f"｜DSML｜{space}"
    block, invoke = f"{tag}(?:function_|tool_)?calls>", rf'\s*<{tag}invoke name="'
    key = rf'\s*<{tag}parameter name="{KEY}" string="(?:(?P<is_text>true)|false)">'
    ended = rf"\s*</{tag}invoke>"
    return Calls(
        f"<{block}{invoke}", rf"{ended}\s*</{block}", NAME + '">', Tags(key, f"</{tag}parameter>"), ended + invoke
    )


_KNOWN: list[tuple[tuple[str, ...], tuple[str, ...], Format]] = [
    (("<|channel|>", "<|message|>"), (), _HARMONY),
    (
        ("<|tool_call>",),
        ("gemma4",),
        Format(_GEMMA_4, ("<|channel>thought\n", "<channel|>"), ends=("<|tool_response>",)),
    ),
    (("<start_function_call>",), (), Format(_FUNCTION_GEMMA, ends=("<start_function_response>",))),
    (("｜DSML｜ ",), (), Format(_dsml(" "))),
    (("｜DSML｜",), (), Format(_dsml(""))),
    (("tool▁calls▁begin", "```json"), (), Format(_DEEPSEEK_3)),
    (("tool▁calls▁begin",), (), Format(_DEEPSEEK_3_1)),
    (("<tool_call>", "<arg_key>"), (), Format(_GLM, ends=("<|observation|>",))),
    (("<tool_call>", "<function="), ("qwen3_5",), Format(_QWEN_XML)),
    (("[TOOL_CALLS]", "[ARGS]"), (), Format(_MISTRAL)),
    (("[TOOL_CALLS]",), (), Format(_MISTRAL_LIST)),
    (("<function_calls>", "<functions>"), (), Format(_OLMO_3)),
    (("<|tool_call_start|>",), (), Format(_LFM_2)),
    (("<|tool|>", "<|/tool|>"), (), Format(_PHI_4)),
    (("<|tool_call|>",), (), Format(_GRANITE_3)),
    (("</tool_call>",), (), Format(HERMES)),
    (("<|start_header_id|>", "ipython"), (), Format(_LLAMA, ends=("<|eom_id|>",))),
    (("</tool_call>",), ("qwen2", "qwen3"), Format(HERMES)),
]
"""Texts that a chat template must all have, or else the model types, and their format. The first that fits applies."""
_THINK, _MISTRAL_THINK = ("<think>", "</think>"), ("[THINK]", "[/THINK]")


def find_format(template: str, model_type: str = "", tokens: frozenset[str] = frozenset()) -> Format:
    """`tokens` are the tokenizer's added ones. Some templates never write the tags that their model reasons in."""
    fitting = (
        known
        for signs, types, known in _KNOWN
        if all(sign in template for sign in signs) or model_type.startswith(types)
    )
    found = next(fitting, Format())
    tags = next(
        (tags for tags in (_THINK, _MISTRAL_THINK) if any(tag in template or tag in tokens for tag in tags)), None
    )
    if "<tool_call>" in template or model_type.startswith(("qwen2", "qwen3")):  # many of their fine-tunes reason
        tags = tags or _THINK
    return replace(found, reasoning=found.reasoning or tags)
