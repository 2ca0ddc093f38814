"""The router from the first block alone: fitting it to examples, and asking it once for a whole prompt."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..routing.router import normalise
from ..tuner.state import State, find_state
from .calibration import Batch, each_batch, prompts_of, router_input

MOST_TOKENS = 16_384
"""For each expert. More are thinned evenly: a linear router gains nothing from them."""
WEIGHT_DECAY = 1e-4
ITERATIONS = 100


def fit_router(model: nn.Module, examples: Mapping[str, Iterable[Batch] | Batch]) -> None:
    """Set the router to send each expert's examples to that expert, by logistic regression on the router's input.

    Only the first block runs, without gradients. A few dozen examples for each expert are enough.

    Args:
        model: A model with an active AdaFuse adapter.
        examples: For each expert's name, tokenized batches of whole examples, prompt and answer; or one such batch.
            Padding is ignored, and every expert counts equally, however many tokens it has.
    """
    state = find_state(model)
    config = state.config(adapter := state.require_adapter())
    if not isinstance(examples, Mapping) or examples.keys() != set(config._names):
        given = list(examples) if isinstance(examples, Mapping) else type(examples).__name__
        raise ValueError(f"`fit_router` needs a dict with batches for each of {config._names}; got {given}.")
    if (router := state.router(adapter)) is None:
        return
    features = [_features(state, name, examples[name]).to(router.weight.device) for name in config._names]
    weight, bias = _logistic_regression(features)
    with torch.no_grad():
        router.weight.copy_(weight)
        router.bias.copy_(bias)
    config.router_ready = True


def choose_experts(model: nn.Module, **inputs: Any) -> list[dict[str, float]]:
    """One mix for each prompt, heaviest expert first, ready for `experts=`. Only the first block runs.

    The mix is the router's choice for the mean of its scores over the prompt's tokens, without padding.
    """
    state = find_state(model)
    names = state.config(adapter := state.require_adapter())._names
    if (router := state.router(adapter)) is None:
        return [{names[0]: 1.0} for _ in prompts_of(inputs)]
    state.require_ready_router(adapter)
    x, real = router_input(state, inputs)
    if not real.any(1).all():
        raise ValueError(f"Row {int(real.any(1).int().argmin())} is all padding, so there is nothing to choose from.")
    with torch.no_grad():
        scores = torch.where(real[..., None], router(x), 0).sum(1) / real.sum(1, keepdim=True)
    ids, weights = (part.tolist() for part in router.pick(scores))
    return [
        {names[expert]: weight for expert, weight in zip(*row, strict=True)} for row in zip(ids, weights, strict=True)
    ]


def _features(state: State, name: str, batches: Iterable[Batch] | Batch) -> Tensor:
    """The normalised input of the router for an expert's real tokens, `[tokens, features]`."""
    parts = []
    for batch in each_batch(batches):
        x, real = router_input(state, batch)
        parts.append(x[real].cpu())
    if not sum(map(len, parts)):
        raise ValueError(f"`fit_router` got no tokens for {name!r}.")
    tokens = torch.cat(parts)
    if not tokens.isfinite().all():
        raise ValueError(f"The first block gives NaN or infinite values on the examples of {name!r}.")
    return normalise(tokens[:: -(-len(tokens) // MOST_TOKENS)].float())


def _logistic_regression(features: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The weight and bias that tell the tensors' rows apart. Centring them first speeds up L-BFGS."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(features[0].device.type, enabled=False):
        centre = torch.stack([part.mean(0) for part in features]).mean(0)
        x = torch.cat(features) - centre
        counts = torch.tensor([len(part) for part in features], device=x.device)
        experts = torch.repeat_interleave(counts)
        weight = x.new_zeros(len(features), x.shape[1], requires_grad=True)
        bias = x.new_zeros(len(features), requires_grad=True)
        optimizer = torch.optim.LBFGS([weight, bias], max_iter=ITERATIONS, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            optimizer.zero_grad()
            loss = functional.cross_entropy(functional.linear(x, weight, bias), experts, weight=1 / counts)
            loss = loss + WEIGHT_DECAY * weight.square().sum()
            loss.backward()
            return loss

        optimizer.step(objective)
        return weight.detach(), (bias - weight @ centre).detach()
