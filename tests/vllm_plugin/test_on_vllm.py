"""`LLM(...)` gives what `generate` gives. vLLM runs Llama on Transformers' modules, and Qwen3 on its own."""

from unittest import mock

import pytest
import torch
from loras import VARIED, edit_config, save_lora
from on_vllm import PROMPTS, check, complete, median_error, save_base, save_routed, started
from published import save_published
from tiny import adapt, base_model
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.compilation.counter import compilation_counter
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config
from vllm.v1.core.sched.scheduler import Scheduler

from peft_adafuse import export_lora, from_loras
from peft_adafuse.vllm.layer import Banks
from peft_adafuse.vllm.placement import Site

PIECEWISE = {"enforce_eager": False, "worker_cls": "stand_in_worker.PiecewiseWorker"}
INDUCTOR = {"enforce_eager": False, "worker_cls": "stand_in_worker.InductorWorker"}


def save_imported(folder):
    """Ranks and targets differ between the experts, and some layers run before the router."""
    loras = {
        name: save_lora(folder / str(seed), seed, base_model(head_dim=32), **config)
        for seed, (name, config) in enumerate(VARIED.items())
    }
    model = from_loras(save_base(folder), loras).eval()
    for name, parameter in model.named_parameters():
        if "router" in name:
            parameter.data.normal_(std=0.2)
    model.save_pretrained(folder / "adapter")
    return model


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_one_rank_through_chunks_prefixes_and_preemption(tmp_path, family):
    model = save_routed(tmp_path, family)
    spy = mock.patch.object(Scheduler, "_preempt_request", autospec=True, side_effect=Scheduler._preempt_request)
    with started(tmp_path, num_gpu_blocks_override=6) as llm, spy as preempt:
        results = complete(llm, [PROMPTS[0][:62], PROMPTS[2], PROMPTS[2][1:]])
        assert preempt.called
        results += complete(llm, PROMPTS[:1]) + complete(llm, PROMPTS[:0:-1])
    assert max(result.num_cached_tokens for result in results) == 64
    check(results, model)


@pytest.mark.parametrize(
    ("family", "sizes", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, PIECEWISE),
        ("qwen3", {"num_key_value_heads": 1}, {}),  # both ranks hold that head
    ],
    ids=["llama-compiled", "qwen3"],
)
def test_two_ranks(tmp_path, family, sizes, options):
    model = save_routed(tmp_path, family, sizes)
    with started(tmp_path, tensor_parallel_size=2, **options) as llm:
        check(complete(llm), model)


@pytest.mark.parametrize(
    ("index", "outputs", "expected"), [(0, 12, [1, 3, 8, 9, 10, 11, 0, 0]), (1, 4, [0, 0, 0, 0, 0, 0, 2, 3])]
)
def test_a_layer_that_fills_several_sections_of_a_joined_one(index, outputs, expected):
    """As in Qwen3.5, one layer gives q, k and v, and another z. This is the second of two ranks."""
    site = Site("qkvz", None, [2, 2, 8, 4], torch.tensor([1, 3, 8, 9, 10, 11, 14, 15]), slice(0, 5))
    site.add_part("part", outputs, index, 2)
    parts = site.sharded({"part": Banks(torch.ones(1, 1, 5), torch.arange(outputs).view(1, 1, -1), [1])})
    assert torch.cat([part.b for part in parts], -1).flatten().tolist() == expected


def test_imported_loras_routed_pinned_and_exported(tmp_path):
    model, mix = save_imported(tmp_path), {"sql": 0.7, "bash (v2.1)": -0.5, "upper": 1.5}
    with started(tmp_path) as llm:
        check(complete(llm), model)
        llm.collective_rpc("reload_weights")
        llm.reset_prefix_cache()
        check(complete(llm, PROMPTS[2:3]), model)
    with started(tmp_path, experts=mix) as llm:
        check(complete(llm), model, experts=mix)

    export_lora(model, mix, tmp_path / "lora")
    with started(tmp_path, None, enable_lora=True) as llm:
        check(complete(llm, lora_request=LoRARequest("mix", 1, str(tmp_path / "lora"))), model, experts=mix)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("phi3", {"top_k": 1, "router_input": "token"}),  # joined in Transformers too
        ("mistral", {"target_modules": ["v_proj", "up_proj"], "use_rslora": True}),  # the router's layer has no experts
    ],
)
def test_other_families_and_configurations(tmp_path, family, config):
    model = save_routed(tmp_path, family, {"sliding_window": None}, **config)
    with started(tmp_path) as llm:
        check(complete(llm), model)


@pytest.mark.parametrize("loader", [AutoModelForCausalLM, AutoModelForImageTextToText])
def test_published_qwen35_with_an_adapter_of_either_class_and_its_projections_in_any_order(
    tmp_path, monkeypatch, loader
):
    def ba_first(layer, x):  # as on a GPU, while a graph is captured
        layer.in_proj_ba(x)
        return stock(layer, x)

    stock = QwenGatedDeltaNetAttention.forward_cpu
    monkeypatch.setattr(QwenGatedDeltaNetAttention, "forward_cpu", ba_first)
    base = loader.from_pretrained(save_published("qwen3_5", tmp_path / "base"), dtype=torch.float32)
    (model := adapt(base, router_input="token")).save_pretrained(tmp_path / "adapter")
    options = {"language_model_only": True, "enable_prefix_caching": False, "skip_tokenizer_init": False}
    with started(tmp_path, **options) as llm:
        check(complete(llm, PROMPTS[:3]), model)


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_the_kernels_in_a_compiled_graph_and_in_one_from_the_cache(tmp_path, device, sgmm, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    model = save_routed(tmp_path, "qwen3")
    for from_cache in (0, 1):
        with (
            compilation_counter.expect(num_aot_artifacts_loaded=from_cache),
            mock.patch.object(sgmm, "sgmm_linear", wraps=sgmm.sgmm_linear) as small,
            mock.patch.object(sgmm, "sgmm_expand", wraps=sgmm.sgmm_expand) as large,
            started(tmp_path, dtype="float16", **INDUCTOR) as llm,
        ):
            results = complete(llm, PROMPTS[:3:2])
        assert small.called and large.called
        assert all(part.weight is not None for call in small.call_args_list for part in call.args[1])
        assert all(median_error([result], model) < 1e-2 for result in results)


def test_the_compile_cache_keeps_adapters_mixes_and_the_base_apart(tmp_path):
    def cache_key(*source):
        with started(tmp_path, *source) as llm:
            return tuple(aot_compile_hash_factors(llm.llm_engine.vllm_config))

    save_routed(tmp_path, "qwen3")
    keys = [cache_key(), cache_key(None), cache_key("adapter", "1")]
    assert cache_key() == keys[0]
    edit_config(tmp_path / "adapter", top_k=3)  # the same folder and the same shapes, but another graph
    assert len({*keys, cache_key()}) == 4


def test_a_quantized_base(tmp_path):
    @register_quantization_config("eighths")
    class Eighths(QuantizationConfig):
        """Exact, unlike vLLM's own methods. Like them, it leaves a layer without a plain weight."""

        get_name, get_min_capability = classmethod(lambda _: "eighths"), classmethod(lambda _: 0)
        get_supported_act_dtypes, get_config_filenames = staticmethod(lambda: [torch.float32]), staticmethod(list)
        from_config = classmethod(lambda cls, _: cls())

        def get_quant_method(self, layer, prefix):
            return Codes() if isinstance(layer, LinearBase) else None

    class Codes(UnquantizedLinearMethod):
        def process_weights_after_loading(self, layer):
            layer.codes = (layer.weight * 8).round().to(torch.int8)
            del layer.weight

        def apply(self, layer, x, bias=None):
            return torch.nn.functional.linear(x, layer.codes / 8, bias)

    model = save_routed(tmp_path, "qwen3")
    for name, parameter in model.named_parameters():
        if name.endswith(("proj.weight", "base_layer.weight")):
            parameter.data = (parameter.data * 8).round() / 8
    with started(tmp_path, quantization="eighths") as llm:
        check(complete(llm), model)


def test_vllms_own_fp8(tmp_path):
    """It rounds the layers' inputs too, so it is only much nearer to the adapted model than to the bare one."""
    model = save_routed(tmp_path, "qwen3")
    with started(tmp_path, quantization="fp8", dtype="bfloat16", compilation_config={"custom_ops": ["none"]}) as llm:
        results = complete(llm)
    error = median_error(results, model)
    with model.disable_adapter():
        assert error < median_error(results, model) / 3


def test_a_speculative_decoders_model_stays_bare(tmp_path):
    model = save_routed(tmp_path, "qwen3")
    save_base(tmp_path / "draft", "qwen3", num_hidden_layers=1, intermediate_size=64)
    speculation = {"method": "draft_model", "model": str(tmp_path / "draft" / "base"), "num_speculative_tokens": 2}
    with started(tmp_path, speculative_config=speculation) as llm:
        check(complete(llm, PROMPTS[2:3]), model)
