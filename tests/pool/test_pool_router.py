"""A pool's turn router."""

import pytest
import torch
from loras import stock
from tasks import NAMES, ROLES_TEMPLATE, chat, chat_inputs, chat_tokenizer, examples
from tiny import base_model, word_tokenizer
from transformers import GenerationConfig

from peft_adafuse import ExpertPool, add_expert, choose_experts, fit_router, from_loras, remove_expert, rename_expert

TOKENIZER = chat_tokenizer(ROLES_TEMPLATE)
CHATS = [chat("system:a", "b", "assistant:b", name) for name in NAMES]


def choices(pool):
    return [next(iter(mix), None) for mix in choose_experts(pool, **chat_inputs(*CHATS))]


def pool_of(sources, names, base=None):
    return ExpertPool(base or base_model(), {name: sources[name] for name in names}, max_resident=2, max_rank=8)


@pytest.fixture
def pool(task_loras):
    fit_router(pool := pool_of(task_loras, "abc"), examples(*"abc"), tokenizer=TOKENIZER)
    return pool


def test_it_routes_before_any_lora_is_loaded(pool, task_loras):
    assert choices(pool)[:3] == ["a", "b", "c"] and pool.stats["loads"] == 0 and not any(pool.versions.values())
    inputs = [chat_inputs(own) for own in CHATS[:3]]
    expected = [stock(task_loras[n]).generate(**own, max_new_tokens=4) for n, own in zip("abc", inputs, strict=True)]
    assert all(torch.equal(pool.generate(**a, max_new_tokens=4), b) for a, b in zip(inputs, expected, strict=True))
    config = GenerationConfig(max_new_tokens=4, eos_token_id=-1)
    results = pool.generate_batch([own.input_ids[0].tolist() for own in inputs], config, progress_bar=False)
    assert [one.generated_tokens for one in results.values()] == [ids[0, -4:].tolist() for ids in expected]
    with pytest.raises(ValueError, match="needs `experts=`"):
        pool(**inputs[0])


@pytest.mark.parametrize("way", ["fit_router", "add_expert", "writing its own"])
def test_a_later_lora_is_taught_without_the_others_examples(pool, task_loras, way):
    if way == "fit_router":
        pool.register("d", task_loras["d"])
        assert "d" not in choices(pool)
        fit_router(pool, examples("d"), tokenizer=TOKENIZER)
    else:
        own = examples("d")["d"] if way == "add_expert" else None
        add_expert(pool, "d", task_loras["d"], examples=own, tokenizer=TOKENIZER)
    assert choices(pool) == NAMES and pool.stats["loads"] == (way == "writing its own")


@pytest.mark.slow
def test_more_loras_than_slots_write_their_own_examples(task_loras):
    fit_router(pool := pool_of(task_loras, "abc"), tokenizer=word_tokenizer(), abstain=False)
    ids = [word_tokenizer()(own[-1]["content"], return_tensors="pt") for own in CHATS[:3]]
    assert [choose_experts(pool, **own) for own in ids] == [[{name: 1}] for name in "abc"]


def test_the_router_follows_removing_and_renaming(pool, task_loras):
    remove_expert(pool, "a")
    rename_expert(pool, "b", "a")
    assert choices(pool)[1:3] == ["a", "c"] and list(pool.versions) == ["c", "a"]
    inputs = chat_inputs(CHATS[1])
    assert torch.equal(*(one.generate(**inputs, max_new_tokens=4) for one in (pool, stock(task_loras["b"]))))


def test_a_failed_lesson_changes_nothing(pool, task_loras):
    before = choices(pool)
    for source, given in ((task_loras["d"], [""]), (task_loras["d"] / "nowhere", examples("d")["d"])):
        with pytest.raises(ValueError, match=r"empty|isn't a folder"):
            add_expert(pool, "d", source, examples=given, tokenizer=TOKENIZER)
    with pytest.raises(ValueError, match="`route_by` is 'turn'"):
        fit_router(pool, examples(*"abc"), tokenizer=TOKENIZER, route_by="token")
    assert choices(pool) == before and "d" not in pool.versions


def test_a_saved_router_chooses_among_the_loras_that_are_there(pool, task_loras, tmp_path):
    pool.save_router(tmp_path / "router")
    (other := pool_of(task_loras, "bcd")).load_router(tmp_path / "router")
    assert choices(other)[1:3] == ["b", "c"] and not {"a", "d"} & set(choices(other))
    other.register("a", task_loras["a"])
    assert choices(other)[0] == "a"

    fit_router(mixture := from_loras(base_model(), task_loras), examples(*NAMES), tokenizer=TOKENIZER)
    mixture.save_pretrained(tmp_path / "mixture")
    other.load_router(tmp_path / "mixture")
    assert choices(other) == NAMES
    with pytest.raises(ValueError, match="holds an adapter"):
        other.save_router(tmp_path / "mixture")


@pytest.mark.parametrize("other", [{"seed": 1}, {"hidden_size": 32}])
def test_a_router_of_another_base_is_refused(pool, tmp_path, other):
    pool.save_router(tmp_path)
    with pytest.raises(ValueError, match="another base model"):
        pool_of({}, "", base_model(**other)).load_router(tmp_path)
