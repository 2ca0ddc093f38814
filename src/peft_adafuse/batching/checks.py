"""Refuses a request that could not be served, or that would fail the others in its step."""

import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

from .request import Limits, Request, Sampling

_HUGE = 1e30
_RANGES = {
    "repetition_penalty": (1 / _HUGE, _HUGE),
    "frequency_penalty": (-_HUGE, _HUGE),
    "presence_penalty": (-_HUGE, _HUGE),
    "temperature": (0, _HUGE),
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
    _check_tokens("`logit_bias`", request.sampling.logit_bias, vocabulary)
    if request.logprobs is not None:
        _check_count("logprobs", request.logprobs, 0)
    check_sampling(request.sampling)


def check_sampling(sampling: Sampling) -> None:
    for name, (least, most) in _RANGES.items():
        if not isinstance(value := getattr(sampling, name), Real) or not least <= float(value) <= most:
            raise ValueError(f"`{name}` must be a number from {least:g} to {most:g}; got {value!r}.")
    _check_count("top_k", sampling.top_k, 0)
    if not all(isinstance(bias, Real) and -math.inf <= float(bias) <= _HUGE for bias in sampling.logit_bias.values()):
        raise ValueError("Each value of `logit_bias` must be a finite number, or minus infinity.")


def check_limits(limits: Limits) -> None:
    for name in ("page_size", "pages", "context", "step_tokens", "running"):
        if (value := getattr(limits, name)) is not None:
            _check_count(name, value, 1)
    if limits.memory_share is not None and not 0 < limits.memory_share <= 1:
        raise ValueError(f"The cache's share of the memory must be above 0 and at most 1; got {limits.memory_share!r}.")


def _check_count(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"`{name}` must be a whole number, {least} or more; got {value!r}.")


def _check_tokens(holder: str, tokens: Iterable[Any], vocabulary: int) -> None:
    for token in tokens:
        if not (type(token) is int or isinstance(token, Integral)) or not 0 <= int(token) < vocabulary:
            raise ValueError(f"{holder} holds {token!r}, and the model's tokens are 0 to {vocabulary - 1}.")
