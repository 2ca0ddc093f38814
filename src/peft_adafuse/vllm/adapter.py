"""Reads a saved adapter without a Transformers model, and refuses whatever the plug-in wouldn't serve exactly."""

import dataclasses
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..config import AdaFuseConfig
from ..experts.importing.sources import LoraFiles, Source
from ..ops.mixing import join_experts
from ..ops.quantized import CODE_TYPES, GROUP, Quantized
from ..routing.choice import Choice, Mix
from ..routing.router import Router
from ..tuner.checks import some
from ..tuner.keys import plain
from .layer import Banks

SERVED_FORMAT = 3
SERVED_FIELDS = {
    *("num_experts", "top_k", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "expert_names"),
    *("router_module", "router_ready", "expert_ranks", "early_modules", "expert_bits", "dropped_layers"),
    *("abstains", "shared_expert", "route_by"),
    # These describe the adapter, or matter only when it is made or trained.
    *("peft_type", "peft_version", "format_version", "task_type", "auto_mapping", "base_model_name_or_path"),
    *("revision", "inference_mode", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("router_input", "init_weights", "lora_dropout", "router_aux_loss_coef", "experts_frozen", "experts_imported"),
    *("ensure_weight_tying", "frozen_experts"),
}
"""Any other field must have its default, so a feature that is added to the format is refused until it is listed."""
ROUTES_BY_TURN = (
    "It routes by turn, and this load format can only route by token. Either serve its LoRAs as vLLM's own, behind "
    "`--middleware peft_adafuse.vllm.middleware.RouteByTurn`; or make it route by token, with "
    "`peft-adafuse combine --adapter FOLDER --route-by token`."
)


class Adapter(NamedTuple):
    """What there is to serve, on the CPU.

    Attributes:
        banks: By the name that Transformers gives the layer. A pinned mix is joined into a single expert.
        router: `None` for a pinned mix, as is `router_module`.
        base: The model that the adapter names.
        identity: Differs between any two adapters or mixes.
    """

    banks: dict[str, Banks]
    router: Router | None
    router_module: str | None
    base: str | None
    identity: str

    @classmethod
    def read(cls, source: Source, experts: Any = None) -> "Adapter":
        contents = LoraFiles.find(source).read()
        config = _served_config(contents.parse_config())
        choice = Choice.of(experts, config)
        if choice.per_row:
            raise ValueError("`experts` holds for every request: give a name, or a dict of names and weights.")
        if (mix := choice.mixes[0]) is None and config.route_by == "turn":
            raise ValueError(ROUTES_BY_TURN)
        unread = {plain(key): tensor for key, tensor in contents.parse_weights().items()}
        banks = {name: _take_banks(unread, name, config) for name in config.expert_ranks or {}}
        router = _take_router(unread, config)
        if unread:
            raise ValueError(f"The plug-in serves experts and a router, and the weights also hold {some(unread)}.")
        if mix is None and not (config.router_ready or (router is not None and router.weight.any())):
            raise ValueError('Its router is untrained. Run `fit_router` and save it again, or pin `"experts"`.')

        banks = {name: own for name, own in banks.items() if _block(name) not in config.dropped_layers}
        identity = f"{source} {contents.version()} {mix}"
        if mix is None:
            banks = {name: own for name, own in banks.items() if name not in config.early_modules}
            return cls(banks, router, config.router_module, config.base_model_name_or_path, identity)
        banks = {name: joined for name, own in banks.items() if (joined := _join(own, mix)).ranks[0]}
        return cls(banks, None, None, config.base_model_name_or_path, identity)


def _served_config(saved: dict[str, Any]) -> AdaFuseConfig:
    if (kind := saved.get("peft_type")) != "ADAFUSE":
        raise ValueError(f"Its `peft_type` is {kind!r}. Use vLLM's `--enable-lora` for a LoRA, or `from_loras` first.")
    names = [field.name for field in dataclasses.fields(AdaFuseConfig) if field.init]
    config, default = AdaFuseConfig(**{name: saved[name] for name in names if name in saved}), AdaFuseConfig()
    for name in names:
        value, usual = getattr(config, name), getattr(default, name)
        if name not in SERVED_FIELDS and value != usual and (value or usual):
            raise ValueError(f"The plug-in doesn't serve `{name}={value!r}`. `peft-adafuse serve` does.")
    if config.format_version > SERVED_FORMAT:
        raise ValueError(f"The plug-in serves `format_version` {SERVED_FORMAT}, and this is {config.format_version}.")
    if not config.expert_ranks:
        raise ValueError("Its configuration has no `expert_ranks`, which saving a model fills in.")
    return config


def _take(unread: dict[str, Tensor], key: str, *shape: int | None, dtype: torch.dtype | None = None) -> Tensor:
    """Remove a checked tensor from `unread`. A size of `None` is free; without a `dtype`, any float will do."""
    if (tensor := unread.pop(key, None)) is None:
        raise ValueError(f"The weights lack `{key}`.")
    sized = tensor.ndim == len(shape) and all(n in (None, size) for n, size in zip(shape, tensor.shape, strict=True))
    if not sized or not (tensor.dtype == dtype if dtype else tensor.is_floating_point()):
        raise ValueError(f"`{key}` is {tensor.dtype} of shape {list(tensor.shape)}, against the configuration.")
    if not tensor.isfinite().all():
        raise ValueError(f"`{key}` holds NaN or infinite values.")
    return tensor


def _take_banks(unread: dict[str, Tensor], name: str, config: AdaFuseConfig) -> Banks:
    ranks = (config.expert_ranks or {})[name]
    ranks = ranks if isinstance(ranks, list) else [ranks] * config.num_experts
    rows, bits = (config.num_experts, max(ranks)), config.expert_bits

    def values(key: str) -> Tensor:
        if bits is None:
            return _take(unread, f"{key}.weight", *rows, None)
        codes = _take(unread, f"{key}.weight", *rows, None, dtype=CODE_TYPES[bits])
        features = codes.shape[-1] * 8 // bits
        return Quantized(codes, _take(unread, f"{key}.scales", *rows, -(-features // GROUP)), features).expand()

    return Banks(values(f"{name}.adafuse_A"), values(f"{name}.adafuse_B").float() * config._scale_of(name), ranks)


def _take_router(unread: dict[str, Tensor], config: AdaFuseConfig) -> Router | None:
    if config.router_module is None:
        return None
    key, scores = f"{config.router_module}.adafuse_router", config.num_experts + config.abstains
    weight, bias = _take(unread, f"{key}.weight", scores, None), _take(unread, f"{key}.bias", scores)
    router = Router.of(config, weight.shape[1], blank=True)
    router.load_state_dict({"weight": weight, "bias": bias})
    return router


def _join(banks: Banks, mix: Mix) -> Banks:
    a, b = join_experts(*banks, mix)
    return Banks(a[None], b[None], [len(a)])


def _block(name: str) -> int | None:
    return int(found[1]) if (found := re.search(r"\.(\d+)\.", name)) else None
