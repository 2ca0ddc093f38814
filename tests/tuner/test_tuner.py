"""The adapted model against the per-token reference."""

import pytest
import torch
from peft import get_peft_model
from per_token import ROUTER, PerToken
from tiny import adapt, base_model, batch, distance, labelled, trainable
from torch.utils._python_dispatch import TorchDispatchMode

from peft_adafuse import AdaFuseConfig, record_routing, set_fused_training

EXACT = 1e-6  # Llama's norms and loss round to fp32, even in a float64 model
NAMES = ["sql", "bash", "math", "chat"]


def pair(reference=None, **config):
    model = adapt(base_model().double(), expert_names=NAMES, **config)
    for name, parameter in model.named_parameters():
        if name.endswith("adafuse_router.default.bias"):
            parameter.data.normal_(std=0.3)
    return model, PerToken(base_model(), model, **(reference or {}))


def assert_same_gradients(model, reference):
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            assert distance(parameter.grad, reference.gradient_of(name)) < 1e-5, name


@pytest.mark.parametrize(
    ("config", "reference"),
    [
        ({}, {}),
        ({"top_k": 1}, {"top_k": 1}),
        ({"top_k": 4}, {"top_k": 4}),
        ({"router_input": "token"}, {"router": "model.layers.0.self_attn.q_proj"}),
        ({"target_modules": ["q_proj", "v_proj"]}, {}),
        ({"layers_to_transform": [1]}, {}),
        ({"use_rslora": True}, {"scale": 3}),
        (
            {"rank_pattern": {"up_proj": 3}, "alpha_pattern": {"down_proj": 2}},
            {"scale": lambda name: {"up_proj": 2, "down_proj": 0.5}.get(name.rpartition(".")[2], 1.5)},
        ),
    ],
    ids=lambda value: "-".join(value),
)
def test_logits_loss_and_gradients(config, reference):
    model, reference = pair(reference, router_aux_loss_coef=0.3, **config)
    inputs = labelled(batch(3, padded=True))
    real = inputs["attention_mask"].bool()
    actual, expected = model.train()(**inputs), reference(**inputs)
    expected_loss = expected.loss + 0.3 * reference.balance_loss(real)
    assert distance(actual.logits[real], expected.logits[real]) < EXACT
    assert distance(actual.logits[real], base_model()(**inputs).logits[real]) > 0.05
    assert distance(actual.loss, expected_loss) < EXACT
    actual.loss.backward()
    expected_loss.backward()
    assert_same_gradients(model, reference)


def test_top_1_router_learns_from_the_language_model_loss_alone():
    model, reference = pair({"top_k": 1}, top_k=1, router_aux_loss_coef=0)
    inputs = labelled(batch())
    model.train()(**inputs).loss.backward()
    reference(**inputs).loss.backward()
    assert model.get_base_model().get_submodule(ROUTER).router("default").weight.grad.norm() > 1e-2
    assert_same_gradients(model, reference)


def test_eval_loss_has_no_balance_loss():
    model, reference = pair(router_aux_loss_coef=1.0)
    inputs = labelled(batch())
    assert distance(model(**inputs).loss, reference(**inputs).loss) < EXACT


def test_balance_loss_reaches_a_tuple_output():
    model, reference = pair(router_aux_loss_coef=1.0)
    inputs = labelled(batch())
    loss, logits = model.train()(**inputs, return_dict=False, use_cache=False)
    expected = reference(**inputs)
    assert distance(loss, expected.loss + reference.balance_loss(inputs["attention_mask"])) < EXACT
    assert distance(logits, expected.logits) < EXACT


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_neither_loss(side):
    model, _ = pair(router_aux_loss_coef=1.0)
    plain = batch()
    padded = {key: torch.nn.functional.pad(value, (3, 0) if side == "left" else (0, 3)) for key, value in plain.items()}
    for training in (True, False):
        model.train(training)
        assert distance(model(**labelled(padded)).loss, model(**labelled(plain)).loss) < EXACT


@pytest.mark.parametrize(
    ("experts", "pinned"),
    [
        ("bash", [{1: 1}] * 4),
        ({"sql": 0.5, "math": -0.2, "chat": 2}, [{0: 0.5, 2: -0.2, 3: 2}] * 4),
        (["chat", {"sql": 0.5, "bash": -0.2, "math": 1}, None, {}], [{3: 1}, {0: 0.5, 1: -0.2, 2: 1}, None, {}]),
        ([{}, None, {}, None], [{}, None, {}, None]),
        (["sql", "chat", "sql", {}], [{0: 1}, {3: 1}, {0: 1}, {}]),
    ],
)
def test_pinned_routes(experts, pinned):
    model, reference = pair(router_aux_loss_coef=0.3)
    inputs = labelled(batch(4))
    actual, expected = model.train()(**inputs, experts=experts), reference(pinned, **inputs)
    balance = reference.balance_loss(inputs["attention_mask"]) if None in pinned else 0
    assert distance(actual.logits, expected.logits) < EXACT
    assert distance(actual.loss, expected.loss + 0.3 * balance) < EXACT
    actual.loss.backward()
    (expected.loss + 0.3 * balance).backward()
    if None not in pinned:
        router = model.get_base_model().get_submodule(ROUTER).router("default").requires_grad_(False)
        assert router.weight.grad is None
    assert_same_gradients(model, reference)


def test_pinning_lasts_one_call_even_if_it_fails():
    model, reference = pair()
    inputs = batch()
    model(**inputs, experts="sql")
    with pytest.raises(IndexError):
        model(input_ids=inputs["input_ids"] + 1000, experts="sql")
    hidden = model.get_decoder()(**inputs).last_hidden_state
    assert distance(model.get_output_embeddings()(hidden), reference(**inputs).logits) < EXACT


def test_generate_follows_the_reference_with_experts_per_row():
    model, reference = pair()
    ids = batch(3, 4)["input_ids"]
    actual = model.generate(input_ids=ids, experts=["math", None, {}], max_new_tokens=3)
    for _ in range(3):
        following = reference([{2: 1}, None, {}], input_ids=ids).logits[:, -1:].argmax(-1)
        ids = torch.cat([ids, following], dim=1)
    assert torch.equal(actual, ids)


def test_one_expert_needs_no_router():
    model = adapt(base_model(), num_experts=1, top_k=1)
    assert not any("router" in key for key in model.state_dict())
    expected = PerToken(base_model(), model, router=None)([{0: 1}] * 2, **batch()).logits
    assert distance(model(**batch()).logits, expected) < 1e-5


def test_a_new_adapter_no_experts_and_a_disabled_adapter_are_the_base_model():
    inputs = batch()
    expected = base_model()(**inputs).logits
    assert torch.equal(get_peft_model(base_model(), AdaFuseConfig())(**inputs).logits, expected)
    model = adapt(base_model())
    adapted = model(**inputs).logits
    assert torch.equal(model(**inputs, experts={}).logits, expected)
    with model.disable_adapter():
        assert torch.equal(model(**inputs).logits, expected)
    assert torch.equal(model(**inputs).logits, adapted)
    assert distance(adapted, expected) > 0.05


def test_record_holds_the_reference_route():
    model, reference = pair()
    inputs = batch(3, padded=True)
    with record_routing(model) as record:
        model(**inputs, experts=[None, {"sql": 1, "math": -2, "chat": 3}, None])
    model(**inputs)
    reference([None, {0: 1, 2: -2, 3: 3}, None], **inputs)
    assert record.ids.shape == record.weights.shape == (3, 7, 3)
    for row in range(3):
        for token in range(7):
            slots = zip(record.ids[row, token].tolist(), record.weights[row, token].tolist(), strict=True)
            route = reference.routes[row][token] if token >= row else {}
            expected = {expert: torch.as_tensor(weight).item() for expert, weight in route.items()}
            assert {expert: weight for expert, weight in slots if expert != -1 or weight} == pytest.approx(expected)


def test_record_of_generate_equals_that_of_one_pass():
    model = adapt(base_model())
    with record_routing(model) as stepwise:
        tokens = model.generate(**batch(), max_new_tokens=4)
    with record_routing(model) as whole:
        model(input_ids=tokens[:, :-1])
    assert torch.equal(stepwise.ids, whole.ids)
    assert distance(stepwise.weights, whole.weights) < 1e-5


def test_router_scores_in_fp32_on_a_16_bit_model():
    model = adapt(base_model()).to(torch.bfloat16)
    router = model.get_base_model().get_submodule(ROUTER).router("default")
    x = torch.randn(50, 64).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        scores = router(x)
    normed = x.double() / (x.double().square().mean(-1, keepdim=True) + 1e-6).sqrt()
    assert distance(scores, normed @ router.weight.double().T) < 1e-6


def test_frozen_experts_stay_frozen():
    model = adapt(base_model(), experts_frozen=True)
    with model.disable_adapter():
        pass
    model.set_adapter("default")
    assert len(trainable(model)) == 4 * 64 + 4


def test_dropout_acts_in_training_only():
    model, inputs = adapt(base_model(), lora_dropout=0.5), batch()
    expected = adapt(base_model())(**inputs).logits
    assert torch.equal(model(**inputs).logits, expected)
    assert distance(model.train()(**inputs).logits, expected) > 0.05


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.seen.append(operation)
        return operation(*args, **(kwargs or {}))


def operations_of_a_step(model, **extra):
    with Operations() as operations:
        model.train()(**labelled(batch(padded=True)), **extra).loss.backward()
    return operations.seen


@pytest.mark.parametrize("experts", [None, ["1", None], {"0": 1, "3": 1}])
def test_no_loop_over_experts_and_no_host_sync(experts):
    def syncs(operations):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        return sum(bool(waits & set(op.tags)) for op in operations if op is not torch.ops.aten.index.Tensor)

    few, many = (operations_of_a_step(adapt(base_model(), num_experts=n), experts=experts) for n in (4, 64))
    assert few == many
    assert syncs(few) == syncs(operations_of_a_step(base_model()))


@pytest.mark.parametrize("experts", [None, "sql", {"sql": 1, "math": 1}, ["sql", "bash"], {"sql": 0.3}])
def test_a_pass_without_gradients_adds_in_place_to_the_same_bits(experts):
    model = adapt(base_model(dtype=torch.bfloat16), expert_names=NAMES)
    expected = model(**batch(), experts=experts).logits
    with torch.no_grad(), Operations() as operations:
        assert torch.equal(model(**batch(), experts=experts).logits, expected)
    assert torch.ops.aten.addmm_.default in operations.seen


def test_what_a_hook_keeps_of_a_base_layer_is_not_overwritten():
    model, kept = adapt(base_model()), []
    layer = model.get_base_model().model.layers[1].mlp.up_proj.base_layer
    layer.register_forward_hook(lambda module, inputs, output: kept.extend([output, output.clone()]))
    with torch.no_grad():
        model(**batch())
    assert torch.equal(*kept)


@pytest.mark.gpu
@pytest.mark.parametrize("experts", [None, ["1", None], {"0": 1, "3": 1}])
def test_no_host_sync_on_the_gpu(experts):
    model = adapt(base_model(dtype=torch.bfloat16, device="cuda")).train()
    ids = batch(device="cuda")["input_ids"]
    set_fused_training(model, False)  # which reads the labels on the host
    inputs = {"input_ids": ids, "labels": ids, "use_cache": True}  # with a cache, Transformers doesn't look for packing
    expected = model(**inputs, experts=experts).loss
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = model(**inputs, experts=experts).loss
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(loss, expected)
