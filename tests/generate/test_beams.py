"""Beams, and rows with the same prompt, share what they have in common on the engine."""

import itertools

import pytest
import torch
from families import LONGROPE, model_of
from paths import FUSED, assert_equals_stock, cache_of, generate, logits_of, ran
from tiny import adapt, base_model, batch, distance, seeing_base, with_images

from peft_adafuse import last_decode, record_routing
from peft_adafuse.engine import cache
from peft_adafuse.generate import paged
from peft_adafuse.schedule.building import lockstep

GRAPH = ("gather", False, True, False)


@pytest.fixture(autouse=True)
def checked_pages(monkeypatch):
    """Every step writes only to pages of its own, and none is lost."""
    build = lockstep.LockstepBuilder.build

    def checked(builder):
        parts, size = build(builder), builder.pages.size
        builder.pages.check_integrity(page for one in builder.running for page in one.pages)
        assert all(builder.pages.is_private(part.run.pages[part.run.start // size]) for part in parts)
        if builder.sliding is not None:
            windows = [one.window for one in builder.running]
            builder.sliding.pages.check_integrity(page for one in windows for page in one.pages[one.dropped :])
        return parts

    monkeypatch.setattr(lockstep.LockstepBuilder, "build", checked)


def assert_same_search(model, inputs, new=20, **options):
    outputs, records = [], []
    for strategy in ("off", options.pop("adafuse_strategy", "auto")):
        torch.manual_seed(3)
        with record_routing(model) as record:
            outputs.append(generate(model, inputs, new, adafuse_strategy=strategy, output_scores=True, **options))
        records.append(record.ids)
    stock, ours = outputs
    assert torch.equal(ours.sequences, stock.sequences) and torch.equal(ours.beam_indices, stock.beam_indices)
    assert distance(ours.sequences_scores, stock.sequences_scores) < 1e-4
    assert distance(logits_of(ours), logits_of(stock)) < 1e-4
    assert torch.equal(records[1][..., : records[0].shape[-1]], records[0])
    for mine, theirs in zip(cache_of(ours).layers, cache_of(stock).layers, strict=True):
        assert distance(mine.values[:2], theirs.values[:2]) < 1e-4


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3, "experts": ["0", None]},
        {"num_beams": 4, "num_return_sequences": 2, "eos_token_id": list(range(70, 90)), "length_penalty": 0.5},
        {"num_beams": 2, "do_sample": True, "no_repeat_ngram_size": 2},
        {"num_beams": 2, "adafuse_strategy": "merge", "experts": "1"},
    ],
    ids=["experts", "ends", "sampled", "merged"],
)
def test_beam_search_gives_what_the_stock_loop_does(graph_device, family, options):
    model = adapt(base_model(family, device=graph_device))
    assert_same_search(model, batch(2, 21, graph_device, padded=True), **options)
    assert ran(model) == (options.get("adafuse_strategy", "gather"), *GRAPH[1:])


def test_beams_after_a_prompt_that_the_stock_model_read():
    assert_same_search(model := adapt(seeing_base()), with_images(), 5, num_beams=3)
    assert last_decode(model).strategy == "gather"


def test_beams_of_a_model_without_pages():
    model = adapt(base_model(rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}))
    assert_same_search(model, batch(2), 5, num_beams=3)
    assert "rotary" in last_decode(model).reason


def test_beams_go_on_when_the_cache_cannot_grow(graph_device, monkeypatch):
    model, grow = adapt(base_model(device=graph_device)), cache.PagedCache.grow

    def grow_until_full(self, sizes):
        if sizes.pages > 8:
            raise torch.OutOfMemoryError
        grow(self, sizes)

    monkeypatch.setattr(paged, "HEADROOM", 0)
    monkeypatch.setattr(cache.PagedCache, "grow", grow_until_full)
    with pytest.warns(UserWarning, match="no memory left"):
        assert_same_search(model, batch(1, 9, graph_device), 12, num_beams=2)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma3_text", "phi3"])
def test_each_beam_gets_the_logits_of_its_own_text_on_the_fused_step(device, family):
    own = {"original_max_position_embeddings": 16, "rope_parameters": dict(LONGROPE)} if family == "phi3" else {}
    model, texts = model_of(family, device, **own), []
    watch = [lambda input_ids, scores: texts.append(input_ids.clone()) or scores]
    output = generate(model, batch(1, 14, device), 6, num_beams=3, experts="1", logits_processor=watch)
    assert ran(model) == FUSED and any(not torch.equal(a, b[:, :-1]) for a, b in itertools.pairwise(texts))
    with torch.no_grad():
        expected = torch.stack([model(input_ids=text, experts="1").logits[:, -1] for text in texts], 1)
    assert distance(logits_of(output), expected) < 0.04


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_equal_prompts_are_read_once(graph_device, monkeypatch, steps, family):
    monkeypatch.setattr(lockstep, "CHUNK_TOKENS", 23)
    model, inputs = adapt(base_model(family, device=graph_device)), batch(2, 37, graph_device, padded=True)
    inputs, experts = {name: part[[0, 1, 0, 0, 1]] for name, part in inputs.items()}, [None, "1", None, "2", "1"]
    assert_equals_stock(model, inputs, 20, experts=experts)
    steps.clear()
    generate(model, inputs, 1, experts=experts)
    distinct = int(inputs["attention_mask"][[0, 1, 3]].sum())
    assert sum(len(run.tokens) for step in steps for run in step.runs) == distinct + 2 and ran(model) == GRAPH
