"""The router's input for an expert's examples."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..routing.router import normalise
from ..tuner.balance import IGNORED_LABEL
from ..tuner.state import State
from .calibration import router_input
from .examples import Encoder, Example, Tokens, each_example, in_batches

Name = str | None
"""An expert's name, or `None` for no expert."""

MOST_EXAMPLES, LONGEST = 512, 1024
"""Of an expert's texts, and of a text's tokens. A linear router gains nothing from more."""


def most_tokens(experts: int) -> int:
    """For each expert, so that all together fit in memory."""
    return min(16_384, 131_072 // experts)


def context_of(state: State) -> int:
    return getattr(state.model.config.get_text_config(), "max_position_embeddings", None) or 1 << 30


class Features(NamedTuple):
    """The router's normalised input `x`, `[tokens, features]`, and the number of each token's example, from 0."""

    x: Tensor
    examples: Tensor

    def split(self) -> tuple[Tensor, Tensor]:
        """The tokens of four examples in five, and those of the fifth. A single example isn't held out."""
        numbers = self.examples.unique(return_inverse=True)[1]
        held = (numbers % 5 == 1).to(self.x.device)
        return self.x[~held], self.x[held]


class Reader:
    """Runs a model as far as its router.

    Attributes:
        encoder: `None` without a tokenizer.
    """

    def __init__(self, state: State, tokenizer: Any) -> None:
        self.state = state
        self.encoder = None if tokenizer is None else Encoder(tokenizer, min(LONGEST, context_of(state)))

    def take(self, name: Name, given: Any) -> list[Any]:
        """Check a user's examples. Each becomes a batch, or a list of the forms of one text."""
        found = each_example(name, given, self.encoder is not None, MOST_EXAMPLES)
        taken = [self.encoder.in_both_forms(one) if self.encoder and isinstance(one, Example) else one for one in found]
        if not taken:
            raise ValueError(f"The examples hold no tokens for {name!r}.")
        return taken

    def features(self, name: Name, examples: list[Any], most: int) -> Features:
        """More than `most` tokens are thinned evenly."""
        texts = [(number, form) for number, one in enumerate(examples) if isinstance(one, list) for form in one]
        parts, next_number = [], len(examples)
        for indices, batch in in_batches([form for _, form in texts]):
            numbers = torch.tensor([texts[index][0] for index in indices])
            parts.append(_counted(router_input(self.state, batch)[0], batch["labels"] != IGNORED_LABEL, numbers))
        for batch in (one for one in examples if not isinstance(one, list)):
            x, real = router_input(self.state, batch)
            parts.append(_counted(x, real, torch.arange(next_number, next_number := next_number + len(x))))
        if not sum(len(part.x) for part in parts):
            raise ValueError(f"The examples hold no tokens for {name!r}.")
        tokens, numbers = map(torch.cat, zip(*parts, strict=True))
        if not tokens.isfinite().all():
            raise ValueError(f"The first block gives NaN or infinite values on the examples of {name!r}.")
        step = -(-len(tokens) // most)
        return Features(normalise(tokens[::step].to(_router_device(self.state), torch.float32)), numbers[::step])

    def preamble(self) -> Tensor | None:
        """The router's normalised input for the tokens that start every chat."""
        if self.encoder is None or not self.encoder.preamble:
            return None
        return self.features("the chat template", [[Tokens(self.encoder.preamble)]], LONGEST).x


def _router_device(state: State) -> torch.device:
    router = state.router(state.require_adapter())
    assert router is not None
    return router.weight.device


def _counted(x: Tensor, counts: Tensor, numbers: Tensor) -> Features:
    """On the CPU. `numbers` are those of the rows."""
    return Features(x[counts.to(x.device)].cpu(), numbers[:, None].expand(counts.shape)[counts.cpu()])
