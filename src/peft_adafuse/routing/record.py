"""A record of the routes that a model used, and the means to use them again."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from . import display
from .route import widen

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class _Piece(NamedTuple):
    ids: Tensor
    weights: Tensor
    tokens: Tensor


class RoutingRecord:
    """Every token that the model read, in order. Passes are joined along the token axis.

    Padding tokens, unused places, and rows that one pass had and another hadn't, have id -1 and weight 0.
    """

    has_ended_rows = True  # as in the stock loop, a row reads padding after its end

    def __init__(self, expert_names: list[str]) -> None:
        self._expert_names = expert_names
        self._pieces: list[_Piece] = []

    @property
    def ids(self) -> Tensor:
        """`[rows, tokens, width]`, on the CPU: each token's experts, as indices into `expert_names`."""
        return self._joined().ids

    @property
    def weights(self) -> Tensor:
        """`[rows, tokens, width]`, on the CPU: the weights that go with `ids`."""
        return self._joined().weights

    def show(self, tokenizer: Any) -> None:
        """Print each row's text, coloured by each token's heaviest expert, in a terminal or a notebook.

        Where there are no colours, as in a log file, the expert's name follows each run of tokens.
        """
        display.show(*self._joined(), self._expert_names, tokenizer)

    def plot(self, labels: Sequence[str] | None = None) -> "Figure":
        """A heat map of each expert's share of the weight, by row. It needs the `plot` extra.

        Args:
            labels: A name for each row, such as its task. Rows with the same name are added up.
        """
        ids, weights, _ = self._joined()
        return display.plot(ids, weights, self._expert_names, labels)

    def _add(self, ids: Tensor, weights: Tensor, tokens: Tensor | None) -> None:
        """`tokens` is `[rows, tokens]`, or `None` when the model was given embeddings."""
        tokens = ids.new_full(ids.shape[:2], -1) if tokens is None else tokens
        self._pieces.append(_Piece(*(tensor.detach().clone() for tensor in (ids.clamp(min=-1), weights, tokens))))

    def _joined(self) -> _Piece:
        if not self._pieces:
            return _Piece(torch.empty(0, 0, 0, dtype=torch.long), torch.empty(0, 0, 0), torch.empty(0, 0).long())
        rows = max(piece.ids.shape[0] for piece in self._pieces)
        width = max(piece.ids.shape[2] for piece in self._pieces)

        def fill(tensor: Tensor, value: int) -> Tensor:
            return functional.pad(tensor.cpu(), (0, 0) * (tensor.ndim - 1) + (0, rows - len(tensor)), value=value)

        padded = []
        for piece in self._pieces:
            ids, weights = widen(piece.ids.long(), piece.weights, width)
            padded.append((fill(ids, -1), fill(weights, 0), fill(piece.tokens.long(), -1)))
        return _Piece(*(torch.cat(part, dim=1) for part in zip(*padded, strict=True)))


class Replay:
    """Hands out a recorded route token by token, in place of the router.

    Rounding can flip a close choice, and one flip changes every layer, so 16-bit paths are compared on one route.
    """

    def __init__(self, ids: Tensor, weights: Tensor) -> None:
        self.ids, self.weights = ids, weights
        self._position = 0

    def take_one(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The next token's ids and weights, `[rows, width]`."""
        ids, weights = self.take(1, device)
        return ids[:, 0], weights[:, 0]

    def take(self, tokens: int, device: torch.device) -> tuple[Tensor, Tensor]:
        span = slice(self._position, self._position + tokens)
        self._position += tokens
        if self._position > self.ids.shape[1]:
            raise RuntimeError(f"The replayed route ends after {self.ids.shape[1]} tokens.")
        return self.ids[:, span].to(device), self.weights[:, span].to(device)
