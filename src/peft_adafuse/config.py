"""The adapter's configuration, which is also the saved `adapter_config.json`."""

import dataclasses
import functools
import itertools
import math
import weakref
from collections.abc import Collection
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal

from peft import LoraConfig, PeftConfig

from ._compat.peft import TunerType, pattern_key

FORMAT_VERSION = 3
MAX_EXPERTS = 1024
MAX_RANK = 1024
DEFAULT_SLOT_RANK = 64

_REPLACEMENTS = {
    "init_lora_weights": "use `init_weights` (True or False)",
    "bias": "list the modules whose biases should train in `modules_to_save`",
    "lora_bias": "list the modules whose biases should train in `modules_to_save`",
    "fan_in_fan_out": "leave it out: transposed layers are detected",
    "target_parameters": "use `target_modules`: experts go on linear layers only",
}
_CONTAINERS: dict[str, Any] = {
    "target_modules": set | str,
    "exclude_modules": set | str,
    "layers_to_transform": list | int,
    "rank_pattern": dict,
    "alpha_pattern": dict,
    "modules_to_save": list | tuple | set,
    "router_module": str,
    "expert_ranks": dict,
    "early_modules": list,
    "expert_inputs": dict,
    "dropped_layers": list,
    "head_module": str,
    "expert_vectors": dict,
    "expert_edits": list,
    "edits_module": str,
    "fused_experts": list,
    "frozen_experts": list,
}
_ENTRIES: dict[str, Any] = {
    **dict.fromkeys(("target_modules", "exclude_modules", "modules_to_save", "early_modules"), str),
    **dict.fromkeys(("rank_pattern", "alpha_pattern"), str),
    "layers_to_transform": Integral,
}
_FLAGS = ["use_rslora", "ensure_weight_tying", "experts_frozen", "inference_mode", "router_ready", "experts_imported"]
_FLAGS += ["abstains", "shared_expert"]
VECTORS = ("gains", "biases")
ROUTERS = ("turn", "token")
_EDIT_PARTS = {"lora": {"a", "b"}, "product": {"left", "right"}, "rows": {"indices", "values"}}
_EDIT_PARTS |= {"offset": {"values"}, "whole": {"values"}}
_FILLED_IN_FORMAT_2 = ("head_module", "expert_vectors", "expert_edits", "edits_module", "abstains", "fused_experts")
FORMAT_2_FIELDS = (*_FILLED_IN_FORMAT_2, "shared_expert")
"""An adapter that needs none of these is saved as format 1."""
_LEFT_OUT_UNLESS_SET = (*FORMAT_2_FIELDS, "frozen_experts")
DECIDE_OUTPUTS = (
    *("num_experts", "top_k", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "expert_type"),
    *("router_module", "expert_ranks", "early_modules", "expert_inputs", "expert_bits", "dropped_layers"),
    *FORMAT_2_FIELDS,
)
"""With the weights, these fields give an adapter's outputs. The layers copy them when they are built."""
_BUILT_IN = {*DECIDE_OUTPUTS, "lora_dropout", "router_input", "experts_frozen", "frozen_experts", "experts_imported"}
_CHANGED_BY = {"experts_frozen": "freeze_experts", "dropped_layers": "adapter_drop", "expert_bits": "quantize_experts"}
_CHANGED_BY |= {"frozen_experts": "freeze_experts", "abstains": "fit_router", "fused_experts": "add_fusion"}
_locked: "weakref.WeakValueDictionary[int, AdaFuseConfig]" = weakref.WeakValueDictionary()
"""By `id`, so that a copy of a locked configuration is free."""


class ConfigError(ValueError):
    """A configuration is invalid, or doesn't fit the base model. Loaders add the file's name to the message."""


def _accepts_lora_defaults(cls: type) -> type:
    """Let a script keep the `LoraConfig` keywords that it leaves at their defaults."""
    own = {f.name for f in dataclasses.fields(cls)}
    lora_only = {f.name for f in dataclasses.fields(LoraConfig)} - own
    generated = cls.__init__  # type: ignore[misc]

    @functools.wraps(generated)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        for name in sorted(lora_only & kwargs.keys()):
            value = kwargs.pop(name)
            if value != getattr(LoraConfig(), name):
                advice = _REPLACEMENTS.get(name, "leave it out, or use `LoraConfig`")
                raise ConfigError(f"AdaFuseConfig does not support `{name}={value!r}`; {advice}.")
        generated(self, *args, **kwargs)

    cls.__init__ = init  # type: ignore[misc]
    return cls


@_accepts_lora_defaults
@dataclass
class AdaFuseConfig(PeftConfig):
    """A bank of LoRA experts on each target, and one router for all of them. Names shared with LoRA mean the same.

    Args:
        num_experts: Experts in each bank, at most 1,024.
        top_k: Experts that the router picks for each token.
        r: Rank of each expert, at most 1,024.
        lora_alpha: An expert's output is scaled by `lora_alpha / r`. The default won the quality study at `r=8`.
        lora_dropout: Dropout on the experts' input, in training.
        use_rslora: Scale by `lora_alpha / sqrt(r)` instead.
        target_modules: Name endings, or one regular expression. `None` and `"all-linear"` mean every linear layer
            of the decoder blocks.
        exclude_modules: Name endings, or one regular expression, to leave out.
        layers_to_transform: The blocks that get experts; all by default.
        layers_pattern: The name of the block list, for `layers_to_transform`.
        rank_pattern: Ranks that differ from `r`, by module name or regular expression.
        alpha_pattern: Likewise for `lora_alpha`.
        modules_to_save: Other modules to train and save in full.
        trainable_token_indices: Tokens whose embeddings train and are saved.
        ensure_weight_tying: Keep tied embeddings tied when `modules_to_save` names one of them.
        init_weights: `True` starts as the base model. `False` starts with random, non-zero experts.
        expert_names: The names that `experts=` takes; `"0"`, `"1"`, ... by default.
        expert_type: `"lora"`, or a bottleneck of width `r`: `"houlsby"` after the attention and after the MLP,
            `"pfeiffer"` after the MLP, or `"parallel"` beside it.
        router_input: `"context"` reads the first linear input of block 0 that depends on earlier tokens;
            `"token"` reads the first of all, which depends on the token alone.
        router_aux_loss_coef: Weight of the balance loss, which is added in training mode only.
        experts_frozen: Train the router alone.
        shared_expert: Every routed token uses the first expert, and the router picks the other `top_k - 1`.
        route_by: The router that serves `generate`, `generate_batch` and the server. `"token"` decides for each token,
            and `"turn"` once for a request. `fit_router` sets `"turn"`, and training the router sets `"token"`.

    The package fills in the other fields, in the copy at `model.peft_config[name]`; docs/format.md explains them.
    That copy refuses edits that would have no effect on the model.
    """

    num_experts: int = 8
    top_k: int = 2
    r: int = 8
    lora_alpha: float = 128
    lora_dropout: float = 0.0
    use_rslora: bool = False
    target_modules: list[str] | set[str] | str | None = None
    exclude_modules: list[str] | set[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None
    rank_pattern: dict[str, int] = field(default_factory=dict)
    alpha_pattern: dict[str, float] = field(default_factory=dict)
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    ensure_weight_tying: bool = False
    init_weights: bool = True
    expert_names: list[str] | None = None
    expert_type: Literal["lora", "houlsby", "pfeiffer", "parallel"] = "lora"
    router_input: Literal["context", "token"] = "context"
    router_aux_loss_coef: float = 0.01
    experts_frozen: bool = False

    router_module: str | None = None
    router_ready: bool = True
    experts_imported: bool = False
    expert_ranks: dict[str, int | list[int]] | None = None
    early_modules: list[str] = field(default_factory=list)
    expert_inputs: dict[str, str] = field(default_factory=dict)
    expert_bits: int | None = None
    dropped_layers: list[int] = field(default_factory=list)
    format_version: int = 1
    head_module: str | None = None
    expert_vectors: dict[str, list[str]] | None = None
    expert_edits: list[dict[str, Any]] | None = None
    edits_module: str | None = None
    abstains: bool = False
    fused_experts: list[int] | None = None
    frozen_experts: list[int] | None = None
    shared_expert: bool = False  # last, so that the older fields keep their positions
    route_by: Literal["turn", "token"] = "token"

    _turn_fit = None  # not a field: it is saved in a file of its own, and lives as long as the adapter

    def __post_init__(self) -> None:
        self.peft_type = TunerType.ADAFUSE
        if isinstance(self.target_modules, list | tuple):
            self.target_modules = set(self.target_modules)
        if isinstance(self.exclude_modules, list | tuple):
            self.exclude_modules = set(self.exclude_modules)
        if isinstance(self.layers_to_transform, tuple | range):
            self.layers_to_transform = list(self.layers_to_transform)
        self.rank_pattern = self.rank_pattern or {}
        self.alpha_pattern = self.alpha_pattern or {}
        self.expert_inputs = self.expert_inputs or {}
        self.dropped_layers = self.dropped_layers or []
        self._check()
        self.format_version = self._needed_format
        super().__post_init__()

    def to_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in super().to_dict().items() if value or name not in _LEFT_OUT_UNLESS_SET}
        if self.route_by == "token":
            del fields["route_by"]
        return fields | {"format_version": self._needed_format}

    @property
    def _needed_format(self) -> int:
        if self.route_by == "turn":
            return 3
        return 2 if any(getattr(self, name) for name in FORMAT_2_FIELDS) else 1

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _BUILT_IN and _locked.get(id(self)) is self and value != getattr(self, name):
            advice = "Edit a `copy.deepcopy` of it, and load with `PeftModel.from_pretrained(base, path, config=copy)`."
            if name in _CHANGED_BY:
                advice = f"Call `{_CHANGED_BY[name]}`."
            raise ConfigError(f"A model was built from this configuration, so `{name}` can't be edited. {advice}")
        if name == "route_by":  # it takes effect at once, also in a model's own copy
            _check_option(name, value, ROUTERS)
        super().__setattr__(name, value)

    def _lock(self) -> None:
        """For a model's own copy. One that the caller passed stays theirs to edit, and is checked when it is saved."""
        _locked[id(self)] = self

    def _record(self, **fields: Any) -> None:
        """Set fields, locked or not, to match a change that was made to the model."""
        self.__dict__.update(fields)

    def _start_anew(self) -> None:
        """Forget what was done to the adapter that this configuration came from."""
        self._record(**{name: getattr(AdaFuseConfig, name) for name in (*_FILLED_IN_FORMAT_2, "frozen_experts")})
        self._record(format_version=self._needed_format, _turn_fit=None)

    @property
    def _names(self) -> list[str]:
        return self.expert_names or [str(index) for index in range(self.num_experts)]

    @property
    def _has_router(self) -> bool:
        return self.num_experts > 1 or self.abstains

    @property
    def _is_serial(self) -> bool:
        return self.expert_type in ("houlsby", "pfeiffer")

    def _require_lora(self, action: str) -> None:
        if self.expert_type != "lora":
            raise ValueError(
                f'Experts of `expert_type="{self.expert_type}"` have a non-linearity, so they are no change to a '
                f"weight, and can't be {action}."
            )

    def _index_of(self, name: Any) -> int:
        if name not in (names := self._names):
            raise unknown_expert(name, names)
        return names.index(name)

    def _rank_of(self, module: str) -> int:
        return self.rank_pattern.get(pattern_key(self.rank_pattern, module), self.r)

    def _scale_of(self, module: str) -> float:
        alpha = self.alpha_pattern.get(pattern_key(self.alpha_pattern, module), self.lora_alpha)
        rank = self._rank_of(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def _check(self) -> None:
        if type(self.format_version) is not int or self.format_version < 1:
            raise ConfigError(
                f"`format_version` must be a whole number such as 1, without quotes or a decimal point; got "
                f"{self.format_version!r}."
            )
        if self.format_version > FORMAT_VERSION:
            raise ConfigError(
                f"This adapter has `format_version` {self.format_version!r}, and this release of peft-adafuse reads "
                f"up to {FORMAT_VERSION}. Upgrade peft-adafuse."
            )
        if self.task_type not in (None, "CAUSAL_LM"):
            raise ConfigError(
                f"AdaFuse adapts causal language models; `task_type={self.task_type!r}` is not supported."
            )
        for name, kind in _CONTAINERS.items():
            if not isinstance(value := getattr(self, name), kind | None):
                raise ConfigError(f"`{name}` can't be the {type(value).__name__} {value!r}.")
        for name in _FLAGS:
            _check_option(name, getattr(self, name) or False, (True, False))
        for name, kind in _ENTRIES.items():
            entries = getattr(self, name)
            for entry in () if entries is None else [entries] if isinstance(entries, str | int) else entries:
                if not isinstance(entry, kind) or isinstance(entry, bool):
                    expected = "names" if kind is str else "indices of blocks"
                    raise ConfigError(f"`{name}` takes {expected}; got {entry!r}.")
        check_count("num_experts", self.num_experts, MAX_EXPERTS)
        check_count("top_k", self.top_k, self.num_experts, "`num_experts`, ")
        if self.shared_expert and self.top_k == 1:
            raise ConfigError("`shared_expert` takes one of a token's `top_k` places, so `top_k` must be at least 2.")
        check_count("r", self.r, MAX_RANK)
        for pattern, rank in self.rank_pattern.items():
            check_count(f"rank_pattern[{pattern!r}]", rank, MAX_RANK)
        _check_number("lora_alpha", self.lora_alpha)
        for pattern, alpha in self.alpha_pattern.items():
            _check_number(f"alpha_pattern[{pattern!r}]", alpha)
        _check_number("lora_dropout", self.lora_dropout, 0, 1)
        _check_number("router_aux_loss_coef", self.router_aux_loss_coef, 0)
        _check_option("init_weights", self.init_weights, (True, False))
        _check_option("expert_type", self.expert_type, ("lora", "houlsby", "pfeiffer", "parallel"))
        _check_option("expert_bits", self.expert_bits, (None, 8, 4))
        _check_option("router_input", self.router_input, ("context", "token"))
        names = self.expert_names
        if names is not None and not (
            isinstance(names, list | tuple)
            and all(isinstance(name, str) and name for name in names)
            and len(set(names)) == len(names) == self.num_experts
        ):
            raise ConfigError(f"`expert_names` must list `num_experts` ({self.num_experts}) distinct names: {names!r}.")
        if isinstance(self.target_modules, str) and self.layers_to_transform is not None:
            raise ConfigError("`layers_to_transform` cannot be used when `target_modules` is a string.")
        if self.layers_pattern and self.layers_to_transform is None:
            raise ConfigError("`layers_pattern` needs `layers_to_transform`.")
        if self.expert_ranks is not None:
            self._check_filled_in(self.expert_ranks)
            self._check_imported(self.expert_ranks)
        elif self.expert_type != "lora" and self.target_modules is not None:
            raise ConfigError(
                f'`expert_type="{self.expert_type}"` decides where the experts go, so it takes no `target_modules`. '
                "`layers_to_transform` picks blocks."
            )
        elif self.expert_bits or self.dropped_layers:
            raise ConfigError(
                "A new adapter takes no `expert_bits` or `dropped_layers`. Train it, then call `quantize_experts` or "
                "`adapter_drop`."
            )

    def _check_imported(self, expert_ranks: dict[str, int | list[int]]) -> None:
        for module, kinds in (self.expert_vectors or {}).items():
            if module not in expert_ranks or not isinstance(kinds, list) or not all(kind in VECTORS for kind in kinds):
                raise ConfigError(f"`expert_vectors` takes modules with experts, each with some of {VECTORS}.")
        if bool(self.expert_edits) != bool(self.edits_module):
            raise ConfigError("`expert_edits` and `edits_module` need each other.")
        for entry in self.expert_edits or ():
            if not _is_edit(entry, self.num_experts):
                raise ConfigError(f"`expert_edits` holds a malformed entry: {entry!r}.")

    def _check_filled_in(self, expert_ranks: dict[str, int | list[int]]) -> None:
        if self._has_router and self.router_module is None:
            raise ConfigError("`router_module` is missing, and an adapter with several experts needs its router.")
        for name in ("fused_experts", "frozen_experts"):
            indices = getattr(self, name) or []
            if not all(type(i) is int and 0 <= i < self.num_experts and indices.count(i) == 1 for i in indices):
                raise ConfigError(f"`{name}` takes distinct indices of experts; got {indices!r}.")
        if self.fused_experts and self.expert_type == "lora":
            raise ConfigError("`fused_experts` needs bottleneck experts.")
        if self.expert_inputs.keys() != (expert_ranks.keys() if self.expert_type == "parallel" else set()):
            raise ConfigError("`expert_inputs` must name an input for each module with parallel experts, and no other.")
        for module, ranks in expert_ranks.items():
            name = f"expert_ranks[{module!r}]"
            if not isinstance(ranks, list):
                check_count(name, ranks, MAX_RANK)
                if ranks != self._rank_of(module):
                    raise ConfigError(
                        f"`{name}` is {ranks}, but `r` and `rank_pattern` give {self._rank_of(module)}. To make a new "
                        "adapter from another's configuration, set `expert_ranks=None`."
                    )
            elif len(ranks) == self.num_experts and all(isinstance(rank, int) and rank >= 0 for rank in ranks):
                check_count(name, max(ranks), MAX_RANK)
            else:
                raise ConfigError(f"`{name}` must hold one rank, 0 or more, for each expert.")


def unknown_expert(name: Any, names: Collection[str]) -> ValueError:
    shown = ", ".join(map(repr, itertools.islice(names, 20))) + (", ..." if len(names) > 20 else "")
    return ValueError(f"Unknown expert {name!r}. This adapter's experts are {shown}.")


def _is_edit(entry: Any, experts: int) -> bool:
    match entry:
        case {"expert": int(expert), "kind": str(kind), "module": str(), "parameter": name, "shapes": dict(shapes)}:
            parts = shapes.keys() - (VECTORS if kind == "lora" else ())
            least = 2 if kind in ("lora", "product") else 0
            sized = all(
                isinstance(shape, list)
                and (part in VECTORS or len(shape) >= least)
                and all(type(size) is int and size >= 0 for size in shape)
                for part, shape in shapes.items()
            )
            named = name is None if kind == "lora" else isinstance(name, str)
            return 0 <= expert < experts and parts == _EDIT_PARTS.get(kind) and sized and named
    return False


def check_count(name: str, value: Any, most: int, limit_name: str = "") -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= most:
        raise ConfigError(f"`{name}` must be a whole number from 1 to {limit_name}{most}; got {value!r}.")


def _check_number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> None:
    is_number = isinstance(value, int | float) and value is not True  # `False` can only mean 0
    if not is_number or not math.isfinite(value) or not least <= value <= most:
        raise ConfigError(f"`{name}` must be a finite number in [{least}, {most}]; got {value!r}.")


def _check_option(name: str, value: Any, options: tuple[Any, ...]) -> None:
    if value not in options:
        raise ConfigError(f"`{name}` must be one of {', '.join(map(repr, options))}; got {value!r}.")
