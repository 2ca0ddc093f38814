"""Puts the router and the experts inside vLLM's linear layers, between their product and their collectives."""

import copy
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from .layer import Banks, JoinedExperts, Routing
from .placement import Site


class AdaptedProduct:
    """Stands in for the `apply` of a layer's quantization method. It becomes part of vLLM's compiled graph.

    Attributes:
        plain: Whether the kernels can do the base product too.
        split: Whether the ranks each hold a part of the layer's input.
        ran: Whether vLLM has called it in the latest pass.
    """

    def __init__(self, site: Site, banks: dict[str, Banks], routing: Routing) -> None:
        layer, self.name, self.routes, self.routing, self.ran = site.layer, site.name, site.routes, routing, False
        inputs = site.columns.stop - site.columns.start
        self.split = inputs < layer.input_size
        self.method = copy.copy(layer.quant_method)  # layers may share one
        self.experts = JoinedExperts(site.name, site.sharded(banks), routing) if site.parts else None
        self.plain = (
            routing.kernels
            and type(self.method) is UnquantizedLinearMethod
            and (layer.weight.shape, layer.weight.dtype) == ((len(site.rows), inputs), routing.dtype)
            and layer.weight.is_contiguous()
        )

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        self.ran, flat = True, x.reshape(-1, x.shape[-1])
        if self.routes:  # every rank scores the same whole input, so that no rounding can part their routes
            self.routing.decide(tensor_model_parallel_all_gather(flat.contiguous()) if self.split else flat, self.name)
        if self.experts is not None and self.plain:
            y = self.experts.linear(flat, layer.weight, bias, self.routing)
        else:
            y = type(self.method).apply(self.method, layer, flat, bias)
            if self.experts is not None:
                y = self.experts.add(flat, y, self.routing)
        return y.view(*x.shape[:-1], -1)


def wrap(model: Any, sites: Iterable[Site], banks: dict[str, Banks], routing: Routing) -> None:
    model.adafuse_routing, products = routing, []
    for site in sites:
        products.append(product := AdaptedProduct(site, banks, routing))
        site.layer.adafuse_experts = product.experts
        site.layer.requires_unquantized_input = True  # else the layer before may hand over 8-bit values
        site.layer.quant_method, product.method.apply = product.method, product.apply
    _guard_passes(model, products, routing)


def _guard_passes(model: Any, products: list[AdaptedProduct], routing: Routing) -> None:
    """No route outlives its pass, and no pass may read a layer's weight without calling the layer.

    A model may do so only in some passes, such as small ones. vLLM runs each kind as it warms up, and so stops there.
    """
    compute_logits = model.compute_logits

    def begin(*unused: Any) -> None:
        routing.current = None
        for product in products:
            product.ran = False

    def end(*unused: Any) -> None:
        routing.current = None
        if skipped := [product.name for product in products if not product.ran]:
            raise RuntimeError(
                f"vLLM's {type(model).__name__} never calls `{skipped[0]}` in some passes, so its experts can't act."
            )

    def first_logits(*args: Any, **kwargs: Any) -> Any:
        end()
        model.compute_logits = compute_logits
        return compute_logits(*args, **kwargs)

    model.register_forward_pre_hook(begin)
    model.register_forward_hook(end)
    model.compute_logits = first_logits  # a class that vLLM compiles whole skips the hooks, and has one kind of pass
