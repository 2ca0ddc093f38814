"""A bad configuration or call gets an error that names the cause, and leaves the model as it was."""

import dataclasses

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from tiny import adapt, base_model, batch, fingerprint

from peft_adafuse import AdaFuseConfig, record_routing


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"num_experts": 2, "top_k": 3}, "top_k.*num_experts"),
        ({"r": 0}, "`r`"),
        ({"r": 10**9}, "`r`.*1024"),
        ({"num_experts": 10**9}, "num_experts.*1024"),
        ({"rank_pattern": {"q_proj": 0}}, "rank_pattern"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"lora_dropout": 2}, "lora_dropout"),
        ({"router_aux_loss_coef": -1}, "router_aux_loss_coef"),
        ({"router_input": "hidden"}, "router_input"),
        ({"expert_names": ["a", "a"], "num_experts": 2}, "expert_names"),
        ({"modules_to_save": "lm_head"}, "modules_to_save"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"use_dora": True}, "use_dora"),
        ({"bias": "all"}, "bias.*modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_weights"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
    ],
)
def test_bad_values(config, cause):
    with pytest.raises(ValueError, match=cause):
        AdaFuseConfig(**config)


def test_lora_keywords_at_their_defaults_are_accepted_and_not_saved():
    assert AdaFuseConfig(bias="none", use_dora=False).to_dict() == AdaFuseConfig().to_dict()


UNFIT = [
    ({"target_modules": ["nothing"]}, "No module matches.*nothing"),
    ({"target_modules": ["q_proj", "lm_head"]}, "lm_head.*modules_to_save"),
    ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
    ({"target_modules": ["mlp"]}, "isn't a linear layer"),
    ({"layers_to_transform": [7]}, "No module matches"),
    ({"modules_to_save": ["self_attn"]}, "router's module"),
    ({"trainable_token_indices": {"nowhere": [3]}}, "nowhere"),  # PEFT's, and late
]


@pytest.mark.parametrize(("config", "cause"), UNFIT)
@pytest.mark.parametrize("add", [get_peft_model, lambda base, config: base.add_adapter(config)], ids=["peft", "hf"])
def test_a_first_adapter_that_does_not_fit(add, config, cause):
    base = base_model()
    before = fingerprint(base)
    with pytest.raises(ValueError, match=cause):
        add(base, AdaFuseConfig(**config))
    assert fingerprint(base) == before
    assert torch.equal(adapt(base)(**batch()).logits, adapt(base_model())(**batch()).logits)


@pytest.mark.parametrize(("config", "cause"), UNFIT)
def test_a_second_adapter_that_does_not_fit(config, cause):
    model = adapt(base_model(), target_modules=["up_proj"])
    before, expected = fingerprint(model), model(**batch()).logits
    with pytest.raises(ValueError, match=cause):
        model.add_adapter("other", AdaFuseConfig(**config))
    assert fingerprint(model) == before
    assert torch.equal(model(**batch()).logits, expected)


def test_a_new_rank_in_a_used_configuration_is_not_ignored():
    used = adapt(base_model()).peft_config["default"]
    with pytest.raises(ValueError, match="expert_ranks=None"):
        dataclasses.replace(used, r=2)
    model = get_peft_model(base_model(), dataclasses.replace(used, r=2, expert_ranks=None))
    assert set(model.peft_config["default"].expert_ranks.values()) == {2}


@pytest.mark.parametrize("method", ["__call__", "generate"])
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"experts": "sql"}, "Unknown expert 'sql'.*'0', '1'"),
        ({"experts": ["0", {"sql": 1}, None, None]}, "Unknown expert 'sql'"),
        ({"experts": ["0", "1", "2"]}, "3 entries.*4"),
        ({"experts": ["0", "1"]}, "2 entries.*4"),
        ({"experts": []}, "empty list"),
        ({"experts": ("0", "1")}, "tuple"),
        ({"experts": 0}, "int"),
        ({"experts": {"0": float("nan")}}, "finite"),
        ({"adapter_names": ["default"] * 4}, "experts="),
    ],
)
def test_bad_calls(method, arguments, cause):
    model, inputs = adapt(base_model()), batch(4)
    expected = model(**inputs).logits
    with pytest.raises((ValueError, TypeError), match=cause):
        getattr(model, method)(**inputs, **arguments)
    assert torch.equal(model(**inputs).logits, expected)


@pytest.mark.parametrize("method", ["merge_and_unload", "merge_adapter", "unmerge_adapter"])
def test_merging_says_what_to_use(method):
    model = adapt(base_model())
    before = fingerprint(model)
    with pytest.raises(ValueError, match='experts="sql"'):
        getattr(model, method)()
    assert fingerprint(model) == before


def test_two_active_adapters_say_what_to_use():
    model = adapt(base_model())
    model.add_adapter("other", AdaFuseConfig())
    model.base_model.set_adapter(["default", "other"])
    with pytest.raises(ValueError, match="set_adapter"):
        model(**batch())


def test_a_block_cannot_run_without_a_route():
    model = adapt(base_model())
    with pytest.raises(RuntimeError, match="outside a forward pass"):
        model.get_decoder().layers[1].mlp(torch.ones(1, 2, 64))


def test_a_pass_that_skips_the_router_raises():
    model = adapt(base_model())
    del model.get_decoder().layers[0]
    with pytest.raises(RuntimeError, match="never called"):
        model(**batch(), use_cache=False)


def test_other_models_are_refused():
    with pytest.raises(ValueError, match="causal language models"):
        get_peft_model(torch.nn.Sequential(torch.nn.Linear(2, 2)), AdaFuseConfig())
    with pytest.raises(ValueError, match="no AdaFuse adapter"), record_routing(base_model()):
        pass


def test_an_unmerged_lora_is_refused():
    base = base_model()
    base.add_adapter(LoraConfig(), "lora")
    before = fingerprint(base)
    with pytest.raises(ValueError, match="Merge or unload"):
        base.add_adapter(AdaFuseConfig())
    assert fingerprint(base) == before


@pytest.mark.parametrize(
    ("loader", "family"),
    [
        *((f"AutoModel{head}", "llama") for head in ("", "ForSequenceClassification", "ForTokenClassification")),
        *(
            ("AutoModelForQuestionAnswering", "gpt2"),
            ("AutoModelForMaskedLM", "bert"),
            ("AutoModelForCausalLM", "bert"),
        ),
    ],
)
def test_what_is_not_a_causal_language_model_is_refused_without_a_task_type_too(loader, family):
    sizes = {"vocab_size": 96, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    base = getattr(transformers, loader).from_config(transformers.AutoConfig.for_model(family, **sizes))
    before = fingerprint(base)
    with pytest.raises(ValueError, match=f"{type(base).__name__} isn't one"):
        adapt(base, task_type=None)
    assert fingerprint(base) == before
