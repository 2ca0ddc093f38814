"""What a user would pick instead of AdaFuse, and the designs that the paper compares it with."""

import contextlib
import copy
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import peft
import torch
from harness import DEVICE, LINEARS, adapted, base_model
from torch import Tensor

from peft_adafuse.engine import graphs, plan
from peft_adafuse.engine.executors.linears import Linears
from peft_adafuse.generate import merges
from peft_adafuse.ops import loader, reference
from peft_adafuse.routing.router import Router
from peft_adafuse.tuner.kept import Kept
from peft_adafuse.tuner.state import find_state


def lora_config(rank: int) -> peft.LoraConfig:
    return peft.LoraConfig(r=rank, target_modules=LINEARS, init_lora_weights=False, task_type="CAUSAL_LM")


@contextlib.contextmanager
def saved_loras(base: Any, count: int = 8) -> Iterator[list[str]]:
    """Folders of rank-16 LoRAs. Their values don't matter to the time, so they are the same."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/{index}" for index in range(count)]
        with adapted(base, lora_config(16), fp32=False) as model:
            for path in paths:
                model.save_pretrained(path)
        yield paths


def under_many_names(folder: str, names: list[str]) -> Any:
    """Stock PEFT with a copy of the LoRA for each name. Each `load_adapter` would take longer than the one before."""
    model = peft.PeftModel.from_pretrained(base_model(), folder, names[0], autocast_adapter_dtype=False)
    for layer in [module for module in model.modules() if isinstance(module, peft.tuners.lora.LoraLayer)]:
        for table in (layer.lora_A, layer.lora_B, layer.lora_dropout, layer.scaling):
            table.update({name: copy.deepcopy(table[names[0]]) for name in names[1:]})
    return model.eval()


def arrow(paths: list[str]) -> Any:
    with DEVICE:
        return peft.create_arrow_model(base_model(), paths, peft.ArrowConfig(top_k=2)).eval()


def xlora(paths: list[str]) -> Any:
    base = base_model()
    base.config.use_cache = base.generation_config.use_cache = False  # X-LoRA refuses a cache
    adapters = {str(index): path for index, path in enumerate(paths)}
    config = peft.XLoraConfig(
        task_type="CAUSAL_LM", hidden_size=base.config.hidden_size, top_k_lora=2, adapters=adapters
    )
    with DEVICE:
        return peft.get_peft_model(base, config).eval()


@contextlib.contextmanager
def generic_graph(model: Any) -> Iterator[None]:
    """Our loop as a model gets it that the fused step doesn't cover."""
    with mock.patch.object(find_state(model), "kept", Kept()), mock.patch.object(plan, "describe", return_value="off"):
        yield


class _RouterInEveryLayer(Linears):
    """Each adapted linear has a Top-2 router of its own, on its own input."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._own = {layer: Router(layer.in_features, 8, 2).to(self.device) for layer in self.operands}

    def linear(self, layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if (operand := self.operands.get(layer)) is None:
            return layer.base_layer(x)
        flat, router = x.reshape(-1, x.shape[-1]), self._own[layer]
        if self.ops is not reference:
            self.run_router(router, flat)
            self._arranged.clear()
            return self._adapted(layer, operand, x)
        best, ids = torch.nn.functional.linear(flat.float(), router.weight).topk(2)
        return reference.sgmm_linear(flat, [operand], (ids, best.softmax(-1))).view(*x.shape[:-1], -1)


@contextlib.contextmanager
def router_in_every_layer(model: Any, graphed: bool, kernels: bool) -> Iterator[None]:
    """It computes something else than the stock step, so the comparison with that is turned off."""
    with contextlib.ExitStack() as patches:
        patches.enter_context(generic_graph(model))
        patches.enter_context(mock.patch.object(plan, "Linears", _RouterInEveryLayer))
        patches.enter_context(mock.patch.object(plan, "check_engine"))
        if not graphed:
            patches.enter_context(mock.patch.object(graphs, "available", return_value=False))
        if not kernels:
            patches.enter_context(mock.patch.object(loader, "may_have_kernels", return_value=False))
        yield


def addmm_layer_by_layer(table: Any, route: tuple[Tensor, Tensor], old: tuple[Tensor, Tensor]) -> None:
    """The in-place switch with one `addmm_` a layer."""
    ids, weights = torch.cat([route[0], old[0]]).long().clamp(min=0), torch.cat([route[1], -old[1]])
    for layer, target in zip(table.layers, table.targets, strict=True):
        b = (layer.b[ids] * weights[:, None, None]).to(target.dtype)
        target.addmm_(b.flatten(0, 1).T, layer.a[ids].flatten(0, 1).to(target.dtype), alpha=layer.scale)


@contextlib.contextmanager
def merging_layer_by_layer() -> Iterator[None]:
    """`"merge_inplace"` without `sgmm_merge`; everything else stays."""
    with mock.patch.object(merges, "HALF_TYPES", ()), mock.patch.object(reference, "sgmm_merge", addmm_layer_by_layer):
        yield
