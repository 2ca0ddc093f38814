import pytest
import torch
from loras import logits, save_lora, stock
from tiny import FAMILIES, adapt, base_model, batch, distance, fingerprint, labelled

from peft_adafuse import ExpertPool, adapter_drop, forward_each

ROUTES = ["1", None, {"0": 0.5, "2": -1}, {}, ["3", None]]


def runs_of_blocks(base):
    """How often each block's first norm has run."""
    blocks = next(m for m in base.get_decoder().modules() if isinstance(m, torch.nn.ModuleList))
    counts = [0] * len(blocks)
    for index, block in enumerate(blocks):
        norm = next(module for module in block.modules() if "Norm" in type(module).__name__)
        norm.register_forward_hook(lambda *_, index=index: counts.__setitem__(index, counts[index] + 1))
    return counts


@pytest.mark.parametrize("family", FAMILIES)
def test_equals_separate_calls_and_runs_the_lower_blocks_once(family):
    model, inputs = adapt(base := base_model(family), layers_to_transform=[1]), labelled(batch(padded=True))
    model(**inputs, output_hidden_states=True)  # which leaves Transformers' own hooks behind
    counts = runs_of_blocks(base)
    before, outputs = fingerprint(model), forward_each(model, {**inputs, "output_hidden_states": True}, ROUTES)
    assert counts == [1, 5] and fingerprint(model) == before
    for route, output in zip(ROUTES, outputs, strict=True):
        expected = model(**inputs, experts=route, output_hidden_states=True)
        assert torch.equal(output.logits, expected.logits) and output.loss == expected.loss
        assert torch.equal(torch.stack(output.hidden_states), torch.stack(expected.hidden_states))


@pytest.mark.parametrize(("dropped", "runs"), [([], [5, 5]), ([0], [1, 5])])
def test_dropped_blocks_are_shared_too(dropped, runs):
    adapter_drop(model := adapt(base := base_model()), dropped)
    counts, outputs = runs_of_blocks(base), forward_each(model, batch(), ROUTES)
    assert counts == runs
    assert all(torch.equal(o.logits, logits(model, experts=route)) for route, o in zip(ROUTES, outputs, strict=True))


def test_a_pool_shares_what_each_lora_leaves_alone_with_fewer_slots_than_routes(tmp_path):
    def deep():
        return base_model(num_hidden_layers=4)

    options = {"target_modules": ["q_proj", "up_proj"]}
    sources = {
        str(n): save_lora(tmp_path / str(n), n, deep(), layers_to_transform=[n], **options) for n in (2, 0, 3, 1)
    }
    pool = ExpertPool(base := deep(), sources, max_resident=1)
    counts, outputs = runs_of_blocks(base), forward_each(pool, batch(), list(sources))
    assert counts == [2, 3, 4, 4]
    for source, output in zip(sources.values(), outputs, strict=True):
        assert distance(output.logits, logits(stock(source, deep()))) < 1e-5


def test_refusals():
    model = adapt(base_model())
    with pytest.raises(TypeError, match="list of routes"):
        forward_each(model, batch(), "01")
    with pytest.raises(ValueError, match="use_cache"):
        forward_each(model, {**batch(), "use_cache": True}, ["0"])
    with pytest.raises(ValueError, match="3 entries"):
        forward_each(model, batch(), ["0", ["0", "1", "2"]])
    assert not any("forward" in vars(block) for block in model.get_decoder().layers)
