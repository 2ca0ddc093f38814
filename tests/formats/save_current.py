"""Writes the fixtures of the current format, for adapters that need it. Once that is released, never run it again."""

import shutil
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, MixtralConfig

from peft_adafuse import fit_router, from_loras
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


def base():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_local_experts": 3}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    return AutoModelForCausalLM.from_config(MixtralConfig(vocab_size=16, initializer_range=0.2, **sizes, **heads))


def imported(loras, folder):
    for name, options in loras.items():
        lora = get_peft_model(base(), LoraConfig(r=2, **options))
        for parameter in filter(lambda parameter: parameter.requires_grad, lora.parameters()):
            parameter.data += 0.1 * torch.randn_like(parameter)
        lora.save_pretrained(f"{folder}/{name}")
    model = from_loras(base(), {name: f"{folder}/{name}" for name in loras})
    fit_router(model, {name: {"input_ids": torch.randint(16, (2, 6))} for name in loras})
    return model


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    base().save_pretrained(FOLDER / "base")
    outputs = {"tokens": TOKENS}
    for name, loras in LORAS.items():
        with tempfile.TemporaryDirectory() as folder:
            model = imported(loras, folder).eval()
        model.save_pretrained(FOLDER / name)
        (FOLDER / name / "README.md").unlink()
        outputs[name] = torch.stack([model(TOKENS, experts=experts).logits for experts in (None, "b", "a")]).detach()
    save_file(outputs, FOLDER / "logits.safetensors")
