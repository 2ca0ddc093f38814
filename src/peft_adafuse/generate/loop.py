"""Greedy search and sampling, as in Transformers, except that the GPU never waits for the host."""

from typing import Any

import torch
from torch import Tensor

from .._compat import generation
from .decoder import Decoder


def decode(
    decoder: Decoder, input_ids: Tensor, processors: Any, criteria: Any, config: Any, streamer: Any
) -> tuple[Tensor, tuple[Tensor, ...] | None, tuple[Tensor, ...] | None]:
    """Returns the sequences, and the scores and logits of each step if `config` asks for them.

    The next step is launched before the host learns whether it is needed. Only the model runs ahead like this:
    processors, criteria, the random generator and the streamer see exactly the calls that the stock loop makes.
    """
    device = input_ids.device
    all_scores: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_scores else None
    all_logits: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_logits else None
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    pad = generation.pad_token(config).to(device) if pads else None
    finished = torch.zeros(len(input_ids), dtype=torch.bool, device=device)
    mailbox = _Mailbox(finished)

    logits = decoder.prefill(input_ids)
    while True:
        logits = logits.to(device, torch.float32, copy=True)
        scores = processors(input_ids, logits)
        if all_scores is not None:
            all_scores += (scores,)
        if all_logits is not None:
            all_logits += (logits,)
        tokens = torch.multinomial(scores.softmax(-1), 1).squeeze(1) if config.do_sample else scores.argmax(-1)
        if pad is not None:
            tokens = torch.where(finished, pad, tokens)
        input_ids = torch.cat([input_ids, tokens[:, None]], dim=-1)
        finished = finished | criteria(input_ids, all_scores)

        mailbox.post(finished, None if streamer is None and decoder.guesses is None else tokens)
        ahead = decoder.step(input_ids) if decoder.can_run_ahead(input_ids) else None
        done = mailbox.wait()
        if streamer is not None:
            streamer.put(mailbox.tokens.clone())
        if done:
            return input_ids, all_scores, all_logits
        if decoder.guesses is not None:
            decoder.guesses.hear(int(mailbox.tokens))
        logits = decoder.step(input_ids) if ahead is None else ahead
        decoder.accept(input_ids)


class _Mailbox:
    """Brings a step's outcome to the host without waiting for the work that is queued after it."""

    def __init__(self, like: Tensor) -> None:
        self.finished = torch.empty(len(like), dtype=torch.bool, device="cpu", pin_memory=like.is_cuda)
        self.tokens = torch.empty(len(like), dtype=torch.long, device="cpu", pin_memory=like.is_cuda)
        self._event = torch.cuda.Event() if like.is_cuda else None

    def post(self, finished: Tensor, tokens: Tensor | None) -> None:
        self.finished.copy_(finished, non_blocking=finished.is_cuda)
        if tokens is not None:
            self.tokens.copy_(tokens, non_blocking=finished.is_cuda)
        if self._event is not None:
            self._event.record(torch.cuda.current_stream(finished.device))

    def wait(self) -> bool:
        if self._event is not None:
            self._event.synchronize()
        return bool(self.finished.all())
