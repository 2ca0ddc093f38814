"""Reading an adapter for vLLM, which needs no vLLM."""

import dataclasses
import subprocess
import sys

import pytest
import torch
from loras import edit_config, edit_weights, save_varied
from peft import get_peft_model_state_dict
from tiny import adapt, base_model, distance

from peft_adafuse import AdaFuseConfig, adapter_drop, from_loras, quantize_experts
from peft_adafuse.vllm import adapter
from peft_adafuse.vllm.adapter import Adapter
from peft_adafuse.vllm.layer import JoinedExperts, Routing

UP = "model.layers.1.mlp.up_proj"
A, B = (f"base_model.model.{UP}.adafuse_{factor}.weight" for factor in "AB")


def change(banks, expert):
    return banks.b[expert].T @ banks.a[expert]


@pytest.mark.slow
def test_only_the_entry_point_imports_vllm():
    modules = "peft_adafuse.vllm, peft_adafuse.vllm.adapter, peft_adafuse.vllm.support, peft_adafuse.cli.main"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'vllm' not in sys.modules"], check=True)


@pytest.mark.parametrize(("bits", "error"), [(None, 1e-6), (8, 0.02), (4, 0.2)])
def test_scales_quantized_banks_and_dropped_blocks(tmp_path, bits, error):
    model = adapt(base_model(), alpha_pattern={"up_proj": 10})
    saved = {key: tensor.clone() for key, tensor in get_peft_model_state_dict(model).items()}
    if bits:
        quantize_experts(model, bits)
    adapter_drop(model, [0])
    model.save_pretrained(tmp_path)
    routed, pinned = Adapter.read(tmp_path), Adapter.read(tmp_path, {"0": 2, "3": -1})
    expected = 2.5 * saved[B].mT @ saved[A]
    assert distance(change(routed.banks[UP], 3), expected[3]) < error
    assert distance(change(pinned.banks[UP], 0), 2 * expected[0] - expected[3]) < error
    assert len(routed.banks) == 7 and all(".layers.1." in name for name in routed.banks)
    assert routed.router_module == "model.layers.0.self_attn.o_proj" and pinned.router is None


def test_an_unfitted_router_is_refused_unless_experts_are_pinned(tmp_path):
    loras = save_varied(tmp_path)
    from_loras(base_model(), loras).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="router is untrained"):
        Adapter.read(tmp_path)
    assert set(Adapter.read(tmp_path, "upper").banks) == {UP.replace("up_", "gate_"), "model.layers.1.self_attn.k_proj"}
    with pytest.raises(ValueError, match="holds for every request"):
        Adapter.read(tmp_path, ["sql", "upper"])
    with pytest.raises(ValueError, match="--enable-lora"):
        Adapter.read(loras["sql"])


def test_a_mixture_that_routes_by_turn_is_refused_unless_experts_are_pinned(tmp_path):
    adapt(base_model()).save_pretrained(tmp_path)
    edit_config(tmp_path, route_by="turn", format_version=3)
    with pytest.raises(ValueError, match=r"routes by turn.*--middleware.*--route-by token"):
        Adapter.read(tmp_path)
    assert UP in Adapter.read(tmp_path, "1").banks


@pytest.mark.parametrize(
    "feature", [{"expert_type": "houlsby"}, {"modules_to_save": ["lm_head"]}, {"trainable_token_indices": [3]}]
)
def test_other_features_are_refused_by_name(tmp_path, feature):
    adapt(base_model(), **feature).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"doesn't serve `{next(iter(feature))}="):
        Adapter.read(tmp_path)


def test_a_field_that_the_format_gains_is_refused(tmp_path, monkeypatch):
    later = dataclasses.make_dataclass("Later", [("gain", float, 1.0)], bases=(AdaFuseConfig,))
    monkeypatch.setattr(adapter, "AdaFuseConfig", later)
    adapt(base_model()).save_pretrained(tmp_path)
    assert UP in Adapter.read(tmp_path).banks
    edit_config(tmp_path, gain=0.0)
    with pytest.raises(ValueError, match="doesn't serve `gain=0"):
        Adapter.read(tmp_path)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda weights: weights | {"lm_head.weight": torch.ones(2)}, "also hold 'lm_head.weight'"),
        (lambda weights: {key: tensor for key, tensor in weights.items() if key != B}, f"lack `{UP}.adafuse_B"),
        (lambda weights: weights | {A: weights[A][:3]}, r"shape \[3, 4, 64\]"),
        (lambda weights: weights | {A: weights[A] / 0}, "NaN or infinite"),
    ],
)
def test_damaged_weights_are_refused(tmp_path, edit, cause):
    adapt(base_model()).save_pretrained(tmp_path)
    edit_weights(tmp_path, edit)
    with pytest.raises(ValueError, match=cause):
        Adapter.read(tmp_path)


def test_a_mix_too_large_for_the_models_dtype_is_refused(tmp_path):
    adapt(base_model()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"too large for torch\.float16"):
        JoinedExperts(UP, [Adapter.read(tmp_path, {"0": 1e9}).banks[UP]], Routing(None, "cpu", torch.float16, False))
