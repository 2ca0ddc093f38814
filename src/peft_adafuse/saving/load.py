"""Makes every loader read one save, name the file that it refuses, and leave the model as it was.

Other types of adapter load as before.
"""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from peft import PeftConfig, PeftModel, set_peft_model_state_dict
from peft.utils import CONFIG_NAME
from safetensors import SafetensorError
from torch import Tensor, nn

from .._compat.patches import TRANSFORMERS_LOADING, patch
from .._compat.transformers import adapter_weights_loaded_by
from .._compat.wrapping import PendingCall
from ..config import AdaFuseConfig, ConfigError
from ..tuner.checks import WeightsError
from ..tuner.keys import KEY_PREFIX
from ..tuner.renaming import renamed_weights
from ..tuner.snapshot import Snapshot
from ..tuner.state import adafuse_configs, find_state, optional_state
from .errors import check_config, naming, naming_unreadable_config
from .files import parse_weights, read_whole
from .locking import finish_stopped_save
from .reading import HUB_OPTIONS, Save, current_save, location, one_save
from .replacing import load_over
from .routers import read_routers

_loading: ContextVar[tuple[nn.Module, str] | None] = ContextVar("loading", default=None)
"""The model and the adapter's name, while one of PEFT's loaders runs."""


def guard_loaders() -> None:
    patch("peft:PeftConfig.from_pretrained", _read_config)
    patch("peft:PeftModel.from_pretrained", _create_with_peft)
    patch("peft:PeftModel.load_adapter", _add_with_peft)
    patch("peft.utils.save_and_load:safe_load_file", _read_weights)
    patch("peft.utils.save_and_load:torch_load", _read_weights)
    patch("peft.auto:_BaseAutoPeftModel.from_pretrained", _create_with_base)
    patch("transformers.models.auto.auto_factory:find_adapter_config_file", _find_config)
    patch("transformers.integrations.peft:find_adapter_config_file", _find_config)
    patch("transformers:PreTrainedModel.load_adapter", _load_with_transformers)
    patch("transformers:PreTrainedModel.add_adapter", _add_with_transformers)


def _read_config(call: PendingCall) -> Any:
    folder, kind = location(call["pretrained_model_name_or_path"], call["subfolder"]), call.args[0]
    try:
        with naming_unreadable_config(folder):
            if (save := current_save.get()) is not None and save.source == folder and CONFIG_NAME in save.files:
                fields = json.loads(read_whole(save.files[CONFIG_NAME]).decode())
                return kind.from_peft_type(**kind.check_kwargs(**fields))
            finish_stopped_save(Path(folder))
            return call()
    except ConfigError as error:
        raise naming(folder, error) from error


def _find_config(call: PendingCall) -> Any:
    """Transformers goes on to read the base's name from the file, unless it has a model or finds one there."""
    if (source := call["model_id"]) is not None and os.path.isdir(source):
        finish_stopped_save(Path(source, call["subfolder"] or ""))
    if (file := call()) is not None:
        has_base = current_save.get() is not None or os.path.exists(os.path.join(source, "config.json"))
        check_config(Path(file), needs_base=not has_base)
    return file


def _read_weights(call: PendingCall) -> Any:
    """For `safe_load_file` and `torch_load` alike."""
    loading, save = _loading.get(), current_save.get()
    if loading is None or save is None or loading[1] not in adafuse_configs(loading[0]):
        return call()
    weights, device = _weights(loading[0], save, call.args[0]), call["map_location"] or call["device"]
    return {key: tensor.to(device) for key, tensor in weights.items()}


def _weights(model: nn.Module, save: Save, asked: str) -> dict[str, Tensor]:
    file = save.weights(asked)
    return renamed_weights(find_state(model).model, parse_weights(file, read_whole(file)))


def _create_with_base(call: PendingCall) -> Any:
    with one_save(call["pretrained_model_name_or_path"], _hub_options(call), isinstance(call["config"], AdaFuseConfig)):
        return call()


def _create_with_peft(call: PendingCall) -> Any:
    adapter, given = call["adapter_name"], call["config"]
    with _loading_with_peft(call, call["model"]):
        model = call()
    if isinstance(given, AdaFuseConfig):  # PEFT promises that the model uses this very object
        given.__dict__.update(vars(model.peft_config[adapter]))
        model.peft_config[adapter] = given
    elif adapter in adafuse_configs(model):
        model.peft_config[adapter]._lock()
    return model


def _add_with_peft(call: PendingCall) -> Any:
    model, adapter = call["self"], call["adapter_name"]
    being_created, before = _loading.get() is not None, adafuse_configs(model).get(adapter)
    with _loading_with_peft(call, model) as save:
        result = call() if being_created or before is None else load_over(call, _saved_config(call))
        if (config := adafuse_configs(model).get(adapter)) is not None:
            read_routers(model, adapter, save)
    if config is not None and config is not before:
        config._lock()
    return result


@contextmanager
def _loading_with_peft(call: PendingCall, model: nn.Module) -> Iterator[Save]:
    adapter, base = call["adapter_name"], model.get_base_model() if isinstance(model, PeftModel) else model
    is_ours = adapter in adafuse_configs(model) or isinstance(call["config"], AdaFuseConfig)
    with (
        one_save(call["model_id"], _hub_options(call), is_ours) as save,
        _all_or_nothing(model, adapter, save.source),
        naming_unreadable_config(save.source),
        ExitStack() as stack,
    ):
        stack.callback(_loading.reset, _loading.set((model, adapter)))
        if {"cpu", "disk"} & set((vars(base).get("hf_device_map") or {}).values()) and _will_load_adafuse(call, model):
            # Seeing the map, PEFT would place the whole model anew, which fails for weights on disk. Experts need no
            # such thing: they stay on the device where their layer runs.
            stack.callback(setattr, base, "hf_device_map", vars(base).pop("hf_device_map"))
        yield save


def _saved_config(call: PendingCall) -> PeftConfig | None:
    """`None` for a folder without one, which PEFT can load over an existing adapter."""
    folder = location(call["model_id"], call["subfolder"])
    if os.path.isdir(folder) and not os.path.exists(os.path.join(folder, CONFIG_NAME)):
        return None
    return PeftConfig.from_pretrained(call["model_id"], **_hub_options(call))


def _hub_options(call: PendingCall) -> dict[str, Any]:
    return {name: value for name in HUB_OPTIONS if (value := call[name]) is not None}


def _will_load_adafuse(call: PendingCall, model: nn.Module) -> bool:
    if isinstance(model, PeftModel):
        return optional_state(model) is not None
    return isinstance(call["config"] or _saved_config(call), AdaFuseConfig)


def _add_with_transformers(call: PendingCall) -> Any:
    if not isinstance(call["adapter_config"], AdaFuseConfig):
        return call()
    before = Snapshot(call["self"])
    try:
        return call()
    except BaseException:
        before.restore()
        raise


def _load_with_transformers(call: PendingCall) -> Any:
    """Send the weights through PEFT's loader. Transformers' own would skip our checks and unfreeze frozen experts."""
    model, adapter, settings = call["self"], call["adapter_name"] or "default", call["load_config"]
    origin = getattr(settings, "pretrained_model_name_or_path", None)  # what `from_pretrained` has loaded
    source = call["peft_model_id"] or origin
    options = {**(call["download_kwargs"] or getattr(settings, "download_kwargs", None) or {})}
    options |= (call["adapter_kwargs"] or {}) | ({"local_files_only": True} if call["local_files_only"] else {})

    def load(weights: dict[str, Tensor] | None, files: list[str]) -> bool:
        if (config := adafuse_configs(model).get(adapter)) is None:
            return False
        if origin is not None and str(origin) not in (str(source), config.base_model_name_or_path):
            raise ConfigError(f"It is now for {config.base_model_name_or_path}, not for {origin}. Load it again.")
        weights = _weights(model, save, files[0]) if save and weights is None else renamed_weights(model, weights or {})
        set_peft_model_state_dict(model, {key.removeprefix(KEY_PREFIX): t for key, t in weights.items()}, adapter)
        if save is not None:
            read_routers(model, adapter, save)
        if call["peft_config"] is None:
            config._lock()
        return True

    reading = one_save(source, options, isinstance(call["peft_config"], AdaFuseConfig)) if source else nullcontext()
    with reading as save, _all_or_nothing(model, adapter, save.source if save else None):
        if TRANSFORMERS_LOADING.problem is None:
            with adapter_weights_loaded_by(model, load):
                return call()
        try:
            return call()
        finally:
            if adapter in adafuse_configs(model):
                TRANSFORMERS_LOADING.require()


@contextmanager
def _all_or_nothing(model: nn.Module, adapter: str, folder: str | None) -> Iterator[None]:
    before, had_it = Snapshot(model), adapter in adafuse_configs(model)
    try:
        yield
    except BaseException as error:
        if had_it or isinstance(error, ConfigError) or adapter in adafuse_configs(model):
            before.restore()
            if folder is not None and isinstance(error, ConfigError | WeightsError | SafetensorError | KeyError):
                raise naming(folder, error) from error
        raise
