"""Many LoRAs on one base model, loaded on demand."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from peft.tuners.tuners_utils import check_target_module_exists
from torch import nn

from ..config import DEFAULT_SLOT_RANK, MAX_EXPERTS, MAX_RANK, AdaFuseConfig, check_count
from ..experts.importing.entry import check_ranks
from ..experts.importing.lora_reader import LoraReader
from ..experts.importing.sources import LoraContents, Source, check_source
from ..experts.router_folder import find_turn_fit, save_turn_fit
from ..tuner.state import find_state
from ..tuner.targeting.targets import Survey, find_head
from ..turns.pinning import trunk_of
from ..turns.router import TurnRouter
from .catalogue import Catalogue
from .residency import Residency
from .slots import PackedLora, Slots


class ExpertPool(nn.Module):
    """Serves any number of PEFT LoRAs from `max_resident` slots, evicting the least recently used. Safe under threads.

    A LoRA is read on its first use, as `from_loras` reads it, and one that can't be used fails only that call.

    Args:
        base: A causal language model without adapters, already on its device. From here on, call it through the pool.
        loras: Names, and their folders or `org/repo[/subfolder][@revision]` on the Hub.
        max_resident: The number of slots, at most 1,024.
        max_rank: The largest rank that a slot holds; 64 by default.
        target_modules: The layers with slots; by default every linear layer of the decoder blocks, and the head.
        dtype: Of the slots; the base's by default.
        token: For private repositories; by default, that of `hf auth login` or `HF_TOKEN`.
    """

    def __init__(
        self,
        base: Any,
        loras: Mapping[str, Source],
        *,
        max_resident: int,
        max_rank: int = DEFAULT_SLOT_RANK,
        target_modules: list[str] | str | None = None,
        dtype: torch.dtype | None = None,
        token: str | bool | None = None,
    ) -> None:
        super().__init__()
        check_count("max_resident", max_resident, MAX_EXPERTS)
        check_count("max_rank", max_rank, MAX_RANK)
        if dtype not in (None, torch.float16, torch.bfloat16, torch.float32, torch.float64):
            raise ValueError(f"`dtype` must be a floating-point `torch.dtype` of 16 bits or more; got {dtype!r}.")
        if not isinstance(loras, Mapping):
            raise TypeError('`ExpertPool` takes a dict of names and sources: {"sql": "org/repo"}.')
        if getattr(base, "peft_config", None):
            raise ValueError("The base model already has an adapter or a pool. Merge or unload it first.")
        self._catalogue, self._token = Catalogue(self._read, max_resident, token), token
        for name, source in loras.items():
            self.register(name, source)
        survey = Survey.of(base)
        self._reader, self._max_rank = LoraReader(base, survey), max_rank
        with torch.inference_mode(False):
            self._slots = Slots(base, *_targets(survey, target_modules), max_resident, max_rank, dtype or base.dtype)
        self._base = base.requires_grad_(False)
        self._residency = find_state(base).residency = Residency(self._slots, self._catalogue, max_resident)
        self.eval()

    def register(self, name: str, source: Source) -> None:
        """Add a LoRA, or replace one. Requests that have begun keep the old one, and the next reads `source` anew."""
        check_source(name, source)
        self._catalogue.register(name, source)

    def save_router(self, folder: str | os.PathLike[str]) -> None:
        """Write the router that `fit_router` made, for `load_router`, `serve --router` or vLLM's middleware."""
        if (fit := self._residency.turn_fit) is None:
            raise ValueError("The pool has no router. Run `fit_router` first.")
        save_turn_fit(fit, Path(folder))

    def load_router(self, folder: str | os.PathLike[str]) -> None:
        """Route with the one in `folder`, or in `org/repo[/subfolder][@revision]`: a pool's or a fitted mixture's.

        It chooses among the LoRAs that both it and the pool know by name, whenever they were registered.
        """
        TurnRouter(trunk_of(find_state(self)), fit := find_turn_fit(folder, self._token)).check_base()
        with self._residency.teaching:
            self._residency.turn_fit = fit

    @property
    def versions(self) -> dict[str, str | None]:
        """Each name's commit on the Hub, or `sha256:` and a hash of its folder's files; `None` before its first use."""
        return {name: entry.version for name, entry in self._catalogue.entries().items()}

    @property
    def stats(self) -> dict[str, int]:
        """How often a request found a LoRA in a slot (`"hits"`) or had it put there (`"loads"`), and `"evictions"`."""
        return self._residency.stats()

    def forward(self, *args: Any, experts: Any = None, **kwargs: Any) -> Any:
        """The base model's `forward`, with `experts=` and without gradients."""
        state = find_state(self)
        with torch.no_grad(), state.guard.hold(exclusive=False), state.lease(state.select(experts)) as choice:
            return self._base(*args, experts=choice, **kwargs)

    def generate(self, *args: Any, experts: Any = None, **kwargs: Any) -> Any:
        """`generate`, with `experts=`. All of the call's LoRAs must fit into the slots together."""
        return self._base.generate(*args, experts=experts, **kwargs)

    def generate_batch(self, prompts: list[list[int]], *args: Any, experts: Any = None, **kwargs: Any) -> Any:
        """Transformers' `generate_batch`, with `experts=` for all prompts or for each. Requests queue for slots."""
        return self._base.generate_batch(prompts, *args, experts=experts, **kwargs)

    def _read(self, contents: LoraContents) -> PackedLora:
        check_ranks(lora := self._reader.read(contents), self._max_rank, "the pool's `max_rank`")
        return self._slots.pack(lora)


def _targets(survey: Survey, target_modules: list[str] | str | None) -> tuple[list[str], str | None]:
    """The layers of the blocks that get slots; and the head, if it may get them later."""
    head = find_head(survey.model)
    if target_modules in (None, "all-linear"):
        return survey.usable, head
    config = AdaFuseConfig(target_modules=target_modules)
    if not (names := [name for name in survey.usable if check_target_module_exists(config, name)]):
        raise ValueError(f"No linear layer of the decoder blocks matches `target_modules={target_modules!r}`.")
    return names, head if head and check_target_module_exists(config, head) else None
