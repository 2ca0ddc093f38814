"""A LoRA with a whole head, embedding or norms, or with token rows, shares the engine's steps with the others."""

import pytest
import torch
from families import COMMON, ROWS
from loras import logits, save_trained, stock
from paths import FUSED, generate, idle_engines, logits_of, ran
from published import unsettle
from test_graph_lifetime import count_captures
from tiny import base_model, batch, distance
from transformers import AutoConfig, AutoModelForCausalLM, CompileConfig

from peft_adafuse import ExpertPool, from_loras, last_decode
from peft_adafuse.engine import engine
from peft_adafuse.tuner.state import find_state

pytestmark = pytest.mark.filterwarnings("ignore:.*(save_embedding_layers|tie_word_embeddings|before the router)")
NORMS = ["input_layernorm", "post_attention_layernorm", "post_feedforward_layernorm", "q_norm", "k_norm", "model.norm"]
KINDS = {
    "plain": {},
    "whole": {"modules_to_save": ["lm_head", "embed_tokens", *NORMS]},
    "rows": {"trainable_token_indices": list(range(3, 90, 2))},
    "factors": {"target_modules": ["lm_head"]},
}


def build(family):
    if family not in ROWS:
        return base_model(family, tie_word_embeddings=True)
    torch.manual_seed(0)
    unsettle(base := AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **COMMON | ROWS[family])))
    return base.eval()


def save_all(folder, family):
    return {name: save_trained(folder / name, build(family), seed, **KINDS[name]) for seed, name in enumerate(KINDS)}


def narrowed(base, device):
    for parameter in (*base.parameters(), *(buffer for name, buffer in base.named_buffers() if "freq" not in name)):
        parameter.data = parameter.data.bfloat16()
    return base.to(device)


def assert_rows_are_pefts(model, family, sources, names, limit, **options):
    output = generate(model, batch(len(names), 4, find_state(model).model.device), 5, experts=names, **options)
    for row, name in enumerate(names):
        inputs = {"input_ids": output.sequences[row, None, :-1].cpu()}
        expected, bare = (logits(one, inputs)[0, -5:] for one in (stock(sources[name], build(family)), build(family)))
        assert distance(logits_of(output)[row], expected) < limit < distance(bare, expected) / 2, name


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "gemma4_unified_text"])
def test_on_the_models_own_modules(tmp_path, graph_device, family, pooled):
    sources, base = save_all(tmp_path, family), build(family).to(graph_device)
    model = ExpertPool(base, sources, max_resident=4) if pooled else from_loras(base, sources).eval()
    for names in (["plain", "whole", "rows", "factors"], ["whole"], ["rows", "plain"], ["plain"]):
        assert_rows_are_pefts(model, family, sources, names, 1e-4)
        assert ran(model) == ("gather", False, True, False)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "gemma4_unified_text", "olmo2", "qwen3_5_text", "qwen3_moe"])
def test_on_the_fused_step(tmp_path, device, family):
    sources = save_all(tmp_path, family)
    model = from_loras(narrowed(build(family), device), sources).eval()
    assert_rows_are_pefts(model, family, sources, ["whole", "rows", "whole"], 0.05)
    assert ran(model) == FUSED and last_decode(model).reason is None


def test_on_the_dense_cache(tmp_path, graph_device):
    sources = save_all(tmp_path, "qwen3")
    model, config = from_loras(build("qwen3").to(graph_device), sources).eval(), CompileConfig(backend="eager")
    for names in (["whole", "rows"], ["rows", "plain"]):
        assert_rows_are_pefts(model, "qwen3", sources, names, 1e-4, compile_config=config)
        assert last_decode(model).graph


def test_a_slot_that_gets_another_head_gets_another_graph_and_their_number_is_bounded(
    tmp_path, graph_device, monkeypatch
):
    sources = {str(seed): save_trained(tmp_path / str(seed), build("llama"), seed, **KINDS["whole"]) for seed in (0, 1)}
    pool, captures = ExpertPool(build("llama").to(graph_device), sources, max_resident=1), count_captures(monkeypatch)
    monkeypatch.setattr(engine, "MOST_EDITED", 2)
    for name in "0101":
        assert_rows_are_pefts(pool, "llama", sources, [name], 1e-4)
    assert captures and len(idle_engines(pool)[0].graphs._graphs) <= 3


def test_a_mix_gets_the_bases_modules_and_a_warning(tmp_path):
    model, mix = from_loras(build("llama"), save_all(tmp_path, "llama")).eval(), {"whole": 0.5, "plain": 1}
    generate(model, batch(1), 2, experts="whole")
    with pytest.warns(UserWarning, match="some rows can't get"):
        output = generate(model, batch(1), 3, experts=mix)
    expected = logits(model, {"input_ids": output.sequences[:, :-1]}, experts=mix)[:, -3:]
    assert last_decode(model).strategy == "gather" and distance(logits_of(output), expected) < 1e-4
