"""Each path, in 16 bits, on the kernels, against the stock loop and an fp32 forward pass."""

import contextlib
from unittest import mock

import pytest
import torch
from paths import assert_as_exact_as_stock, generate, logits_of, ran
from tiny import adapt, base_model, batch, seeing_base, with_images
from transformers import CompileConfig, GenerationMixin

from peft_adafuse import last_decode, release_caches
from peft_adafuse._compat import generation
from peft_adafuse.engine import graphs, plan
from peft_adafuse.engine.checking import rounding
from peft_adafuse.engine.executors import linears
from peft_adafuse.ops import loader
from peft_adafuse.schedule.building import lockstep
from peft_adafuse.tuner.state import find_state

BF16, FP16 = torch.bfloat16, torch.float16
FUSED, GENERIC = ("gather", True, True, True), ("gather", True, True, False)
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 8}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SLIDING = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
OTHER_DENSE = ["gemma2", "gpt2", "gpt_neox", "opt", "falcon"]


def model_on(device, family="llama", dtype=BF16, config=None, **overrides):
    """Biases and gains start at 0 and 1, which would hide a step that dropped them."""
    base = base_model(family, dtype, device, **overrides)
    for parameter in base.parameters():
        if parameter.ndim == 1:
            parameter.data += (0.2 * torch.randn(parameter.shape)).to(parameter)
    return adapt(base, **config or {})


@pytest.mark.parametrize(
    ("family", "dtype", "overrides"),
    [
        ("llama", BF16, {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}),
        ("llama", FP16, {"tie_word_embeddings": True}),
        ("mistral", BF16, {}),
        ("qwen2", BF16, {**SLIDING, "rope_parameters": YARN}),
        ("qwen3", BF16, SLIDING),
    ],
)
def test_fused_step(device, family, dtype, overrides):
    model = model_on(device, family, dtype, **overrides)
    assert_as_exact_as_stock(model, batch(3, device=device, padded=True), FUSED)
    assert last_decode(model).reason is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        {"router_input": "token"},
        {"target_modules": ["q_proj", "v_proj"], "rank_pattern": {"v_proj": 7}},
        {"modules_to_save": ["lm_head", "embed_tokens"]},
        {"num_experts": 1, "top_k": 1},
        {"trainable_token_indices": list(range(3, 90))},
    ],
    ids=["token", "q and v", "wrapped ends", "one expert", "trainable tokens"],
)
def test_fused_step_with_other_adapters(device, config):
    model = model_on(device, config=config)
    for name, parameter in model.named_parameters():
        if "modules_to_save" in name or "trainable_tokens_delta" in name:
            parameter.data.mul_(-1.5)
    assert_as_exact_as_stock(model, batch(3, device=device), FUSED)


@pytest.mark.slow
def test_pinned_and_routed_rows_share_a_batch(device):
    experts = ["1", None, {"0": 0.5, "2": -0.3, "3": 0.4}, {}]
    assert_as_exact_as_stock(model_on(device), batch(4, device=device, padded=True), FUSED, experts=experts)


def test_banks_ahead_of_the_router_take_pinned_experts_only(device):
    names = [f"model.layers.0.self_attn.{name}_proj" for name in "qvo"]
    saved = {"router_module": names[2], "expert_ranks": dict.fromkeys(names, 4), "early_modules": names[:2]}
    saved["target_modules"] = names
    inputs = batch(3, device=device)
    assert_as_exact_as_stock(model_on(device, config=saved), inputs, FUSED, experts=["1", None, "2"])


@pytest.mark.slow
@pytest.mark.parametrize("family", OTHER_DENSE)
def test_other_dense_families_use_the_kernels_in_a_graph(device, family):
    assert_as_exact_as_stock(model_on(device, family), batch(3, device=device, padded=True), GENERIC)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 3])
def test_layers_with_their_own_product_share_a_launch_of_the_experts(sgmm, device, monkeypatch, rows):
    class Custom(torch.nn.Linear):
        pass

    model, sizes, launch = model_on(device), set(), sgmm.sgmm_linear
    for layer in find_state(model).layers:
        layer.base_layer.__class__ = Custom
    monkeypatch.setattr(
        sgmm, "sgmm_linear", lambda x, layers, *a, **k: sizes.add(len(layers)) or launch(x, layers, *a, **k)
    )
    assert_as_exact_as_stock(model, batch(rows, length=12, device=device), GENERIC)
    assert sizes == {1, 2, 3}


@pytest.mark.slow
@pytest.mark.parametrize("images", [False, True])
def test_multimodal_gemma_gets_the_fused_step(device, images):
    inputs = with_images() if images else batch(3, padded=True)
    inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
    assert_as_exact_as_stock(adapt(seeing_base().to(device, BF16)), inputs, FUSED)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_a_mixture_of_experts_base_without_a_description(device, dtype):
    """With every backbone expert active, so that none of the base model's own choices can flip."""
    model = model_on(device, "qwen2_moe", dtype, num_experts_per_tok=4)
    assert_as_exact_as_stock(model, batch(3, device=device, padded=True), GENERIC)


def test_prompts_get_no_graph_if_the_bases_experts_wait_for_the_device(device):
    model = model_on(device, "qwen2_moe", FP16)
    with mock.patch.object(graphs.Graphs, "run", autospec=True, side_effect=graphs.Graphs.run) as run:
        generate(model, batch(2, device=device))
    assert ran(model) == GENERIC and {call.args[1][0].chunked for call in run.call_args_list} == {False}


@pytest.mark.skipif(not hasattr(GenerationMixin, "_optimize_model_for_decode"), reason="Transformers has no such mode")
def test_only_the_prompt_takes_a_grouped_product_that_waits_for_the_device(device, monkeypatch):
    model, mode = model_on(device, "qwen2_moe", FP16), generation.decoding_mode

    @contextlib.contextmanager
    def as_on_a_gpu(model):
        with contextlib.ExitStack() as stack:
            with mock.patch.object(type(model), "device", torch.device("cuda")):
                stack.enter_context(mode(model))
            yield

    monkeypatch.setattr(generation, "decoding_mode", as_on_a_gpu)
    generate(model, inputs := batch(2, device=device))
    with mock.patch.object(torch.nn.functional, "grouped_mm", wraps=torch.nn.functional.grouped_mm) as grouped:
        generate(model, inputs)
    places = inputs["input_ids"].numel() * model.config.num_experts_per_tok
    assert ran(model) == GENERIC and {len(call.args[0]) for call in grouped.call_args_list} == {places}


@pytest.mark.gpu
def test_eager_attention_is_captured():
    model = model_on("cuda", "gemma2", attn_implementation="eager")
    assert_as_exact_as_stock(model, batch(3, device="cuda", padded=True), GENERIC)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("strategy", ["merge", "merge_inplace"])
@pytest.mark.parametrize("experts", [None, {"1": 0.7, "3": -0.4}])
def test_merges(device, family, strategy, experts):
    inputs = batch(2 if experts else 1, length=12, device=device)
    path, slack = (strategy, True, True, family == "llama"), 2 if strategy == "merge" else 3
    assert_as_exact_as_stock(model_on(device, family), inputs, path, strategy=strategy, slack=slack, experts=experts)


def test_results_are_bit_identical_from_run_to_run(device):
    model, inputs = model_on(device), batch(3, device=device, padded=True)
    first = logits_of(generate(model, inputs))
    generate(model, batch(3, length=20, device=device, seed=9))
    assert torch.equal(logits_of(generate(model, inputs)), first)
    release_caches(model)
    assert torch.equal(logits_of(generate(model, inputs)), first) and ran(model) == FUSED


def test_a_model_that_amplifies_rounding_keeps_the_fused_step(device, monkeypatch):
    def sharp():
        model = model_on(device)
        for name, weight in model.named_parameters():
            if name.endswith("q_proj.base_layer.weight"):
                weight.data *= 16
        return model

    monkeypatch.setattr(rounding, "ROUNDINGS_PER_BLOCK", 0)
    generate(model := sharp(), batch(device=device), 2)
    assert ran(model) == FUSED
    monkeypatch.setattr(rounding, "SLACK", 0)
    with pytest.warns(UserWarning, match="from the stock step's"):
        generate(sharp(), batch(device=device), 2)


def test_a_fused_step_that_disagrees_is_not_used(device, monkeypatch):
    describe = plan.describe
    monkeypatch.setattr(plan, "describe", lambda *args: describe(*args)._replace(blocks=describe(*args).blocks[::-1]))
    model = model_on(device)
    with pytest.warns(UserWarning, match="from the stock step's"):
        assert_as_exact_as_stock(model, batch(3, device=device), GENERIC)


@pytest.mark.parametrize(
    ("overrides", "path", "reason"),
    [
        ({"hidden_act": "gelu"}, GENERIC, "activation"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, None, "rotary"),
    ],
)
def test_parts_that_are_not_recognised_stay_the_models_own(device, overrides, path, reason):
    model = model_on(device, **overrides)
    assert_as_exact_as_stock(model, batch(3, device=device), path or ("gather", False, False, False))
    assert reason in last_decode(model).reason


def test_without_kernels_the_graph_stays_and_one_warning_says_why(device, monkeypatch):
    monkeypatch.setattr(loader, "kernels_for", lambda device: "this GPU is too old")
    model, inputs = model_on(device), batch(3, device=device)
    with pytest.warns(UserWarning, match="this GPU is too old") as caught:
        assert_as_exact_as_stock(model, inputs, ("gather", False, True, False))
    assert sum("too old" in str(warning.message) for warning in caught) == 1
    with pytest.raises(RuntimeError, match="this GPU is too old"):
        generate(model, inputs, adafuse_strategy="gather")


def test_a_kernel_that_fails_to_compile_falls_back_only_under_auto(sgmm, device, monkeypatch):
    def refuse(*args):
        raise sgmm.KernelError("no compiler")

    monkeypatch.setattr(sgmm.driver, "launch", refuse)
    inputs = batch(3, device=device)
    with pytest.warns(UserWarning, match="no compiler"):
        assert_as_exact_as_stock(model_on(device), inputs, ("gather", False, True, False))
    with pytest.raises(sgmm.KernelError):
        generate(model_on(device), inputs, adafuse_strategy="gather")


@pytest.mark.parametrize(
    ("hip", "capability", "kind", "cause"),
    [(None, (7, 5), "cuda", "has 7.5"), ("6.4", (9, 0), "cuda", "ROCm"), (None, (9, 0), "mps", "mps")],
)
def test_other_machines_are_told_apart(monkeypatch, hip, capability, kind, cause):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert cause in loader.kernels_for.__wrapped__(torch.device(kind))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "path"), [("llama", FUSED), ("gpt2", GENERIC)])
def test_large_batches_read_the_weights_once(sgmm, device, monkeypatch, family, path):
    monkeypatch.setattr(linears, "SMALL_STEP", 2)
    monkeypatch.delattr(sgmm, "sgmm_linear")
    assert_as_exact_as_stock(model_on(device, family), batch(3, device=device), path)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "path"), [("mistral", FUSED), ("gemma2", GENERIC)])
def test_prompts_run_on_the_engine_in_chunks(device, monkeypatch, family, path):
    monkeypatch.setattr(lockstep, "CHUNK_TOKENS", 23)
    model, inputs = model_on(device, family), batch(3, length=20, device=device, padded=True)
    assert_as_exact_as_stock(model, inputs, path, new=2, experts=["1", None, {}])
    monkeypatch.setattr(generation, "prefill", None)
    generate(model, inputs, new=1)
    assert ran(model) == path


@pytest.mark.slow
def test_compile_config_is_honoured_and_disable_compile_keeps_the_graph(device):
    compiled = []

    def backend(graph, example_inputs, **options):
        compiled.append(graph.code)
        return torch._inductor.compile(graph, example_inputs) if device.type == "cuda" else graph

    model, inputs = model_on(device, "gpt_neox"), batch(3, device=device)
    config = CompileConfig(backend=backend, fullgraph=True)
    generate(model, inputs, compile_config=config, disable_compile=True)
    assert ran(model) == GENERIC and not compiled
    stock, ours = generate(model, inputs, adafuse_strategy="off"), generate(model, inputs, compile_config=config)
    assert ran(model) == GENERIC, last_decode(model)
    assert len(compiled) == 1 and "peft_adafuse.sgmm_linear" in compiled[0]
    assert torch.allclose(ours.logits[1], stock.logits[1], atol=0.06)


@pytest.mark.gpu
def test_a_prompts_experts_run_beside_its_products_and_give_the_same_bits(monkeypatch):
    """The layers are wide enough for the two branches to overlap, and each prompt has another route."""
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "initializer_range": 0.02}
    model, streams, shrink = adapt(base_model(dtype=BF16, device="cuda", **sizes), r=16), [], linears.Linears._shrink
    monkeypatch.setattr(
        linears.Linears, "_shrink", lambda *args: streams.append(torch.cuda.current_stream()) or shrink(*args)
    )

    def replayed():
        logits = [logits_of(generate(model, batch(1, 120, "cuda", seed=seed), 1)) for seed in range(20)]
        assert ran(model) == FUSED
        return torch.cat(logits), streams[-1]

    beside, second_stream = replayed()
    release_caches(model)
    monkeypatch.setattr(linears, "BRANCHED_STEP", 0)
    in_turn, first_stream = replayed()
    assert first_stream != second_stream and torch.equal(beside, in_turn)
