"""Bases that are offloaded, spread over devices, or not loaded yet."""

import pytest
import torch
from accelerate import cpu_offload, init_empty_weights
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from peft import PeftModel
from tiny import FAMILIES, OTHER_FAMILIES, adapt, base_model, batch, distance, labelled, trainable
from transformers import AutoModelForCausalLM


def spread(folder, first, second, rest="cpu"):
    if not (folder / "base").exists():
        base_model().save_pretrained(folder / "base")
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], rest)
    places |= {"model.layers.0": first, "model.layers.1": second}
    options = {"device_map": places, "offload_folder": folder / "offload", "use_kernels": False}
    return AutoModelForCausalLM.from_pretrained(folder / "base", **options)


def assert_same_outputs(model, expected, device="cpu"):
    for experts in (None, ["1", None]):
        logits = model(**batch(device=device), experts=experts).logits
        assert distance(logits, expected(**batch(), experts=experts).logits) < 1e-5
    tokens = model.generate(**batch(device=device), max_new_tokens=3)
    assert torch.equal(tokens.cpu(), expected.generate(**batch(), max_new_tokens=3))


LAYOUTS = [
    ("disk", "cpu", "cpu"),
    ("cpu", "disk", "cpu"),
    pytest.param(("cpu", 0, 0), marks=pytest.mark.gpu),
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("loader", ["peft", "transformers"])
def test_loading_onto_an_offloaded_base(layout, loader, tmp_path):
    expected = adapt(base_model())
    expected.save_pretrained(tmp_path / "adapter")
    model = spread(tmp_path, *layout)
    if loader == "peft":
        model = PeftModel.from_pretrained(model, tmp_path / "adapter")
    else:
        model.load_adapter(str(tmp_path / "adapter"))
    assert_same_outputs(model, expected, "cuda" if 0 in layout else "cpu")


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_new_adapter_on_an_offloaded_base_trains_and_saves(layout, tmp_path):
    model, expected = adapt(spread(tmp_path, *layout)), adapt(base_model())
    device = "cuda" if 0 in layout else "cpu"
    assert_same_outputs(model, expected, device)
    model.train()(**labelled(batch(device=device))).loss.backward()
    expected.train()(**labelled(batch())).loss.backward()
    assert distance(trainable(model, "grad"), trainable(expected, "grad")) < 1e-4
    model.save_pretrained(tmp_path / "adapter")
    assert_same_outputs(PeftModel.from_pretrained(base_model(), tmp_path / "adapter"), expected.eval())


def test_saved_modules_cannot_be_offloaded(tmp_path):
    expected = adapt(base_model(), modules_to_save=["post_attention_layernorm"])
    expected.save_pretrained(tmp_path / "adapter")
    base = spread(tmp_path, "cpu", "disk")
    with pytest.raises(ValueError, match=r"layers\.1\.post_attention_layernorm.*must not offload"):
        PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert torch.equal(base(**batch()).logits, base_model()(**batch()).logits)
    assert base.hf_device_map["model.layers.1"] == "disk"


def test_offloading_the_experts_too():
    model = cpu_offload(adapt(base_model()), torch.device("cpu"))
    assert all(parameter.is_meta for parameter in model.parameters())
    assert_same_outputs(model, adapt(base_model()))


@pytest.mark.gpu
def test_blocks_that_run_on_different_devices():
    """Offloaded blocks all run on one GPU. These don't, as with two GPUs, so the route has to cross over."""
    model, expected = adapt(base_model()).train(), adapt(base_model()).train()
    add_hook_to_module(model.get_decoder().layers[1].cuda(), AlignDevicesHook("cuda", io_same_device=True))
    for each in (model, expected):
        each(**labelled(batch()), experts=["1", None], use_cache=False).loss.backward()
    for actual, wanted in zip(model.parameters(), expected.parameters(), strict=True):
        assert not actual.requires_grad or distance(actual.grad, wanted.grad) < 1e-4


@pytest.mark.parametrize("family", [*FAMILIES, *OTHER_FAMILIES])
def test_a_meta_device_base_gets_the_same_adapter(family):
    expected, config = adapt(base_model(family)), base_model(family).config
    with torch.device("meta"):
        base = AutoModelForCausalLM.from_config(config)
    model = adapt(base)
    assert model.peft_config["default"].to_dict() == expected.peft_config["default"].to_dict()
    assert all(parameter.is_meta for parameter in model.parameters())


def test_an_empty_model_can_be_filled_afterwards():
    expected, config = adapt(base_model()), base_model().config
    with init_empty_weights():
        base = AutoModelForCausalLM.from_config(config)
    model = adapt(base)
    model.load_state_dict(expected.state_dict(), assign=True)
    assert_same_outputs(model, expected)


def test_a_rank_whose_weights_are_still_zero_finds_the_same_router():
    """As under FSDP's `cpu_ram_efficient_loading`."""
    base = base_model()
    for parameter in base.parameters():
        parameter.data.zero_()
    assert adapt(base).peft_config["default"].to_dict() == adapt(base_model()).peft_config["default"].to_dict()
