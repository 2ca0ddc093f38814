"""An adapter that was made on one class of a checkpoint gives the same logits on the other."""

import re

import pytest
import torch
from loras import logits, save_trained
from peft import AutoPeftModelForCausalLM, PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from published import save_published
from tiny import adapt, distance
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from peft_adafuse import from_loras

TEXT, MULTIMODAL = AutoModelForCausalLM, AutoModelForImageTextToText
both_ways = pytest.mark.parametrize(
    ("made_on", "loaded_on"), [(TEXT, MULTIMODAL), (MULTIMODAL, TEXT)], ids=["to multimodal", "to text"]
)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_published("qwen3_5", tmp_path_factory.mktemp("qwen35"))


@pytest.fixture
def load(checkpoint):
    return lambda loader: loader.from_pretrained(checkpoint, dtype=torch.float32)


def trained(base, **config):
    model = adapt(base, **config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def by_full_names(base):
    decoder = next(name for name, module in base.named_modules() if module is base.get_decoder())
    return {
        "rank_pattern": {f"{decoder}.layers.1.mlp.up_proj": 2, "down_proj": 3},
        "alpha_pattern": {f"^{re.escape(decoder)}.layers.0.mlp.*": 20},
    }


@both_ways
@pytest.mark.parametrize(
    "options",
    [
        by_full_names,
        lambda base: {"modules_to_save": ["lm_head", "embed_tokens", "layers.1.post_attention_layernorm"]},
        lambda base: {"trainable_token_indices": list(range(3, 50))},
    ],
    ids=["patterns", "whole modules", "tokens"],
)
def test_through_both_loaders_and_back(load, tmp_path, made_on, loaded_on, options):
    (made := trained(base := load(made_on), **options(base))).save_pretrained(tmp_path / "there")
    (moved := PeftModel.from_pretrained(load(loaded_on), tmp_path / "there")).save_pretrained(tmp_path / "back")
    (injected := load(loaded_on)).load_adapter(str(tmp_path / "there"))
    assert type(moved.get_base_model()) is not type(base)
    for model in (moved, injected, PeftModel.from_pretrained(load(made_on), tmp_path / "back")):
        assert distance(logits(model), logits(made)) < 1e-5


def test_a_saved_module_does_not_spread_to_its_namesake_in_the_vision_tower(load, tmp_path):
    (made := trained(load(TEXT), modules_to_save=["norm"])).save_pretrained(tmp_path)
    assert distance(logits(PeftModel.from_pretrained(load(MULTIMODAL), tmp_path)), logits(made)) < 1e-5


@both_ways
def test_over_an_adapter_and_from_a_state_dict(load, tmp_path, made_on, loaded_on):
    (made := trained(load(made_on))).save_pretrained(tmp_path)
    resumed, filled = (adapt(load(loaded_on), seed=5) for _ in range(2))
    resumed.load_adapter(tmp_path, "default")
    set_peft_model_state_dict(filled, get_peft_model_state_dict(made))
    for model in (resumed, filled, AutoPeftModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)):
        assert distance(logits(model), logits(made)) < 1e-5


@both_ways
@pytest.mark.filterwarnings("ignore:.*run before the router")
def test_imported_loras_with_all_their_parts(load, tmp_path, made_on, loaded_on):
    kinds = {"dora": {"use_dora": True, "target_modules": ["in_proj_z", "up_proj"]}}
    kinds["ends"] = {"target_modules": ["embed_tokens", "lm_head"], "modules_to_save": ["input_layernorm"]}
    loras = {name: save_trained(tmp_path / name, load(made_on), **config) for name, config in kinds.items()}
    from_loras(load(made_on), loras).save_pretrained(tmp_path / "mix")
    moved = PeftModel.from_pretrained(load(loaded_on), tmp_path / "mix")
    for name, source in loras.items():
        assert distance(logits(moved, experts=name), logits(PeftModel.from_pretrained(load(made_on), source))) < 1e-5


def test_an_expert_that_changes_the_vision_tower_names_the_class_that_has_one(load, tmp_path):
    lora = save_trained(tmp_path / "lora", load(MULTIMODAL), target_modules=["up_proj", "linear_fc1"])
    from_loras(load(MULTIMODAL), {"seeing": lora}).save_pretrained(tmp_path / "mix")
    with pytest.raises(ValueError, match=r"visual.*Qwen3_5ForCausalLM lacks.*AutoModelForImageTextToText"):
        PeftModel.from_pretrained(load(TEXT), tmp_path / "mix")
