"""Imported experts against their sources under stock PEFT."""

import shutil

import pytest
import torch
from loras import VARIED, logits, save_lora, save_varied, stock, stock_mix
from peft import PeftModel
from tiny import base_model, batch, distance, fingerprint, seeing_base, with_images
from transformers import AutoModelForCausalLM

from peft_adafuse import fit_router, freeze_experts, from_loras, last_decode

pytestmark = pytest.mark.filterwarnings("ignore:.*run before the router")
GREEDY = {"max_new_tokens": 6, "do_sample": False}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return save_varied(tmp_path_factory.mktemp("loras"))


@pytest.fixture
def model(sources):
    return from_loras(base_model(), sources).eval()


def trainable(model):
    return {name.rpartition(".adafuse_")[2] for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize("router_input", ["context", "token"])
def test_each_pinned_expert_is_its_source(sources, router_input):
    model = from_loras(base_model(), sources, router_input=router_input).eval()
    for name, source in sources.items():
        assert distance(logits(model, experts=name), logits(stock(source))) < 1e-5
        assert distance(logits(base_model()), logits(stock(source))) > 0.05


@pytest.mark.parametrize("family", ["gpt2", "opt", "gpt_neox", "phi3", "falcon", "qwen3"])
def test_other_families(tmp_path, family):
    options = {"fan_in_fan_out": family == "gpt2"}
    sources = {str(r): save_lora(tmp_path / str(r), r, base_model(family), r=r, **options) for r in (2, 5)}
    model = from_loras(base_model(family), sources).eval()
    for name, source in sources.items():
        assert distance(logits(model, experts=name), logits(stock(source, base_model(family)))) < 1e-5


def test_a_vision_tower_that_training_never_reached_is_passed_over(tmp_path):
    source = save_lora(tmp_path, base=seeing_base(), target_modules=["q_proj"], init_lora_weights=True)
    trained = stock(source, seeing_base())
    for name, weight in trained.named_parameters():
        if "lora_B" in name and "vision" not in name:
            weight.data.normal_(std=0.1)
    trained.save_pretrained(tmp_path)
    model = from_loras(seeing_base(), {"a": source}).eval()
    assert distance(logits(model, with_images()), logits(trained, with_images())) < 1e-5
    assert model.peft_config["default"].format_version == 1


def test_a_bf16_base_is_as_close_to_fp32_as_stock_peft(sources):
    exact = logits(stock(sources["sql"]))
    ours = logits(from_loras(base_model().bfloat16(), sources).eval(), experts="sql")
    assert distance(ours, exact) < 1.5 * distance(logits(stock(sources["sql"], base_model().bfloat16())), exact)


def test_mixes_add_the_products(model, sources):
    mix = {"sql": 0.5, "bash (v2.1)": -0.7, "数学": 1.2, "upper": 0.1}
    assert distance(logits(model, experts=mix), logits(stock_mix(sources, mix))) < 1e-5


def test_it_loads_with_the_sources_deleted(tmp_path):
    base_model().save_pretrained(tmp_path / "base")
    sources = save_varied(tmp_path / "sources")
    expected = {name: logits(stock(source)) for name, source in sources.items()}
    from_loras(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), sources).save_pretrained(tmp_path / "saved")
    shutil.rmtree(tmp_path / "sources")
    by_peft = PeftModel.from_pretrained(base_model(), tmp_path / "saved", is_trainable=True).eval()
    for loaded in (by_peft, AutoModelForCausalLM.from_pretrained(tmp_path / "saved")):
        for name in VARIED:
            assert distance(logits(loaded, experts=name), expected[name]) < 1e-5
        with pytest.raises(ValueError, match=r"`fit_router`.*`experts=`"):
            loaded.generate(**batch(), **GREEDY)
    assert trainable(by_peft) == {"router.default.weight", "router.default.bias"}


def test_experts_stay_frozen_until_the_user_says(model, tmp_path):
    router = {"router.default.weight", "router.default.bias"}
    model.set_adapter("default")
    with model.disable_adapter():
        pass
    model.train()
    assert trainable(model) == router
    freeze_experts(model, False)
    model.set_adapter("default")
    everything = router | {"A.default.weight", "B.default.weight"}
    assert trainable(model) == everything
    model.save_pretrained(tmp_path)
    assert trainable(PeftModel.from_pretrained(base_model(), tmp_path, is_trainable=True)) == everything
    freeze_experts(model)
    assert trainable(model) == router


def test_training_leaves_the_padding_zero(model):
    freeze_experts(model, False)
    inputs = batch()
    model(**inputs, labels=inputs["input_ids"], experts=dict.fromkeys(VARIED, 1.0)).loss.backward()
    layer = model.get_base_model().model.layers[1].mlp.down_proj
    assert layer.setup("default").ranks == (4, 0, 9, 0)
    for bank in (layer.adafuse_A, layer.adafuse_B):
        assert bank["default"].weight.grad.any(-1).sum(-1).tolist() == [4, 0, 9, 0]


def test_one_lora_needs_no_router(sources):
    model = from_loras(base_model(), {"only": sources["sql"]}).eval()
    assert not any("router" in name for name, _ in model.named_parameters())
    assert torch.equal(model.generate(**batch(), **GREEDY), stock(sources["sql"]).generate(**batch(), **GREEDY))


def test_it_says_which_layers_the_token_router_cannot_reach(sources):
    config = (model := from_loras(base_model(), sources)).peft_config["default"]
    with pytest.warns(UserWarning, match=r"layers.0.self_attn.k_proj.*only on pinned routes"):
        fit_router(model, {name: batch(seed=seed) for seed, name in enumerate(sources)}, route_by="token")
    assert (config.top_k, config.router_input, config.router_aux_loss_coef) == (2, "context", 0)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3, "num_return_sequences": 2}, {"adafuse_strategy": "gather"}])
def test_generate_by_row(model, sources, options, graph_device):
    fit_router(model, {name: batch(seed=seed) for seed, name in enumerate(sources)}, route_by="token")
    rows, inputs = ["sql", {"数学": 1.0, "upper": -0.5, "sql": 0.3}, {}, None], batch(4, device=graph_device)
    references = [stock(sources["sql"]), stock_mix(sources, rows[1]), base_model(), model]
    output = model.to(graph_device).generate(**inputs, experts=rows, **GREEDY, **options)
    assert last_decode(model).graph
    options = {key: value for key, value in options.items() if key != "adafuse_strategy"}
    for row, (reference, ours) in enumerate(zip(references, output.chunk(4), strict=True)):
        alone = {key: value[row : row + 1] for key, value in inputs.items()}
        assert torch.equal(ours, reference.to(graph_device).generate(**alone, **GREEDY, **options))


@pytest.mark.parametrize(
    ("loras", "config", "message"),
    [
        ({}, {}, "takes a dict"),
        (["a"], {}, "takes a dict"),
        (None, {"r": 4}, "doesn't take `r`"),
        (None, {"top_k": 9}, "`top_k` must be"),
    ],
)
def test_bad_arguments_leave_the_base_alone(sources, loras, config, message):
    before = fingerprint(base := base_model())
    with pytest.raises(ValueError, match=message):
        from_loras(base, sources if loras is None else loras, **config)
    assert fingerprint(base) == before
