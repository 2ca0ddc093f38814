"""Picks for a `generate` call in one launch, if its processors and criteria are all among Transformers' usual ones."""

import math
from types import ModuleType
from typing import Any

import torch
import transformers
from torch import Tensor

from .._compat import generation
from .settings import Pick

_ORDER = {
    transformers.RepetitionPenaltyLogitsProcessor: 0,
    **dict.fromkeys((transformers.MinLengthLogitsProcessor, transformers.MinNewTokensLengthLogitsProcessor), 1),
    transformers.SuppressTokensLogitsProcessor: 1,
    transformers.TemperatureLogitsWarper: 2,
    transformers.TopKLogitsWarper: 3,
    transformers.TopPLogitsWarper: 4,
    transformers.MinPLogitsWarper: 5,
}
_CRITERIA = (transformers.MaxLengthCriteria, transformers.EosTokenCriteria)
NO_PROBABILITIES = "The model's logits hold NaN or infinity, or no token is allowed, so none can be drawn."


def are_usual(processors: Any, criteria: Any, config: Any) -> bool:
    """Each kind at most once, in the order that `generate` gives them, and with nobody to read the scores."""
    kinds = [*map(type, (*processors, *criteria))]
    places = [_ORDER.get(type(one), -1) for one in processors]
    if -1 in places or places != sorted(places) or len(set(kinds)) < len(kinds):
        return False
    if type(processors) is not transformers.LogitsProcessorList or not set(map(type, criteria)) <= set(_CRITERIA):
        return False
    if config.return_dict_in_generate and (config.output_scores or config.output_logits):
        return False
    if any(isinstance(getattr(one, "prompt_ignore_length", None), int) for one in processors):  # may pass the prompt
        return False
    neutral = {"filter_value": -math.inf, "min_tokens_to_keep": 1}
    return all(getattr(one, name, value) == value for one in processors for name, value in neutral.items())


class UsualSampler:
    """Like `StockSampler`, with the same tokens and the same use of the random generator."""

    tokens: Tensor
    picks_late, scores, logits = False, None, None

    def __init__(
        self, ops: ModuleType, input_ids: Tensor, processors: Any, criteria: Any, config: Any, streamer: Any
    ) -> None:
        self._ops, self._text, self._streamer, self._draws = ops, input_ids, streamer, config.do_sample
        self.count, self.done, (rows, self._length), device = 0, False, input_ids.shape, input_ids.device
        found = {name: value for one in (*processors, *criteria) for name, value in vars(one).items()}
        self._options = {name: found[name] for name in ("temperature", "top_k", "top_p", "min_p") if name in found}
        self._most, self._penalty = found.get("max_length", math.inf), found.get("penalty")
        self._unpenalised = found.get("prompt_ignore_length")
        for ends in (one.eos_token_id for one in criteria if isinstance(one, transformers.EosTokenCriteria)):
            self._options["ending"] = tuple(
                part.to(device, torch.long) for part in (ends, generation.pad_token(config))
            )
        self._bans = [ban for one in processors if (ban := _ban_of(one, device)) is not None]
        self._finished = torch.zeros(rows, dtype=torch.bool, device=device)
        self._mailbox = torch.empty(rows, 2, dtype=torch.int32, device="cpu", pin_memory=input_ids.is_cuda)
        self._posted = torch.cuda.Event() if input_ids.is_cuda else None
        self._unjoined: list[Tensor] = []
        self._heard: list[list[int]] | None = None

    @property
    def input_ids(self) -> Tensor:
        if self._unjoined:
            self._text, self._unjoined = torch.cat([self._text, torch.stack(self._unjoined, 1)], 1), []
        return self._text

    def start(self, logits: Tensor) -> None:
        self._waiting = logits if logits.dtype == torch.float32 else logits.float()
        self._pick(self._waiting[: len(self._mailbox)].contiguous())

    def at(self, row: int) -> Pick:
        if row >= len(self._mailbox):
            self._pick(self._waiting[row, None])
        if self._heard is None:
            if self._posted is not None:
                self._posted.synchronize()
            self._heard = self._mailbox.tolist()
            if any(state > 1 for _, state in self._heard):
                raise RuntimeError(NO_PROBABILITIES)
            self.done = self._length + self.count >= self._most or all(state for _, state in self._heard)
            if self._streamer is not None:
                self._streamer.put(self._mailbox[:, 0].long())
        return Pick(self._heard[row % len(self._heard)][0], ends=self.done)

    def _pick(self, logits: Tensor) -> None:
        options, length = self._options, self._length + self.count
        if not self.count or any(length == until for until, _ in self._bans):
            banned = [tokens for until, tokens in self._bans if length < until]
            options["banned"] = torch.cat(banned) if banned else None
        if not self.count and self._penalty is not None:
            options["penalty"] = self._penalised(logits.shape[1]), self._penalty
        noise = torch.empty_like(logits).exponential_() if self._draws else None  # as `torch.multinomial` does
        self.tokens = self._ops.pick_tokens(logits, self._finished, self._mailbox, noise=noise, **options)
        if self._posted is not None:
            self._posted.record(torch.cuda.current_stream(logits.device))
        self._unjoined.append(self.tokens)
        self.count, self._heard = self.count + 1, None

    def _penalised(self, vocabulary: int) -> Tensor:
        """The prompts' tokens, as the kernel takes them."""
        text, size = self._text.clamp(max=vocabulary), -(-vocabulary // 16) * 16
        if self._unpenalised is not None:
            ignored = self._unpenalised.to(text.device)[:, None]  # each row's padding
            text = text.masked_fill(torch.arange(text.shape[1], device=text.device) < ignored, vocabulary)
        return text.new_zeros(len(text), size + 1, dtype=torch.bool).scatter_(1, text, True)[:, :size].contiguous()


def _ban_of(processor: Any, device: torch.device) -> tuple[float, Tensor] | None:
    """The length until which it forbids tokens, and those."""
    if isinstance(processor, transformers.SuppressTokensLogitsProcessor):
        until, tokens = math.inf, processor.suppress_tokens
    elif isinstance(processor, transformers.MinLengthLogitsProcessor):
        until, tokens = processor.min_length, processor.eos_token_id
    elif isinstance(processor, transformers.MinNewTokensLengthLogitsProcessor):
        until, tokens = processor.prompt_length_to_skip + processor.min_new_tokens, processor.eos_token_id
    else:
        return None
    return until, tokens.to(device, torch.long).flatten()
