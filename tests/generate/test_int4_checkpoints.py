"""GPTQ, AWQ and compressed-tensors checkpoints, packed here, against the same weights unpacked.

The first two need `gptqmodel`, which CI doesn't install.
"""

import pytest
import torch
from paths import Dictate, generate, logits_of, ran
from peft import PeftModel
from safetensors.torch import save_file
from tiny import adapt, base_model, batch, distance, labelled
from transformers import AutoModelForCausalLM, GenerationConfig

from peft_adafuse import last_decode

pytestmark = pytest.mark.slow

GROUP = 128


def gptq(**options):
    return {"quant_method": "gptq", "bits": 4, "group_size": GROUP, **options}


def awq(**options):
    return {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm", **options}


def compressed(**options):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP, **options}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "compressed"}
    return config | {"ignore": ["lm_head"], "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}


FORMATS = {
    "gptq on marlin": gptq(sym=True, desc_act=False, backend="gptq_marlin"),
    "gptq on marlin, reordered": gptq(sym=True, desc_act=True, backend="gptq_marlin"),
    "gptq, asymmetric": gptq(sym=False, desc_act=True, checkpoint_format="gptq_v2"),  # a GPU gets ExLlama's kernels
    "gptq on triton": gptq(sym=True, desc_act=True, backend="gptq_triton"),
    "gptq on triton, asymmetric": gptq(sym=False, desc_act=True, checkpoint_format="gptq_v2", backend="gptq_triton"),
    "gptq on torch": gptq(sym=True, desc_act=True, backend="gptq_torch"),
    "awq": awq(),  # a GPU gets Marlin's
    "awq on torch": awq(backend="torch_awq"),
    "awq on triton": awq(backend="gemm_triton"),
    "compressed": compressed(symmetric=True, actorder="weight"),
    "compressed, asymmetric": compressed(symmetric=False),
    "compressed, reordered": compressed(symmetric=True, actorder="group"),
}


def words(codes, order=range(8)):
    """Eight codes of the last dimension in each int32."""
    return (codes.long().unflatten(-1, (-1, 8))[..., list(order)] << 4 * torch.arange(8)).sum(-1).int()


def packed(weight, config):
    """A layer's tensors in a checkpoint. `weight` becomes what they hold."""
    options = config.get("config_groups", {}).get("group_0", {}).get("weights", config)
    symmetric = options.get("sym") or options.get("symmetric")
    reordered = options.get("desc_act") or options.get("actorder") == "group"
    rows, columns = weight.shape
    groups = (torch.randperm(columns) if reordered else torch.arange(columns)) // GROUP
    scales = (0.006 * 2 ** (2 * torch.rand(rows, columns // GROUP))).bfloat16().float()
    zeros = torch.full_like(scales, 8) if symmetric else torch.randint_like(scales, 4, 12)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 15)
    weight.copy_((codes - zeros[:, groups]) * scales[:, groups])

    if config["quant_method"] == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        return {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order), "scales": scales.T.half()}
    if config["quant_method"] == "gptq":
        zeros = zeros if config.get("checkpoint_format") == "gptq_v2" else zeros - 1
        return {"qweight": words(codes).T, "qzeros": words(zeros.T), "scales": scales.T.half(), "g_idx": groups.int()}
    stored = {"weight_packed": words(codes), "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
    stored |= {} if symmetric else {"weight_zero_point": words(zeros.T).T}
    return stored | ({"weight_g_idx": groups.int()} if reordered else {})


@pytest.fixture(params=FORMATS)
def checkpoint(request, tmp_path, device):
    """What loads the checkpoint, and the plain model that it stands for, with an adapter that is saved beside it."""
    config = FORMATS[request.param]
    library = pytest.importorskip("compressed_tensors" if "compressed" in request.param else "gptqmodel")
    if " on " in request.param and device.type == "cpu":
        pytest.skip("these backends are for a GPU")
    if request.param == "compressed, reordered":
        try:
            library.quantization.QuantizationArgs(group_size=GROUP, actorder="group")
        except ValueError:
            pytest.skip("this compressed-tensors no longer loads such checkpoints")
    plain = base_model(hidden_size=2 * GROUP, intermediate_size=4 * GROUP, initializer_range=0.04)
    tensors = plain.state_dict()
    for key in [key for key in tensors if "_proj" in key]:
        tensors |= {key.replace("weight", name): part for name, part in packed(tensors.pop(key), config).items()}
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, tmp_path / "model.safetensors")
    type(plain.config)(**plain.config.to_dict(), quantization_config=config).save_pretrained(tmp_path)
    (exact := adapt(plain.to(device))).save_pretrained(tmp_path / "adapter")
    dtype = torch.float16 if device.type == "cuda" and "compressed" not in request.param else torch.bfloat16
    return lambda: AutoModelForCausalLM.from_pretrained(tmp_path, device_map={"": device}, dtype=dtype), exact


def test_a_saved_adapter_is_on_the_engine_from_its_first_call(device, tmp_path, checkpoint):
    load, exact = checkpoint
    model = PeftModel.from_pretrained(load(), tmp_path / "adapter")
    expected = generate(exact, batch(device=device), 4, experts="1", adafuse_strategy="off")
    ours = generate(model, batch(device=device), 4, experts="1", logits_processor=[Dictate(expected.sequences)])
    assert distance(logits_of(ours), logits_of(expected)) < 0.03
    path = ("gather", True, not any("Exllama" in type(layer).__name__ for layer in model.modules()), False)
    assert ran(model) == path, last_decode(model)
    model.generate_batch([[3, 4, 5], [6]], GenerationConfig(max_new_tokens=2, eos_token_id=-1))
    assert ran(model) == path, last_decode(model)


def test_a_new_adapter_gets_the_unpacked_weights_gradients(device, checkpoint):
    load, exact = checkpoint
    model, inputs = adapt(load()), labelled(batch(device=device))
    if not all(getattr(layer, "SUPPORTS_TRAINING", True) for layer in model.modules()):
        pytest.skip("this backend of gptqmodel can't train")
    for name, parameter in model.named_parameters():
        if "adafuse" in name:
            parameter.data.copy_(exact.get_parameter(name))
    gradients = []
    for one in (model, exact):
        one.train()(**inputs, experts="1").loss.backward()
        gradients.append(
            torch.cat([p.grad.flatten() for name, p in sorted(one.named_parameters()) if "adafuse_B" in name])
        )
    assert distance(*gradients) < 0.05
    assert distance(*(logits_of(generate(one, batch(device=device), 1, experts="1")) for one in (model, exact))) < 0.03
