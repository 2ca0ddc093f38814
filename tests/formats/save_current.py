"""Writes the fixtures of the current format. Run it once for each new `FORMAT_VERSION`, and never again."""

import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig

from peft_adafuse import AdaFuseConfig, adapter_drop, fit_router, from_loras, prune_experts, quantize_experts
from peft_adafuse.config import FORMAT_VERSION

FOLDER = Path(__file__).parent / str(FORMAT_VERSION)
TOKENS = torch.tensor([[3, 9, 4, 15, 7, 7], [12, 1, 5, 8, 2, 11]])


def base():
    """80 features make a full group of scales and a short one."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 2}
    return AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=16, initializer_range=0.2, **sizes))


def fresh(**options):
    options = {"num_experts": 3, "expert_names": list("abc"), "r": 2, "lora_alpha": 3, **options}
    return get_peft_model(base(), AdaFuseConfig(init_weights=False, task_type="CAUSAL_LM", **options))


def imported(folder):
    for name, rank, targets in (("a", 1, ["q_proj"]), ("b", 3, ["q_proj", "down_proj"]), ("c", 2, ["up_proj"])):
        config = LoraConfig(r=rank, target_modules=targets, init_lora_weights=False)
        get_peft_model(base(), config).save_pretrained(f"{folder}/{name}")
    model = from_loras(base(), {name: f"{folder}/{name}" for name in "abc"})
    fit_router(model, {name: {"input_ids": torch.randint(16, (2, 6))} for name in "abc"})
    return model


def shrunk(bits, dropped):
    prune_experts(model := fresh(r=4, use_rslora=True), rank_fraction=0.5)
    adapter_drop(model, dropped)
    quantize_experts(model, bits)
    return model


if __name__ == "__main__":
    FOLDER.mkdir()
    base().save_pretrained(FOLDER / "base")
    with tempfile.TemporaryDirectory() as loras:
        models = {"plain": fresh(rank_pattern={"up_proj": 1}, router_input="token"), "imported": imported(loras)}
    models |= {"8-bit": shrunk(8, []), "4-bit": shrunk(4, [0])}
    models |= {kind: fresh(expert_type=kind) for kind in ("houlsby", "pfeiffer", "parallel")}
    outputs = {"tokens": TOKENS}
    for name, model in models.items():
        model.save_pretrained(FOLDER / name)
        (FOLDER / name / "README.md").unlink()
        outputs[name] = torch.stack([model.eval()(TOKENS, experts=experts).logits for experts in (None, "b")]).detach()
    save_file(outputs, FOLDER / "logits.safetensors")
