"""Makes every loader name the file that it refuses, and leave the model as it was. Other adapters pass through."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from peft import PeftConfig, PeftModel, set_peft_model_state_dict
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME
from safetensors import SafetensorError
from torch import Tensor, nn

from .._compat.patches import TRANSFORMERS_LOADING, patch
from .._compat.transformers import adapter_weights_loaded_by
from .._compat.wrapping import PendingCall
from ..config import AdaFuseConfig, ConfigError
from ..tuner.checks import WeightsError
from ..tuner.keys import KEY_PREFIX
from ..tuner.snapshot import Snapshot
from ..tuner.state import adafuse_configs, optional_state
from .files import parse_weights, read_whole


class LoadError(ValueError):
    """A `ConfigError` or `WeightsError`, with the name of its file."""


def guard_loaders() -> None:
    patch("peft:PeftConfig.from_pretrained", _read_config)
    patch("peft:PeftModel.from_pretrained", _create_with_peft)
    patch("peft:PeftModel.load_adapter", lambda call: _load_with_peft(call, call["self"]))
    patch("transformers:PreTrainedModel.load_adapter", _load_with_transformers)
    patch("transformers:PreTrainedModel.add_adapter", _add_with_transformers)


def _read_config(call: PendingCall) -> Any:
    try:
        return call()
    except ConfigError as error:
        raise _naming(_folder(call["pretrained_model_name_or_path"], call["subfolder"]), error) from error


def _create_with_peft(call: PendingCall) -> Any:
    model, given = _load_with_peft(call, call["model"]), call["config"]
    if isinstance(given, AdaFuseConfig):  # PEFT promises that the model uses this very object
        given.__dict__.update(vars(model.peft_config[call["adapter_name"]]))
        model.peft_config[call["adapter_name"]] = given
    return model


def _load_with_peft(call: PendingCall, model: nn.Module) -> Any:
    with _all_or_nothing(model, call["adapter_name"], _folder(call["model_id"], call["subfolder"])):
        base = model.get_base_model() if isinstance(model, PeftModel) else model
        offloaded = {"cpu", "disk"} & set((vars(base).get("hf_device_map") or {}).values())
        if not offloaded or not _will_load_adafuse(call, model):
            return call()
        # Seeing the map, PEFT would place the whole model anew, which fails for weights on disk. Experts need no
        # such thing: they stay on the device where their layer runs.
        device_map = vars(base).pop("hf_device_map")
        try:
            return call()
        finally:
            base.hf_device_map = device_map


def _will_load_adafuse(call: PendingCall, model: nn.Module) -> bool:
    if isinstance(model, PeftModel):
        return optional_state(model) is not None
    options = {name: call[name] for name in ("subfolder", "revision", "cache_dir", "token")}
    return isinstance(call["config"] or PeftConfig.from_pretrained(call["model_id"], **options), AdaFuseConfig)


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
    before = Snapshot(model)
    try:
        yield
    except BaseException as error:
        if isinstance(error, ConfigError) or adapter in adafuse_configs(model):
            before.restore()
            if folder is not None and isinstance(error, ConfigError | WeightsError | SafetensorError | KeyError):
                raise _naming(folder, error) from error
        raise


def _folder(source: Any, subfolder: str | None) -> str | None:
    return None if source is None else os.path.join(source, subfolder) if subfolder else os.fspath(source)


def _naming(folder: str | None, error: Exception) -> LoadError:
    files = [os.path.join(folder or "", name) for name in (CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME)]
    config, safetensors, pickled = files
    weights = pickled if os.path.exists(pickled) and not os.path.exists(safetensors) else safetensors
    cause = str(error)
    if isinstance(error, SafetensorError):
        cause = f"The file is truncated, or isn't in the safetensors format ({error})."
    elif isinstance(error, KeyError):  # PEFT looks up `modules_to_save` before our checks run
        cause = f"Some weights are missing: {error}."
    return LoadError(f"Can't load {config if isinstance(error, ConfigError) else weights}. {cause}")
