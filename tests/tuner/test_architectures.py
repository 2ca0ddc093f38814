"""Every supported family, with default targets."""

import pytest
import torch
from peft import PeftModel
from per_token import PerToken
from tiny import (
    FAMILIES,
    OTHER_FAMILIES,
    adapt,
    base_model,
    batch,
    distance,
    labelled,
    seeing_base,
    trainable,
    with_images,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

from peft_adafuse import record_routing

CLOSE = 2e-5
_ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}
_LLAMA = ("model.layers.0.self_attn.o_proj", _ATTENTION | {"gate_proj", "up_proj", "down_proj"})
_NEOX = {"query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"}
EXPECTED = dict.fromkeys(FAMILIES, _LLAMA) | {
    "phi3": (_LLAMA[0], {"qkv_proj", "o_proj", "gate_up_proj", "down_proj"}),
    "gpt2": ("transformer.h.0.attn.c_proj", {"c_attn", "c_proj", "c_fc"}),
    "gpt_neox": ("gpt_neox.layers.0.attention.dense", _NEOX),
    "opt": ("model.decoder.layers.0.self_attn.out_proj", {"q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"}),
    "falcon": ("transformer.h.0.self_attention.dense", _NEOX),
    "mixtral": (_LLAMA[0], _ATTENTION),
    "jamba": ("model.layers.0.feed_forward.gate_proj", _LLAMA[1]),
    "gemma3": ("model.language_model.layers.0.self_attn.o_proj", _LLAMA[1]),
}
every_family = pytest.mark.parametrize("family", [*FAMILIES, *OTHER_FAMILIES])


@every_family
def test_default_targets_against_the_reference(family):
    model = adapt(base_model(family))
    config, (router, leaves) = model.peft_config["default"], EXPECTED[family]
    assert config.router_module == router
    assert {name.rpartition(".")[2] for name in config.expert_ranks} == leaves
    assert all(name.startswith(router.partition(".0.")[0]) for name in config.expert_ranks)
    eager = {"experts_implementation": "eager"}  # the grouped product of MoE blocks has no float64
    expected = PerToken(base_model(family, **eager), model, router)(**batch()).logits
    assert distance(model(**batch()).logits, expected) < CLOSE
    assert distance(base_model(family)(**batch()).logits, expected) > 0.05


@every_family
def test_cached_equals_uncached(family):
    model, inputs = adapt(base_model(family)), batch(padded=True)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    cached, uncached = (model.generate(**inputs, **options, use_cache=use) for use in (True, False))
    assert torch.equal(cached.sequences, uncached.sequences)
    assert distance(torch.stack(cached.logits), torch.stack(uncached.logits)) < CLOSE


@every_family
def test_a_row_depends_on_neither_neighbours_nor_later_tokens(family):
    model, ids = adapt(base_model(family)), batch(3)["input_ids"]
    together = model(input_ids=ids, experts=["1", None, {"0": 2}]).logits
    assert distance(model(input_ids=ids[1:2, :4]).logits, together[1:2, :4]) < CLOSE
    assert distance(model(input_ids=ids[:1], experts="1").logits, together[:1]) < CLOSE


@pytest.mark.slow(oldest=True)
@every_family
def test_save_and_load_are_exact(family, tmp_path):
    model = adapt(base_model(family))
    model.save_pretrained(tmp_path)
    by_transformers = base_model(family)
    by_transformers.load_adapter(str(tmp_path))
    for loaded in (PeftModel.from_pretrained(base_model(family), tmp_path), by_transformers):
        assert torch.equal(loaded(**batch()).logits, model(**batch()).logits)


@pytest.mark.slow(oldest=True)
@every_family
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_changes_no_gradient(family, reentrant):
    gradients = []
    for checkpointing in (False, True):
        model = adapt(base_model(family)).train()
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.manual_seed(0)
        model(**labelled(batch()), use_cache=False).loss.backward()
        gradients.append(trainable(model, "grad"))
    assert distance(*gradients) < CLOSE


def test_gemma3_with_images():
    model, inputs = adapt(seeing_base(), router_aux_loss_coef=1.0), labelled(with_images())
    real = inputs["attention_mask"].bool()
    reference = PerToken(seeing_base(), model, EXPECTED["gemma3"][0])
    expected = reference(**{**inputs, "pixel_values": inputs["pixel_values"].double()})
    with record_routing(model) as record:
        actual = model.train()(**inputs)
    assert distance(actual.logits[real], expected.logits[real]) < CLOSE
    assert distance(actual.loss, expected.loss + reference.balance_loss(real)) < CLOSE
    assert torch.equal(record.ids[..., 0] >= 0, real)
    assert distance(model(**{**inputs, "pixel_values": -inputs["pixel_values"]}).logits, actual.logits) > 0.05


def test_gemma3_generates_with_images():
    model, inputs = adapt(seeing_base()), with_images()
    result = model.generate(**inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    inputs["input_ids"] = result.sequences[:, :-1]
    inputs["attention_mask"] = torch.nn.functional.pad(inputs["attention_mask"], (0, 2), value=1)
    inputs["token_type_ids"] = torch.nn.functional.pad(inputs["token_type_ids"], (0, 2))
    assert distance(torch.stack(result.logits, 1), model(**inputs).logits[:, -3:]) < CLOSE


def test_named_targets_pass_over_the_vision_tower():
    model = adapt(base_model("gemma3"), target_modules=["q_proj", "v_proj"])
    assert not any("vision" in name for name, _ in model.named_parameters() if "adafuse" in name)
    assert len(model.peft_config["default"].expert_ranks) == 2


def test_a_router_of_the_base_model_is_refused():
    with pytest.raises(ValueError, match="router of the base model"):
        adapt(base_model("qwen2_moe"), target_modules=["shared_expert_gate"])


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize(
    ("name", "family"), [("distilbert/distilgpt2", "gpt2"), ("HuggingFaceTB/SmolLM2-135M-Instruct", "llama")]
)
def test_real_models(name, family, tmp_path):
    def load():
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    model = adapt(load(), lora_alpha=0.4)
    inputs = AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt")
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    loaded = PeftModel.from_pretrained(load(), tmp_path)
    result = loaded.generate(**inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    with torch.no_grad():
        assert torch.equal(loaded(**inputs).logits, model(**inputs).logits)
        reference = PerToken(load(), model, EXPECTED[family][0], scale=0.1)
        expected = reference(input_ids=result.sequences[:, :-1]).logits[:, -3:]
    assert distance(torch.stack(result.logits, 1), expected) < 1e-4
