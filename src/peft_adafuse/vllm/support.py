"""The releases and settings of vLLM that the plug-in works with."""

import inspect
import pkgutil
from hashlib import sha256
from typing import Any

TESTED = "0.35"
_LINEAR, _LOADER = "vllm.model_executor.layers.linear", "vllm.model_executor.model_loader:DefaultModelLoader"
INTERFACES: dict[str, tuple[str, ...] | None] = {
    f"{_LOADER}.load_model": ("self", "vllm_config", "model_config", "prefix"),
    f"{_LOADER}.load_weights": ("self", "model", "model_config"),
    f"{_LOADER}.get_all_weights": ("self", "model_config", "model"),
    f"{_LINEAR}:LinearMethodBase.apply": ("self", "layer", "x", "bias"),
    f"{_LINEAR}:LinearMethodBase.uses_meta_device": None,
    f"{_LINEAR}:LinearBase.requires_unquantized_input": None,
    **{f"{_LINEAR}:{kind}ParallelLinear": None for kind in ("QKV", "MergedColumn", "Column", "Row")},
    f"{_LINEAR}:ReplicatedLinear": None,
    f"{_LINEAR}:UnquantizedLinearMethod": None,
    "vllm.model_executor.models.utils:WeightsMapper.get_rename_mapper": ("self",),
    "vllm.model_executor.models.utils:WeightsMapper.map_name": ("self", "key"),
    "vllm.model_executor.models.interfaces:supports_lora": None,
    "vllm.model_executor.utils:get_packed_modules_mapping": ("model",),
    "vllm.distributed:tensor_model_parallel_all_gather": ("input_", "dim"),
    "vllm.config:VllmConfig.compile_factors": None,
    "vllm.config:ParallelConfig.use_ubatching": None,
    "vllm.config:ParallelConfig.use_sequence_parallel_moe": None,
    "vllm.config:KernelConfig.monokernel": None,
    "vllm.config:CacheConfig.kv_sharing_fast_prefill": None,
    "vllm.envs:VLLM_BATCH_INVARIANT": None,
}
"""The names that we use, with the parameters of the functions that we override or call."""


def check_interfaces(version: str) -> None:
    for name, parameters in INTERFACES.items():
        try:
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            change = "is missing"
        else:
            if parameters is None or tuple(inspect.signature(found).parameters) == parameters:
                continue
            change = "has other parameters"
        raise ValueError(f"In vLLM {version}, `{name}` {change}. The plug-in is tested with vLLM {TESTED}.")


def check_settings(config: Any) -> None:
    """`config` is vLLM's whole configuration."""
    parallel, invariant = config.parallel_config, pkgutil.resolve_name("vllm.envs:VLLM_BATCH_INVARIANT")
    refusals = {
        "pipeline parallelism, whose later stages never see the route. Use tensor or data parallelism": (
            parallel.pipeline_parallel_size > 1
        ),
        "`--enable-dbo` or `--ubatch-size`, which run two passes at once": parallel.use_ubatching,
        "sequence parallelism for MoE layers, which splits a route's tokens": parallel.use_sequence_parallel_moe,
        "`--kv-sharing-fast-prefill`, which skips some tokens": config.cache_config.kv_sharing_fast_prefill,
        "`--enable-lora`. Add those LoRAs to the adapter, or serve them apart": config.lora_config is not None,
        "`VLLM_BATCH_INVARIANT`: the experts' rounding depends on the batch": invariant,
        "`--monokernel` or `decode_backend=latency_specialized`, which read the weights and would skip the experts": (
            config.kernel_config.monokernel  # vLLM sets it for either
        ),
        "pooling models": config.model_config.runner_type != "generate",
    }
    for setting, chosen in refusals.items():
        if chosen:
            raise ValueError(f"The plug-in doesn't support {setting}.")


def key_compile_cache(config: Any, identity: str) -> None:
    """vLLM's cache of compiled graphs ignores the loader's options, but not `additional_config`."""
    config.additional_config = {**config.additional_config, "adafuse": (key := sha256(identity.encode()).hexdigest())}
    if key not in str(config.compile_factors()):
        raise ValueError(f"This vLLM's compile cache ignores `additional_config`. The plug-in is tested with {TESTED}.")
