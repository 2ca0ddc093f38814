"""Gradients with activation checkpointing equal those without."""

import functools

import pytest
import torch
from peft import PeftModel
from tiny import adapt, base_model, batch, distance, labelled, trainable
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    apply_activation_checkpointing,
    checkpoint_wrapper,
)


def by_transformers(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})


def by_torch(model, *endings, implementation=CheckpointImpl.NO_REENTRANT):
    wrapper = functools.partial(checkpoint_wrapper, checkpoint_impl=implementation)
    apply_activation_checkpointing(model, wrapper, lambda module: type(module).__name__.endswith(endings))


WAYS = {
    "reentrant": lambda model: by_transformers(model, True),
    "non-reentrant": lambda model: by_transformers(model, False),
    "torch-blocks": lambda model: by_torch(model, "DecoderLayer"),
    "torch-parts": lambda model: by_torch(model, "MLP", "Attention"),
}


def gradients(enable, experts=(None, None), run=lambda model: model, **config):
    """Of two forward passes with different shapes and routes, and then one backward pass."""
    model = adapt(base_model(num_hidden_layers=3), router_aux_loss_coef=0.5, **config).train()
    enable(model)
    forward = run(model)
    torch.manual_seed(0)
    first = forward(**labelled(batch(2, 7, padded=True)), experts=experts[0], use_cache=False).loss
    second = forward(**labelled(batch(3, 5, seed=5)), experts=experts[1], use_cache=False).loss
    (first + 2 * second).backward()
    return trainable(model, "grad")


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "case",
    [
        {},
        {"experts": (["1", None], {"0": 1, "3": -1})},
        {"lora_dropout": 0.3},
        {"layers_to_transform": [2]},
        {"experts_frozen": True, "top_k": 1},
        {"router_input": "token"},
    ],
    ids="-".join,
)
def test_two_forwards_before_one_backward(way, case):
    assert distance(gradients(WAYS[way], **case), gradients(lambda model: None, **case)) < 1e-5


@pytest.mark.parametrize("way", WAYS)
def test_blocks_are_really_recomputed(way):
    model = adapt(base_model()).train()
    calls = []
    model.get_decoder().layers[1].mlp.up_proj.register_forward_pre_hook(lambda *_: calls.append(1))
    for _ in range(2 if "reentrant" in way else 1):  # enabling it again replaces Transformers' function
        WAYS[way](model)
        calls.clear()
        model(**labelled(batch()), use_cache=False).loss.backward()
        assert len(calls) == 2


def test_a_reference_pass_between_forward_and_backward():
    expected = adapt(base_model()).train()
    expected(**labelled(batch())).loss.backward()
    model = adapt(base_model()).train()
    by_transformers(model, False)
    loss = model(**labelled(batch()), use_cache=False).loss
    with torch.no_grad(), model.disable_adapter():
        model(**batch(3, 4))
    loss.backward()
    assert distance(trainable(model, "grad"), trainable(expected, "grad")) < 1e-5


def test_saving_and_loading_through_wrappers(tmp_path):
    source, target = adapt(base_model()), adapt(base_model(), seed=7)
    for model in (source, target):
        by_torch(model, "DecoderLayer")
    torch.compile(source).save_pretrained(tmp_path)
    target.load_adapter(tmp_path, "default")
    for model in (target, PeftModel.from_pretrained(base_model(), tmp_path)):
        assert torch.equal(model(**batch()).logits, adapt(base_model())(**batch()).logits)


def test_torchs_reentrant_wrapper_is_refused():
    model = adapt(base_model()).train()
    model.enable_input_require_grads()
    by_torch(model, "DecoderLayer", implementation=CheckpointImpl.REENTRANT)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        model(**labelled(batch()), use_cache=False)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["non-reentrant", "torch-blocks"])
def test_under_torch_compile(way):
    torch.compiler.reset()
    compiled = gradients(WAYS[way], run=functools.partial(torch.compile, backend="aot_eager", dynamic=False))
    assert distance(compiled, gradients(lambda model: None)) < 1e-5
