"""Tiny quantized models in each library's own layers, and plain twins with the weights that those stand for."""

import copy

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TorchAoConfig
from transformers.integrations import compressed_tensors, finegrained_fp8

FP8, FP8_MAX = torch.float8_e4m3fn, 448


def quantized(kind, plain, folder, device, monkeypatch, kept=(), **options):
    """`plain` with the linear layers of its blocks in `kind`, and its twin in fp32. Those in `kept` stay plain."""
    if kind in ("fp8_blocks", "fp8_rows"):
        model = copy.deepcopy(plain).to(device)
        for name, layer in list(model.model.layers.named_modules()):
            if isinstance(layer, nn.Linear) and not name.endswith(kept):
                model.model.layers.set_submodule(name, _in_fp8(layer, kind))
        monkeypatch.setattr(finegrained_fp8, "fp8_linear", _product_of_blocks)  # the real one is on the Hub
        if device.type == "cpu":
            monkeypatch.setattr(compressed_tensors, "_scaled_mm_rowwise", product_of_rows)
    else:
        plain.save_pretrained(folder)
        if kept:
            options["llm_int8_skip_modules"] = ["lm_head", *kept]
        config = _config(kind, plain.dtype, options)
        model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map={"": device})
        for parameter in model.parameters():  # on a CPU they lie in the mapped file, at any address
            if type(parameter) is nn.Parameter:
                parameter.data = parameter.data.clone()
    twin = copy.deepcopy(plain).to(device).float()
    for name, layer in model.named_modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):  # that path downloads a kernel, and differs by CPU
            layer.support_avx512bf16_for_cpu = False
        if isinstance(layer, nn.Linear):
            twin.get_submodule(name).weight.data = _values(layer).float().contiguous()
    return model, twin


def _config(kind, dtype, options):
    if kind == "int4":
        torchao = pytest.importorskip("torchao.quantization")
        return TorchAoConfig(torchao.Int4WeightOnlyConfig(int4_packing_format="tile_packed_to_4d", **options))
    pytest.importorskip("bitsandbytes")
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, **{"bnb_4bit_compute_dtype": dtype} | options
    )


def _in_fp8(plain, kind):
    weight, sizes, has_bias = plain.weight.data.float(), (plain.in_features, plain.out_features), plain.bias is not None
    if kind == "fp8_rows":
        layer = compressed_tensors.CompressedTensorsFP8Linear(*sizes, has_bias)
        scales = weight.abs().amax(1, keepdim=True) / FP8_MAX
        layer.weight_scale.data = scales.view(1, -1)
    else:
        layer = finegrained_fp8.FP8Linear(*sizes, (128, 128), has_bias=has_bias)
        largest = nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0]
        layer.weight_scale_inv.data = largest / FP8_MAX * (1 + torch.rand_like(largest))
        scales = _spread(layer.weight_scale_inv, weight)
    layer.weight, layer.bias = nn.Parameter((weight / scales).to(FP8), requires_grad=False), plain.bias
    return layer


def _spread(scales, weight):
    return scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weight), : weight.shape[1]]


def _product_of_blocks(x, weight, scales, block_size, bias=None, *args, **kwargs):
    """It rounds the input to FP8 too, as Transformers' kernel does."""
    size = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-9) / FP8_MAX
    y = (x / size).to(FP8).float() * size @ (weight.float() * _spread(scales, weight)).T
    return (y if bias is None else y + bias).to(x.dtype)


def product_of_rows(x, weight, scale_a, scale_b, out_dtype, bias):
    return (x.float() @ weight.float() * scale_a * scale_b + (0 if bias is None else bias)).to(out_dtype)


def _values(layer):
    weight = layer.weight
    if (state := getattr(weight, "quant_state", None)) is not None:
        (state := copy.copy(state)).dtype = torch.float32
        return pytest.importorskip("bitsandbytes").functional.dequantize_4bit(weight.data, state)
    if weight.dtype == FP8:
        by_rows = hasattr(layer, "weight_scale")
        return weight.float() * (layer.weight_scale.T if by_rows else _spread(layer.weight_scale_inv, weight)).detach()
    identity = torch.eye(layer.in_features, dtype=weight.dtype, device=weight.device)
    return nn.functional.linear(identity, weight).detach().T
