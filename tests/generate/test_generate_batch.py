import concurrent.futures
import functools

import pytest
import torch
from loras import save_varied, stock, stock_mix
from paths import ran
from tiny import VOCAB, adapt, base_model, distance
from transformers import ContinuousBatchingConfig, GenerationConfig

from peft_adafuse import ExpertPool, Stack, from_loras, last_decode

PAGE = "page_size" if hasattr(ContinuousBatchingConfig, "page_size") else "block_size"
PROMPTS = [torch.randint(3, VOCAB, (n,), generator=torch.Generator().manual_seed(n)).tolist() for n in (3, 21, 9, 40)]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return save_varied(tmp_path_factory.mktemp("loras"))


def settings(new=5, generation=None, **batching):
    """Few tokens in a step, so that prompts are split over steps and packed with other requests' tokens."""
    batching = {"num_blocks": 64, PAGE: 8, "max_batch_tokens": 16, "return_logprobs": True, **batching}
    return {
        "generation_config": GenerationConfig(
            max_new_tokens=new, eos_token_id=-1, **generation or {"do_sample": False}
        ),
        "continuous_batching_config": ContinuousBatchingConfig(**batching),
    }


def assert_equals_alone(result, model, tolerance=1e-4, greedy=True, **options):
    """`model` reads the whole answer in one plain pass."""
    assert result.error is None and result.generated_tokens
    tokens = torch.tensor([result.prompt_ids + result.generated_tokens], device=next(model.parameters()).device)
    with torch.no_grad():
        scores = (
            model(input_ids=tokens[:, :-1], **options).logits[0, len(result.prompt_ids) - 1 :].float().log_softmax(-1)
        )
    assert not greedy or scores.argmax(-1).tolist() == result.generated_tokens
    assert distance(torch.tensor(result.logprobs), scores[range(len(scores)), result.generated_tokens]) < tolerance


def count_tokens_read(monkeypatch):
    read, embed = [], torch.nn.Embedding.forward
    monkeypatch.setattr(torch.nn.Embedding, "forward", lambda self, ids: read.append(ids.numel()) or embed(self, ids))
    return read


EXPERTS = pytest.mark.parametrize(
    "experts", [None, "1", [None, "2", {}, {"0": 0.5, "3": -1}]], ids=["routed", "one", "each"]
)


def assert_each_equals_alone(results, model, experts, **options):
    assert [result.prompt_ids for result in results.values()] == PROMPTS
    for index, result in enumerate(results.values()):
        assert_equals_alone(result, model, experts=experts[index] if isinstance(experts, list) else experts, **options)


@EXPERTS
@pytest.mark.parametrize("graphs", [False, True])
def test_each_request_gets_its_own_route(graph_device, experts, graphs):
    model = adapt(base_model(device=graph_device))
    results = model.generate_batch(PROMPTS, experts=experts, **settings(use_cuda_graph=graphs))
    assert last_decode(model).graph == graphs
    assert_each_equals_alone(results, model, experts)


def test_what_cannot_be_paged_runs_one_by_one():
    model = adapt(base_model(rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}))
    experts = [None, "2", {}, {"0": 0.5, "3": -1}]
    assert_each_equals_alone(model.generate_batch(PROMPTS, experts=experts, **settings()), model, experts)
    assert "its rotary" in last_decode(model).reason and "one by one" in last_decode(model).reason


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_steps_run_on_the_kernels(device, family):
    model = adapt(base_model(family, torch.bfloat16, device))
    experts = ["1", {}, {"0": 0.5, "3": -1}, "2"]
    results = model.generate_batch(PROMPTS, experts=experts, **settings(3))
    assert ran(model) == ("gather", True, True, family == "llama"), last_decode(model)
    assert_each_equals_alone(results, model, experts, tolerance=0.02, greedy=False)


@pytest.mark.slow
def test_a_pools_captured_steps_run_the_kernels(device, sources):
    pool = ExpertPool(base_model(dtype=torch.bfloat16, device=device), sources, max_resident=2, max_rank=16)
    results = pool.generate_batch([PROMPTS[0]] * 4, experts=list(sources), **settings(3, max_batch_tokens=4))
    assert ran(pool) == ("gather", True, True, True), last_decode(pool)
    for name, result in zip(sources, results.values(), strict=True):
        assert_equals_alone(result, stock(sources[name]), 0.02, greedy=False)


def test_wide_mixes_and_stacks(graph_device):
    model = adapt(base_model(device=graph_device), expert_type="pfeiffer")
    experts = [Stack("2", "1"), None, dict.fromkeys("012", 0.4), "3"]
    assert_each_equals_alone(model.generate_batch(PROMPTS, experts=experts, **settings()), model, experts)


@pytest.mark.slow
def test_requests_queue_for_slots_and_a_broken_lora_fails_alone(sources, tmp_path):
    pool = ExpertPool(base_model(), {**sources, "broken": tmp_path}, max_resident=2)
    mixes = [{name: 1} for name in ["broken", *sources] * 3] + [{}, {"sql": 0.5, "upper": 2}]
    results = pool.generate_batch([PROMPTS[index % 4] for index in range(len(mixes))], experts=mixes, **settings())
    for mix, result in zip(mixes, results.values(), strict=True):
        if "broken" in mix:
            assert "'broken'" in result.error and "adapter_config.json" in result.error
        else:
            assert_equals_alone(result, stock_mix(sources, mix))
    assert pool.stats["loads"] <= 6


@pytest.mark.parametrize("alike", [True, False])
def test_a_prefix_is_shared_only_between_equal_experts(monkeypatch, alike):
    model, experts = adapt(base_model()), "0" if alike else ["0", "1", None, {}]
    model.generate_batch([PROMPTS[0]], **settings())
    read = count_tokens_read(monkeypatch)
    results = model.generate_batch([PROMPTS[3]] * 4, experts=experts, **settings(max_requests_per_batch=1))
    assert (sum(read) < 3 * len(PROMPTS[3])) == alike
    for choice, result in zip("0000" if alike else experts, results.values(), strict=True):
        assert_equals_alone(result, model, experts=choice)


def test_a_kept_manager_serves_a_new_version_without_the_old_prefix(sources):
    pool = ExpertPool(base_model(), {}, max_resident=2)
    for name in ("sql", "数学"):
        pool.register("mine", sources[name])
        results = pool.generate_batch([PROMPTS[3]], experts="mine", persistent_manager=True, **settings())
        assert_equals_alone(*results.values(), stock(sources[name]))


@pytest.mark.parametrize("change", ["an expert", "two experts swapped", "the base", None])
def test_a_kept_manager_reuses_a_prefix_until_the_weights_change(monkeypatch, change):
    model = adapt(base_model())
    model.generate_batch([PROMPTS[3]], persistent_manager=True, **settings(1))
    layer, read = model.get_decoder().layers[0].mlp.down_proj, count_tokens_read(monkeypatch)
    bank = layer.adafuse_B["default"].weight.data
    if change == "two experts swapped":
        bank.copy_(bank.flip(0))
    elif change is not None:
        (bank if change == "an expert" else layer.base_layer.weight.data).neg_()
    results = model.generate_batch([PROMPTS[3]], persistent_manager=True, **settings(1))
    assert sum(read) == (40 if change else 8)
    assert_equals_alone(*results.values(), model)


def test_a_manager_streams_pauses_and_takes_settings_for_one_request():
    model = adapt(base_model())
    with model.continuous_batching_context_manager(**settings()) as manager:
        name = manager.add_request(PROMPTS[1], streaming=True, record_timestamps=True, logit_bias={7: 1e4})
        streamed = list(manager.request_id_iter(name))
        assert [result.generated_tokens for result in streamed] == [[7] * count for count in range(1, 6)]
        assert [result.is_finished() for result in streamed] == [False] * 4 + [True] and len(
            streamed[-1].timestamps
        ) == 5
        with manager.pause():
            model.get_decoder().layers[0].mlp.down_proj.weight.data.neg_()
            manager.add_request(PROMPTS[1])
            assert manager.get_result(timeout=0.2) is None
        assert_equals_alone(manager.get_result(timeout=60), model)
        with pytest.raises(ValueError, match="`temprature`"):
            manager.add_request(PROMPTS[1], temprature=0.5)
        for prompt, cause in (([VOCAB], "tokens are 0 to 95"), ([], "empty"), ([3] * 600, "the 512 that")):
            manager.add_request(prompt)
            assert cause in manager.get_result(timeout=60).error


def test_torchs_seed_and_the_configurations_repeat_a_sampled_call():
    def sample(torch_seed, **batching):
        torch.manual_seed(torch_seed)
        results = model.generate_batch([PROMPTS[0]] * 2, **settings(generation={"do_sample": True}, **batching))
        return [result.generated_tokens for result in results.values()]

    model = adapt(base_model())
    assert sample(0) == sample(0) != sample(1) and sample(0)[0] != sample(0)[1]
    assert sample(0, seed=3) == sample(1, seed=3) != sample(0, seed=4)


def test_a_kept_manager_is_dropped_when_the_adapter_changes():
    (base := base_model()).generate_batch([PROMPTS[3]], persistent_manager=True, **settings())
    results = (model := adapt(base)).generate_batch([PROMPTS[3]], persistent_manager=True, **settings())
    assert_equals_alone(*results.values(), model)
    assert_equals_alone(*model.unload().generate_batch([PROMPTS[3]], **settings()).values(), base_model())


def test_sampled_children_keep_their_parents_lora(sources):
    pool = ExpertPool(base_model(), sources, max_resident=1)
    sampling = {"do_sample": True, "top_k": 0, "num_return_sequences": 3}
    options = functools.partial(settings, generation=sampling, max_batch_tokens=32)
    results = pool.generate_batch(PROMPTS[:2], experts=["sql", "数学"], **options())
    assert results.keys() >= base_model().generate_batch(PROMPTS[:2], **options()).keys()  # 5.17 omits the children
    assert len({tuple(result.generated_tokens) for result in results.values()}) == 6
    for result in results.values():
        name = ["sql", "数学"][PROMPTS.index(result.prompt_ids)]
        assert_equals_alone(result, stock(sources[name]), greedy=False)


def test_a_manager_takes_experts_and_a_cancelled_request_frees_its_slot(sources):
    ExpertPool(base := base_model(), sources, max_resident=1)
    with base.continuous_batching_context_manager(**settings(num_blocks=2048)) as manager:
        endless = manager.add_request(PROMPTS[0], max_new_tokens=2000, experts="sql", streaming=True)
        assert manager.get_result(timeout=60).request_id == endless
        waiting = [manager.add_request(PROMPTS[1], experts=name) for name in ("upper", "数学")]
        manager.cancel_request(waiting[0])
        manager.cancel_request(endless)
    (result,) = [result for result in iter(manager.get_result, None) if result.is_finished()]
    assert result.request_id == waiting[1]
    assert_equals_alone(result, stock(sources["数学"]))


def test_generate_and_generate_batch_from_several_threads(sources):
    pool, names = ExpertPool(base_model(), sources, max_resident=1), list(sources)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        batches = [threads.submit(pool.generate_batch, PROMPTS, experts=names, **settings()) for _ in range(2)]
        singles = [
            threads.submit(pool.generate, torch.tensor([PROMPTS[1]]), experts=n, max_new_tokens=5) for n in names
        ]
    for index, name in enumerate(names):
        reference = stock(sources[name])
        assert torch.equal(singles[index].result(), reference.generate(torch.tensor([PROMPTS[1]]), max_new_tokens=5))
        for future in batches:
            assert_equals_alone(future.result()[f"req_{index}"], reference)


def test_generate_with_a_paged_cache_passes_experts_on():
    model, prompts = adapt(base_model()), torch.tensor([PROMPTS[2]] * 2)
    options = {"experts": ["1", {}], "max_new_tokens": 5, "eos_token_id": -1}
    config = settings()["continuous_batching_config"]
    paged = model.generate(prompts, cache_implementation="paged", continuous_batching_config=config, **options)
    assert torch.equal(paged[0], model.generate(prompts, **options))
    long = torch.tensor(PROMPTS[3:])
    assert torch.equal(model.generate(long, cache_implementation="paged")[0], model.generate(long))


@pytest.mark.filterwarnings("ignore:.*run before the router")
def test_bad_choices_raise_before_the_engine_starts(sources):
    model, pool = from_loras(base_model(), sources), ExpertPool(base_model(), sources, max_resident=1)
    for target, experts, message in (
        (model, None, "fit_router"),
        (model, ["sql"], "4 prompts"),
        (pool, ["sql", "sql", "sql", "sqll"], "'sqll'"),
        (pool, None, "no router"),
        (pool, {"sql": 1, "upper": 1}, "2 LoRAs at once"),
    ):
        with pytest.raises(ValueError, match=message):
            target.generate_batch(PROMPTS, experts=experts, **settings())


def test_other_models_get_the_stock_manager(sources):
    lora = stock(sources["sql"])
    with lora.continuous_batching_context_manager(**settings()) as manager:
        manager.add_request(PROMPTS[1])
        result = manager.get_result(timeout=60)
    assert (
        type(manager).__module__.startswith("transformers") and manager.continuous_batching_config.allow_block_sharing
    )
    assert_equals_alone(result, lora)
