"""Picks for the rows of a `generate` call together, with Transformers' processors and criteria."""

from typing import Any

import torch
from torch import Tensor

from .._compat import generation
from .settings import Pick
from .trees import Tree


class StockSampler:
    """Greedy search and sampling. Only the model runs ahead of the host.

    Processors, criteria, the random generator and the streamer get exactly the calls that the stock loop makes.

    Attributes:
        input_ids: The prompts, and the tokens picked so far.
        count: How many tokens each row has got.
        done: Whether the host has learned that all rows have ended.
        scores: Of each step, if the configuration asks for them; so are `logits`.
    """

    tokens: Tensor
    picks_late = False

    def __init__(self, input_ids: Tensor, processors: Any, criteria: Any, config: Any, streamer: Any) -> None:
        self.input_ids, self.count, self.done = input_ids, 0, False
        self._processors, self._criteria, self._streamer = processors, criteria, streamer
        self._draws, returns = config.do_sample, config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if returns and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if returns and config.output_logits else None
        pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self._pad = generation.pad_token(config).to(input_ids.device) if pads else None
        self._finished = torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
        self._mailbox = [
            torch.empty(len(input_ids), dtype=dtype, device="cpu", pin_memory=input_ids.is_cuda)
            for dtype in (torch.bool, torch.long)
        ]
        self._posted = torch.cuda.Event() if input_ids.is_cuda else None
        self._heard: list[int] | None = None

    def start(self, logits: Tensor, tree: Tree | None = None) -> None:
        """Launch the picks. `logits` has a row for each of the call's, or for each node of a lone row's `tree`.

        A processor may only see a guess that has proved right. So for a tree with any, the host waits for each pick.
        """
        self._pick(logits[: len(self.input_ids)])
        self._path: dict[int, Pick] = {}
        if tree is not None and len(logits) > 1:
            self._path[node := 0] = pick = self._hear(0)
            while not pick.ends and (node := tree.children.get((node, pick.token or 0), 0)):
                self._pick(logits[node, None])
                self._path[node] = pick = self._hear(0)
            tokens = [self._path.get(node, Pick(0)).token for node in range(len(logits))]
            self.tokens = torch.tensor(tokens, device=logits.device)

    def at(self, row: int) -> Pick:
        pick = self._path.get(row) or self._hear(row)
        self.done = pick.ends
        return pick

    def _hear(self, row: int) -> Pick:
        if self._heard is None:
            if self._posted is not None:
                self._posted.synchronize()
            finished, tokens = self._mailbox
            self._heard, self._all_ended = tokens.tolist(), all(finished.tolist())
            if self._streamer is not None:
                self._streamer.put(tokens.clone())
        return Pick(self._heard[row], ends=self._all_ended)

    def _pick(self, logits: Tensor) -> None:
        device = self.input_ids.device
        logits = logits.to(device, torch.float32, copy=True)
        scores = self._processors(self.input_ids, logits)
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)
        tokens = torch.multinomial(scores.softmax(-1), 1).squeeze(1) if self._draws else scores.argmax(-1)
        self.tokens = tokens if self._pad is None else torch.where(self._finished, self._pad, tokens)
        self.input_ids = torch.cat([self.input_ids, self.tokens[:, None]], dim=-1)
        self._finished = self._finished | self._criteria(self.input_ids, self.scores)
        for box, values in zip(self._mailbox, (self._finished, self.tokens), strict=True):
            box.copy_(values, non_blocking=values.is_cuda)
        if self._posted is not None:
            self._posted.record(torch.cuda.current_stream(device))
        self.count, self._heard = self.count + 1, None


class LatePicks:
    """Only collects the logits, for Transformers' beam search. That gives the tokens when it asks for the next ones.

    Attributes:
        logits: `None` until the model has read `input_ids`.
    """

    picks_late, done = True, False

    def __init__(self, input_ids: Tensor) -> None:
        self.count = 0
        self.ask(input_ids)

    @property
    def tokens(self) -> Tensor:
        return self.input_ids[:, -1]

    def ask(self, input_ids: Tensor) -> None:
        self.input_ids = input_ids
        self.logits: Tensor | None = None

    def start(self, logits: Tensor, tree: None = None) -> None:
        self.logits, self.count = logits, self.count + 1

    def at(self, row: int) -> Pick:
        """Steps take the tokens from the device, so the host needn't know them."""
        return Pick(0)
