"""Reads the arguments of a training call: which tokens are real, where sequences start, and what the loss scores."""

from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from ..._compat import generation
from ...sampling.sampler import send
from ...tuner.passes.balance import IGNORED_LABEL
from .packing import Packing
from .stack import BlockStack

LOSS_ARGUMENTS = ("labels", "shift_labels", "num_items_in_batch")
_UNDERSTOOD = {
    "input_ids",
    "attention_mask",
    "position_ids",
    "logits_to_keep",
    "return_dict",
    "experts",
    *LOSS_ARGUMENTS,
}
_UNDERSTOOD |= {"fused_lm_head", "support_ids", "score_ids", "router_aux_loss_coef"}  # TRL's, for its own loss
_SAY_WHAT_POSITIONS_DO = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
_KINDS_OF_TOKENS = {"token_type_ids", "mm_token_type_ids"}
"""Without pixels, they only say that every token is text."""


def why_own_blocks(arguments: dict[str, Any]) -> str | None:
    known = (
        _UNDERSTOOD | _KINDS_OF_TOKENS | (set() if arguments.get("position_ids") is None else _SAY_WHAT_POSITIONS_DO)
    )
    if extra := sorted(name for name, value in arguments.items() if name not in known and _is_given(value)):
        return f"the call has `{extra[0]}`"
    tokens, mask, positions = (arguments.get(name) for name in ("input_ids", "attention_mask", "position_ids"))
    if not isinstance(tokens, Tensor) or tokens.ndim != 2 or arguments.get("return_dict") is False:
        return "the call has no `input_ids`, or wants a tuple"
    shapes = (tokens.shape, (1, tokens.shape[1]))
    if not all(part is None or getattr(part, "shape", None) in shapes for part in (mask, positions)):
        return "its mask or positions aren't one for each token"
    return None


def why_own_loss(arguments: dict[str, Any], config: Any) -> str | None:
    named = ("logits_to_keep", "ignore_index", "output_router_logits")
    if given := [name for name in named if _is_given(arguments.get(name))]:
        return f"the call has `{given[0]}`"
    if (
        getattr(config.get_text_config(), "output_router_logits", False)
        and arguments.get("output_router_logits") is None
    ):
        return "its loss has the base's own balance loss"
    wants_tuple = not (config.return_dict if arguments.get("return_dict") is None else arguments["return_dict"])
    return "the call wants a tuple" if wants_tuple else None


class Batch:
    """A call's masks, positions and labels on the host. Getting them is the pass's only wait for the device."""

    def __init__(self, arguments: dict[str, Any], like: Tensor) -> None:
        """`like` is `[rows, columns]`, on the model's device."""
        names = (
            "attention_mask",
            "position_ids",
            "shift_labels" if arguments.get("shift_labels") is not None else "labels",
        )
        given = [name for name in names if getattr(arguments.get(name), "shape", ())[1:] == like.shape[1:]]
        parts = [arguments[name].to(like.device, torch.long).expand(like.shape) for name in given]
        host = dict(zip(given, torch.stack(parts).cpu().numpy(), strict=True)) if parts else {}
        self._like, self._mask, self._positions = like, host.get(names[0]), host.get(names[1])
        self.targets = host.get(names[2])
        if self.targets is not None and names[2] == "labels":
            self.targets = numpy.pad(self.targets[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORED_LABEL)

    def packing(self, stack: BlockStack, config: Any) -> Packing | str:
        """Or why the padding can't be left out."""
        shape = self._like.shape
        real = numpy.ones(shape, bool) if self._mask is None else self._mask != 0
        scored = numpy.zeros(shape, bool) if self.targets is None else self.targets != IGNORED_LABEL
        if not real.any() or (scored & ~real & (real.cumsum(1) > 0)).any():
            return "it has labels on padding that follows a row's tokens, or no tokens"
        has_gaps = (numpy.diff(real, prepend=False, append=False).sum(1) > 2).any()
        if has_gaps and (stack.layout.window or shape[1]) < shape[1]:
            return "it has padding between its tokens, which its windows count"
        flashes = "flash" in generation.attention_implementation(config.get_text_config())
        splits = self._positions is not None and (self._mask is None or (flashes and bool(real.all())))
        positions = numpy.broadcast_to(numpy.arange(shape[1]), shape) if self._positions is None else self._positions
        return Packing.of(real, positions, splits, scored, self._like)

    def scored(self, vocabulary: int) -> "Scored":
        assert self.targets is not None
        places = (self.targets.ravel() != IGNORED_LABEL).nonzero()[0]
        labels = self.targets.ravel()[places]
        if len(wrong := labels[(labels < 0) | (labels >= vocabulary)]):
            raise IndexError(
                f"A label is {wrong[0]}. It must be a token from 0 to {vocabulary - 1}, or {IGNORED_LABEL}."
            )
        return Scored(*send(numpy.stack([places, labels]), self._like, torch.long))


class Scored(NamedTuple):
    """The places in the flattened batch whose logits the loss reads, and the tokens that should follow them."""

    places: Tensor
    labels: Tensor


def _is_given(value: Any) -> bool:
    return isinstance(value, Tensor) or not (value is None or value is False or (isinstance(value, int) and value == 0))
