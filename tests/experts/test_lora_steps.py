"""DoRA, biases and a LoRA on the head, on the engine's steps; and pools that learn of them while they serve."""

import gc
import weakref

import pytest
import torch
from loras import logits, save_trained, stock
from paths import assert_as_exact_as_stock, assert_equals_stock, generate, ran
from tiny import base_model, batch, distance
from transformers import ContinuousBatchingConfig, GenerationConfig

from peft_adafuse import ExpertPool, fit_router, from_loras, last_decode
from peft_adafuse.engine.engine import Engine

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(save_embedding_layers|tie_word_embeddings|before the router|fan_in_fan_out|lora_bias)"
)
KINDS = {
    "plain": {},
    "dora": {"use_dora": True, "target_modules": ["q_proj", "v_proj", "up_proj", "down_proj"]},
    "biases": {"lora_bias": True, "bias": "all", "target_modules": ["o_proj", "gate_proj"]},
    "head": {"target_modules": ["lm_head"]},
}
REPLACING = {
    "whole": {"modules_to_save": ["lm_head", "embed_tokens", "norm"]},
    "rows": {"trainable_token_indices": list(range(3, 90, 2))},
}
EDITING = REPLACING | {"embedding": {"target_modules": ["embed_tokens"]}}
PAGE = "page_size" if hasattr(ContinuousBatchingConfig, "page_size") else "block_size"


def build(family="qwen2", dtype=torch.float32, device="cpu"):
    """With biases that aren't zero, and a head that shares the embedding's weight."""
    model, generator = base_model(family, dtype, tie_word_embeddings=True), torch.Generator().manual_seed(3)
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            parameter.data.copy_(torch.randn(parameter.shape, generator=generator) / 4)
    return model.to(device)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder, kinds = tmp_path_factory.mktemp("loras"), KINDS | EDITING
    return {name: save_trained(folder / name, build(), seed, **kinds[name]) for seed, name in enumerate(kinds)}


def mixture(base, sources):
    model = from_loras(base, sources).eval()
    fit_router(model, {name: batch(device=base.device, seed=seed) for seed, name in enumerate(sources)})
    return model


@pytest.mark.parametrize("strategy", ["gather", "merge", "merge_inplace"])
def test_every_strategy_routes_them_as_the_stock_loop_does(sources, strategy):
    model = mixture(build(), {name: sources[name] for name in KINDS})
    for experts in (None, {"dora": 0.5, "head": 1, "biases": -1}):
        assert_equals_stock(model, batch(rows=1), 3, experts=experts, adafuse_strategy=strategy)
    if strategy == "gather":
        assert_equals_stock(model, batch(rows=3, padded=True), 3, experts=[None, "head", "dora"])
    assert last_decode(model).strategy == strategy


@pytest.mark.slow
def test_the_fused_step_routes_them(sources, device):
    model = mixture(build(dtype=torch.bfloat16, device=device), {name: sources[name] for name in KINDS})
    assert_as_exact_as_stock(model, batch(device=device, padded=True), ("gather", True, True, True), new=3, flips=0.3)


@pytest.mark.slow
def test_a_layer_that_does_its_own_product_takes_vectors(tmp_path, device):
    source = save_trained(tmp_path, build("gpt2"), use_dora=True, target_modules=["c_attn", "lm_head"])
    model = from_loras(build("gpt2", torch.bfloat16, device), {"x": source}).eval()
    output = generate(model, batch(device=device), 2)
    assert ran(model)[:3] == ("gather", True, True) and "failed" not in str(last_decode(model).reason)
    expected = logits(stock(source, build("gpt2")), {"input_ids": output.sequences[:, :-1].cpu()})[:, -2:]
    assert distance(torch.stack(output.logits, 1), expected) < 0.03


@pytest.mark.slow
def test_a_pool_grows_and_stays_on_the_fused_step(sources, device):
    pool = ExpertPool(build(dtype=torch.bfloat16, device=device), sources, max_resident=2, max_rank=8)
    for names in (["plain", "plain"], ["dora", "head"], ["biases", "plain"]):
        output = generate(pool, batch(device=device), 2, experts=names)
        assert ran(pool) == ("gather", True, True, True)
        for row, name in enumerate(names):
            expected = logits(stock(sources[name], build()), {"input_ids": output.sequences[row, None, :-1].cpu()})
            assert distance(torch.stack(output.logits, 1)[row], expected[0, -2:]) < 0.03


def test_a_pool_of_plain_loras_has_no_vectors_and_leaves_the_head_alone(sources):
    pool = ExpertPool(base := build(), sources, max_resident=2)
    logits(pool, experts="plain")
    assert type(base.lm_head) is torch.nn.Linear and not any("adafuse" in name for name, _ in base.named_buffers())


def test_a_batcher_frees_its_cache_before_it_makes_one_for_a_grown_pool(sources, monkeypatch):
    """Each takes most of the free memory. The server's objects are frozen, so no collector would free the first."""
    caches, made, reserve = weakref.WeakSet(), [], Engine.reserve

    def reserve_alone(self, sizes):
        if sizes.pages > 3:  # the engines that check a path have three
            assert not caches
            caches.add(self.cache)
            made.append(sizes)
        reserve(self, sizes)

    monkeypatch.setattr(Engine, "reserve", reserve_alone)
    gc.disable()
    try:
        results = ExpertPool(build(), sources, max_resident=1).generate_batch(
            [[5, 6], [7, 8]], experts=["plain", "dora"], max_new_tokens=2
        )
    finally:
        gc.enable()
    assert [result.error for result in results.values()] == [None, None] and len(made) == 2


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("kinds", [KINDS | REPLACING, KINDS | EDITING], ids=["on steps", "editing"])
def test_generate_batch(sources, kinds, pooled, graph_device):
    base, own = build(device=graph_device), {name: sources[name] for name in kinds}
    model = ExpertPool(base, own, max_resident=2) if pooled else from_loras(base, own).eval()
    names = [*kinds, "plain"]
    results = model.generate_batch(
        [batch(1, 3 + 2 * seed, seed=seed)["input_ids"][0].tolist() for seed in range(len(names))],
        experts=names,
        generation_config=GenerationConfig(max_new_tokens=3, eos_token_id=-1, do_sample=False),
        continuous_batching_config=ContinuousBatchingConfig(
            **{PAGE: 8},
            num_blocks=64,
            max_batch_tokens=16,
            return_logprobs=True,
            use_cuda_graph=base.device.type == "cuda",
        ),
    )
    assert pooled or (last_decode(model).strategy == "gather") == ("embedding" not in kinds)
    for name, result in zip(names, results.values(), strict=True):
        assert result.error is None
        tokens = torch.tensor([result.prompt_ids + result.generated_tokens])
        scores = logits(stock(sources[name], build()), {"input_ids": tokens[:, :-1]})[0, -3:].log_softmax(-1)
        assert distance(torch.tensor(result.logprobs), scores[range(3), result.generated_tokens]) < 1e-4, name
