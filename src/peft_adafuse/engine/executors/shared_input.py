"""Experts for base layers that do their own product, as quantized and transposed ones do.

Alone, the experts-only kernel is a chain of waits for memory. So one launch serves all the layers that share an input,
and in a graph it runs beside their products.
"""

from collections.abc import Callable, Collection

from torch import Tensor, nn

from ..._compat.torch import add_each
from ...tuner.layers.linear import AdaFuseLinear
from ..graphs import Branch

SHARING_AN_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
Group = tuple[AdaFuseLinear, ...]


class SharedInputs:
    """The first layer of a group to be called computes them all. The others use that if their input is the same."""

    def __init__(self, blocks: nn.Module, layers: Collection[AdaFuseLinear]) -> None:
        self._groups: dict[AdaFuseLinear, Group] = {}
        self._ready: dict[AdaFuseLinear, tuple[Tensor, Tensor]] = {}
        for parent in blocks.modules() if layers else ():
            for names in SHARING_AN_INPUT:
                group = tuple(layer for name in names if (layer := getattr(parent, name, None)) in layers)
                if len({layer.in_features for layer in group}) == 1:  # type: ignore[union-attr]
                    self._groups |= dict.fromkeys(group, group)  # type: ignore[arg-type]

    def output(self, layer: AdaFuseLinear, x: Tensor, experts: Callable[[Group], Tensor]) -> Tensor:
        """`experts` launches the kernel for a group, and returns its layers' shares side by side."""
        if (ready := self._ready.pop(layer, None)) is not None and ready[0] is x:
            return ready[1]
        group = self._groups.get(layer, (layer,))
        with Branch(x.device) as branch:
            shares = experts(group).split([member.out_features for member in group], dim=-1)
        outputs = [member.base_layer(x) for member in group]
        branch.join()
        outputs = add_each(outputs, [share.view(y.shape).to(y.dtype) for share, y in zip(shares, outputs, strict=True)])
        self._ready |= {member: (x, y) for member, y in zip(group, outputs, strict=True)}
        return self._ready.pop(layer)[1]
