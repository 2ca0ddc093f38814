"""The token router's input for an expert's examples."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...routing.router import normalise
from ...tuner.passes.balance import IGNORED_LABEL
from ...tuner.state import State
from ..calibration import router_input
from ..examples import in_batches
from ..reports import Name
from .lessons import Lesson, is_held_out


def most_tokens(experts: int) -> int:
    """For each expert, so that all together fit in memory."""
    return min(16_384, 131_072 // experts)


class Features(NamedTuple):
    """The router's normalised input `x`, `[tokens, features]`, and the number of each token's example."""

    x: Tensor
    examples: Tensor

    def kept(self) -> Tensor:
        """The tokens of the examples that aren't held out; all, if there are no others."""
        kept = self.x[~is_held_out(self.examples).to(self.x.device)]
        return kept if len(kept) else self.x


def read_features(state: State, name: Name, lesson: Lesson, most: int) -> Features:
    """More than `most` tokens are thinned evenly."""
    texts = [(number, form) for number, forms in enumerate(lesson.texts) for form in forms]
    parts, next_number = [], len(lesson.texts)
    for indices, batch in in_batches([form for _, form in texts]):
        numbers = torch.tensor([texts[index][0] for index in indices])
        parts.append(_counted(router_input(state, batch)[0], batch["labels"] != IGNORED_LABEL, numbers))
    for given in lesson.batches:
        x, real = router_input(state, given)
        parts.append(_counted(x, real, torch.arange(next_number, next_number := next_number + len(x))))
    if not sum(len(part.x) for part in parts):
        raise ValueError(f"The examples hold no tokens for {name!r}.")
    tokens, numbers = map(torch.cat, zip(*parts, strict=True))
    if not tokens.isfinite().all():
        raise ValueError(f"The first block gives NaN or infinite values on the examples of {name!r}.")
    router, step = state.router(state.require_adapter()), -(-len(tokens) // most)
    assert router is not None
    return Features(normalise(tokens[::step].to(router.weight.device, torch.float32)), numbers[::step])


def _counted(x: Tensor, counts: Tensor, numbers: Tensor) -> Features:
    """On the CPU. `numbers` are those of the rows."""
    return Features(x[counts.to(x.device)].cpu(), numbers[:, None].expand(counts.shape)[counts.cpu()])
