"""Refuses a request that could not be served, or that would fail the others in its step."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from ..sampling.bias import HUGE, Bias
from ..sampling.settings import Sampling
from .request import Limits, Request

_RANGES = {
    "repetition_penalty": (1 / HUGE, HUGE),
    "frequency_penalty": (-HUGE, HUGE),
    "presence_penalty": (-HUGE, HUGE),
    "temperature": (0, HUGE),
    "top_p": (0, 1),
    "min_p": (0, 1),
}


def check_request(request: Request, vocabulary: int, capacity: int) -> None:
    _check_count("max_new_tokens", request.max_new_tokens, 0)
    if not request.prompt:
        raise ValueError("The prompt is empty.")
    if len(request.prompt) + request.max_new_tokens > capacity:
        raise ValueError(
            f"The prompt's {len(request.prompt)} tokens and {request.max_new_tokens} new ones are more than the "
            f"{capacity} that the model's context and the cache allow."
        )
    _check_tokens("The prompt", request.prompt, vocabulary)
    _check_tokens("`logit_bias`", Bias.of(request.sampling.logit_bias).extremes, vocabulary)
    _check_count("min_new_tokens", request.min_new_tokens, 0)
    _check_tokens("`end_tokens`", request.end_tokens if request.min_new_tokens else (), vocabulary)
    if request.logprobs is not None:
        _check_count("logprobs", request.logprobs, 0)
    check_sampling(request.sampling)


def check_sampling(sampling: Sampling) -> None:
    for name, (least, most) in _RANGES.items():
        if not isinstance(value := getattr(sampling, name), Real) or not least <= float(value) <= most:
            raise ValueError(f"`{name}` must be a number from {least:g} to {most:g}; got {value!r}.")
    _check_count("top_k", sampling.top_k, 0)


def check_limits(limits: Limits) -> None:
    for name in ("page_size", "pages", "context", "step_tokens", "running"):
        if (value := getattr(limits, name)) is not None:
            _check_count(name, value, 1)
    if limits.memory_share is not None and not 0 < limits.memory_share <= 1:
        raise ValueError(f"The cache's share of the memory must be above 0 and at most 1; got {limits.memory_share!r}.")


def _check_count(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"`{name}` must be a whole number, {least} or more; got {value!r}.")


def _check_tokens(holder: str, tokens: Collection[Any], vocabulary: int) -> None:
    if set(map(type, tokens)) == {int} and min(tokens) >= 0 and max(tokens) < vocabulary:
        return
    for token in tokens:
        if not isinstance(token, Integral) or not 0 <= int(token) < vocabulary:
            raise ValueError(f"{holder} holds {token!r}, and the model's tokens are 0 to {vocabulary - 1}.")
