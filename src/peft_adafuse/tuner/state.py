"""What AdaFuse keeps on a base model."""

import os
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .._compat.peft import set_disabled
from .._compat.torch import all_modules
from ..config import AdaFuseConfig, ConfigError
from ..ops.edits import Edit
from ..routing.channel import Channel
from ..routing.choice import BASE, FUSION, Choice
from ..routing.router import Router
from ..routing.turn_fit import TurnFit
from .exclusive import WeightGuard
from .kept import Kept
from .layers.frozen import shield_from_optimizers
from .layers.linear import AdaFuseLinear, Setup
from .layers.tensor_parallel import whole
from .passes.balance import Balance
from .report import LastCall

ATTRIBUTE = "_adafuse_state"
UNTRAINED_ROUTER = (
    "This adapter's router is untrained, so its choices are arbitrary. Run `fit_router`, train it, or pin experts with "
    "`experts=`."
)
NO_TURN_ROUTER = 'This adapter routes by turn, and has no turn router. Run `fit_router`, or set `route_by="token"`.'
SAMPLED_BY_TURN = (
    "This pass routes by token, and trains on answers that were sampled by turn, so other experts would score them "
    'than wrote them. The adapter routes by token from now on: sample again, or set `route_by="token"` first.'
)
POOLED = (
    "This model belongs to an `ExpertPool`, whose experts come and go. Call the pool, with `experts=`; to train, "
    "change or export experts, use `from_loras` on another copy of the base."
)

Owned = Sequence[tuple[int, Edit]]
"""Edits, each with the index of its expert."""


class Edits(Protocol):
    """The edits of all experts of an adapter, or of all slots of a pool."""

    @property
    def edited_modules(self) -> Collection[str]: ...

    @property
    def stamps(self) -> Mapping[int, Hashable]:
        """For each expert that has edits. While its stamp stays the same, a graph that applies them stays right."""

    def at(self, module: str) -> Owned: ...


class Attached(Protocol):
    """What a higher layer of the package keeps on the model, until the model is unloaded."""

    def remove(self) -> None: ...


class EditedModule(Attached, Protocol):
    """What applies the edits of one module."""

    fits_steps: bool

    def owned(self, adapter: str | None) -> Owned: ...

    def refuse_if_head_is_edited(self, choice: Choice) -> None: ...


class Hooks(Attached, Protocol):
    """What starts and ends the model's passes."""

    def choice_of_call(self) -> Choice: ...


class Selection(Protocol):
    """A checked `experts=` of a pool, whose LoRAs need not be in slots yet."""

    @property
    def identity(self) -> tuple[Hashable, ...]:
        """For each row. It is equal for the same versions of the same LoRAs, with the same weights."""


class Names(Collection[str], Protocol):
    """A pool's LoRAs."""

    def register(self, name: str, source: str | os.PathLike[str], read_now: bool = False) -> None: ...

    def remove(self, name: str) -> None: ...

    def rename(self, old: str, new: str) -> None: ...


class Lender(Protocol):
    """A pool's slots, as the calls that use them see them.

    Attributes:
        teaching: Held by whoever makes the next `turn_fit` from the present one.
    """

    turn_fit: TurnFit | None
    teaching: threading.Lock

    @property
    def catalogue(self) -> Names: ...

    def select(self, experts: Any) -> Selection: ...

    def revision_for(self, choice: Choice) -> int: ...

    def lease(
        self, selection: Any, abandoned: Callable[[], bool] | None, synchronize: bool
    ) -> AbstractContextManager[Choice]: ...


class State:
    """Lives on the base model, because Transformers' loaders discard the tuner. It can be pickled and copied.

    Attributes:
        decoder: The module that calls the blocks. Some trainers call it without going through the model.
        layers: Every wrapped layer, of all adapters.
        kept: Idle engines, which a training pass frees.
        last: What each thread's last `generate` or `generate_batch` used.
        residency: If the model is an `ExpertPool`'s, what puts its LoRAs into slots.
        hooks: The model's `PassHooks`, which the tuner sets as soon as it has made the state.
        trunk: Runs its first blocks for the turn router.
        training: The hooks that fuse its training passes.
        edits: Of the adapters that have any.
        edited: The modules that those change, by name.
        why_ordinary_passes: Why no step can serve the model, if an edit is the cause.
        revision: Rises when a pool gains vectors or a head, and when ordinary passes start or cease to be needed.
            Steps that were set up before can't serve the LoRAs that come after.
    """

    def __init__(self, model: Any, decoder: nn.Module, blocks: nn.ModuleList) -> None:
        self.model, self.decoder, self.blocks = model, decoder, blocks
        self.channel = Channel()
        self.guard = WeightGuard()
        self.balance = Balance()
        self.layers: list[AdaFuseLinear] = []
        self.kept, self.last = Kept(), LastCall()
        self.residency: Lender | None = None
        self.hooks: Hooks
        self.trunk: Attached
        self.training: Attached
        self.edits: dict[str, Edits] = {}
        self.edited: dict[str, EditedModule] = {}
        self.why_ordinary_passes: str | None = None
        self.warned_of_edits = False
        self.revision = 0
        self.in_training_run = False
        setattr(model, ATTRIBUTE, self)

    def revise(self) -> None:
        self.revision += 1
        self.kept.watch = None

    def active_adapter(self) -> str | None:
        """The adapter that a forward pass would use; `None` for the base model."""
        if not self.layers or self.layers[0].disable_adapters:
            return None
        configs = self.configs()
        active: Any = self.layers[0].active_adapters
        names = [name for name in active if name in configs]
        if len(names) > 1:
            raise ValueError(
                f"The AdaFuse adapters {names} are both active, but a token has one route. Activate one with "
                "`set_adapter(name)`, and mix its experts with `experts=`."
            )
        return names[0] if names else None

    def configs(self) -> dict[str, AdaFuseConfig]:
        """Ours among the model's adapters, by name."""
        every = getattr(self.model, "peft_config", {})
        return {name: config for name, config in every.items() if isinstance(config, AdaFuseConfig)}

    def config(self, adapter: str) -> AdaFuseConfig:
        return self.model.peft_config[adapter]

    def require_adapter(self) -> str:
        if self.residency is not None:
            raise ValueError(POOLED)
        if (adapter := self.active_adapter()) is None:
            raise ValueError("The model's AdaFuse adapter is disabled or isn't the active one.")
        return adapter

    def router(self, adapter: str) -> Router | None:
        return next(filter(None, (layer.router(adapter) for layer in self.layers)), None)

    def router_is_ready(self, adapter: str) -> bool:
        """An untrained router is zero. So any trainer makes it ready, and so do weights from a checkpoint."""
        config = self.config(adapter)
        if not config.router_ready:
            config.router_ready = (router := self.router(adapter)) is None or bool(whole(router.weight).any())
        return config.router_ready

    def require_ready_router(self, adapter: str) -> None:
        if not self.router_is_ready(adapter):
            raise ValueError(UNTRAINED_ROUTER)

    def turn_fit(self, adapter: str) -> TurnFit | None:
        """Its experts go by their places, since `expert_names` can be edited."""
        fit: TurnFit | None = (config := self.config(adapter))._turn_fit
        if fit is not None and fit.names != (names := tuple(config._names)):
            config._record(_turn_fit=(fit := replace(fit, names=names)))
        return fit

    def require_turn_fit(self, adapter: str) -> TurnFit:
        if (fit := self.turn_fit(adapter)) is None:
            raise ValueError(NO_TURN_ROUTER)
        return fit

    @contextmanager
    def training_run(self) -> Iterator[None]:
        """Around a trainer's `train`. What it samples meanwhile is routed by token, as its passes are."""
        before, self.in_training_run = self.in_training_run, True
        try:
            yield
        finally:
            self.in_training_run = before

    def train_router(self, adapter: str, tokens: Tensor | None) -> None:
        """A routed pass over `tokens` trains, so from now on the adapter routes by token, as every pass does."""
        if (config := self.config(adapter)).route_by == "token":
            return
        config.route_by, sampled, self.kept.sampled_by_turn = "token", self.kept.sampled_by_turn, []
        if tokens is None or self.in_training_run or torch.compiler.is_compiling():
            return
        if any(_holds(tokens, answer) for answer in sampled):
            raise RuntimeError(SAMPLED_BY_TURN)

    def choose(self, experts: Any) -> Choice:
        """Check `experts=` against the active adapter. With adapters disabled, every choice gives the base model."""
        if (adapter := self.active_adapter()) is None:
            return BASE
        if isinstance(experts, Choice):
            return experts
        if self.residency is not None:
            raise ValueError(POOLED)
        config = self.config(adapter)
        return Choice.of(experts, config)

    def unnamed_choice(self, learning: bool) -> Choice:
        """For a pass without `experts=`. While a fusion is trainable, those that train or take a loss use it."""
        choice, adapter = self.choose(None), self.active_adapter()
        if learning and adapter is not None and self.config(adapter).fused_experts:
            fusions = (fusion for layer in self.layers if (fusion := layer.fusion(adapter)) is not None)
            if any(fusion.value.requires_grad for fusion in fusions):
                return Choice((FUSION,), False, choice.num_experts)
        return choice

    def select(self, experts: Any) -> Choice | Selection:
        """Like `choose`, for callers that also serve pools. `lease` turns the result into a choice."""
        if self.residency is None or isinstance(experts, Choice):
            return self.choose(experts)
        return self.residency.select(experts)

    def lease(
        self,
        selection: Choice | Selection,
        abandoned: Callable[[], bool] | None = lambda: False,
        synchronize: bool = True,
    ) -> AbstractContextManager[Choice]:
        """Hold the guard first: a call that kept slots while it waited for `generate_batch` would starve that."""
        if isinstance(selection, Choice):
            return nullcontext(selection)
        assert self.residency is not None
        return self.residency.lease(selection, abandoned, synchronize)

    def wrap(self, name: str) -> AdaFuseLinear:
        """Our layer around the model's linear layer `name`. A new one is switched as the others are."""
        if not isinstance(layer := self.model.get_submodule(name), AdaFuseLinear):
            layer = AdaFuseLinear(layer, self.channel).train(layer.training)
            if self.layers:
                layer.set_adapter(self.layers[0].active_adapters)
                set_disabled(layer, bool(self.layers[0].disable_adapters))
                layer.setups = dict.fromkeys(self.layers[0].setups, Setup())
            self.layers.append(layer)
            self.model.set_submodule(name, layer)
        return layer

    def freeze(self, adapter: str, whole_banks: bool, experts: list[int]) -> None:
        """Make `adapter` trainable, but for its whole banks, or for these experts in them."""
        (config := self.config(adapter))._record(experts_frozen=whole_banks, frozen_experts=experts or None)
        for layer in self.layers:
            layer.keep_frozen(adapter, config)
            layer.set_requires_grad(adapter, True)
        self.shield_frozen_experts()

    def freeze_like(self, adapter: str, saved: AdaFuseConfig) -> None:
        """Freeze the experts that `saved` has frozen, as an optimizer that resumes from it expects."""
        live, frozen = self.config(adapter), (saved.experts_frozen, saved.frozen_experts or [])
        if frozen != (live.experts_frozen, live.frozen_experts or []):
            self.freeze(adapter, *frozen)

    def shield_frozen_experts(self) -> None:
        """Each pass with gradients calls this too, unless it is compiled, so a copy of the model is covered."""
        if any(config.frozen_experts for config in self.configs().values()):
            shield_from_optimizers(self.layers)

    def layers_by_block(self) -> list[list[AdaFuseLinear]]:
        return [[layer for layer in all_modules(block) if isinstance(layer, AdaFuseLinear)] for block in self.blocks]

    def drop(self, adapter: str, blocks: list[int]) -> None:
        """Skip `adapter`'s experts in these blocks, and in no others."""
        if unknown := [block for block in blocks if type(block) is not int or not 0 <= block < len(self.blocks)]:
            raise ConfigError(f"Can't drop block {unknown[0]!r}: the model has blocks 0 to {len(self.blocks) - 1}.")
        for index, layers in enumerate(self.layers_by_block()):
            for layer in layers:
                layer.set_up(adapter, dropped=index in blocks)


def _holds(rows: Tensor, tokens: Tensor | Sequence[int]) -> bool:
    wanted = torch.as_tensor(tokens, device=rows.device)
    return rows.shape[1] >= len(wanted) and bool((rows.unfold(1, len(wanted), 1) == wanted).all(2).any())


def optional_state(model: nn.Module) -> State | None:
    """The state of a base model, a `PeftModel`, or a wrapper around either; `None` if it has no AdaFuse layers."""
    return next((vars(module)[ATTRIBUTE] for module in model.modules() if ATTRIBUTE in vars(module)), None)


def adafuse_configs(model: nn.Module) -> dict[str, AdaFuseConfig]:
    """The AdaFuse adapters of any model, which may have none."""
    state = optional_state(model)
    return {} if state is None else state.configs()


def find_state(model: nn.Module) -> State:
    """The state of a model that must have one."""
    if (state := optional_state(model)) is None:
        raise ValueError(f"This {type(model).__name__} has no AdaFuse adapter.")
    return state
