"""Picks for a `generate` call in one launch, if its processors and criteria are all among Transformers' usual ones."""

import math
from types import ModuleType
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from .._compat import generation
from .settings import Pick
from .trees import Tree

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
    """Like `StockSampler`, with the same tokens and the same use of the random generator.

    Attributes:
        ends_rows: Whether a pick ends its own row. Else it ends all, once all have finished.
    """

    tokens: Tensor
    picks_late, scores, logits, ends_rows = False, None, None, False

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
            self._options["ending"] = [part.to(device, torch.long) for part in (ends, generation.pad_token(config))]
        if bans := [ban for one in processors if (ban := _ban_of(one, device)) is not None]:
            self._options["banned"] = torch.cat(bans)
        self._finished = torch.zeros(rows, dtype=torch.bool, device=device)
        self._mailbox = torch.empty(max(rows, 64), 2, dtype=torch.int32, device="cpu", pin_memory=input_ids.is_cuda)
        self._posted = torch.cuda.Event() if input_ids.is_cuda else None
        self._generator = torch.cuda.default_generators[device.index] if input_ids.is_cuda else torch.default_generator
        self._unjoined: list[Tensor] = []
        self._states: list[Tensor] = []  # of the generator, after the draw for each depth of a tree

    @property
    def input_ids(self) -> Tensor:
        if self._unjoined:
            self._text, self._unjoined = torch.cat([self._text, torch.stack(self._unjoined, 1)], 1), []
        return self._text

    def start(self, logits: Tensor, tree: Tree | None = None) -> None:
        logits, rows = logits.float().contiguous(), len(self._text)
        self._tree = tree = tree if len(logits) > rows else None
        if not self.count and self._penalty is not None:
            self._options["penalty"] = self._penalised(logits.shape[1]), self._penalty
        options = self._options | {"length": self._length + self.count, "tree": tree and tree.tensor}
        if self._draws:
            options["noise"] = torch.empty_like(logits).exponential_() if tree is None else self._noise(logits, tree)
        self.tokens = self._ops.pick_tokens(logits, self._finished, self._mailbox[: len(logits)], **options)
        if self._posted is not None:
            self._posted.record(torch.cuda.current_stream(logits.device))
        self._unjoined.append(self.tokens[:rows])
        self._heard: list[list[int]] | None = None
        self.count += 1

    def at(self, row: int) -> Pick:
        """Of a tree, the nodes on the accepted path are asked for in order."""
        if self._heard is None:
            if self._posted is not None:
                self._posted.synchronize()
            self._heard = self._mailbox[: len(self.tokens)].tolist()
            self._take(0)
        elif self._tree is not None:
            self._unjoined.append(self.tokens[row, None])
            self.count += 1
            self._take(row)
        token, finished = self._heard[row]
        if self._states:
            self._rewind(not self.done and self._tree is not None and (row, token) in self._tree.children)
        return Pick(token, ends=self.done or (self.ends_rows and bool(finished)))

    def _take(self, first: int) -> None:
        own = slice(first, first + len(self._text))
        heard = (self._heard or [])[own]
        if any(state > 1 for _, state in heard):
            raise RuntimeError(NO_PROBABILITIES)
        self.done = self._length + self.count >= self._most or all(state for _, state in heard)
        if self._streamer is not None:
            self._streamer.put(self._mailbox[own, 0].long())

    def _noise(self, logits: Tensor, tree: Tree) -> Tensor:
        """For each depth, what `torch.multinomial` would draw if the text got that far."""
        noise = logits.new_empty(1 + tree.depth, logits.shape[1])
        self._states = [(row.exponential_(), self._generator.get_state())[1] for row in noise]
        return noise

    def _rewind(self, goes_on: bool) -> None:
        """At the end of the accepted path, take back the draws past it; but none that somebody else has followed."""
        if not goes_on and torch.equal(self._generator.get_state(), self._states[-1]):
            self._generator.set_state(self._states[0])
        self._states = self._states[1:] if goes_on else []

    def _penalised(self, vocabulary: int) -> Tensor:
        """The prompts' tokens, as the kernel takes them."""
        text, size = self._text.clamp(max=vocabulary), -(-vocabulary // 16) * 16
        if self._unpenalised is not None:
            ignored = self._unpenalised.to(text.device)[:, None]  # each row's padding
            text = text.masked_fill(torch.arange(text.shape[1], device=text.device) < ignored, vocabulary)
        return text.new_zeros(len(text), size + 1, dtype=torch.bool).scatter_(1, text, True)[:, :size].contiguous()


def _ban_of(processor: Any, device: torch.device) -> Tensor | None:
    """The tokens that it forbids, each with the length until which it does."""
    if isinstance(processor, transformers.SuppressTokensLogitsProcessor):
        until, tokens = 1 << 31, processor.suppress_tokens
    elif isinstance(processor, transformers.MinLengthLogitsProcessor):
        until, tokens = processor.min_length, processor.eos_token_id
    elif isinstance(processor, transformers.MinNewTokensLengthLogitsProcessor):
        until, tokens = processor.prompt_length_to_skip + processor.min_new_tokens, processor.eos_token_id
    else:
        return None
    return functional.pad(tokens.to(device, torch.long).view(-1, 1), (0, 1), value=until)
