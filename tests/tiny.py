"""Tiny random models, and the measure that tests compare with."""

import io
import pickle
import random

import pytest
import torch
from peft import get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from peft_adafuse import AdaFuseConfig

VOCAB = 96
_COMMON = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "initializer_range": 0.1}
_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA = {**_SIZES, "intermediate_size": 96, "num_key_value_heads": 2}

FAMILIES = {
    "llama": _LLAMA,
    "mistral": {**_LLAMA, "sliding_window": 6},
    "qwen2": _LLAMA,
    "qwen3": {**_LLAMA, "head_dim": 32},
    "gemma2": {**_LLAMA, "head_dim": 16, "sliding_window": 6},
    "gemma3_text": {**_LLAMA, "head_dim": 16, "sliding_window": 6, "sliding_window_pattern": 2},
    "phi3": _LLAMA,
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4},
    "gpt_neox": {**_SIZES, "intermediate_size": 96},
    "opt": {**_SIZES, "ffn_dim": 96, "word_embed_proj_dim": 64, "init_std": 0.1},
    "falcon": _SIZES,
    "mixtral": {**_LLAMA, "num_local_experts": 4},
    "qwen2_moe": {
        **_LLAMA,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 48,
    },
}
_SIGLIP = {**_SIZES, "intermediate_size": 32, "image_size": 16, "patch_size": 8}
_MAMBA = {"mamba_d_state": 4, "mamba_d_conv": 2, "use_mamba_kernels": False}
IMAGE_TOKEN = VOCAB  # past the ids that `batch` draws

# Not plain stacks of attention blocks: a hybrid whose first block is recurrent, and a model with a vision tower.
OTHER_FAMILIES = {
    "jamba": {**_LLAMA, **_MAMBA, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
    "gemma3": {
        "text_config": {**_COMMON, **FAMILIES["gemma3_text"], "vocab_size": VOCAB + 8},
        "vision_config": _SIGLIP,
        "mm_tokens_per_image": 4,
        "image_token_index": IMAGE_TOKEN,
        "boi_token_index": VOCAB + 1,
        "eoi_token_index": VOCAB + 2,
    },
}


def base_model(family="llama", dtype=torch.float32, device="cpu", seed=0, **overrides):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **{**_COMMON, **(FAMILIES | OTHER_FAMILIES)[family], **overrides})
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    if dtype.itemsize == 2:  # the fp32 weights, rounded: torch 2.11 would draw other ones
        model.load_state_dict(base_model(family, seed=seed, **overrides).state_dict())
    return model.to(device).eval()


def adapt(base, seed=1, **config):
    """Four random, non-zero experts of rank 4."""
    torch.manual_seed(seed)
    config = {"num_experts": 4, "r": 4, "lora_alpha": 6, "init_weights": False, "task_type": "CAUSAL_LM", **config}
    return get_peft_model(base, AdaFuseConfig(**config)).eval()


def batch(rows=2, length=7, device="cpu", padded=False, seed=2):
    """With `padded`, row `i` starts with `i` padding tokens, as far as its length allows."""
    ids = torch.randint(3, VOCAB, (rows, length), generator=torch.Generator().manual_seed(seed))
    mask = torch.arange(length) >= (torch.arange(rows)[:, None] % length if padded else torch.zeros(rows, 1))
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}


def text(length, seed=0):
    return random.Random(seed).choices(range(3, VOCAB), k=length)


def with_images():
    inputs = batch(length=9, padded=True)
    inputs["input_ids"][:, 2:6] = IMAGE_TOKEN
    pixels = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    return {**inputs, "pixel_values": pixels, "token_type_ids": (inputs["input_ids"] == IMAGE_TOKEN).long()}


def seeing_base():
    base = base_model("gemma3")
    base.model.multi_modal_projector.mm_input_projection_weight.data.normal_(std=0.1)  # it starts at zero
    return base


def distance(actual, expected):
    """Relative error. NaN stays NaN, and so fails any `<`."""
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    assert actual.shape == expected.shape
    return ((actual - expected).norm() / expected.norm()).item()


def word_tokenizer():
    """`"w7"` is token 7."""
    words = ["<pad>", "<s>", "</s>", *(f"w{index}" for index in range(3, VOCAB - 1)), "<unk>"]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, **special)


def labelled(inputs):
    """Add labels for each token that follows a real one, so that left padding changes no loss."""
    mask = inputs["attention_mask"]
    return {**inputs, "labels": inputs["input_ids"].masked_fill((mask * mask.roll(1, 1)) == 0, -100)}


def trainable(model, part="data"):
    """The trainable weights, or with `"grad"` their gradients, as one vector."""
    return torch.cat([getattr(p, part).flatten() for p in model.parameters() if p.requires_grad])


def fingerprint(model):
    """Everything about `model` that a refused call must leave as it was."""
    return {
        "modules": [
            (name, id(module), module.training, len(module._forward_hooks), len(module._forward_pre_hooks))
            for name, module in model.named_modules()
        ],
        "attributes": sorted(vars(model)),
        "adapters": list(getattr(model, "peft_config", ())),
        "weights": [(name, p.requires_grad, p.double().sum().item()) for name, p in model.named_parameters()],
    }


def one_sgd_step(**overrides):
    """Settings for a trainer, under which the weights move by exactly minus the gradient of the first four rows."""
    return {
        "max_steps": 1,
        "per_device_train_batch_size": 4,
        "train_sampling_strategy": "sequential",
        "optim": "sgd",
        "learning_rate": 1.0,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "bf16": False,
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        **overrides,
    }


def through_pickle(model):
    try:
        pickle.dumps(base_model())
    except AttributeError as error:
        pytest.skip(f"With these releases of Transformers and kernels, a bare base can't be pickled: {error}")
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)
