"""A request's fields, checked. Whatever would change the answer is honoured or refused by name."""

import functools
import hashlib
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    ValidationError,
    field_validator,
)

from ..errors import Refusal, bad_field

MAX_WEIGHT = 16
"""Far past any useful mix."""
MAX_CHOICES = 1024
"""Of one request: its prompts times `n`."""

_Whole = BeforeValidator(lambda value: int(value) if isinstance(value, float) and value.is_integer() else value)
Token = Annotated[int, Field(strict=True, ge=0), _Whole]
Positive = Annotated[int, Field(strict=True, ge=1), _Whole]
TopCount = Annotated[int, Field(strict=True, ge=0, le=20), _Whole]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Mix = dict[str, Annotated[float, Field(ge=-MAX_WEIGHT, le=MAX_WEIGHT, strict=True)]]
_Name = Annotated[str, Field(min_length=1, max_length=256)]


class Body(BaseModel):
    """The JSON body of a request, or an object in it. A field that isn't declared must be null, or be listed below.

    Attributes:
        IGNORED: Fields that can't change an answer.
        NEUTRAL: Fields that are supported only with this value.
        HINTS: What to do instead of sending a field.
    """

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    IGNORED: ClassVar[tuple[str, ...]] = ()
    NEUTRAL: ClassVar[dict[str, Any]] = {}
    HINTS: ClassVar[dict[str, str]] = {}

    @classmethod
    def read(cls, data: bytes | dict[str, Any]) -> Self:
        try:
            body = cls.model_validate(data) if isinstance(data, dict) else cls.model_validate_json(data)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            place = ".".join(str(part) for part in first["loc"] if "[" not in str(part))[:200]  # no names of types
            raise Refusal(400, f"`{place or 'The body'}`: {first['msg']}.", param=place or None) from None
        body._check_fields("")
        body._check()
        return body

    def _check_fields(self, place: str) -> None:
        for name, value in (self.model_extra or {}).items():
            if value is not None and name not in self.IGNORED and not self._is_neutral(name, value):
                param = f"{place}{name:.80}"
                message = f"This server doesn't support `{param}={value!r:.80}`. {self.HINTS.get(name, '')}"
                raise Refusal(400, message.strip(), param=param)
        for name, value in vars(self).items():
            if isinstance(value, Body):
                value._check_fields(f"{place}{name}.")
            elif isinstance(value, list) and value and isinstance(value[0], Body):
                for index, entry in enumerate(value):
                    entry._check_fields(f"{place}{name}.{index}.")

    def _is_neutral(self, name: str, value: Any) -> bool:
        return value == self.NEUTRAL.get(name)

    def _check(self) -> None:
        """Refuse fields that don't go together."""


class LoadBody(Body):
    """The body of vLLM's `/v1/load_lora_adapter`, and our `examples` for the router."""

    lora_name: _Name
    lora_path: Annotated[str, Field(min_length=1)]
    load_inplace: StrictBool | None = None
    examples: Annotated[list[dict[str, Any] | str], Field(min_length=1)] | None = None


class UnloadBody(Body):
    """The body of vLLM's `/v1/unload_lora_adapter`. The name is enough, but clients also send what they loaded with."""

    IGNORED = ("lora_int_id", "lora_path")

    lora_name: _Name


class JsonSchema(BaseModel):
    """`response_format.json_schema`. The schema is enforced whether or not it is `strict`."""

    definition: dict[str, Any] = Field({"type": "object"}, alias="schema")
    description: str | None = None


class ResponseFormat(BaseModel):
    """`response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def definition(self) -> dict[str, Any] | None:
        """The schema that the answer must follow."""
        if self.type != "json_schema":
            return None if self.type == "text" else {"type": "object"}
        if self.json_schema is None:
            raise bad_field("response_format.json_schema", "Field required.")
        return self.json_schema.definition


class StreamOptions(Body):
    """`stream_options`. vLLM's `continuous_usage_stats` puts the usage so far in every chunk."""

    NEUTRAL: ClassVar[dict[str, Any]] = {"include_obfuscation": False}

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(Body):
    """The fields that every request for an answer has."""

    IGNORED: ClassVar[tuple[str, ...]] = (
        "service_tier",
        "prompt_cache_key",
        "prompt_cache_retention",
        "prompt_cache_options",
    )

    model: str | None = None
    experts: _Mix | Annotated[list[str], Field(min_length=1)] | None = None
    stream: StrictBool | None = None
    stream_options: StreamOptions | None = None
    stop: Annotated[list[Annotated[str, Field(max_length=256)]], Field(max_length=16)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_k: Annotated[int, Field(strict=True, ge=-1), _Whole] | None = None
    top_p: _Share | None = None
    min_p: _Share | None = None
    seed: int | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    user: str | int | None = None
    safety_identifier: str | int | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [text for text in stop if text != ""] if isinstance(stop := _listed(stop), list) else stop

    @field_validator("experts", mode="before")
    @classmethod
    def _name_or_mix(cls, experts: Any) -> Any:
        return {experts: 1.0} if isinstance(experts, str) else experts

    @functools.cached_property
    def salt(self) -> str | None:
        """Requests share prefixes, guesses and the router's readings only if they name the same end user alike."""
        names = [
            None if name in (None, "") else str(name) for name in (self.user, self.safety_identifier, self.cache_salt)
        ]
        return hashlib.blake2b(ascii(names).encode(), digest_size=16).hexdigest() if any(names) else None


class CompletionBody(GenerationBody):
    """The fields that both kinds of completion have.

    Attributes:
        NEW_TOKENS: The most that an answer has, unless the request or the model has a limit.
    """

    IGNORED = (*GenerationBody.IGNORED, "metadata", "store", "prediction")
    NEUTRAL: ClassVar[dict[str, Any]] = {
        **{"best_of": 1, "echo": False, "suffix": "", "top_logprobs": 0, "modalities": ["text"], "verbosity": "medium"},
        **{"tool_choice": "auto", "parallel_tool_calls": True, "functions": [], "function_call": "none"},
    }
    NEW_TOKENS: ClassVar[int] = 1024

    n: Annotated[int, Field(strict=True, ge=1, le=128), _Whole] | None = None
    max_tokens: Annotated[int, Field(strict=True, ge=0), _Whole] | None = None
    max_completion_tokens: Positive | None = None
    response_format: ResponseFormat | None = None

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        return None if self.response_format is None else self.response_format.definition()

    @property
    def is_shaped(self) -> bool:
        """Whether a grammar holds the whole answer."""
        return self.answer_schema is not None

    def _is_neutral(self, name: str, value: Any) -> bool:
        return value == (self.n or 1) if name == "best_of" else super()._is_neutral(name, value)

    def _check(self) -> None:
        if self.max_tokens == 0 and not getattr(self, "echo", False):
            raise bad_field("max_tokens", "It may be 0 only with `echo`.")


class TextBody(CompletionBody):
    """The body of `/v1/completions`. `prompt` becomes a list of prompts."""

    prompt: Annotated[list[list[Token] | str], Field(min_length=1)]
    echo: StrictBool | None = None
    logprobs: TopCount | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_or_many_prompts(cls, prompt: Any) -> Any:
        if not isinstance(prompt, list | str):
            raise ValueError("it must be a string, token ids, or a list of either")
        is_tokens = prompt and not isinstance(prompt[0], list | str)
        return [prompt] if is_tokens else _listed(prompt)

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, logprobs: Any) -> Any:
        return None if logprobs is False else logprobs

    def _check(self) -> None:
        super()._check()
        if len(self.prompt) * (self.n or 1) > MAX_CHOICES:
            raise bad_field("prompt", f"The number of prompts times `n` may be {MAX_CHOICES} at most.")


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value
