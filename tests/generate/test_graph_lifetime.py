"""A graph is reused, never stale, bounded in memory, and safe beside other threads and failures."""

import concurrent.futures
import contextlib
import functools
import gc
import threading
import weakref

import pytest
import torch
from paths import assert_as_exact_as_stock, assert_equals_stock, generate, idle_engines, logits_of, ran
from tiny import adapt, base_model, batch, distance
from transformers import Trainer, TrainingArguments

from peft_adafuse import AdaFuseConfig, last_decode, release_caches
from peft_adafuse._compat import torch as torch_compat
from peft_adafuse.engine import cache, graphs
from peft_adafuse.engine.executors import generic
from peft_adafuse.generate import paged
from peft_adafuse.tuner import kept
from peft_adafuse.tuner.state import find_state

BF16 = torch.bfloat16
GRAPH, FUSED, EAGER = ("gather", False, True, False), ("gather", True, True, True), ("gather", False, False, False)


@pytest.fixture
def model(graph_device):
    return adapt(base_model(device=graph_device))


@pytest.fixture
def inputs(graph_device):
    return batch(2, device=graph_device, padded=True)


def count_captures(monkeypatch):
    captures, capture = [], graphs.capture
    monkeypatch.setattr(graphs, "capture", lambda *args: captures.append(1) or capture(*args))
    return captures


@pytest.mark.slow
def test_graphs_serve_new_prompts_routes_and_weights(device, monkeypatch):
    model, captures = adapt(base_model(dtype=BF16, device=device)), count_captures(monkeypatch)
    first = logits_of(generate(model, batch(3, device=device)))
    generate(model, batch(3, length=11, device=device, padded=True), experts=["1", None, {"2": 0.5, "0": 0.5}])
    for parameter in model.parameters():
        parameter.data.mul_(-1.1)
    assert distance(logits_of(generate(model, batch(3, device=device))), first) > 0.3
    assert_as_exact_as_stock(model, batch(3, device=device), FUSED)
    assert len(captures) == 2, "one for the prompts and one for the new tokens"


def test_changes_to_the_model_are_never_missed(model, inputs, graph_device, tmp_path):
    def load_other_weights():
        adapt(base_model(), seed=7).save_pretrained(tmp_path)
        model.load_adapter(tmp_path, "default")

    def switch_adapter():
        model.add_adapter("second", AdaFuseConfig(num_experts=3, r=2, init_weights=False, task_type="CAUSAL_LM"))
        model.set_adapter("second")

    def train():
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.05, fused=True)
        model(**inputs, labels=inputs["input_ids"]).loss.backward()
        optimizer.step()

    def move():
        before, engines = [parameter.data for parameter in model.parameters()], idle_engines(model)
        model.double().float().to(graph_device)
        for old in before:
            old.fill_(torch.nan)
        generate(model, inputs)
        assert engines and not set(engines) & set(idle_engines(model)), "a graph would read the old tensors"

    def rescale():
        for layer in find_state(model).layers:
            layer.set_up("second", scale=0.5)

    changes = [load_other_weights, switch_adapter, train, move, rescale, lambda: model.set_adapter("default")]
    for change in [*changes, lambda: model.resize_token_embeddings(120, mean_resizing=False)]:
        generate(model, inputs)
        change()
        assert_equals_stock(model, inputs)
        assert ran(model) == GRAPH


@pytest.mark.slow(oldest=True)
def test_callers_alternate_between_modes(model, inputs, graph_device):
    for mode in [torch.inference_mode, torch.no_grad, model.disable_adapter, contextlib.nullcontext] * 2:
        for training in (True, False):
            model.train(training)
            with mode():
                assert_equals_stock(model, inputs)
            assert ran(model) == GRAPH and all(module.training == training for module in model.modules())
        with torch.autocast(graph_device.type, BF16):
            stock, ours = (generate(model, inputs, 2, experts="1", adafuse_strategy=name) for name in ("off", "auto"))
            model.get_output_embeddings().weight.data.neg_()
        assert last_decode(model).graph and distance(ours.logits[0], stock.logits[0]) < 0.03
        assert distance(ours.logits[1], stock.logits[1]) < 0.03


def test_the_kernels_and_the_graph_run_straight_after_training(device, tmp_path):
    model = adapt(base_model(dtype=BF16, device=device), lora_dropout=0.1)
    inputs = batch(3, device=device)
    before = logits_of(generate(model, inputs))
    rows = [{"input_ids": ids, "labels": ids} for ids in batch(8)["input_ids"]]
    options = {"max_steps": 3, "learning_rate": 0.02, "save_strategy": "no", "report_to": "none"}
    arguments = TrainingArguments(
        tmp_path, bf16=True, gradient_checkpointing=True, use_cpu=device.type == "cpu", **options
    )
    Trainer(model, arguments, train_dataset=rows).train()
    assert not any(layer.numel() for engine in idle_engines(model) for layer in engine.cache.layers)
    after = logits_of(generate(model, inputs))
    assert ran(model) == FUSED and model.training and distance(after, before) > 0.1
    assert torch.equal(logits_of(generate(model.eval(), inputs)), after)


def test_users_hooks_go_to_the_stock_loop_and_libraries_hooks_do_not(model, inputs):
    model(**inputs, output_hidden_states=True)
    model.enable_input_require_grads()
    assert_equals_stock(model, inputs)
    assert ran(model) == GRAPH

    calls, block = [], find_state(model).blocks[1]
    with block.mlp.register_forward_hook(lambda *args: calls.append(1)):
        generate(model, inputs, new=6)
    assert len(calls) == 6 and ran(model)[0] == "off" and "layers.1.mlp" in last_decode(model).reason
    for disguise in (lambda function: function, functools.wraps(block.mlp.forward), torch.no_grad()):
        block.mlp.forward = disguise(lambda x: x)
        generate(model, inputs)
        assert "replaced" in last_decode(model).reason


def test_a_huge_max_length_allocates_nothing_up_front(model, inputs):
    generate(model, inputs, 10**9, eos_token_id=generate(model, inputs).sequences[:, -1].tolist())
    assert ran(model) == GRAPH and [engine.cache.sizes.pages for engine in idle_engines(model)] == [64]


def test_what_is_kept_is_capped_and_can_be_freed(graph_device, monkeypatch):
    model = adapt(base_model(device=graph_device))
    for scale in range(1, 8):
        find_state(model).layers[-1].set_up("default", scale=scale)
        generate(model, batch(2, device=graph_device), new=2)
    assert len(idle_engines(model)) == kept.MAX_IDLE
    monkeypatch.setattr(kept, "memory_budget", lambda device: 300_000)
    generate(model, batch(2, device=graph_device), new=2)
    assert 0 < sum(engine.nbytes for engine in idle_engines(model)) <= 300_000

    keys = weakref.ref(idle_engines(model)[0].cache.layers[0])
    release_caches(model)
    gc.collect()
    assert keys() is None
    generate(model, batch(2, device=graph_device), new=2)
    keys = weakref.ref(idle_engines(model)[0].cache.layers[0])
    del model
    gc.collect()
    assert keys() is None


@pytest.mark.gpu
def test_gpu_memory_is_flat_over_200_calls():
    model, used = adapt(base_model(dtype=BF16, device="cuda")), []
    for call in range(200):
        generate(model, batch(5 + call % 4 + call % 5, length=3 + call * 47 % 400, device="cuda"), new=3)
        assert ran(model) == FUSED
        used.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    early, late = torch.tensor(used[:100]).amax(0), torch.tensor(used[100:]).amax(0)
    assert (late <= early + 4 * 2**20).all(), (early, late)


@pytest.mark.parametrize("growths", [0, 1])
def test_out_of_memory_falls_back_and_is_not_held_against_later_calls(model, graph_device, monkeypatch, steps, growths):
    inputs, grow = batch(2, length=424, device=graph_device, padded=True), cache.PagedCache.grow
    with monkeypatch.context() as patch:

        def grow_until_full(self, sizes):
            if sizes.pages > (64 if growths else 3):
                raise torch.OutOfMemoryError
            grow(self, sizes)

        patch.setattr(paged, "HEADROOM", 1)
        patch.setattr(cache.PagedCache, "grow", grow_until_full)
        expected = model.generate(**inputs, max_new_tokens=50, adafuse_strategy="off")
        with pytest.warns(UserWarning, match="no memory left"):
            assert torch.equal(model.generate(**inputs, max_new_tokens=50), expected)
        assert ran(model) == EAGER and len(steps) > 20 * growths
    generate(model, inputs)
    assert ran(model) == GRAPH


def test_a_prompt_that_needs_the_memory_of_idle_graphs_gets_it(model, inputs, monkeypatch):
    expected, mlp = generate(model, inputs).sequences, type(find_state(model).blocks[0].mlp)
    forward = mlp.forward
    with model.disable_adapter():
        generate(model, inputs)
    assert len(idle_engines(model)) == 2

    def forward_if_room(self, x):
        if idle_engines(model):
            raise torch.OutOfMemoryError
        return forward(self, x)

    monkeypatch.setattr(mlp, "forward", forward_if_room)
    assert torch.equal(generate(model, inputs).sequences, expected) and ran(model) == GRAPH


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["synchronise", "interrupt"])
def test_a_failed_capture_leaves_the_gpu_usable(monkeypatch, fault):
    model, inputs = adapt(base_model(device="cuda")), batch(2, device="cuda")
    step, captures = generic.GenericExecutor.run, count_captures(monkeypatch)

    def faulty(*args):
        logits = step(*args)
        if fault == "interrupt" and torch.cuda.is_current_stream_capturing():
            raise KeyboardInterrupt
        logits.sum().item()
        return logits

    with monkeypatch.context() as patch:
        patch.setattr(generic.GenericExecutor, "run", faulty)
        with pytest.raises(KeyboardInterrupt) if fault == "interrupt" else pytest.warns(match="captured step failed"):
            assert_equals_stock(model, inputs)
    assert torch.randn(1000, device="cuda").std() > 0.8
    assert_equals_stock(model, inputs)
    assert (ran(model), len(captures)) == ((GRAPH, 2) if fault == "interrupt" else (EAGER, 1))
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_pytorchs_own_capture_works_too(monkeypatch, family):
    monkeypatch.setattr(torch_compat, "_DriverGraph", torch_compat._capture_with_torch)
    monkeypatch.setattr(paged, "HEADROOM", 1)
    model, path = adapt(base_model(family, BF16, "cuda")), ("gather", True, True, family == "llama")
    assert_as_exact_as_stock(model, batch(2, length=250, device="cuda"), path, new=12)


@pytest.mark.slow
def test_threads_on_two_models_get_what_serial_calls_get(graph_device):
    dtype = BF16 if graph_device.type == "cuda" else torch.float32
    models = [adapt(base_model(family, dtype, graph_device)) for family in ("llama", "gpt2")]

    def request(index):
        model, inputs = models[index % 2], batch(1 + index % 3, device=graph_device, seed=index)
        logits = logits_of(generate(model, inputs, 10, experts=[None, "0", "1", {"2": -1.0}, {}][index % 5]))
        assert last_decode(model).graph, last_decode(model)
        return logits

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        together = list(threads.map(request, range(16)))
    assert all(torch.equal(logits, request(index)) for index, logits in enumerate(together))


@pytest.mark.gpu
def test_a_neighbour_can_use_the_gpu_during_captures():
    model, stop = adapt(base_model(dtype=BF16, device="cuda")), threading.Event()

    def neighbour():
        rounds = 0
        while not stop.wait(0.0005):
            noise = torch.randn(64 + rounds % 900, 256, device="cuda")
            rounds += (noise @ noise.T).trace().item() > 0
        return rounds

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        rounds = thread.submit(neighbour)
        try:
            for _ in range(5):
                release_caches(model)
                assert_as_exact_as_stock(model, batch(3, device="cuda"), FUSED)
        finally:
            stop.set()
        assert rounds.result() > 10
