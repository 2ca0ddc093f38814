"""The fused training pass is as close to float64 as the plain one is, in the loss and in every gradient."""

import copy
import gc
import pickle
from unittest import mock

import pytest
import torch
from families import LONGROPE, ROWS, SLIDING, model_of
from peft import prepare_model_for_kbit_training
from per_token import PerToken
from published import unsettle
from quantizers import quantized
from tiny import VOCAB, adapt, base_model, batch, distance, labelled, seeing_base, trainable, with_images
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

from peft_adafuse import freeze_experts, last_training_pass, record_routing, release_caches, set_fused_training
from peft_adafuse.engine import graphs
from peft_adafuse.routing.router import Router
from peft_adafuse.training.fused import blocks, captured, loss, packing
from peft_adafuse.tuner.state import find_state

BF16 = torch.bfloat16
ALL, EXPERTS_AND_LOSS, EXPERTS = (True, True, True), (False, True, True), (False, True, False)
NOT_DENSE = [family for family in ROWS if "moe" in family or family in ("qwen3_5_text", "mixtral")]


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(captured, "MULTIPLE", 16)


def llama(device, family="llama", dtype=BF16, config=None, **overrides):
    unsettle(base := base_model(family, **overrides))
    return adapt(base.to(device, dtype), **config or {})


def ran(model):
    report = last_training_pass(model)
    return report.blocks, report.experts, report.loss


def right_padded(rows, length, device):
    inputs = {name: part.flip(1) for name, part in batch(rows, length, device, padded=True).items()}
    return inputs | {"labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}


def step(model, inputs, autocast=False):
    """The loss, and each kind of gradient as one vector."""
    model.train().zero_grad()
    torch.manual_seed(7)
    with torch.autocast(model.device.type, BF16, enabled=autocast):
        value = model(**inputs).loss
    value.backward()
    named = [(name, p.grad.flatten()) for name, p in model.named_parameters() if p.grad is not None]
    kinds = {
        kind: [grad for name, grad in named if kind in name] for kind in ("_A", "_B", "_router", "modules_to_save")
    }
    return {"loss": value.detach()} | {kind: torch.cat(grads) for kind, grads in kinds.items() if grads}


def assert_as_exact_as_plain(model, inputs, path=ALL, autocast=False, exact=None, slack=1.3):
    """All three passes take the experts that the one in float64 chose. The router still gets its gradient."""
    exact, chosen, pick = exact or copy.deepcopy(model).double(), [], Router.pick

    def pick_again(router, logits):
        if not router.training:  # in the check of a first call
            return pick(router, logits)
        chosen.append(chosen[0] if chosen else pick(router, logits.detach())[0])
        return chosen[0], logits.gather(-1, chosen[0]).softmax(-1)

    with mock.patch.object(Router, "pick", pick_again):
        truth, errors = step(exact, inputs), []
        for enabled in (False, True):
            set_fused_training(model, enabled)
            found = step(model, inputs, autocast)
            errors.append({kind: distance(found[kind], truth[kind]) for kind in found})
    plain, fused = errors
    assert ran(model) == path, last_training_pass(model)
    assert fused.keys() == truth.keys() and fused.pop("loss") < max(3e-3, slack * plain["loss"]), errors
    limits = {kind: slack * error * (2 if kind == "_router" else 1) for kind, error in plain.items()}  # of few values
    assert all(fused[kind] < limits[kind] < 0.5 for kind in fused), errors
    return errors


def test_against_the_method_token_by_token(device):
    model, inputs = llama(device, config={"router_aux_loss_coef": 0.5}), right_padded(3, 9, device)
    base, on_cpu = base_model(), {name: part.cpu() for name, part in inputs.items()}
    base.load_state_dict(copy.deepcopy(model).unload().state_dict())
    reference = PerToken(base, model)
    expected = reference(**on_cpu).loss + 0.5 * reference.balance_loss(on_cpu["attention_mask"])
    expected.backward()
    with record_routing(model) as record:
        found = step(model, inputs)
    routes = [
        [sorted(route) for route in row[: int(count)]] for row, count in zip(reference.routes, (9, 8, 7), strict=True)
    ]
    assert [[sorted(ids) for ids in row if ids[0] >= 0] for row in record.ids.tolist()] == routes
    assert ran(model) == ALL and last_training_pass(model).reason is None
    assert distance(found["loss"], expected) < 2e-3
    assert distance(trainable(model, "grad"), reference.gradients(model)) < 0.03


@pytest.mark.slow
def test_on_average_the_routers_gradient_is_no_worse(device):
    model, batches = llama(device), [labelled(batch(2, 24, device, seed=seed)) for seed in range(10)]
    plain, fused = zip(*(assert_as_exact_as_plain(model, inputs) for inputs in batches), strict=True)
    assert sum(one["_router"] for one in fused) < 1.1 * sum(one["_router"] for one in plain)


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("family", [family for family in ROWS if family not in NOT_DENSE])
def test_each_dense_family(device, family):
    (model := model_of(family, device)).gradient_checkpointing_enable()
    assert_as_exact_as_plain(model, right_padded(3, 12, device))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_moe", "gpt2"])
@pytest.mark.parametrize("reentrant", [None, True, False])
def test_other_models_get_the_experts_and_the_loss(device, family, reentrant):
    own = {"num_experts_per_tok": 8, "experts_implementation": "eager"} if "moe" in family else {}
    model = (
        llama(device, family, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
        if family == "gpt2"
        else model_of(family, device, **own)
    )
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_as_exact_as_plain(model, right_padded(2, 9, device), EXPERTS if family == "gpt2" else EXPERTS_AND_LOSS)


@pytest.mark.parametrize(
    ("family", "overrides", "config"),
    [
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}, {}),
        ("qwen3", {}, {"router_input": "token", "rank_pattern": {"k_proj": 20}}),
        ("llama", {"mlp_bias": True}, {"target_modules": ["v_proj", "up_proj"]}),
        ("llama", {"sliding_window": 4}, {"layers_to_transform": [1]}),
    ],
    ids=["window", "token", "some layers", "stray window"],
)
@pytest.mark.parametrize("checkpoints", [False, True])
def test_other_shapes_of_models_and_adapters(device, family, overrides, config, checkpoints):
    model = llama(device, family, config=config, **overrides)
    if checkpoints:
        model.gradient_checkpointing_enable()
    assert_as_exact_as_plain(model, right_padded(3, 11, device))


@pytest.mark.parametrize("length", [12, 13])
def test_longrope_on_both_sides_of_its_length(device, length):
    model = model_of("phi3", device, original_max_position_embeddings=12, rope_parameters=dict(LONGROPE))
    assert_as_exact_as_plain(model, labelled(batch(2, length, device)))


def test_a_base_in_fp32_under_autocast_keeps_its_stream_in_fp32(device):
    assert_as_exact_as_plain(llama(device, "qwen3", torch.float32), right_padded(3, 11, device), autocast=True)


def test_fp16(device):
    assert_as_exact_as_plain(llama(device, dtype=torch.float16), right_padded(3, 11, device))


def test_left_padding_packed_rows_and_even_ones(device, monkeypatch):
    model, inputs = llama(device), batch(3, 12, device, padded=True)
    assert_as_exact_as_plain(model, labelled(inputs))
    ids, positions = (
        batch(1, 20, device)["input_ids"],
        torch.cat([torch.arange(n, device=device) for n in (7, 1, 12)])[None],
    )
    packed = {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
    assert_as_exact_as_plain(model, packed | {"use_cache": False})
    monkeypatch.setattr(packing, "PLANNED_MULTIPLE", 10)
    assert_as_exact_as_plain(model, {"input_ids": ids.view(2, 10), "labels": ids.view(2, 10), "num_items_in_batch": 50})


def test_padding_costs_no_products_unless_the_loss_reads_it(device, monkeypatch):
    monkeypatch.setattr(captured, "MOST_TOKENS", 0)
    model, inputs = llama(device), batch(3, 12, device, padded=True)
    step(model, labelled(inputs))
    for labels, extra in (
        (labelled(inputs)["labels"], 0),
        (inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100), 2),
    ):
        with mock.patch.object(blocks, "project", wraps=blocks.project) as project:
            found = step(model, inputs | {"labels": labels})
        assert {len(call.args[1]) for call in project.call_args_list} == {33 + extra}
    exact = step(
        copy.deepcopy(model).cpu().double(), {name: part.cpu() for name, part in (inputs | {"labels": labels}).items()}
    )
    assert distance(found["loss"], exact["loss"]) < 0.01


def test_pinned_rows_and_frozen_experts(device):
    model, inputs = llama(device), right_padded(4, 9, device)
    freeze_experts(model, names=["2"])
    assert_as_exact_as_plain(model, inputs | {"experts": ["1", None, {"0": 0.5, "2": -1, "3": 1}, {}]})
    grads = [p.grad for name, p in model.named_parameters() if "adafuse_B" in name]
    assert all(grad[1].any() and not grad[2].any() for grad in grads)
    assert_as_exact_as_plain(model, inputs | {"experts": "3"})
    freeze_experts(model)
    assert_as_exact_as_plain(model, inputs)


def test_dropout_draws_a_mask_for_each_layer_and_the_same_under_checkpoints(device):
    model, inputs = llama(device, config={"lora_dropout": 0.3}), labelled(batch(2, 9, device))
    first = step(model, inputs)
    model.gradient_checkpointing_enable()
    assert all(distance(value, first[kind]) < 0.01 for kind, value in step(model, inputs).items())

    def drop(self, x):
        """By the layer and the value's place, whatever the shape and the dtype."""
        kept = torch.rand(x.numel(), generator=torch.Generator().manual_seed(self.seed)) > 0.3
        return x * kept.view(x.shape).to(x.device)

    for seed, layer in enumerate(find_state(model).layers):
        layer.adafuse_dropout["default"].seed = seed
    with mock.patch.object(torch.nn.Dropout, "forward", lambda self, x: drop(self, x) if self.training else x):
        assert_as_exact_as_plain(model, inputs)


@pytest.mark.parametrize(
    ("saved", "path"), [("embed_tokens", ALL), ("lm_head", (True, True, False)), ("input_layernorm", EXPERTS_AND_LOSS)]
)
def test_modules_to_save(device, saved, path):
    assert_as_exact_as_plain(llama(device, config={"modules_to_save": [saved]}), right_padded(3, 9, device), path)


@pytest.mark.slow
@pytest.mark.parametrize("prepared", [False, True])
def test_a_base_in_four_bits(device, tmp_path, monkeypatch, prepared):
    base, exact = quantized("nf4", base_model(dtype=BF16, intermediate_size=192), tmp_path, device, monkeypatch)
    model = adapt(prepare_model_for_kbit_training(base) if prepared else base)
    exact = adapt(exact.double())
    exact.load_state_dict({name: p for name, p in model.named_parameters() if p.requires_grad}, strict=False)
    assert_as_exact_as_plain(model, right_padded(3, 9, device), autocast=True, exact=exact, slack=2)


@pytest.mark.slow
def test_a_multimodal_class_is_fused_for_text(device):
    model, images = (
        adapt(seeing_base().to(device, BF16)),
        {name: part.to(device) for name, part in with_images().items()},
    )
    inputs = right_padded(2, 9, device)
    for arguments, fused in ((inputs | {"token_type_ids": 0 * inputs["input_ids"]}, True), (labelled(images), False)):
        step(model, arguments)
        assert_as_exact_as_plain(model, arguments, (fused, True, ran(model)[2]))


def test_logits_are_there_for_whoever_reads_them(device, monkeypatch):
    model, inputs = llama(device).train(), labelled(batch(2, 9, device))
    expected = model(**batch(2, 9, device)).logits
    expected_grad = torch.autograd.grad(
        expected.square().sum(), weight := find_state(model).layers[-1].banks("default")[0].weight
    )
    with mock.patch.object(loss.Head, "logits", autospec=True, side_effect=loss.Head.logits) as computed:
        output = model(**inputs)
        assert output[0] is output.loss is output["loss"] and not computed.called and ran(model) == ALL
        assert output.logits is output["logits"] is output[1] is output.to_tuple()[1] is dict(output)["logits"]
    assert computed.call_count == 1 and distance(output.logits, expected) < 1e-3
    assert distance(*torch.autograd.grad(output.logits.square().sum(), weight), *expected_grad) < 0.01
    with torch.no_grad():
        assert torch.equal(pickle.loads(pickle.dumps(model(**inputs))).logits, output.logits)


def test_the_loss_holds_one_chunk_of_logits(sgmm, device, monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_BYTES", 1)
    with mock.patch.object(sgmm, "cross_entropy", wraps=sgmm.cross_entropy) as kernel:
        assert_as_exact_as_plain(llama(device), labelled(batch(5, 60, device)))
    assert [call.args[0].shape for call in kernel.call_args_list] == [(256, VOCAB), (39, VOCAB)]


def test_a_label_outside_the_vocabulary_is_named_and_no_labels_give_nan(device):
    model, inputs = llama(device).train(), batch(2, 9, device)
    with pytest.raises(IndexError, match=f"A label is {VOCAB}"):
        model(**inputs, labels=inputs["input_ids"] * 0 + VOCAB)
    assert model(**inputs, labels=inputs["input_ids"] * 0 - 100).loss.isnan()
    assert model(**inputs, labels=inputs["input_ids"] * 0 - 100, num_items_in_batch=5).loss == 0


def hooked(model):
    find_state(model).blocks[1].mlp.register_forward_hook(lambda module, args, output: 2 * output)


def hooked_backward(model):
    find_state(model).blocks[1].mlp.register_full_backward_hook(lambda module, grads, _: (2 * grads[0],))


def thawed(model):
    find_state(model).decoder.norm.weight.requires_grad_()


def wrapped(model):
    apply_activation_checkpointing(model, check_fn=lambda module: module in find_state(model).blocks)


@pytest.mark.parametrize(
    ("change", "arguments", "path", "reason"),
    [
        (hooked, {}, EXPERTS, "forward hook"),
        (hooked_backward, {}, EXPERTS_AND_LOSS, "backward hook"),
        (thawed, {}, EXPERTS_AND_LOSS, "own weights train"),
        (wrapped, {"use_cache": False}, EXPERTS_AND_LOSS, "stock block"),
        (None, {"output_hidden_states": True}, EXPERTS_AND_LOSS, "output_hidden_states"),
        (None, {"use_cache": True}, EXPERTS_AND_LOSS, "use_cache"),
        (None, {"labels": torch.full((3, 9), 5)}, EXPERTS_AND_LOSS, "labels on padding"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_blocks_cannot_serve_is_told(device, change, arguments, path, reason):
    model, inputs = llama(device), right_padded(3, 9, device)
    step(model, inputs)
    exact = copy.deepcopy(model).double()
    for one in (model, exact) if change else ():
        change(one)
    assert_as_exact_as_plain(model, inputs | arguments, path, exact=exact)
    assert reason in last_training_pass(model).reason


def test_a_pass_that_disagrees_with_the_stock_one_is_not_used(device, monkeypatch):
    monkeypatch.setattr(blocks.Blocks, "_angles_of", lambda self, rotary: None)
    with pytest.warns(UserWarning, match="trains on a slower path"):
        assert_as_exact_as_plain(llama(device), right_padded(3, 9, device), EXPERTS_AND_LOSS)


def test_two_passes_before_one_backward_and_two_backward_passes(device):
    model, batches = llama(device), [labelled(batch(2, length, device, seed=length)) for length in (7, 10)]
    model.gradient_checkpointing_enable()
    expected = sum(step(model, inputs)["_A"] for inputs in batches)
    model.zero_grad()
    total = sum(model(**inputs).loss for inputs in batches)
    total.backward(retain_graph=True)
    total.backward()
    found = torch.cat([p.grad.flatten() for name, p in model.named_parameters() if "_A" in name])
    assert distance(found, 2 * expected) < 0.01


@pytest.mark.parametrize("where", ["sgmm_expand", "cross_entropy", "expert_grads"])
def test_running_out_of_memory_leaves_the_model_usable(sgmm, device, where):
    model, inputs = llama(device), right_padded(3, 9, device)
    before = step(model, inputs)
    with mock.patch.object(sgmm, where, side_effect=torch.OutOfMemoryError), pytest.raises(torch.OutOfMemoryError):
        step(model, inputs)
    assert "forward" not in vars(find_state(model).decoder)
    assert (
        all(distance(value, before[kind]) < 0.01 for kind, value in step(model, inputs).items()) and ran(model) == ALL
    )


def test_a_pass_that_is_dropped_frees_its_tensors(device):
    (model := model_of("gemma4_text", device)).gradient_checkpointing_enable()
    counts = []
    for _ in range(3):
        model.train()(**right_padded(2, 9, device))
        gc.collect()
        counts.append(sum(type(one) is torch.Tensor for one in gc.get_objects()))
    assert counts[1] == counts[2] and ran(model) == ALL


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize(("family", "checkpoints"), [("llama", False), ("gemma3_text", True), ("gemma4_text", True)])
def test_batches_of_changing_shapes_share_a_graph(device, monkeypatch, family, checkpoints):
    monkeypatch.setattr(captured, "MULTIPLE", 32)
    captures, capture = [], graphs.capture
    monkeypatch.setattr(graphs, "capture", lambda *args: captures.append(1) or capture(*args))
    deeper = {"num_hidden_layers": 6, "layer_types": SLIDING["layer_types"] * 3} if family == "gemma4_text" else {}
    model = llama(device) if family == "llama" else model_of(family, device, **deeper)
    if checkpoints:
        model.gradient_checkpointing_enable()
    for index, (rows, length) in enumerate([(3, 10), (2, 16), (4, 7), (1, 20)]):
        inputs = right_padded(rows, length, device)
        with mock.patch.object(captured, "MOST_TOKENS", 0):
            expected = step(copy.deepcopy(model), inputs)
        found = step(model, inputs)
        assert all(distance(found[kind], expected[kind]) < 0.02 for kind in expected)
        assert last_training_pass(model).graph == (index > 0)
        for parameter in model.parameters():
            parameter.data.mul_(1.02)
    assert len(captures) == 2


def test_a_batch_borrows_a_larger_graph_until_its_own_size_is_common(device, monkeypatch):
    monkeypatch.setattr(captured, "MOST_BORROWED", 2)
    model, small, sizes = llama(device), right_padded(2, 7, device), []
    expected = step(model, small)
    for inputs in (right_padded(2, 15, device), small, small):
        found = step(model, inputs)
        sizes.append([size for size, _ in find_state(model).kept.training._pairs])
        assert last_training_pass(model).graph
        assert inputs is not small or all(distance(found[kind], expected[kind]) < 0.02 for kind in expected)
    assert sizes == [[32], [32], [32, 16]]


def test_gradients_add_up_over_replays_and_outlive_them(device, monkeypatch):
    model, batches = llama(device), [labelled(batch(2, length, device, seed=length)) for length in (7, 8, 12)]
    monkeypatch.setattr(captured, "MOST_TOKENS", 0)
    expected = sum(step(model, inputs) and trainable(model, "grad") for inputs in batches)
    monkeypatch.setattr(captured, "MOST_TOKENS", 64)
    release_caches(model)
    for together in (False, False, True):
        model.zero_grad()
        losses = (model(**inputs).loss for inputs in batches)
        for value in [sum(losses)] if together else losses:
            value.backward()
        assert distance(trainable(model, "grad"), expected) < 0.01
    assert last_training_pass(model).graph


def test_even_rows_in_a_graph(device, monkeypatch):
    monkeypatch.setattr(packing, "PLANNED_MULTIPLE", 32)
    model, inputs = llama(device), labelled(batch(2, 32, device))
    step(model, inputs)
    assert_as_exact_as_plain(model, inputs)
    assert last_training_pass(model).graph


def test_a_pass_that_cannot_be_captured_runs_without_a_graph(device, monkeypatch):
    model, inputs = llama(device), labelled(batch(2, 9, device))
    expected = step(model, inputs)
    monkeypatch.setattr(graphs, "capture", mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.warns(UserWarning, match="trains on a slower path"):
        found = step(model, inputs)
    assert distance(found["_A"], expected["_A"]) < 0.01 and ran(model) == ALL and not last_training_pass(model).graph


def test_on_a_cpu_the_report_says_so():
    model = adapt(base_model())
    assert last_training_pass(model) is None
    step(model, labelled(batch()))
    assert ran(model) == (False, False, False) and "cpu" in last_training_pass(model).reason
