"""The reference of DPO, KTO, GRPO and RLOO is the policy as it was when the trainer was made."""

import math

import pytest
import torch
from loras import save_trained
from peft import get_peft_model
from tiny import adapt, base_model, batch, distance, labelled, one_sgd_step, trainable, word_tokenizer
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from peft_adafuse import AdaFuseConfig, Fuse, adapter_drop, add_fusion, from_loras, quantize_experts

trl = pytest.importorskip("trl")
Dataset = pytest.importorskip("datasets").Dataset
pytestmark = pytest.mark.slow

PROMPTS = ["w4 w5 w6", "w7 w8 w9", "w10 w11 w12", "w13 w14 w15"]
RANDOM = {"num_experts": 4, "r": 4, "lora_alpha": 6, "init_weights": False, "router_aux_loss_coef": 0}


def trainer_of(method, model, folder, peft_config=None, **settings):
    settings = one_sgd_step(logging_steps=1, **settings)
    options = {"processing_class": word_tokenizer(), "peft_config": peft_config}
    columns = {"prompt": PROMPTS}
    if method == "DPO":
        columns |= {"chosen": [" w20 w21"] * 4, "rejected": [" w30 w31"] * 4}
    elif method == "KTO":
        columns |= {"completion": [" w20 w21", " w30 w31"] * 2, "label": [True, False] * 2}
    else:
        settings |= {"beta": 0.1, "num_generations": 2, "max_completion_length": 3}
        options["reward_funcs"] = lambda completions, **_: [float(row) for row in range(len(completions))]
    arguments = getattr(trl, f"{method}Config")(str(folder), **settings)
    return getattr(trl, f"{method}Trainer")(model, args=arguments, train_dataset=Dataset.from_dict(columns), **options)


def assert_starts_at_its_reference(method, trainer):
    trainer.train()
    first = trainer.state.log_history[0]
    key, value = {"DPO": ("loss", math.log(2)), "KTO": ("loss", 0.5)}.get(method, ("kl", 0))
    assert first[key] == pytest.approx(value, abs=1e-5)


@torch.no_grad()
def outputs(model, adapter):
    """Routed, or fused if there is a fusion; and with each of two experts pinned."""
    model.set_adapter(adapter)
    names = model.peft_config[adapter]._names[:2]
    return torch.stack([model.eval()(**labelled(batch()), experts=experts).logits for experts in (None, *names)])


def shaken(model):
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data += 0.1 * torch.randn(weight.shape)
    model.active_peft_config.router_aux_loss_coef = 0
    return model


def imported(folder, **options):
    sources = {str(seed): save_trained(folder / str(seed), base_model(), seed, **options) for seed in range(3)}
    return shaken(from_loras(base_model(), sources))


def changed(change, **config):
    change(model := adapt(base_model(), **config))
    return shaken(model)


KINDS = {
    "dora": lambda folder: imported(folder, use_dora=True),
    "biases": lambda folder: imported(folder, lora_bias=True),
    "edits": lambda folder: imported(folder, target_modules=["embed_tokens", "up_proj"], modules_to_save=["norm"]),
    "quantized": lambda folder: changed(lambda model: quantize_experts(model, 4)),
    "dropped": lambda folder: changed(lambda model: adapter_drop(model, [1])),
    "fusion": lambda folder: changed(lambda model: add_fusion(model, ["0", "2"]), expert_type="houlsby"),
    "whole modules": lambda folder: shaken(adapt(base_model(), modules_to_save=["lm_head"])),
    "token rows": lambda folder: shaken(adapt(base_model(), trainable_token_indices=list(range(40)))),
    "named": lambda folder: shaken(get_peft_model(base_model(), AdaFuseConfig(**RANDOM), adapter_name="mine")),
}


@pytest.mark.filterwarnings("ignore:An expert changes")
@pytest.mark.parametrize(
    ("method", "kind"),
    [("DPO", kind) for kind in KINDS] + [("KTO", "dora"), ("GRPO", "quantized"), ("RLOO", "biases"), ("GRPO", "edits")],
)
def test_every_kind_of_state_is_copied_and_stays(method, kind, tmp_path):
    model = KINDS[kind](tmp_path)
    adapter = model.active_adapter
    start, weights = outputs(model, adapter), trainable(model)
    assert_starts_at_its_reference(method, trainer_of(method, model, tmp_path / "run"))
    assert distance(trainable(model), weights) > 1e-5
    assert torch.equal(outputs(model, "ref"), start)


@pytest.mark.parametrize("method", ["DPO", "KTO", "GRPO", "RLOO"])
@pytest.mark.parametrize("as_base", [False, True])
def test_from_a_config_only_random_experts_need_a_copy(method, as_base, tmp_path):
    trainer = trainer_of(method, base_model(), tmp_path, AdaFuseConfig(**RANDOM | {"init_weights": as_base}))
    assert_starts_at_its_reference(method, trainer)
    assert ("ref" in trainer.model.peft_config) != as_base


def test_precomputed_log_probabilities(tmp_path):
    trainer = trainer_of("DPO", KINDS["dora"](tmp_path), tmp_path / "run", precompute_ref_log_probs=True)
    assert_starts_at_its_reference("DPO", trainer)


def test_a_resumed_run_keeps_the_first_reference(tmp_path):
    settings = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}
    whole, resumed = KINDS["dora"](tmp_path), KINDS["dora"](tmp_path)
    shaken(resumed)
    trainer_of("DPO", whole, tmp_path / "run", **settings).train()
    trainer_of("DPO", resumed, tmp_path / "run", **settings).train(str(tmp_path / "run" / "checkpoint-1"))
    assert torch.equal(trainable(resumed), trainable(whole))


def test_grpo_samples_with_the_fusion_that_it_trains(tmp_path):
    trainer = trainer_of("GRPO", model := KINDS["fusion"](tmp_path), tmp_path)
    generate, gaps = model.generate, []

    def watch(**arguments):
        result = generate(**arguments, output_logits=True, return_dict_in_generate=True)
        for experts in (Fuse("0", "2"), [None] * 4):
            gaps.append(distance(result.logits[0], model(arguments["input_ids"], experts=experts).logits[:, -1]))
        return result.sequences

    model.generate = watch
    assert_starts_at_its_reference("GRPO", trainer)
    assert gaps[0] < 1e-5 and gaps[1] > 0.01


def test_on_a_4_bit_base_the_router_is_never_rounded(tmp_path):
    pytest.importorskip("bitsandbytes")
    base_model().save_pretrained(tmp_path / "base")
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    model = adapt(AutoModelForCausalLM.from_pretrained(tmp_path / "base", **options))
    before = {name: weight.clone() for name, weight in model.named_parameters() if "adafuse_router" in name}
    trainer_of("DPO", model, tmp_path, bf16=True)
    assert {weight.dtype for weight in model.parameters() if weight.requires_grad} == {torch.bfloat16, torch.float32}
    for name, weight in model.named_parameters():
        if ".default." in name:
            assert torch.equal(weight, before.get(name, weight))
            assert torch.equal(weight, model.get_parameter(name.replace(".default.", ".ref.")))
