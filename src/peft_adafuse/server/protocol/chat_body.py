"""The fields of a chat: its messages and its tools."""

import inspect
import json
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    field_validator,
    model_validator,
)
from transformers import PreTrainedTokenizerBase

from ...chats.messages import join_parts, nest_function, with_function
from ...chats.rendering import Ending
from ..errors import bad_field
from .bodies import CompletionBody, TopCount

MAX_MESSAGES = 2048
"""Some chat templates take a time that grows with the square of their number."""
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_NOT_TEMPLATE_VARIABLES = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "messages"}


class Function(BaseModel):
    """A function that the model may call."""

    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: StrictBool | None = None


class Tool(BaseModel):
    """An entry of `tools`, or a mention of one in `tool_choice`.

    Attributes:
        given: The entry for the chat template, with all of its fields in the client's order.
    """

    type: Literal["function"] = "function"
    function: Function
    given: dict[str, Any]

    @model_validator(mode="before")
    @classmethod
    def _nest(cls, tool: Any) -> Any:
        if not isinstance(tool, dict):
            return tool
        nested = nest_function(tool)
        return {**nested, "given": nested}


class AllowedTools(BaseModel):
    """What any `tool_choice` means: whether the model must call a tool, and which it may call. `None` is all."""

    mode: Literal["none", "auto", "required", "one"]
    tools: list[Tool] | None = None


class MessageBody(BaseModel):
    """An entry of `messages`. The chat template gets its other fields too."""

    model_config = ConfigDict(extra="allow")

    role: Annotated[str, Field(min_length=1, max_length=64)]
    content: str | None = None
    refusal: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        return join_parts(content)

    @field_validator("tool_calls")
    @classmethod
    def _keep_broken_arguments(cls, calls: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
        """A call that was cut off or malformed comes back in the next request. The model is shown what it wrote."""

        def readable(call: dict[str, Any]) -> dict[str, Any]:
            text = call["function"].get("arguments") if isinstance(call.get("function"), dict) else None
            if isinstance(text, str) and text and not _is_object(text):
                return with_function(call, arguments={"arguments": text})
            return call

        return calls and [*map(readable, calls)]


class ChatBody(CompletionBody):
    """The body of `/v1/chat/completions`."""

    messages: Annotated[list[MessageBody], Field(min_length=1, max_length=MAX_MESSAGES)]
    logprobs: StrictBool | None = None
    top_logprobs: TopCount | None = None
    tools: list[Tool] | None = None
    tool_choice: AllowedTools | None = None
    parallel_tool_calls: StrictBool | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: StrictBool | None = None
    continue_final_message: StrictBool | None = None

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _as_allowed_tools(cls, choice: Any) -> Any:
        if choice is None or choice in ("none", "auto", "required"):
            return choice and {"mode": choice}
        if not isinstance(choice, dict) or choice.get("type", "function") not in ("function", "allowed_tools"):
            raise ValueError('it must be "none", "auto", "required", a function or `allowed_tools`')
        if choice.get("type") == "allowed_tools":
            return choice.get("allowed_tools", choice)
        return {"mode": "one", "tools": [choice]}

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_variables(cls, variables: dict[str, Any] | None) -> dict[str, Any] | None:
        if reserved := sorted((variables or {}).keys() & _NOT_TEMPLATE_VARIABLES):
            raise ValueError(f"a request can set the template's variables, and `{reserved[0]}` isn't one")
        return variables

    @property
    def ending(self) -> Ending:
        return "continue" if self.continue_final_message else "close" if self.add_generation_prompt is False else "ask"

    @property
    def tool_mode(self) -> str:
        return "auto" if self.tool_choice is None else self.tool_choice.mode

    @property
    def must_call(self) -> bool:
        return self.tool_mode in ("required", "one")

    @property
    def is_shaped(self) -> bool:
        return self.must_call or super().is_shaped

    def callable_tools(self) -> list[Tool]:
        """Those that `tool_choice` leaves."""
        if self.tool_choice is None or self.tool_choice.tools is None:
            return [] if self.tool_mode == "none" else self.tools or []
        by_name = {tool.function.name: tool for tool in self.tools or ()}
        names = dict.fromkeys(tool.function.name for tool in self.tool_choice.tools)
        if unknown := names.keys() - by_name.keys():
            raise bad_field("tool_choice", f"`tools` has no function {min(unknown)!r:.80}.")
        return [by_name[name] for name in names]

    def _check(self) -> None:
        super()._check()
        if self.top_logprobs and not self.logprobs:
            raise bad_field("top_logprobs", "It needs `logprobs: true`.")
        if not self.callable_tools() and self.must_call:
            raise bad_field("tool_choice", "It requires a call, but there are no `tools` to call.")
        if self.continue_final_message:
            self._check_continuing()

    def _check_continuing(self) -> None:
        if self.add_generation_prompt:
            raise bad_field("continue_final_message", "It doesn't go with `add_generation_prompt: true`.")
        if self.is_shaped:
            raise bad_field("continue_final_message", "A `response_format` or a required call needs a whole answer.")
        if self.messages[-1].tool_calls or self.messages[-1].content is None:
            raise bad_field("continue_final_message", "The last message must have `content`, and no `tool_calls`.")


def _is_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False
