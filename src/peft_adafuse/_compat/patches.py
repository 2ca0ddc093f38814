"""Every upstream method that importing the package patches, and the private upstream names that features stand on.

When a release lacks one, the features that list it are disabled, and all others go on working.

- To add a patch, list it in `PATCHES` and call `patch(target, wrapper)`.
- To use a private name, list it in `PRIVATE_NAMES`. Import it with `upstream(target)`, and call `require()` on the
  feature where that starts. The wrapper of a patch needs no such call.
- `tests/test_upgrades.py` takes each entry away in turn. A new feature needs a line in its `USES`.
"""

import functools
import re
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from .lookup import find, lacking, stand_in
from .wrapping import PendingCall, Wrapper, wrap_method

TESTED_VERSIONS = {"torch": "2.11 to 2.13", "transformers": "5.17 to 5.27", "peft": "0.21 to 0.22"}


class UpstreamError(RuntimeError):
    """A feature was used that the installed release of another library can't support."""


@dataclass(frozen=True)
class Feature:
    """Something that users do, and that can be disabled alone.

    Attributes:
        has_fallback: The caller gets the same result another way, so the patched upstream methods must keep working.
    """

    name: str
    has_fallback: bool = False

    @functools.cached_property
    def problem(self) -> str | None:
        """Why the feature is disabled; `None` if it isn't."""
        for need in (*PATCHES, *PRIVATE_NAMES):
            if self in need.features and (missing := lacking(need.target, need.arguments, need.mentions)):
                library = need.target.partition(":")[0].partition(".")[0]
                tested = ", ".join(f"{name} {versions}" for name, versions in TESTED_VERSIONS.items())
                return (
                    f"{self.name} is disabled: it needs {missing}, which {library} {version(library)} doesn't have. "
                    f"This release of peft-adafuse is tested with {tested}. Install those, or upgrade peft-adafuse."
                )
        return None

    def require(self) -> None:
        if self.problem is not None:
            raise UpstreamError(self.problem)


class Need:
    """An upstream name, as `"module:Class.attribute"`; why we rely on it; and the features that do.

    Attributes:
        arguments: Parameters of the target that we read or pass by name.
        mentions: Names that the target's code must use. This finds attributes that only instances have.
    """

    def __init__(self, target: str, why: str, *features: Feature, arguments: str = "", mentions: str = "") -> None:
        self.target, self.why, self.features = target, why, features
        self.arguments, self.mentions = arguments.split(), mentions.split()


LOADING = Feature("Loading a saved adapter")
TRANSFORMERS_LOADING = Feature("Loading an adapter through Transformers")
TRANSFORMERS_ADDING = Feature("Transformers' `add_adapter`")
PEFT_SAVING = Feature("Saving a `PeftModel`")
TRANSFORMERS_SAVING = Feature("Saving an adapter through Transformers")
MODEL_CARD = Feature("Updating a model card")
UPLOADING = Feature("`push_to_hub`")
FAST_DECODING = Feature("AdaFuse's decoding loop", has_fallback=True)
GENERATE_BATCH = Feature("`generate_batch`")
WEIGHT_TYING = Feature("`ensure_weight_tying`")
PATTERNS = Feature("Reading `rank_pattern` and `alpha_pattern`")
CHECKPOINTING = Feature("Gradient checkpointing")
TRAINERS = Feature("Training with a `Trainer`")
EXPERTS_COLUMN = Feature("The `experts` column of a data set")
FORWARD_EACH = Feature("`forward_each`")

_GENERATION = "transformers:GenerationMixin"
_BATCHING = "transformers.generation.continuous_batching"
_MANAGER = f"{_BATCHING}:ContinuousBatchingManager"
_TRAINER = "transformers.trainer:Trainer"
_TUNER = "peft.tuners.tuners_utils:BaseTuner"

PATCHES = [
    Need(
        "peft:PeftConfig.from_pretrained",
        "names the file of a configuration that is refused",
        LOADING,
        arguments="pretrained_model_name_or_path subfolder",
    ),
    Need(
        "peft:PeftModel.from_pretrained",
        "undoes a failed load, and keeps an offloaded base in place",
        LOADING,
        arguments="model model_id adapter_name config",
    ),
    Need(
        "peft:PeftModel.load_adapter",
        "does the same, and rebuilds an adapter that is loaded over one with another configuration",
        LOADING,
        arguments="model_id adapter_name is_trainable",
    ),
    Need(
        "peft.utils.save_and_load:safe_load_file",
        "gives the weights of the save that was read, and maps no file, since overwriting that would kill the process",
        LOADING,
        arguments="filename device",
    ),
    Need("peft.utils.save_and_load:torch_load", "does the same for pickled weights", LOADING),
    Need(
        "peft.auto:_BaseAutoPeftModel.from_pretrained",
        "takes the base and the adapter from one save",
        LOADING,
        arguments="pretrained_model_name_or_path revision",
    ),
    Need(
        "transformers.models.auto.auto_factory:find_adapter_config_file",
        "names a broken configuration",
        TRANSFORMERS_LOADING,
        arguments="model_id",
    ),
    Need(
        "transformers.integrations.peft:find_adapter_config_file",
        "does the same",
        TRANSFORMERS_LOADING,
        arguments="model_id",
    ),
    Need(
        "transformers:PreTrainedModel.load_adapter",
        "undoes a failed load, and sends the weights through our checks",
        LOADING,
        TRANSFORMERS_LOADING,
        arguments="peft_model_id adapter_name adapter_kwargs",
    ),
    Need(
        "transformers:PreTrainedModel.add_adapter",
        "undoes a failed attempt",
        TRANSFORMERS_ADDING,
        arguments="adapter_config",
    ),
    Need(
        "peft:PeftModel.save_pretrained",
        "keeps the last save whole if this one fails, and writes the card",
        PEFT_SAVING,
        arguments="save_directory is_main_process",
    ),
    Need(
        "transformers:PreTrainedModel.save_pretrained",
        "does the same",
        TRANSFORMERS_SAVING,
        arguments="save_directory is_main_process",
    ),
    Need("peft:PeftModel.create_or_update_model_card", "adds our import", MODEL_CARD, arguments="output_dir"),
    Need("transformers.utils:PushToHubMixin.push_to_hub", "refuses to upload if the next patch is missing", UPLOADING),
    Need(
        "transformers.utils:PushToHubMixin._upload_modified_files",
        "makes the card name the repository",
        UPLOADING,
        arguments="working_dir repo_id create_pr revision",
    ),
    Need(f"{_GENERATION}._sample", "hands a prepared call to our loop", FAST_DECODING),
    Need(
        f"{_GENERATION}._beam_search",
        "searches on the engine's logits",
        FAST_DECODING,
        mentions="_prefill _reorder_cache _update_model_kwargs_for_generation",
    ),
    Need(f"{_GENERATION}._assisted_decoding", "reports why our loop can't serve the call", FAST_DECODING),
    Need(f"{_GENERATION}.generate_batch", "takes `experts=`", GENERATE_BATCH, arguments="inputs persistent_manager"),
    Need(f"{_GENERATION}.init_continuous_batching", "makes a manager that routes each request", GENERATE_BATCH),
    Need(f"{_TRAINER}.__init__", "hooks a trainer whose model has an AdaFuse adapter", TRAINERS, arguments="model"),
    Need(f"{_TRAINER}.train", "does the same, if the adapter came later", TRAINERS),
]

PRIVATE_NAMES = [
    Need(f"{_TUNER}._remap_adapter_state_dict_for_load", "we override it to check the weights", LOADING),
    Need("peft.utils.other:AuxiliaryTrainingWrapper.adapter_state_dict_load_map", "lists saved modules' keys", LOADING),
    Need(
        "transformers:PreTrainedModel._load_pretrained_model",
        "we take the weights from it",
        TRANSFORMERS_LOADING,
        arguments="state_dict checkpoint_files load_config",
    ),
    Need(f"{_TUNER}._get_adapter_state_dict", "we override it to pick the weights", PEFT_SAVING, TRANSFORMERS_SAVING),
    Need(
        "peft:LoraModel._add_modules_to_save_to_tie",
        "ties as LoRA does",
        WEIGHT_TYING,
        mentions="modules_to_tie",
    ),
    Need("peft.utils.other:get_pattern_key", "matches a module as LoRA does", PATTERNS),
    Need(
        "transformers:PreTrainedModel._set_gradient_checkpointing",
        "we wrap each block's function, to carry the route",
        CHECKPOINTING,
        mentions="_gradient_checkpointing_func",
    ),
    Need(
        f"{_TRAINER}._set_signature_columns_if_needed",
        "lists the columns that are kept",
        EXPERTS_COLUMN,
        mentions="_signature_columns",
    ),
    Need("torch.utils._pytree:tree_map_only", "copies nested inputs", FORWARD_EACH),
    Need(
        _GENERATION,
        "what `generate` notes on its settings and on the caller's cache",
        FAST_DECODING,
        mentions="_pad_token_tensor _is_user_defined",
    ),
    Need(f"{_GENERATION}._prefill", "reads the prompt", FAST_DECODING),
    Need(f"{_GENERATION}._update_model_kwargs_for_generation", "extends the mask and positions", FAST_DECODING),
    Need("transformers:PreTrainedModel._can_compile_fullgraph", "tells if a static cache will do", FAST_DECODING),
    Need("transformers.generation.utils:GenerateDecoderOnlyOutput", "holds the result", FAST_DECODING),
    Need(f"{_GENERATION}._prepare_generation_config", "fills in the settings that a call leaves out", GENERATE_BATCH),
    Need(f"{_GENERATION}._prepare_special_tokens", "gives the processors their end tokens", GENERATE_BATCH),
    Need(
        f"{_GENERATION}._get_logits_processor",
        "applies the settings that our sampler lacks",
        GENERATE_BATCH,
        arguments="input_ids_seq_length encoder_input_ids device",
    ),
    Need(_MANAGER, "our manager is a subclass", GENERATE_BATCH),
    Need(f"{_BATCHING}.requests:GenerationOutput", "holds a request's result", GENERATE_BATCH),
    Need(f"{_BATCHING}.requests:RequestStatus", "is part of that", GENERATE_BATCH),
    Need(
        f"{_MANAGER}.stop",
        "where a manager is kept between calls",
        GENERATE_BATCH,
        mentions="_cached_continuous_batching_manager",
    ),
]


def upstream(target: str) -> Any:
    """A name from `PRIVATE_NAMES`. If it is missing, a class that can be subclassed, and that raises when called."""
    found, need = find(target), _listed(target, PRIVATE_NAMES)
    return stand_in(need.features[0].require) if found is None else found


def patch(target: str, wrapper: Wrapper) -> None:
    """Make each call of a method from `PATCHES` run `wrapper(call)`.

    While the patch's first feature is disabled, `wrapper` doesn't run. A call that involves an AdaFuse adapter then
    raises, unless the feature has a fallback, and any other goes straight through.
    """
    feature = _listed(target, PATCHES).features[0]
    path, name = re.split(r"[:.](?=\w+$)", target)

    def guarded(call: PendingCall) -> Any:
        if feature.problem is None:
            return wrapper(call)
        if not feature.has_fallback and any(map(_is_ours, (*call.args, *call.kwargs.values()))):
            feature.require()
        result = call()
        if _is_ours(result):
            feature.require()
        return result

    if find(target) is not None:
        wrap_method(find(path), name, guarded)
    elif (owner := find(path)) is not None and not name.startswith("_"):  # a program that calls it learns why it fails
        setattr(owner, name, stand_in(feature.require))


def _listed(target: str, needs: list[Need]) -> Need:
    return {need.target: need for need in needs}[target]


def _is_ours(value: Any) -> bool:
    """Whether `value` is an AdaFuse configuration, or a model that has one."""
    configs = getattr(value, "peft_config", None)
    candidates = configs.values() if isinstance(configs, dict) else [value]
    return any(getattr(config, "peft_type", None) == "ADAFUSE" for config in candidates)
