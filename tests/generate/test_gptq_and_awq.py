"""GPTQ and AWQ checkpoints, against the same weights unpacked. They need `gptqmodel`, which CI doesn't install."""

import pytest
import torch
from paths import Dictate, generate, logits_of, ran
from peft import get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import save_file
from tiny import adapt, base_model, batch, distance
from transformers import AutoModelForCausalLM

from peft_adafuse import last_decode

pytest.importorskip("gptqmodel")
pytestmark = pytest.mark.slow

GROUP = 128
OPTIONS = {"gptq": {"sym": True, "desc_act": False}, "awq": {"zero_point": True, "version": "gemm"}}


def words(codes, order=range(8)):
    """Eight codes of the last dimension in each int32."""
    return (codes.long().unflatten(-1, (-1, 8))[..., list(order)] << 4 * torch.arange(8)).sum(-1).int()


def packed(weight, method):
    """A layer's tensors in a checkpoint. `weight` is rounded to what they hold."""
    groups = weight.float().unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(-1, keepdim=True) / 7).half()
    weight.copy_(((codes := (groups / scales).round()) * scales).flatten(1))
    codes, scales = codes.flatten(1) + 8, scales[..., 0].T
    if method == "awq":
        stored = {"qweight": words(codes.T, (0, 2, 4, 6, 1, 3, 5, 7)), "qzeros": words(torch.full_like(scales, 8))}
    else:
        stored = {"qweight": words(codes).T, "qzeros": words(torch.full_like(scales, 7))}
        stored["g_idx"] = torch.arange(weight.shape[1], dtype=torch.int32) // GROUP
    return stored | {"scales": scales}


@pytest.mark.parametrize("method", OPTIONS)
def test_the_generic_executor_gives_the_unpacked_weights_logits(device, tmp_path, method):
    plain = base_model(dtype=torch.float16, hidden_size=GROUP, intermediate_size=2 * GROUP)
    tensors = plain.state_dict()
    for key in [key for key in tensors if "_proj" in key]:
        tensors |= {key.replace("weight", name): part for name, part in packed(tensors.pop(key), method).items()}
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, tmp_path / "model.safetensors")
    quantization = {"quant_method": method, "bits": 4, "group_size": GROUP, **OPTIONS[method]}
    type(plain.config)(**plain.config.to_dict(), quantization_config=quantization).save_pretrained(tmp_path)

    model = adapt(AutoModelForCausalLM.from_pretrained(tmp_path, device_map={"": device}, dtype=torch.bfloat16))
    set_peft_model_state_dict(model, get_peft_model_state_dict(exact := adapt(plain.float().to(device))))
    expected = generate(exact, batch(device=device), 4, experts="1", adafuse_strategy="off")
    ours = generate(model, batch(device=device), 4, experts="1", logits_processor=[Dictate(expected.sequences)])
    assert distance(logits_of(ours), logits_of(expected)) < 0.03
    assert ran(model) == ("gather", True, True, False), last_decode(model)
