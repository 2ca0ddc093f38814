"""LoRAs made and run by stock PEFT: the sources, and the reference, for importing and pooling."""

import json

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tiny import base_model, batch

VARIED = {
    "sql": {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"},
    "bash (v2.1)": {"r": 2, "lora_alpha": 3, "target_modules": ["q_proj", "v_proj"], "use_rslora": True},
    "数学": {
        "r": 6,
        "target_modules": ["o_proj", "up_proj", "down_proj"],
        "rank_pattern": {"up_proj": 3, r"layers\.1\.mlp\.down_proj": 9},
        "alpha_pattern": {"o_proj": 2.5},
    },
    "upper": {"r": 3, "target_modules": ["k_proj", "gate_proj"], "layers_to_transform": [1]},
}


def save_lora(folder, seed=0, base=None, saving=None, **config):
    """A random, non-zero LoRA for `base`, by default the tiny Llama."""
    base = base_model() if base is None else base
    torch.manual_seed(100 + seed)
    config = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False, "task_type": "CAUSAL_LM", **config}
    get_peft_model(base, LoraConfig(**config)).save_pretrained(folder, **saving or {})
    return str(folder)


def save_trained(folder, base, seed=0, saving=None, **config):
    """A LoRA whose trainable weights have all moved, as after training: its biases and whole modules too."""
    torch.manual_seed(100 + seed)
    model = get_peft_model(base, LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"], **config}))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder, **saving or {})
    return str(folder)


def save_varied(folder):
    return {name: save_lora(folder / str(seed), seed, **config) for seed, (name, config) in enumerate(VARIED.items())}


def stock(source, base=None):
    return PeftModel.from_pretrained(base_model() if base is None else base, source).eval()


def stock_mix(sources, mix, base=None):
    """A base model with the weighted changes that stock PEFT computes for each LoRA added to its weights."""
    merged = base_model() if base is None else base
    for name, weight in mix.items():
        for path, layer in stock(sources[name]).get_base_model().named_modules():
            if hasattr(layer, "get_delta_weight"):
                merged.get_submodule(path).weight.data += weight * layer.get_delta_weight("default")
    return merged


@torch.no_grad()
def logits(model, inputs=None, **options):
    return model(**inputs or batch(), **options).logits


def edit_config(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_weights(folder, change):
    file = folder / "adapter_model.safetensors"
    save_file({key: tensor.clone().contiguous() for key, tensor in change(load_file(file)).items()}, file)
