"""Loading over an existing adapter, and files that change while they are loaded."""

import os
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from tiny import adapt, base_model, batch, fingerprint

from peft_adafuse import AdaFuseConfig, ExpertPool, adapter_drop, from_loras, quantize_experts
from peft_adafuse.experts.importing import base_view
from peft_adafuse.saving import files
from peft_adafuse.tuner import model as tuner

WEIGHTS = "adapter_model.safetensors"


def logits(model, **options):
    return model(**batch(), **options).logits


def trains(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


def changed(change, **options):
    change(model := adapt(base_model(), 7, **options))
    return model


SAVED = {
    "names and scale": lambda: adapt(base_model(), 7, expert_names=list("abcd"), lora_alpha=2),
    "top_k": lambda: adapt(base_model(), 7, top_k=1),
    "shape": lambda: adapt(base_model(), 7, num_experts=3, r=2, target_modules=["up_proj"], router_input="token"),
    "kind": lambda: adapt(base_model(), 7, expert_type="parallel"),
    "head": lambda: adapt(base_model(), 7, modules_to_save=["lm_head"]),
    "quantized": lambda: changed(lambda model: quantize_experts(model, 8)),
    "dropped": lambda: changed(lambda model: adapter_drop(model, [1])),
}


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("live", [{}, {"modules_to_save": ["norm"], "lora_alpha": 1}])
@pytest.mark.parametrize("kind", SAVED)
def test_the_saved_configuration_comes_with_the_weights(kind, live, tmp_path):
    (saved := SAVED[kind]()).save_pretrained(tmp_path / "first")
    model = adapt(base_model(), **live)
    model.generate(**batch(), max_new_tokens=2)
    model.load_adapter(tmp_path / "first", "default")
    name = saved.peft_config["default"]._names[1]
    assert torch.equal(logits(model), logits(saved))
    assert torch.equal(logits(model, experts=name), logits(saved, experts=name))
    assert torch.equal(model.generate(**batch(), max_new_tokens=4), saved.generate(**batch(), max_new_tokens=4))
    assert trains(model) == trains(saved)
    model.save_pretrained(tmp_path / "second")
    assert torch.equal(logits(PeftModel.from_pretrained(base_model(), tmp_path / "second")), logits(saved))


@pytest.mark.parametrize("kind", SAVED)
def test_a_failed_load_leaves_the_old_adapter(kind, tmp_path):
    SAVED[kind]().save_pretrained(tmp_path)
    (tmp_path / WEIGHTS).write_bytes(b"")
    model = adapt(base_model(), modules_to_save=["lm_head"])
    before, expected = fingerprint(model), logits(model)
    with pytest.raises(ValueError, match=WEIGHTS):
        model.load_adapter(tmp_path, "default")
    assert fingerprint(model) == before and torch.equal(logits(model), expected)


@pytest.mark.parametrize("name", ["default", "other"])
def test_the_other_adapter_and_the_active_one_stay(name, tmp_path):
    (saved := SAVED["names and scale"]()).save_pretrained(tmp_path)
    model = adapt(base_model())
    model.add_adapter("other", AdaFuseConfig(init_weights=False))
    before, trained, parameters = logits(model), trains(model), set(model.parameters())
    model.load_adapter(tmp_path, name)
    assert model.active_adapter == "default" and trains(model) == trained
    assert torch.equal(logits(model), logits(saved) if name == "default" else before)
    assert {parameter for parameter in model.parameters() if parameter.requires_grad} <= parameters
    model.set_adapter(name)
    assert torch.equal(logits(model), logits(saved))


@pytest.mark.parametrize("has_config", [True, False])
def test_a_checkpoint_keeps_the_runs_settings(has_config, tmp_path):
    (saved := adapt(base_model(), 7)).save_pretrained(tmp_path)
    if not has_config:
        (tmp_path / "adapter_config.json").unlink()
    model = adapt(base_model(), router_aux_loss_coef=0.5)
    model.load_adapter(tmp_path, "default")
    assert torch.equal(logits(model), logits(saved)) and model.peft_config["default"].router_aux_loss_coef == 0.5


def test_transformers_replaces_the_adapter_or_refuses(tmp_path):
    (saved := SAVED["names and scale"]()).save_pretrained(tmp_path)
    base = adapt(base_model()).get_base_model()
    base.load_adapter(str(tmp_path))
    assert torch.equal(logits(base, experts="b"), logits(saved, experts="b"))
    before = fingerprint(base)
    with pytest.raises(ValueError, match="already exists"):
        base.load_adapter(str(tmp_path))
    assert fingerprint(base) == before


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's maps")
@pytest.mark.parametrize(
    ("is_lora", "load"),
    [
        (False, lambda path: PeftModel.from_pretrained(base_model(), path, low_cpu_mem_usage=True)),
        (False, lambda path: adapt(base_model()).load_adapter(path, "default")),
        (False, lambda path: base_model().load_adapter(path)),
        (True, lambda path: from_loras(base_model(), {"a": path})),
        (True, lambda path: logits(ExpertPool(base_model(), {"a": path}, max_resident=1), experts="a")),
    ],
)
def test_no_loader_maps_the_weights(is_lora, load, tmp_path, monkeypatch):
    (get_peft_model(base_model(), LoraConfig()) if is_lora else adapt(base_model())).save_pretrained(tmp_path)
    owner, name = (base_view, "is_finite") if is_lora else (tuner, "check_weights")
    check, mapped = getattr(owner, name), []

    def look_at_maps(*args):
        mapped.append(str(tmp_path) in Path("/proc/self/maps").read_text())
        return check(*args)

    monkeypatch.setattr(owner, name, look_at_maps)
    load(str(tmp_path))
    assert mapped and not any(mapped)


def test_a_file_that_is_written_to_during_the_read_is_refused(tmp_path, monkeypatch):
    (file := tmp_path / WEIGHTS).write_bytes(b"old")
    fstat = os.fstat

    def look_then_write(descriptor):
        status = fstat(descriptor)
        file.write_bytes(b"newer")
        return status

    monkeypatch.setattr(files.os, "fstat", look_then_write)
    with pytest.raises(OSError, match="written to while"):
        files.read_whole(file)
