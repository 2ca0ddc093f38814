"""Quantized bases on the kernels, against the same weights in fp32 and against each library's own product."""

import pytest
import torch
from loras import save_lora, stock
from paths import Dictate, cache_of, generate, logits_of, ran
from peft import prepare_model_for_kbit_training
from published import save_published
from quantizers import quantized
from tiny import adapt, base_model, batch, distance
from transformers import AutoModelForCausalLM, CompileConfig, GenerationConfig
from transformers.integrations import finegrained_fp8

from peft_adafuse import ExpertPool, last_decode, record_routing
from peft_adafuse._compat.generation import CACHE
from peft_adafuse.engine.storage import packed
from peft_adafuse.engine.storage.weights import can_multiply, kernel_weight
from peft_adafuse.ops import reference
from peft_adafuse.tuner.passes.recording import replay_routing

pytestmark = pytest.mark.slow
BF16, FP16 = torch.bfloat16, torch.float16
FUSED, GENERIC = ("gather", True, True, True), ("gather", True, True, False)
NESTED = {"bnb_4bit_use_double_quant": True}


def plain_model(family="llama", dtype=BF16, **sizes):
    """Biases and gains start at 0 and 1, which would hide a step that dropped them."""
    base = base_model(family, dtype, **{"intermediate_size": 192, **sizes})
    for parameter in base.parameters():
        if parameter.ndim == 1:
            parameter.data += (0.2 * torch.randn(parameter.shape)).to(parameter)
    return base


@pytest.fixture
def quantize(device, tmp_path, monkeypatch):
    return lambda kind, plain, **options: quantized(kind, plain, tmp_path / "base", device, monkeypatch, **options)


def errors_of(model, twin, **config):
    """How far the logits are from the twin's on one text and route: in the stock loop, and then in ours."""
    model, twin, inputs = adapt(model, **config), adapt(twin, **config), batch(2, device=model.device)
    for name, parameter in model.named_parameters():
        if "adafuse" in name:
            twin.get_parameter(name).data.copy_(parameter)
    with record_routing(twin) as record:
        truth = generate(twin, inputs, 3, adafuse_strategy="off")
    errors = []
    for strategy in ("off", "auto"):
        with replay_routing(model, record.ids, record.weights):
            output = generate(model, inputs, 3, adafuse_strategy=strategy, logits_processor=[Dictate(truth.sequences)])
        errors.append(distance(logits_of(output), logits_of(truth)))
    return model, *errors


@pytest.mark.parametrize(
    ("kind", "family", "dtype", "options"),
    [
        ("nf4", "llama", BF16, NESTED | {"bnb_4bit_quant_storage": BF16}),
        ("fp4", "qwen2", FP16, {"bnb_4bit_compute_dtype": torch.float32}),
        ("fp8_blocks", "qwen2", BF16, {}),
        ("fp8_rows", "llama", BF16, {}),
        ("int4", "qwen2", BF16, {"group_size": 32}),
    ],
)
def test_fused_step(device, quantize, kind, family, dtype, options):
    if kind == "int4" and device.type == "cpu":
        pytest.skip("torchao packs these tiles only on a GPU")
    model, theirs, ours = errors_of(*quantize(kind, plain_model(family, dtype), **options))
    assert ran(model) == FUSED and last_decode(model).reason is None, last_decode(model)
    assert ours < min(2 * theirs, 5 * torch.finfo(dtype).eps), (ours, theirs)
    with pytest.raises(ValueError, match="quantized"):
        generate(model, batch(1, device=device), adafuse_strategy="merge")


def test_an_fp8_layer_that_computes_something_else_is_not_fused(device, quantize, monkeypatch):
    model = adapt(quantize("fp8_blocks", plain_model("qwen2"))[0])
    product = finegrained_fp8.fp8_linear
    monkeypatch.setattr(finegrained_fp8, "fp8_linear", lambda *args, **options: 2 * product(*args, **options))
    with pytest.warns(UserWarning, match="FP8Linear is .* from the product"):
        generate(model, batch(2, device=device), 2)
    assert not last_decode(model).kernels
    assert not any(layer._forward_hooks for layer in model.modules() if isinstance(layer, finegrained_fp8.FP8Linear))


def test_layers_without_experts_and_a_quantized_head(quantize):
    base, twin = quantize("nf4", plain_model(), llm_int8_skip_modules=["embed_tokens"], **NESTED)
    assert packed.packed_weight(base.lm_head) is not None
    model, theirs, ours = errors_of(base, twin, target_modules=["q_proj", "v_proj"])
    assert ran(model) == FUSED and ours < 2 * theirs < 0.1, (last_decode(model), ours, theirs)


def test_rows_that_split_a_block_run_on_the_generic_executor(quantize):
    model, theirs, ours = errors_of(*quantize("nf4", plain_model(intermediate_size=96)))
    assert ran(model) == GENERIC and last_decode(model).reason, last_decode(model)
    assert ours < 2 * theirs < 0.1


def published_model(name, folder):
    return AutoModelForCausalLM.from_pretrained(save_published(name, folder / "published"))


@pytest.mark.parametrize(
    ("kind", "name", "kept"),
    [
        ("fp8_blocks", "qwen3_5", ("in_proj_a", "in_proj_b")),
        ("nf4", "qwen3_5", ("in_proj_a", "in_proj_b")),
        ("nf4", "qwen2", ("k_proj", "up_proj")),
    ],
)
def test_layers_that_share_an_input_and_are_stored_differently(quantize, tmp_path, kind, name, kept):
    base, twin = quantize(kind, published_model(name, tmp_path), kept=kept)
    stored = {
        type(layer) is torch.nn.Linear for layer in base.model.layers[0].modules() if hasattr(layer, "in_features")
    }
    model, theirs, ours = errors_of(base, twin)
    assert stored == {True, False} and ran(model) == FUSED and last_decode(model).reason is None, last_decode(model)
    assert ours < min(2 * theirs, 0.05), (ours, theirs)


@pytest.mark.parametrize(
    ("name", "kept"), [("qwen2", ()), ("qwen3_5", ("in_proj_a", "in_proj_b", "down_proj")), ("qwen3_moe", ())]
)
def test_a_base_prepared_for_qlora_is_fused_and_stays_as_it_is(device, quantize, tmp_path, name, kept):
    base, twin = quantize("nf4", published_model(name, tmp_path), kept=kept, **NESTED)
    model, _, ours = errors_of(prepare_model_for_kbit_training(base), twin)
    assert ran(model) == FUSED and last_decode(model).reason is None and ours < 0.04, (last_decode(model), ours)
    assert {weight.dtype for name, weight in model.named_parameters() if name.endswith("weight")} == {
        torch.float32,
        torch.uint8,
    }

    def chat(strategy):
        options = {"experts": "1", "suppress_tokens": [*range(7), *range(8, base.config.vocab_size)]}
        first = generate(model, batch(2, device=device), 3, adafuse_strategy=strategy, **options)
        ids = torch.cat([first.sequences, batch(2, 2, device)["input_ids"]], 1)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), CACHE: cache_of(first)}
        return logits_of(generate(model, inputs, 3, adafuse_strategy=strategy, **options))

    before = chat("auto")
    base.model.norm.weight.data += 0.5  # the graphs must read the live gains
    assert distance(chat("off"), before) > 0.2 and distance(chat("off"), chat("auto")) < 0.04
    assert ran(model) == FUSED, last_decode(model)


def test_a_quantized_base_that_was_loaded_in_fp32_computes_in_it(quantize):
    model, _, ours = errors_of(*quantize("nf4", plain_model(dtype=torch.float32)))
    assert "float32" in last_decode(model).reason and ours < 1e-4


def test_a_pool(device, quantize, tmp_path):
    base, twin = quantize("nf4", plain_model(), **NESTED)
    source, inputs = save_lora(tmp_path / "lora", base=plain_model()), batch(2, device=device)
    truth, pool = generate(stock(source, twin), inputs, 3), ExpertPool(base, {"one": source}, max_resident=1)
    ours = generate(pool, inputs, 3, experts="one", logits_processor=[Dictate(truth.sequences)])
    assert ran(pool) == FUSED and distance(logits_of(ours), logits_of(truth)) < 0.04


def test_the_batching_engine(quantize):
    model = adapt(quantize("nf4", plain_model(), **NESTED)[0])
    inputs, config = batch(2, device=model.device), GenerationConfig(max_new_tokens=3, eos_token_id=-1, do_sample=False)
    results = model.generate_batch(inputs["input_ids"].tolist(), generation_config=config, experts="1")
    assert ran(model) == FUSED, last_decode(model)
    for result in results.values():
        text = torch.tensor([result.prompt_ids + result.generated_tokens], device=model.device)
        scores = model(input_ids=text[:, :-1], experts="1").logits[0, -3:].float()
        assert (scores.amax(-1) - scores[range(3), text[0, -3:]]).max() < 0.1 * scores.std()


def test_joined_layers(quantize):
    model, theirs, ours = errors_of(*quantize("nf4", plain_model("phi3"), **NESTED))
    assert ran(model) == FUSED and ours < 2 * theirs < 0.1, (last_decode(model), ours, theirs)


def test_under_torch_compile_a_layer_does_its_own_product(device, quantize):
    graphs = []
    model, inputs = adapt(quantize("nf4", plain_model("gpt_neox"))[0]), batch(2, device=device)
    config = CompileConfig(backend=lambda graph, *args, **options: graphs.append(graph.code) or graph)
    theirs = generate(model, inputs, 2, experts="1", adafuse_strategy="off")
    ours = generate(model, inputs, 2, experts="1", compile_config=config, logits_processor=[Dictate(theirs.sequences)])
    assert ran(model) == GENERIC and "bitsandbytes" in "".join(graphs), last_decode(model)
    assert distance(logits_of(ours), logits_of(theirs)) < 0.04


def test_a_checkpoint_that_was_saved_in_4_bits_is_read_as_it_was(tmp_path, monkeypatch):
    model, _ = quantized("nf4", plain_model(), tmp_path / "plain", torch.device("cpu"), monkeypatch, **NESTED)
    model.save_pretrained(tmp_path / "packed")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "packed", device_map="cpu").model.layers[0].mlp.up_proj
    again.weight.data = again.weight.data.clone()  # out of the mapped file
    before, after = packed.packed_weight(model.model.layers[0].mlp.up_proj), packed.packed_weight(again)
    assert all(
        map(torch.equal, (before.codes, before.scales, *before.nested), (after.codes, after.scales, *after.nested))
    )


def test_only_direct_calls_of_the_kernels_get_packed_weights(sgmm, tmp_path, monkeypatch):
    model, _ = quantized("nf4", plain_model(), tmp_path, torch.device("cpu"), monkeypatch)
    layer = model.model.layers[0].mlp.up_proj
    weight, bias = kernel_weight(layer, sgmm)
    assert weight.codes.data_ptr() == layer.weight.data_ptr() and kernel_weight(layer, reference) is None
    assert can_multiply(weight, bias, BF16, on_kernels=True) and not can_multiply(weight, bias, BF16, on_kernels=False)
    layer.__class__ = type("Linear4bit", (type(layer),), {})
    assert kernel_weight(layer, sgmm) is None
