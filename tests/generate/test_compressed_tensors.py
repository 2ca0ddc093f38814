"""Checkpoints that compressed-tensors wrote, loaded by Transformers."""

import pytest
import torch
from paths import Dictate, generate, logits_of, ran
from quantizers import product_of_rows
from tiny import adapt, base_model, batch, distance
from transformers import AutoModelForCausalLM, CompressedTensorsConfig
from transformers.integrations import compressed_tensors as integration
from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer

from peft_adafuse import last_decode
from peft_adafuse.tuner.state import find_state

library = pytest.importorskip("compressed_tensors")
quantization = pytest.importorskip("compressed_tensors.quantization")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:You passed `quantization_config`")]


def loaded(scheme, folder, device, **options):
    plain = base_model(dtype=torch.bfloat16, hidden_size=128, intermediate_size=128)
    config = quantization.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(plain, config)
    for layer in plain.modules():
        if (scales := getattr(layer, "weight_scale", None)) is not None:
            scales.data = layer.weight.data.view(*scales.shape, -1).abs().amax(-1) / (7 if scheme == "W4A16" else 448)
    compressor = library.ModelCompressor.from_pretrained_model(plain)
    compressor.compress_model(plain)
    plain.save_pretrained(folder)
    compressor.update_config(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, device_map={"": device}, **options)
    for parameter in model.parameters():  # on a CPU they lie in the mapped file, at any address
        parameter.data = parameter.data.clone()
    return adapt(model)


def distance_from_stock(model):
    inputs = batch(2, device=model.device)
    theirs = generate(model, inputs, 3, experts="1", adafuse_strategy="off")
    ours = generate(model, inputs, 3, experts="1", logits_processor=[Dictate(theirs.sequences)])
    return distance(logits_of(ours), logits_of(theirs))


def test_fp8_that_stays_in_fp8_is_fused(device, tmp_path, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(CompressedTensorsHfQuantizer, "validate_environment", lambda *args, **options: None)
        monkeypatch.setattr(CompressedTensorsHfQuantizer, "use_fp8_kernel", True, raising=False)
        monkeypatch.setattr(integration, "_scaled_mm_rowwise", product_of_rows)
    model = loaded(
        "FP8_DYNAMIC", tmp_path, device, quantization_config=CompressedTensorsConfig(use_optimized_inference=True)
    )
    assert distance_from_stock(model) < 0.15  # the library rounds each layer's input to FP8
    assert ran(model) == ("gather", True, True, True), last_decode(model)
    assert {layer.weight.dtype for layer in find_state(model).layers} == {torch.float8_e4m3fn}


def test_weights_that_the_library_offloads_are_left_to_the_stock_loop(graph_device, tmp_path):
    model = loaded("W4A16", tmp_path, graph_device)
    model.get_output_embeddings()._parameters.offload_device = torch.device("meta")
    generate(model, batch(device=graph_device), 2)
    assert "offloaded" in last_decode(model).reason
