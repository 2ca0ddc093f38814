"""A request's fields, checked. Whatever would change the answer is honoured or refused."""

import inspect
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, ValidationError, field_validator
from transformers import PreTrainedTokenizerBase

from .errors import Refusal
from .settings import Offer, Sampling

AUTO, BASE = "auto", "base"
DEFAULT_NEW_TOKENS = 1024
MAX_WEIGHT = 16
"""Far past any useful mix. A request whose numbers overflow would spoil those in its batch."""
MIN_TEMPERATURE = 0.01
"""Below it the search is greedy, as dividing by less may overflow."""

_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_Count = Annotated[StrictInt, Field(ge=1)]
_Weight = Annotated[float, Field(ge=-MAX_WEIGHT, le=MAX_WEIGHT, strict=True)]
_NOT_TEMPLATE_VARIABLES = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "messages"}


class _Request(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    _NEUTRAL: ClassVar[dict[str, Any]] = {
        **{"n": 1, "best_of": 1, "echo": False, "logprobs": False, "top_logprobs": 0, "presence_penalty": 0},
        **{"response_format": {"type": "text"}, "modalities": ["text"], "tool_choice": "auto", "suffix": ""},
        "parallel_tool_calls": True,
    }
    _IGNORED: ClassVar = ("user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier")

    model: str | None = None
    experts: dict[str, _Weight] | None = None
    stream: StrictBool | None = None
    stream_options: dict[str, bool | None] | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[StrictInt, Field(ge=-1)] | None = None
    seed: int | None = None
    frequency_penalty: Annotated[float, Field(ge=-0.9, le=2)] | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    stop: Annotated[list[_Stop], Field(max_length=16)] | None = None

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            request = cls.model_validate_json(body)
        except ValidationError as error:
            worst = max(error.errors(), key=lambda found: len(found["loc"]))
            place = ".".join(map(str, worst["loc"]))
            raise Refusal(400, f"`{place or 'The body'}`: {worst['msg']}.", param=place or None) from None
        for name, value in (request.model_extra or {}).items():
            neutral = value == cls._NEUTRAL.get(name) and (name != "logprobs" or value is False)
            if value is not None and name not in cls._IGNORED and not neutral:
                raise Refusal(400, f"This server doesn't support `{name}={value!r:.80}`.", param=name)
        return request

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("experts", mode="before")
    @classmethod
    def _name_or_mix(cls, experts: Any) -> Any:
        return {experts: 1.0} if isinstance(experts, str) else experts

    def choice(self, offer: Offer) -> dict[str, float] | None:
        """`experts=`."""
        name = AUTO if self.model is None else self.model
        if self.experts is None or name not in (AUTO, BASE):
            if name not in model_names(offer):
                raise unknown_model(name)
            named = None if name == AUTO else {} if name == BASE else {name: 1.0}
            if self.experts in (None, named):
                return named
            message = f"`model` is {name!r}, and `experts` chooses otherwise. With a mix, send the model {BASE!r}."
            raise Refusal(400, message, param="experts")
        if unknown := self.experts.keys() - set(offer.experts):
            raise unknown_model(min(unknown), "experts")
        return self.experts

    def sampling(self, offer: Offer) -> Sampling:
        bias = {(token,): value for token, value in (self.logit_bias or {}).items()}
        if not all(0 <= token < offer.vocabulary for (token,) in bias):
            raise Refusal(400, f"`logit_bias` takes tokens from 0 to {offer.vocabulary - 1}.", param="logit_bias")
        temperature = self.temperature
        if temperature is None:
            samples = offer.samples or self.top_p is not None or self.top_k is not None
            temperature = offer.defaults.temperature if samples else 0.0
        top_k = offer.defaults.top_k if self.top_k is None else self.top_k
        return Sampling(
            temperature=float(temperature) if (samples := temperature >= MIN_TEMPERATURE) else 0.0,
            top_k=top_k if 0 < top_k < offer.vocabulary else offer.vocabulary,
            top_p=float(offer.defaults.top_p if self.top_p is None else self.top_p),
            seed=self.seed if samples else None,
            repetition_penalty=1 + self.frequency_penalty if self.frequency_penalty else None,
            sequence_bias=bias,
        )

    def new_tokens(self, prompt: list[int], offer: Offer) -> int:
        asked, room = self.max_completion_tokens or self.max_tokens, offer.context - len(prompt)
        if not prompt:
            raise Refusal(400, "The prompt has no tokens.")
        if (asked or 1) > room:
            message = f"The prompt has {len(prompt)} tokens and the answer may have {asked or 1}"
            raise Refusal(400, f"{message}, but together they may have {offer.context}.", "context_length_exceeded")
        if max(prompt) >= offer.vocabulary:
            raise Refusal(400, f"The prompt holds the token {max(prompt)}, which the model has no embedding for.")
        return asked or min(room, DEFAULT_NEW_TOKENS)


class TextRequest(_Request):
    prompt: str


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class _Message(BaseModel):
    role: str
    content: list[_TextPart] | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ChatRequest(_Request):
    messages: Annotated[list[_Message], Field(min_length=1)]
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, bool | int | str] | None = None

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_variables(cls, variables: dict[str, Any] | None) -> dict[str, Any] | None:
        if reserved := sorted((variables or {}).keys() & _NOT_TEMPLATE_VARIABLES):
            raise ValueError(f"a request can set the template's variables, and `{reserved[0]}` isn't one")
        return variables


Request = TextRequest | ChatRequest


def model_names(offer: Offer) -> list[str]:
    """An expert with a reserved name can be had through `experts`."""
    return [*[AUTO] * offer.routed, BASE, *(name for name in offer.experts if name not in (AUTO, BASE))]


def unknown_model(name: str, param: str = "model") -> Refusal:
    message = f"The model {name!r} does not exist. `/v1/models` lists those that do."
    return Refusal(404, message, "model_not_found", param)
