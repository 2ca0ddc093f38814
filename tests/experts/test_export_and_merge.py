"""A mix as a plain LoRA, or folded into the base."""

import json
import subprocess
import sys

import pytest
import torch
from loras import logits, save_varied, stock, stock_mix
from tiny import adapt, base_model, batch, distance, fingerprint
from transformers import AutoModelForCausalLM

from peft_adafuse import export_lora, from_loras

pytestmark = pytest.mark.filterwarnings("ignore:.*run before the router")
MIX = {"sql": 0.6, "数学": -0.4, "upper": 1.5}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return save_varied(tmp_path_factory.mktemp("loras"))


@pytest.fixture
def model(sources):
    return from_loras(base_model(), {**sources, "twin": sources["sql"]}).eval()


def changes(lora):
    return {n: m.get_delta_weight("default") for n, m in lora.named_modules() if hasattr(m, "get_delta_weight")}


@pytest.mark.parametrize("mix", [MIX, {"upper": 1}, {"bash (v2.1)": 2}, {}, {"sql": 1, "twin": -1}], ids=str)
def test_export_and_merge_equal_the_sum_of_the_sources(model, sources, tmp_path, mix):
    expected = logits(stock_mix({**sources, "twin": sources["sql"]}, mix))
    assert export_lora(model, mix, tmp_path) == 0
    assert distance(logits(stock(tmp_path)), expected) < 1e-5
    merged = model.merge_and_unload(experts=mix)
    assert distance(logits(merged), expected) < 1e-5
    assert [name for name, _ in merged.named_modules()] == [name for name, _ in base_model().named_modules()]
    assert "generate" not in vars(merged)


@pytest.mark.slow
def test_an_export_loads_without_us(model, tmp_path):
    base_model().save_pretrained(tmp_path / "base")
    export_lora(model, MIX, tmp_path / "lora")
    config = json.loads((tmp_path / "lora/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["rank_pattern"], config["modules_to_save"]) == (13, 13, {}, None)
    program = (
        "import sys, torch, peft, transformers\n"
        "model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained('base'), 'lora')\n"
        "torch.save(model(torch.arange(3, 9)[None]).logits, 'logits')\n"
        "assert 'peft_adafuse' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    ours = logits(model, {"input_ids": torch.arange(3, 9)[None]}, experts=MIX)
    assert distance(torch.load(tmp_path / "logits"), ours) < 1e-5


@pytest.mark.parametrize("rank", [1, 5, 100])
def test_a_cut_is_the_best_of_its_rank_and_reports_its_error(model, tmp_path, rank):
    export_lora(model, MIX, tmp_path / "exact")
    error = export_lora(model, MIX, tmp_path / "cut", rank=rank)
    exact, cut = changes(stock(tmp_path / "exact")), changes(loaded := stock(tmp_path / "cut"))
    total = sum(change.square().sum() for change in exact.values())
    measured = sum((cut[name] - change).square().sum() for name, change in exact.items())
    least = sum(torch.linalg.svdvals(change)[rank:].square().sum() for change in exact.values())
    assert loaded.peft_config["default"].r == min(rank, 13)
    assert error == pytest.approx((measured / total).sqrt().item(), abs=1e-5)
    assert error == pytest.approx((least / total).sqrt().item(), abs=1e-5)


def test_cutting_a_mix_that_cancels_gives_the_base(model, tmp_path):
    assert export_lora(model, {"sql": 0.3, "twin": -0.3}, tmp_path, rank=2) == 0
    assert torch.equal(logits(stock(tmp_path)), logits(base_model()))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"modules_to_save": ["lm_head", "post_attention_layernorm"], "use_rslora": True}),
        ("llama", {"trainable_token_indices": [4, 9, 20], "layers_to_transform": [1], "target_modules": ["v_proj"]}),
        ("gpt2", {"alpha_pattern": {"c_fc": 20}}),
    ],
)
def test_trained_adapters_carry_their_other_modules(tmp_path, family, config):
    model, mix = adapt(base_model(family), **config), {"1": 0.7, "3": 0.3}
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    inputs = {"input_ids": torch.arange(3, 24)[None]}
    expected = logits(model, inputs, experts=mix)
    export_lora(model, mix, tmp_path / "lora")
    assert distance(logits(stock(tmp_path / "lora", base_model(family)), inputs), expected) < 1e-5
    model.merge_and_unload(experts=mix).save_pretrained(tmp_path / "merged")
    assert distance(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), inputs), expected) < 1e-5


def test_one_expert_merges_as_a_lora_does(sources):
    merged = from_loras(base_model(), {"only": sources["sql"]}).merge_and_unload()
    assert distance(logits(merged), logits(stock(sources["sql"]))) < 1e-5


def test_refusals_lose_nothing(model, tmp_path):
    model.save_pretrained(tmp_path)
    before, files = fingerprint(model), {file: file.read_bytes() for file in tmp_path.iterdir()}
    for refused, message in {
        lambda: model.merge_and_unload(): "Name one mix",
        lambda: model.merge_and_unload(experts=["sql", "upper"]): "Name one mix",
        lambda: model.merge_and_unload(experts="nope"): "Unknown expert",
        lambda: model.merge_and_unload(experts={"upper": 1e300}, safe_merge=True): "NaN or infinite",
        lambda: model.merge_and_unload(experts="sql", adapter_names=["other"]): "active adapter",
        lambda: export_lora(model, None, tmp_path / "new"): "Name one mix",
        lambda: export_lora(model, "sql", tmp_path / "new", rank=0): "`rank` must be",
        lambda: export_lora(model, "sql", tmp_path): "type ADAFUSE",
    }.items():
        with pytest.raises(ValueError, match=message):
            refused()
    assert fingerprint(model) == before
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == files
    model.generate(**batch(), experts="sql", max_new_tokens=2)


def test_a_quantized_base_exports_but_does_not_merge(sources, tmp_path):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(base := base_model(), quantization.Int8WeightOnlyConfig())
    model = from_loras(base, sources)
    with pytest.raises(ValueError, match=r"quantized.*`export_lora`"):
        model.merge_and_unload(experts="sql")
    export_lora(model, "sql", tmp_path)
    assert distance(logits(stock(tmp_path)), logits(stock(sources["sql"]))) < 1e-5
