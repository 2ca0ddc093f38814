"""The body of `/v1/responses`, and the chat that it stands for."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, StrictBool, field_validator, model_validator

from ....chats.messages import Messages, join_texts
from ...errors import Refusal, bad_field
from ..bodies import Body, GenerationBody, Positive, TopCount
from ..chat_body import ChatBody, Effort
from .items import full_name, read_items

PACKED_REASONING, LOGPROBS = "reasoning.encrypted_content", "message.output_text.logprobs"
_OWN_NAMES = {"response_format": "text.format", "reasoning_effort": "reasoning.effort", "logprobs": "top_logprobs"}
_STATELESS = "It stores nothing, so send the whole conversation as `input`."


class _Chat(ChatBody):
    """Clients of this API seldom set a limit, and an agent's answers are long."""

    NEW_TOKENS = 32_768


class FlatTool(Body):
    """An entry of `tools`: a function, or a namespace of functions."""

    NEUTRAL: ClassVar[dict[str, Any]] = {"defer_loading": False, "async": False, "allowed_callers": ["direct"]}

    type: Literal["function", "namespace"]
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: StrictBool | None = None
    output_schema: dict[str, Any] | None = None
    tools: list["FlatTool"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _only_functions(cls, tool: Any) -> Any:
        if not isinstance(tool, dict) or (kind := tool.get("type")) == "function":
            return tool
        if kind != "namespace":
            raise ValueError(f"this server hosts no tools, and only functions can be called, not {kind!r:.80}")
        return tool | {"description": tool.get("description") or "", "tools": tool.get("tools") or []}


class ReasoningOptions(Body):
    """`reasoning`. A summary is the reasoning itself, which is why it can't be `"concise"`."""

    NEUTRAL: ClassVar[dict[str, Any]] = {"context": "auto", "mode": "standard"}

    effort: Effort | None = None
    summary: Literal["auto", "detailed"] | None = None


class TextFormat(Body):
    """`text.format`. The schema is enforced whether or not it is `strict`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")
    strict: StrictBool | None = None


class TextOptions(Body):
    """`text`."""

    NEUTRAL: ClassVar[dict[str, Any]] = {"verbosity": "medium"}

    format: TextFormat | None = None


class ResponsesBody(GenerationBody):
    """`max_tool_calls` limits only hosted tools."""

    IGNORED = (*GenerationBody.IGNORED, "client_metadata", "max_tool_calls")
    NEUTRAL: ClassVar[dict[str, Any]] = {"store": False, "background": False, "truncation": "disabled"}
    NEUTRAL |= {"context_management": []}
    HINTS: ClassVar[dict[str, str]] = dict.fromkeys(("store", "previous_response_id", "conversation"), _STATELESS)

    input: list[dict[str, Any]] = Field(default_factory=list)
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    tools: list[FlatTool] | None = None
    tool_choice: Any = None
    parallel_tool_calls: StrictBool | None = None
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    include: list[Literal["reasoning.encrypted_content", "message.output_text.logprobs"]] | None = None
    top_logprobs: TopCount | None = None
    metadata: dict[str, str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @field_validator("input", mode="before")
    @classmethod
    def _text_is_a_message(cls, items: Any) -> Any:
        return [{"role": "user", "content": items}] if isinstance(items, str) else items

    @field_validator("tool_choice")
    @classmethod
    def _only_flat(cls, choice: Any) -> Any:
        if isinstance(choice, dict) and (nested := choice.keys() & {"function", "allowed_tools"}):
            raise ValueError(f"in this API the fields of `{min(nested)}` stand beside `type`")
        return choice

    @functools.cached_property
    def functions(self) -> dict[str, tuple[FlatTool | None, FlatTool]]:
        """Each with its namespace, by the name that the model sees."""
        found: dict[str, tuple[FlatTool | None, FlatTool]] = {}
        for index, tool in enumerate(self.tools or ()):
            namespace = tool if tool.type == "namespace" else None
            for function in [tool] if namespace is None else namespace.tools or ():
                if function.type != "function" or function.tools is not None:
                    raise bad_field(f"tools.{index}", "Only a namespace holds `tools`, and they must be functions.")
                found[full_name(namespace and namespace.name, function.name)] = namespace, function
        return found

    def chat(self) -> ChatBody:
        shared = {name: getattr(self, name) for name in GenerationBody.model_fields}
        shared |= self.model_dump(
            include={"tool_choice", "parallel_tool_calls", "top_logprobs", "chat_template_kwargs"}
        )
        translated = {
            "messages": self._messages[0],
            "tools": [_chat_tool(name, *found) for name, found in self.functions.items()],
            "max_completion_tokens": self.max_output_tokens,
            "reasoning_effort": self.reasoning and self.reasoning.effort,
            "response_format": self._response_format(),
            "logprobs": bool(self.top_logprobs) or LOGPROBS in (self.include or ()),
        }
        return _Chat.read(shared | translated)

    @contextlib.contextmanager
    def own_names(self) -> Iterator[None]:
        """A refusal of the chat names the field as this body has it."""
        try:
            yield
        except Refusal as refusal:
            if refusal.param is None or (param := self._own_name(refusal.param)) == refusal.param:
                raise
            message = refusal.message.replace(f"`{refusal.param}`", f"`{param}`")
            raise Refusal(refusal.status, message, refusal.code, param) from refusal

    @functools.cached_property
    def _messages(self) -> tuple[Messages, list[str]]:
        """With the field that each came from."""
        messages, origins = read_items(self.input)
        first = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return [*first, *messages], [*["instructions"] * len(first), *(f"input.{index}" for index in origins)]

    def _own_name(self, param: str) -> str:
        if found := re.match(r"messages\.(\d+)", param):
            return self._messages[1][int(found[1])]
        return "input" if param == "messages" else _OWN_NAMES.get(param.partition(".")[0], param)

    def _response_format(self) -> dict[str, Any] | None:
        if self.text is None or (given := self.text.format) is None:
            return None
        if given.type != "json_schema":
            return {"type": given.type}
        if given.definition is None:
            raise bad_field("text.format.schema", "Field required.")
        given.name = given.name or "answer"  # which the response must repeat
        return {"type": given.type, "json_schema": {"schema": given.definition, "description": given.description}}


def _chat_tool(name: str, namespace: FlatTool | None, function: FlatTool) -> dict[str, Any]:
    description = join_texts(*(one.description or "" for one in (namespace, function) if one is not None))
    fields = {"name": name, "description": description or None}
    fields |= function.model_dump(include={"parameters", "strict", "output_schema"})
    return {"type": "function", "function": {key: value for key, value in fields.items() if value is not None}}
