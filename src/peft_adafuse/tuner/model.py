"""The tuner: puts an adapter into a base model, and takes it out."""

import itertools
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

from peft.tuners.tuners_utils import BaseTuner, check_target_module_exists
from torch import Tensor, nn

from .._compat.peft import tie_modules_to_save
from ..config import AdaFuseConfig
from .checks import check_weights
from .keys import own_keys, plain
from .layers.edits import hold_edits, set_edits
from .layers.linear import AdaFuseLinear
from .layers.tensor_parallel import copy_from_first_rank, whole
from .merging import fold_into_base
from .passes.hooks import NO_ADAPTER_NAMES, PassHooks
from .renaming import renamed_weights
from .snapshot import Snapshot
from .state import ATTRIBUTE, State, find_state
from .targeting.targets import find_blocks, find_decoder, plan


class Tuner(BaseTuner):
    """PEFT's side of an adapter: it wraps the layers, checks the weights, and hooks the forward pass."""

    prefix = "adafuse_"
    tuner_layer_cls = AdaFuseLinear
    target_module_mapping: ClassVar[dict[str, list[str]]] = {}

    _add_modules_to_save_to_tie = tie_modules_to_save

    def inject_adapter(self, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        before, given = Snapshot(model), self.peft_config[adapter_name]
        try:
            self.peft_config[adapter_name] = plan(model, given)
            if ATTRIBUTE not in vars(model):
                prefix, blocks = find_blocks(model)
                self._add_hooks(State(model, find_decoder(model, prefix), blocks))
            layers = find_state(model).layers
            for layer in layers:
                if adapter_name in layer.setups:  # a second `get_peft_model` replaces the adapter of that name
                    layer.delete_adapter(adapter_name)
            super().inject_adapter(model, adapter_name, *args, **kwargs)
            state, config = find_state(model), self.peft_config[adapter_name]
            state.drop(adapter_name, config.dropped_layers)
            state.shield_frozen_experts()
            if config.expert_edits:
                hold_edits(state, adapter_name, model.get_submodule(config.edits_module), config.expert_edits)  # type: ignore[arg-type]
        except BaseException:
            before.restore()
            del self.peft_config[adapter_name]
            raise
        if self.peft_config[adapter_name] is not given:
            self.peft_config[adapter_name]._lock()
        names = [name for name, config in self.peft_config.items() if isinstance(config, AdaFuseConfig)]
        for layer, name in itertools.product(layers, names):
            layer.set_up(name)
        copy_from_first_rank(model, [parameter for layer in layers for parameter in layer.weights_of(adapter_name)])

    @staticmethod
    def _check_target_module_exists(peft_config: AdaFuseConfig, key: str) -> Any:
        if key in (peft_config.router_module, peft_config.edits_module) or key in (peft_config.expert_ranks or {}):
            return True
        if key in peft_config.expert_inputs.values():
            return True
        verdict = check_target_module_exists(peft_config, key)
        return False if verdict else verdict  # keeps PEFT's marker for an excluded module

    def _create_and_replace(
        self,
        peft_config: AdaFuseConfig,
        adapter_name: str,
        target: nn.Module,
        target_name: str,
        parent: nn.Module,
        current_key: str,
        parameter_name: str | None = None,
    ) -> None:
        find_state(self.model).wrap(current_key).update_layer(adapter_name, peft_config, current_key)

    def _replace_module(self, parent: nn.Module, child_name: str, new_module: nn.Module, child: nn.Module) -> None:
        """Only unloading calls this. PEFT 0.21's also copies `child.weight`, which fails for trainable tokens."""
        setattr(parent, child_name, new_module)

    def _enable_peft_forward_hooks(self, *args: Any, **kwargs: Any) -> AbstractContextManager:
        if kwargs.get("adapter_names") is not None:  # `PeftModel` would drop it
            raise ValueError(NO_ADAPTER_NAMES)
        return nullcontext()

    @classmethod
    def _remap_adapter_state_dict_for_load(
        cls, model: nn.Module, config: AdaFuseConfig, adapter_name: str, state_dict: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        state_dict = renamed_weights(base := find_state(model).model, state_dict)
        check_weights(base, adapter_name, state_dict)
        own = own_keys(model.state_dict(), adapter_name)
        return {own.get(plain(key), key): tensor for key, tensor in state_dict.items()}

    @classmethod
    def _get_adapter_state_dict(
        cls, model: nn.Module, config: AdaFuseConfig, adapter_name: str, state_dict: dict[str, Tensor], **unused: Any
    ) -> dict[str, Tensor]:
        weights = {key: whole(state_dict[key]) for key in own_keys(state_dict, adapter_name).values()}
        if not config.router_ready:  # the configuration is saved next
            config.router_ready = any(bool(weights[key].any()) for key in weights if ".adafuse_router." in key)
        return weights

    def merge_and_unload(
        self,
        progressbar: bool = False,
        safe_merge: bool = False,
        adapter_names: list[str] | None = None,
        *,
        experts: Any = None,
    ) -> nn.Module:
        """Add one mix of the active adapter's experts to the base weights for good, and return the base model.

        Args:
            progressbar: Show PEFT's progress bar.
            safe_merge: Before changing any weight, check that all will stay finite.
            adapter_names: Only the active adapter can be named.
            experts: A name, or a dict of names and weights. An adapter with one expert needs none.
        """
        state = find_state(self.model)
        if adapter_names not in (None, [adapter := state.require_adapter()]):
            raise ValueError(f"Only the active adapter, {adapter!r}, can be merged. Call `set_adapter` first.")
        state.config(adapter)._require_lora("merged")
        fold_into_base(state, adapter, state.choose(experts).single_mix(), safe_merge)
        self._remove_hooks(find_state(self.model))
        return super().merge_and_unload(progressbar=progressbar, safe_merge=safe_merge, adapter_names=[adapter])

    def unload(self) -> nn.Module:
        """Return the base model, without experts, router or hooks."""
        self._remove_hooks(find_state(self.model))
        return super().unload()

    def _add_hooks(self, state: State) -> None:
        state.hooks = PassHooks(state)

    def _remove_hooks(self, state: State) -> None:
        for adapter in list(state.edits):
            set_edits(state, adapter, None)
        state.hooks.remove()
        delattr(state.model, ATTRIBUTE)
