"""Makes every loader name the file that it refuses, and leave the model as it was. Other adapters load as before."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from peft import PeftConfig, PeftModel, set_peft_model_state_dict
from peft.utils import CONFIG_NAME
from safetensors import SafetensorError
from torch import Tensor, nn

from .._compat.patches import TRANSFORMERS_LOADING, UNMAPPED_WEIGHTS, patch
from .._compat.transformers import adapter_weights_loaded_by
from .._compat.wrapping import PendingCall
from ..config import AdaFuseConfig, ConfigError
from ..tuner.checks import WeightsError
from ..tuner.keys import KEY_PREFIX
from ..tuner.snapshot import Snapshot
from ..tuner.state import adafuse_configs, optional_state
from .errors import naming, naming_unreadable_config
from .files import parse_weights, read_whole
from .replacing import load_over
from .routers import read_routers

_HUB_OPTIONS = ("subfolder", "revision", "cache_dir", "token", "local_files_only")
_loading: ContextVar[tuple[nn.Module, str] | None] = ContextVar("loading", default=None)
"""The model and the adapter's name, while one of PEFT's loaders runs."""


def guard_loaders() -> None:
    patch("peft:PeftConfig.from_pretrained", _read_config)
    patch("peft:PeftModel.from_pretrained", _create_with_peft)
    patch("peft:PeftModel.load_adapter", _add_with_peft)
    patch("peft.utils.save_and_load:safe_load_file", _read_weights)
    patch("transformers:PreTrainedModel.load_adapter", _load_with_transformers)
    patch("transformers:PreTrainedModel.add_adapter", _add_with_transformers)


def _read_config(call: PendingCall) -> Any:
    folder = _folder(call["pretrained_model_name_or_path"], call["subfolder"])
    try:
        with naming_unreadable_config(folder):
            return call()
    except ConfigError as error:
        raise naming(folder, error) from error


def _read_weights(call: PendingCall) -> Any:
    if (loading := _loading.get()) is None or loading[1] not in adafuse_configs(loading[0]):
        return call()
    file = Path(call["filename"])
    return {key: tensor.to(call["device"]) for key, tensor in parse_weights(file, read_whole(file)).items()}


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
    with _loading_with_peft(call, model):
        result = call() if being_created or before is None else load_over(call, _saved_config(call))
        if (config := adafuse_configs(model).get(adapter)) is not None:
            read_routers(model, adapter, call["model_id"], _hub_options(call))
    if config is not None and config is not before:
        config._lock()
    return result


@contextmanager
def _loading_with_peft(call: PendingCall, model: nn.Module) -> Iterator[None]:
    adapter, folder = call["adapter_name"], _folder(call["model_id"], call["subfolder"])
    base = model.get_base_model() if isinstance(model, PeftModel) else model
    with _all_or_nothing(model, adapter, folder), naming_unreadable_config(folder), ExitStack() as stack:
        stack.callback(_loading.reset, _loading.set((model, adapter)))
        if {"cpu", "disk"} & set((vars(base).get("hf_device_map") or {}).values()) and _will_load_adafuse(call, model):
            # Seeing the map, PEFT would place the whole model anew, which fails for weights on disk. Experts need no
            # such thing: they stay on the device where their layer runs.
            stack.callback(setattr, base, "hf_device_map", vars(base).pop("hf_device_map"))
        yield
    if UNMAPPED_WEIGHTS.problem is not None and adapter in adafuse_configs(model):
        warnings.warn(UNMAPPED_WEIGHTS.problem, stacklevel=1)


def _saved_config(call: PendingCall) -> PeftConfig | None:
    """`None` for a folder without one, which PEFT can load over an existing adapter."""
    folder = _folder(call["model_id"], call["subfolder"]) or ""
    if os.path.isdir(folder) and not os.path.exists(os.path.join(folder, CONFIG_NAME)):
        return None
    return PeftConfig.from_pretrained(call["model_id"], **_hub_options(call))


def _hub_options(call: PendingCall) -> dict[str, Any]:
    return {name: value for name in _HUB_OPTIONS if (value := call[name]) is not None}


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
    model, adapter = call["self"], call["adapter_name"] or "default"

    def load(weights: dict[str, Tensor] | None, files: list[str]) -> bool:
        if adapter not in adafuse_configs(model):
            return False
        if weights is None:
            (file,) = map(Path, files)
            weights = parse_weights(file, read_whole(file))
        set_peft_model_state_dict(model, {key.removeprefix(KEY_PREFIX): t for key, t in weights.items()}, adapter)
        if call["peft_model_id"] is not None:
            options = {name: value for name, value in (call["adapter_kwargs"] or {}).items() if name in _HUB_OPTIONS}
            read_routers(model, adapter, call["peft_model_id"], options)
        if call["peft_config"] is None:
            model.peft_config[adapter]._lock()
        return True

    folder = _folder(call["peft_model_id"], (call["adapter_kwargs"] or {}).get("subfolder"))
    with _all_or_nothing(model, adapter, folder):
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


def _folder(source: Any, subfolder: str | None) -> str | None:
    return None if source is None else os.path.join(source, subfolder) if subfolder else os.fspath(source)
