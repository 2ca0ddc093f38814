"""Runs a decoding path on fixed tokens and a fixed route, so that its logits can be compared with another's."""

import copy
import statistics

import torch
from tiny import distance
from transformers import LogitsProcessor

from peft_adafuse import last_decode, record_routing
from peft_adafuse.tuner.passes.recording import replay_routing
from peft_adafuse.tuner.state import find_state

FUSED = ("gather", True, True, True)


class Dictate(LogitsProcessor):
    """Makes greedy search write `sequences`. `output_logits` still gives the model's own."""

    def __init__(self, sequences):
        self.sequences = sequences

    def __call__(self, input_ids, scores):
        return torch.zeros_like(scores).scatter(1, self.sequences[:, input_ids.shape[1], None], 1.0)


def generate(model, inputs, new=6, **options):
    options = {"max_new_tokens": new, "return_dict_in_generate": True, "output_logits": True, **options}
    return model.generate(**inputs, **options)


def logits_of(output):
    return torch.stack(output.logits, 1)


def ran(model):
    report = last_decode(model)
    return report.strategy, report.kernels, report.graph, report.fused


def assert_as_exact_as_stock(model, inputs, expected_path, new=6, strategy="auto", slack=2.0, flips=0.15, **options):
    """The path's logits are at most `slack` times as far from fp32's as the stock loop's, and it routes alike."""
    exact = copy.deepcopy(model).float()
    with record_routing(exact) as record:
        truth = generate(exact, inputs, new, adafuse_strategy="off", **options)
    options["logits_processor"] = [Dictate(truth.sequences)]
    errors = {}
    for name in ("off", strategy):
        with replay_routing(model, record.ids, record.weights):
            output = generate(model, inputs, new, adafuse_strategy=name, **options)
        errors[name] = distance(logits_of(output), logits_of(truth))
        if getattr(model.config.get_text_config(), "num_experts_per_tok", None):  # rounding may flip its own gate too
            by_token = map(distance, logits_of(output).flatten(0, 1), logits_of(truth).flatten(0, 1))
            errors[name] = statistics.median_high(by_token)
    assert ran(model) == expected_path, last_decode(model)
    assert errors[strategy] <= slack * errors["off"] < 0.2, errors

    with record_routing(model) as own:
        generate(model, inputs, new, adafuse_strategy=strategy, **options)
    assert ran(model) == expected_path, last_decode(model)
    width = record.ids.shape[-1]
    own_ids, own_weights = own.ids[..., :width], own.weights[..., :width]
    flipped = (own_ids.sort().values != record.ids.sort().values).any(-1)
    assert flipped.float().mean() <= flips, f"{flipped.float().mean():.1%} of routes flipped"
    assert distance(own_weights[~flipped].sort().values, record.weights[~flipped].sort().values) < 0.02


def assert_equals_stock(model, inputs, new=6, **options):
    """For fp32, where no route flips. Returns the output of the default path, which runs last."""
    stock = generate(model, inputs, new, **{**options, "adafuse_strategy": "off"})
    ours = generate(model, inputs, new, **options)
    assert torch.equal(ours.sequences, stock.sequences)
    assert distance(logits_of(ours), logits_of(stock)) < 1e-4
    return ours


def idle_engines(model):
    return [idle.engine for idle in find_state(model).kept._idle]


def base_weights(model):
    return [layer.weight.detach().clone() for layer in find_state(model).layers]


def cache_of(output):
    return output["cache" if "cache" in output else "past_key_values"]
