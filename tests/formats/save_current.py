"""Writes the fixtures of the current format, for adapters that need it. Once that is released, never run it again."""

import shutil
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig, MixtralConfig

from peft_adafuse import AdaFuseConfig, Fuse, add_fusion, fit_router, from_loras
from peft_adafuse.config import FORMAT_VERSION

FOLDER = Path(__file__).parent / str(FORMAT_VERSION)
TOKENS = torch.tensor([[3, 9, 4, 15, 7, 7], [12, 1, 5, 8, 2, 11]])
LORAS = {
    "vectors": {
        "a": {"target_modules": ["q_proj", "lm_head"], "lora_bias": True},
        "b": {"target_modules": ["q_proj", "o_proj", "lm_head"], "use_dora": True},
    },
    "edits": {
        "a": {"target_modules": ["embed_tokens"], "target_parameters": ["experts.down_proj"]},
        "b": {"target_modules": ["o_proj"], "modules_to_save": ["lm_head"], "trainable_token_indices": [3, 7]},
    },
}


def base(family=MixtralConfig):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2}
    sizes |= {"num_local_experts": 3} if family is MixtralConfig else {}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    return AutoModelForCausalLM.from_config(family(vocab_size=16, initializer_range=0.2, **sizes, **heads))


def shaken(model, by=0.1):
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        parameter.data += by * torch.randn_like(parameter)
    return model


def imported(loras, folder):
    for name, options in loras.items():
        shaken(get_peft_model(base(), LoraConfig(r=2, **options))).save_pretrained(f"{folder}/{name}")
    model = from_loras(base(), {name: f"{folder}/{name}" for name in loras})
    fit_router(model, {name: {"input_ids": torch.randint(16, (2, 6))} for name in loras})
    return model


def abstaining():
    model = shaken(get_peft_model(base(), AdaFuseConfig(expert_names=["a", "b"], num_experts=2, r=2, lora_alpha=4)))
    fit_router(model, {name: {"input_ids": torch.randint(16, (2, 6))} for name in ("a", "b", None)})
    return model


def shared():
    config = AdaFuseConfig(expert_names=["a", "b", "c"], num_experts=3, r=2, lora_alpha=4, shared_expert=True)
    return shaken(get_peft_model(base(), config))


def fusion():
    config = AdaFuseConfig(expert_names=["a", "b", "c"], num_experts=3, r=2, lora_alpha=8, expert_type="pfeiffer")
    add_fusion(model := shaken(get_peft_model(base(LlamaConfig), config), 0.3), ["a", "c"])
    return shaken(model, 0.3)


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    base().save_pretrained(FOLDER / "base")
    base(LlamaConfig).save_pretrained(FOLDER / "fusion-base")
    with tempfile.TemporaryDirectory() as folder:
        models = {name: imported(loras, f"{folder}/{name}") for name, loras in LORAS.items()}
    outputs = {"tokens": TOKENS}
    for name, model in (models | {"abstaining": abstaining(), "fusion": fusion(), "shared": shared()}).items():
        model.eval().save_pretrained(FOLDER / name)
        (FOLDER / name / "README.md").unlink()
        routes = [None, "b", "a", *[Fuse("a", "c")] * (name == "fusion")]
        outputs[name] = torch.stack([model(TOKENS, experts=experts).logits for experts in routes]).detach()
    save_file(outputs, FOLDER / "logits.safetensors")
