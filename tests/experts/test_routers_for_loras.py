"""Fitting and training a router for imported experts, and asking it once for a prompt."""

import copy

import pytest
import torch
from loras import logits
from peft import PeftModel
from tasks import NAMES, batches, descend, shortfall, task
from tiny import adapt, base_model, batch, distance, one_sgd_step
from transformers import Trainer, TrainingArguments

from peft_adafuse import choose_experts, fit_router, from_loras, last_decode, record_routing
from peft_adafuse.ops import reference

pytestmark = pytest.mark.filterwarnings("ignore:.*run before the router", "ignore:Without `tokenizer=`")


@pytest.fixture
def sources(task_loras):
    return task_loras


@pytest.fixture
def model(sources):
    return from_loras(base_model(), sources).eval()


@pytest.fixture
def fitted(model):
    fit_router(model, {name: batches(name) for name in reversed(NAMES)})
    return model


def test_a_fitted_router_comes_close_to_the_right_expert(fitted):
    assert shortfall(fitted) < 0.2
    for index, name in enumerate(NAMES):
        with record_routing(fitted) as record:
            logits(fitted, task(name, seed=99))
        assert (record.ids[..., 0] == index).float().mean() > 0.8


def test_fitting_runs_six_blocks_and_no_backward_pass():
    model = adapt(base_model(num_hidden_layers=8), expert_names=NAMES)
    model.get_base_model().model.layers[6].register_forward_pre_hook(lambda *_: pytest.fail("too deep"))
    before = {name: weight.clone() for name, weight in model.train().named_parameters()}
    with torch.inference_mode():
        fit_router(model, {name: task(name) for name in NAMES})
    assert all(module.training for module in model.modules())
    for name, weight in model.named_parameters():
        assert weight.grad is None
        assert torch.equal(weight, before[name]) == ("router" not in name)


@pytest.mark.parametrize("family", ["llama", "gpt2", "opt"])
def test_padding_changes_neither_the_fit_nor_the_choice(family):
    model, padded = adapt(base_model(family), expert_names=NAMES), batch(4, padded=True)
    rows = [{"input_ids": padded["input_ids"][row : row + 1, row:]} for row in range(4)]
    for ours, row in zip(choose_experts(model, **padded), rows, strict=True):
        assert ours == pytest.approx(choose_experts(model, **row)[0], abs=1e-5)

    other = copy.deepcopy(model)
    fit_router(model, {name: task(name) for name in NAMES} | {"a": padded})
    fit_router(other, {name: task(name) for name in NAMES} | {"a": rows})
    assert distance(logits(model), logits(other)) < 1e-2


def test_a_router_trained_without_a_fit_beats_the_average(model):
    mixed = ({key: torch.cat([task(n, 2, seed=seed)[key] for n in NAMES]) for key in task("a")} for seed in range(40))
    descend(model, mixed, 0.01)
    assert shortfall(model) < 0.2


@pytest.mark.parametrize("reentrant", [True, False])
def test_the_router_learns_of_every_expert_under_checkpointing(fitted, reentrant):
    def gradient(model):
        model.train()(**task("a"), experts=[None] * 7 + ["b"]).loss.backward()
        return model.get_base_model().model.layers[0].self_attn.o_proj.adafuse_router["default"].weight.grad

    checkpointed = copy.deepcopy(fitted)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    checkpointed.enable_input_require_grads()
    assert (plain := gradient(fitted)).any(1).all()
    assert distance(gradient(checkpointed), plain) < 1e-4


def test_with_all_experts_active_the_gradient_is_exact(sources):
    model = from_loras(base_model().double(), sources, top_k=4).train()
    bias = model.get_base_model().model.layers[0].self_attn.o_proj.adafuse_router["default"].bias

    def loss():
        return model(**batch()).logits.square().mean()

    loss().backward()
    bias.data[2] += 1e-3
    above = loss().item()
    bias.data[2] -= 2e-3
    assert bias.grad[2].item() == pytest.approx((above - loss().item()) / 2e-3, rel=1e-2)


def test_only_a_fitted_or_trained_router_generates(model, tmp_path):
    for unready in (lambda: model.generate(**batch(), experts=["a", None]), lambda: choose_experts(model, **batch())):
        with pytest.raises(ValueError, match=r"`fit_router`.*`experts=`"):
            unready()
    with pytest.warns(UserWarning, match="router is untrained"):
        logits(model)
    model.train()(**task("a")).loss.backward()  # no step
    model.zero_grad()
    with pytest.raises(ValueError, match="untrained"):
        model.generate(**batch())

    rows = [{key: value[row] for key, value in task("b").items()} for row in range(4)]
    Trainer(model, TrainingArguments(tmp_path, **one_sgd_step(save_strategy="epoch")), train_dataset=rows).train()
    loaded = PeftModel.from_pretrained(base_model(), tmp_path / "checkpoint-1")
    assert loaded.peft_config["default"].router_ready
    assert torch.equal(loaded.generate(**batch(), max_new_tokens=3), model.generate(**batch(), max_new_tokens=3))


def test_without_a_turn_router_the_choice_is_a_mix_from_the_mean_scores():
    model, inputs = adapt(base_model(), expert_names=NAMES), batch(1)
    site = model.get_base_model().model.layers[0].self_attn.o_proj
    site.register_forward_pre_hook(lambda _, args: seen.append(args[0][0]))
    seen = []
    (mix,) = choose_experts(model, **inputs)
    router, x = site.adafuse_router["default"], seen[0]
    best, ids = (x / x.square().mean(1, keepdim=True).add(1e-6).sqrt() @ router.weight.T + router.bias).mean(0).topk(2)
    assert list(mix) == [NAMES[i] for i in ids] and list(mix.values()) == pytest.approx(best.softmax(0).tolist())


def test_a_prompts_choice_merges_once(fitted, monkeypatch):
    prompts = torch.cat([task(name, 1, seed=99)["input_ids"] for name in NAMES])
    mixes = choose_experts(fitted, input_ids=prompts)
    assert mixes == [{name: 1} for name in NAMES]

    merges, merge = [], reference.sgmm_merge
    monkeypatch.setattr(reference, "sgmm_merge", lambda *args: merges.append(merge(*args)))
    merged = fitted.generate(prompts[:1], experts=mixes[:1], adafuse_strategy="merge", max_new_tokens=6)
    assert (len(merges), last_decode(fitted).strategy) == (1, "merge")
    assert torch.equal(merged, fitted.generate(prompts, experts=mixes, max_new_tokens=6)[:1])


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ({"a": task("a")}, "each of"),
        ({**dict.fromkeys(NAMES, task("a")), "e": task("a")}, "each of"),
        ({**dict.fromkeys(NAMES, task("a")), "c": []}, "no tokens for 'c'"),
        (dict.fromkeys(NAMES, ("some text",)), "return_tensors"),
    ],
)
def test_bad_examples_leave_the_router_unfitted(model, examples, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit_router(model, examples)
    assert not any(weight.any() for name, weight in model.named_parameters() if "router" in name)
