"""Finds the tokens that each expert responds to most, from its weights alone.

Training pulls a LoRA's factors towards the inputs that it saw. So the fixed words of its prompts, such as `SQL`, excite
its first blocks far more than they do another expert's, although no loss was ever taken on them.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor

from ...routing.router import normalise
from ...tuner.layer import AdaFuseLinear
from ...tuner.modes import evaluating
from ...tuner.state import State

CUES, BLOCKS, TOKENS_AT_ONCE = 16, 3, 2048


class _DeepEnough(Exception):
    """Ends a pass after the last block that is read."""


def find_cues(state: State, adapter: str) -> Tensor:
    """`[experts, CUES]` token ids on the CPU, the strongest first. Each token of the vocabulary is read on its own."""
    by_block = [[layer for layer in layers if layer.acts(adapter)] for layers in state.layers_by_block()]
    count, vocabulary = state.config(adapter).num_experts, state.model.config.get_text_config().vocab_size
    firsts = [next((i for i, own in enumerate(by_block) if _has(own, adapter, e)), 0) for e in range(count)]
    depth = max(firsts) + BLOCKS
    scores, tokens = torch.zeros(count, 0, device="cpu"), torch.zeros(count, 0, dtype=torch.long, device="cpu")
    responses = _Responses(adapter)
    with contextlib.ExitStack() as hooks, evaluating(state.model):
        for layer in (layer for layers in state.layers_by_block()[:depth] for layer in layers):
            hooks.enter_context(layer.register_forward_hook(responses))
        for block in state.blocks[depth - 1 :][:1] or state.blocks[-1:]:
            hooks.enter_context(block.register_forward_hook(_stop))
        for first in range(passes := -(-vocabulary // TOKENS_AT_ONCE)):
            ids = torch.arange(first, vocabulary, passes, device="cpu")  # so each pass is a fair sample
            responses.total = torch.zeros(count, len(ids), device="cpu")
            with contextlib.suppress(_DeepEnough):
                state.model(input_ids=ids[:, None].to(state.model.device), experts={}, use_cache=False)
            lead = responses.total - responses.total.mean(0) * (count > 1)
            scores, tokens = torch.cat([scores, lead], 1), torch.cat([tokens, ids.expand(count, -1)], 1)
            scores, best = scores.topk(min(CUES, scores.shape[1]))
            tokens = tokens.gather(1, best)
    return tokens


def _has(layers: list[AdaFuseLinear], adapter: str, expert: int) -> bool:
    return any(layer.true_ranks(adapter)[expert] for layer in layers)


def _stop(*unused: Any) -> None:
    raise _DeepEnough


class _Responses:
    """A forward hook. It adds up the size of each expert's output for each token, in standard deviations."""

    total: Tensor

    def __init__(self, adapter: str) -> None:
        self._adapter = adapter
        self._mlp_input: Tensor | None = None

    def __call__(self, layer: Any, args: tuple, output: Tensor) -> None:
        if self._adapter in layer.opens_mlp:
            self._mlp_input = args[0]
        if not layer.acts(self._adapter):
            return
        x: Any = {"serial": output, "parallel": self._mlp_input}.get(layer.bottlenecks.get(self._adapter), args[0])
        a, b = (bank.values().float() for bank in layer.banks(self._adapter))
        hidden = torch.einsum("tf,erf->etr", normalise(x.reshape(-1, x.shape[-1]).to(a)), a)
        sizes = ((hidden @ (b @ b.mT)) * hidden).sum(-1).clamp(min=0).sqrt()
        self.total += ((sizes - sizes.mean(1, keepdim=True)) / sizes.std(1, keepdim=True)).nan_to_num(0, 0, 0).cpu()
