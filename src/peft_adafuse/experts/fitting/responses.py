"""How strongly each expert responds to a text, from its weights alone.

Training pulls a LoRA's factors towards the inputs that it saw. So the words and the style of its prompts excite it far
more than they do another expert, although no loss was ever taken on them.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...routing.choice import BASE
from ...routing.router import normalise
from ...tuner.layers.linear import AdaFuseLinear
from ...tuner.modes import evaluating
from ...tuner.passes.balance import IGNORED_LABEL
from ...tuner.state import State
from ..examples import Tokens, in_batches

CUES, BLOCKS, TOKENS_AT_ONCE = 16, 3, 2048


class _DeepEnough(Exception):
    """Ends a pass after the last block that is read."""


def find_cues(state: State, adapter: str) -> Tensor:
    """`[experts, CUES]` token ids on the CPU, the strongest first. Each token of the vocabulary is read on its own."""
    by_block = [[layer for layer in layers if layer.acts(adapter)] for layers in state.layers_by_block()]
    count, vocabulary = state.config(adapter).num_experts, state.model.config.get_text_config().vocab_size
    firsts = [next((i for i, own in enumerate(by_block) if _has(own, adapter, e)), 0) for e in range(count)]
    scores, tokens = torch.zeros(count, 0, device="cpu"), torch.zeros(count, 0, dtype=torch.long, device="cpu")
    with _listening(state, adapter, max(firsts) + BLOCKS) as read:
        for first in range(passes := -(-vocabulary // TOKENS_AT_ONCE)):
            ids = torch.arange(first, vocabulary, passes, device="cpu")  # so each pass is a fair sample
            layers = read(ids[:, None], lambda sizes: standardised(sizes, sizes))
            total = sum(layers, torch.zeros(count, len(ids), device="cpu"))
            lead = total - total.mean(0) * (count > 1)
            scores, tokens = torch.cat([scores, lead], 1), torch.cat([tokens, ids.expand(count, -1)], 1)
            scores, best = scores.topk(min(CUES, scores.shape[1]))
            tokens = tokens.gather(1, best)
    return tokens


def respond(state: State, adapter: str, texts: Sequence[Tokens]) -> Tensor:
    """`[layers, experts, texts]`: the mean over each text's counted tokens of the logarithm of the response."""
    columns: dict[int, Tensor] = {}
    with _listening(state, adapter, len(state.blocks)) as read:
        for indices, batch in in_batches(texts):
            counted = batch["labels"] != IGNORED_LABEL
            mean = functools.partial(_mean_logarithm, weights=counted / counted.sum(1, keepdim=True))
            none = torch.zeros(state.config(adapter).num_experts, len(indices), device="cpu")
            columns |= zip(indices, torch.stack(read(batch["input_ids"], mean) or [none]).unbind(2), strict=True)
    return torch.stack([columns[index] for index in range(len(texts))], 2)


def standardised(values: Tensor, usual: Tensor) -> Tensor:
    """In standard deviations of `usual` along the last axis; 0 where that doesn't vary."""
    spread = usual.std(-1, keepdim=True)
    return torch.where(spread > 1e-5 * usual.abs().amax(-1, True), (values - usual.mean(-1, keepdim=True)) / spread, 0)


@contextlib.contextmanager
def _listening(state: State, adapter: str, depth: int) -> Iterator[Callable[..., list[Tensor]]]:
    """Yields a function that runs `depth` blocks of the bare base on ids, and gives `reduce(sizes)` for each layer."""
    listener = _Listener(adapter)

    def read(ids: Tensor, reduce: Callable[[Tensor], Tensor]) -> list[Tensor]:
        listener.reduce, listener.heard = reduce, []
        with contextlib.suppress(_DeepEnough):
            state.model(input_ids=ids.to(state.model.device), experts=BASE, use_cache=False)
        return listener.heard

    with contextlib.ExitStack() as hooks, evaluating(state.model):
        for layer in (layer for layers in state.layers_by_block()[:depth] for layer in layers):
            hooks.enter_context(layer.register_forward_hook(listener))
        hooks.enter_context(state.blocks[min(depth, len(state.blocks)) - 1].register_forward_hook(_stop))
        yield read


def _mean_logarithm(sizes: Tensor, weights: Tensor) -> Tensor:
    return (sizes.clamp(min=1e-6).log().unflatten(1, weights.shape) * weights.to(sizes)).sum(2)


def _has(layers: list[AdaFuseLinear], adapter: str, expert: int) -> bool:
    return any(layer.true_ranks(adapter)[expert] for layer in layers)


def _stop(*unused: Any) -> None:
    raise _DeepEnough


class _Listener:
    """A forward hook. It hands `reduce` the size of each expert's output for each token, `[experts, tokens]`."""

    reduce: Callable[[Tensor], Tensor]
    heard: list[Tensor]

    def __init__(self, adapter: str) -> None:
        self._adapter = adapter
        self._mlp_input: Tensor | None = None

    def __call__(self, layer: AdaFuseLinear, args: tuple, output: Tensor) -> None:
        if (setup := layer.setup(self._adapter)).opens_mlp:
            self._mlp_input = args[0]
        if not layer.acts(self._adapter):
            return
        x: Any = {"serial": output, "parallel": self._mlp_input}.get(setup.bottleneck or "", args[0])
        a, b = (bank.values().float() for bank in layer.banks(self._adapter))
        hidden = torch.einsum("tf,erf->etr", normalise(x.reshape(-1, x.shape[-1]).to(a)), a)
        self.heard.append(self.reduce(((hidden @ (b @ b.mT)) * hidden).sum(-1).clamp(min=0).sqrt()).cpu())
