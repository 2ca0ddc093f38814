"""What vLLM and the plug-in can't serve together stops the start, with its cause."""

from unittest import mock

import pytest
import torch
from on_vllm import arguments, complete, save_base, save_routed, started
from tiny import adapt, base_model
from transformers import AutoConfig, AutoModelForCausalLM
from vllm import EngineArgs
from vllm.config import LoadConfig
from vllm.model_executor import model_loader
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase
from vllm.model_executor.models.llama4 import Llama4ForCausalLM
from vllm.model_executor.models.qwen3 import Qwen3Attention, Qwen3MLP

from peft_adafuse.vllm import register
from peft_adafuse.vllm.placement import Placement


def load(settings):
    """Settings are checked before any rank is needed."""
    config = EngineArgs(**settings).create_engine_config()
    model_loader.get_model_loader(config.load_config).load_model(config, config.model_config)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"pipeline_parallel_size": 2}, "pipeline parallelism"),
        ({"enable_lora": True}, "--enable-lora"),
        ({"monokernel": True, "kernel_config": {}}, "--monokernel"),
        ({"additional_config": {"decode_backend": "latency_specialized"}}, "latency_specialized"),
        ({"experts": "sql"}, "Unknown expert 'sql'"),
        ({"adapter": "absent"}, "absent on vLLM. It isn't a folder"),
        ({"model_loader_extra_config": {}}, "needs the adapter's folder"),
        ({"model_loader_extra_config": {"adapter": "a", "expert": "1"}}, "Unexpected.*'expert'"),
    ],
)
def test_settings(tmp_path, options, cause):
    save_routed(tmp_path, "qwen3")
    with mock.patch.dict("os.environ"), pytest.raises(ValueError, match=cause):
        load(arguments(tmp_path, **options))


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"num_hidden_layers": 3}, "no linear layer `model.layers.2"),
        ({"num_key_value_heads": 4}, "gives `model.layers.1.self_attn.[kv]_proj` 128 outputs"),
        ({"intermediate_size": 64}, "gives `model.layers.0.mlp"),
    ],
)
def test_an_adapter_of_another_base(tmp_path, sizes, cause):
    save_base(tmp_path, "qwen3")
    adapt(base_model("qwen3", **sizes)).save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match=f"another base model.*({cause})"), started(tmp_path):
        pass


def test_a_model_whose_weights_vllm_reorders(tmp_path):
    """Bloom's checkpoint has each head's q, k and v together, and vLLM puts all of q first."""
    torch.manual_seed(0)
    config = AutoConfig.for_model("bloom", vocab_size=96, hidden_size=64, n_head=2, n_layer=2)
    (base := AutoModelForCausalLM.from_config(config)).save_pretrained(tmp_path / "base")
    adapt(base).save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match=r"rearranges the weight of `.*query_key_value`"), started(tmp_path):
        pass


def test_weights_that_cant_be_checked_need_a_model_that_keeps_their_order(tmp_path, monkeypatch):
    save_routed(tmp_path, "qwen3")
    monkeypatch.setattr(Placement, "sample", lambda *unused: None)  # as with GPTQ's names
    with started(tmp_path):
        pass
    monkeypatch.setattr(Qwen3MLP, "permute_qk_weight_for_rotary", Llama4ForCausalLM.permute_qk_weight_for_rotary, False)
    with pytest.raises(ValueError, match=r"may rearrange the weight of `.*[qk]_proj`"), started(tmp_path):
        pass
    monkeypatch.setattr("peft_adafuse.vllm.placement.supports_lora", lambda model: False)
    monkeypatch.delattr(Qwen3MLP, "permute_qk_weight_for_rotary")
    with pytest.raises(ValueError, match="may rearrange the weight"), started(tmp_path):
        pass


def test_a_model_that_reads_a_weight_without_calling_its_layer(tmp_path, monkeypatch):
    save_routed(tmp_path, "qwen3")
    monkeypatch.setattr(Qwen3MLP, "forward", lambda mlp, x: mlp.act_fn(mlp.gate_up_proj(x)[0]) @ mlp.down_proj.weight.T)
    with pytest.raises(RuntimeError, match=r"never calls `model.layers.0.mlp.down_proj`"), started(tmp_path) as llm:
        complete(llm)


def test_a_model_that_skips_a_layer_only_when_it_decodes(tmp_path, monkeypatch):
    def forward(mlp, x):
        inner = mlp.act_fn(mlp.gate_up_proj(x)[0])
        return inner @ mlp.down_proj.weight.T if len(x) == 1 else mlp.down_proj(inner)[0]

    save_routed(tmp_path, "qwen3")
    monkeypatch.setattr(Qwen3MLP, "forward", forward)
    with pytest.raises(RuntimeError, match=r"never calls `model.layers.0.mlp.down_proj`"), started(tmp_path) as llm:
        complete(llm, [[3, 4, 5]])


def test_a_layer_that_runs_before_the_router_never_gets_the_last_passs_route(tmp_path, monkeypatch):
    def forward(attention, positions, hidden_states, **options):
        attention.o_proj(hidden_states.new_zeros(len(hidden_states), attention.q_size))
        return stock(attention, positions, hidden_states, **options)

    stock = Qwen3Attention.forward
    save_routed(tmp_path, "qwen3", router_input="token")
    with started(tmp_path) as llm:
        complete(llm, [[3]])  # every pass has one token, so the last route would fit
        monkeypatch.setattr(Qwen3Attention, "forward", forward)
        with pytest.raises(RuntimeError, match=r"o_proj`.*before the router"):
            complete(llm, [[4]])


def test_a_vllm_with_other_interfaces(monkeypatch, caplog):
    register()
    config = LoadConfig(load_format="adafuse", model_loader_extra_config={"adapter": "a"})
    monkeypatch.delattr(LinearBase, "requires_unquantized_input")
    with pytest.raises(ValueError, match=r"requires_unquantized_input` is missing. .* tested with vLLM 0.35"):
        model_loader.get_model_loader(config)
    monkeypatch.setattr(LinearMethodBase, "apply", lambda self, layer, x, residual, bias: None)
    with pytest.raises(ValueError, match=r"LinearMethodBase.apply` has other parameters"):
        model_loader.get_model_loader(config)
    monkeypatch.delattr(model_loader, "register_model_loader")
    register()  # every vLLM process calls it, so it must not raise
    assert "`--load-format adafuse` is unavailable" in caplog.text
