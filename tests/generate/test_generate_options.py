"""`generate`'s options behave as in the stock loop. In fp32, so that tokens can be compared."""

import pytest
import torch
from accelerate import cpu_offload
from paths import assert_as_exact_as_stock, assert_equals_stock, cache_of, generate, logits_of, ran
from tiny import VOCAB, adapt, base_model, batch, distance
from tokenizers import Tokenizer, decoders, models
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import DynamicCache, PreTrainedTokenizerFast, StoppingCriteria

from peft_adafuse import last_decode, record_routing
from peft_adafuse._compat import generation
from peft_adafuse._compat.generation import CACHE
from peft_adafuse.generate import paged

GRAPH = ("gather", False, True, False)


class Streamer:
    def __init__(self):
        self.events = []

    def put(self, tokens):
        self.events.append(tokens)

    def end(self):
        self.events.append("end")

    def seen(self):
        return [event if isinstance(event, str) else event.tolist() for event in self.events]


@pytest.fixture
def model(graph_device):
    return adapt(base_model(device=graph_device))


@pytest.fixture
def inputs(graph_device):
    return batch(3, device=graph_device, padded=True)


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("strategy", ["auto", "gather", "merge", "merge_inplace"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "mixtral"])
def test_every_strategy_runs_on_a_cpu(family, strategy):
    model = adapt(base_model(family))
    assert_equals_stock(model, batch(1), new=9, adafuse_strategy=strategy)
    assert ran(model) == (strategy.replace("auto", "gather"), False, False, False)
    assert_equals_stock(model, batch(3, padded=True), adafuse_strategy=strategy, experts={"0": 1.0, "2": -0.5})


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe"])
def test_mixture_of_experts_bases_are_right(graph_device, inputs, family):
    model = adapt(base_model(family, device=graph_device))
    assert_equals_stock(model, inputs)
    assert last_decode(model).strategy == "gather" and last_decode(model).graph


def test_a_hybrid_with_recurrent_layers_goes_to_the_stock_loop(graph_device):
    model = adapt(base_model("jamba", device=graph_device))
    output = generate(model, batch(2, device=graph_device))
    assert ran(model)[0] == "off" and "its cache has" in last_decode(model).reason
    assert distance(logits_of(output), model(output.sequences).logits[:, 6:-1]) < 1e-3


@pytest.mark.parametrize("options", [{}, {"experts": {"0": 0.5, "1": 1.0, "3": -1.0}}], ids=str)
def test_one_row_on_a_cpu_with_experts_wider_than_the_base(options):
    model = adapt(base_model(dtype=torch.bfloat16))
    assert_as_exact_as_stock(model, batch(1, length=12), ("gather", False, False, False), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "suppress_tokens": [7, 19]},
        {"experts": ["1", None, {}]},
        {"guidance_scale": 2.0, "experts": "2"},
        {"prefill_chunk_size": 3},
    ],
    ids=str,
)
def test_greedy_options(model, inputs, options):
    assert_equals_stock(model, inputs, **options)
    assert ran(model) == GRAPH


def test_sampling_draws_the_same_random_numbers(model, inputs, graph_device):
    def sample(strategy):
        torch.manual_seed(5)
        options = {"do_sample": True, "top_p": 0.9, "num_return_sequences": 2, "eos_token_id": list(range(60, 90))}
        output = generate(model, inputs, 50, adafuse_strategy=strategy, experts=["1", None, "3"], **options)
        return output.sequences, torch.rand(4, device=graph_device)

    stock, ours = sample("off"), sample("auto")
    assert ran(model) == GRAPH and stock[0].shape[1] < 50
    assert torch.equal(ours[0], stock[0]) and torch.equal(ours[1], stock[1])


def test_an_early_stop_shows_nothing_of_the_step_that_ran_ahead(model, inputs):
    ends = generate(model, inputs, 6).sequences[[0, 1, 2], [-4, -3, -2]].tolist()

    def run(strategy):
        streamer, lengths = Streamer(), []

        class Watch(StoppingCriteria):
            def __call__(self, input_ids, scores):
                lengths.append((input_ids.shape[1], len(scores)))
                return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)

        options = {"streamer": streamer, "stopping_criteria": [Watch()], "output_scores": True, "eos_token_id": ends}
        with record_routing(model) as record:
            output = generate(model, inputs, 20, adafuse_strategy=strategy, **options)
        return output, streamer.seen(), lengths, record

    (stock, *stock_calls, stock_record), (ours, *our_calls, our_record) = run("off"), run("auto")
    assert ran(model) == GRAPH and our_calls == stock_calls and our_calls[0][-1] == "end"
    assert type(ours) is type(stock) and list(ours) == list(stock) and torch.equal(ours.sequences, stock.sequences)
    assert distance(torch.stack(ours.scores), torch.stack(stock.scores)) < 1e-4
    assert distance(cache_of(ours).layers[1].values[0], cache_of(stock).layers[1].values[0]) < 1e-4
    assert torch.equal(our_record.ids, stock_record.ids) and distance(our_record.weights, stock_record.weights) < 1e-4


def test_stop_strings(model, graph_device):
    letters = Tokenizer(models.BPE({chr(32 + i): i for i in range(VOCAB)}, []))
    letters.decoder = decoders.Fuse()
    tokenizer, inputs = PreTrainedTokenizerFast(tokenizer_object=letters), batch(1, device=graph_device)
    stop = tokenizer.decode(generate(model, inputs, 5).sequences[0, -2:])
    output = assert_equals_stock(model, inputs, 30, stop_strings=[stop], tokenizer=tokenizer)
    assert ran(model) == GRAPH and tokenizer.decode(output.sequences[0]).endswith(stop) and len(output.logits) <= 5


def test_embeddings_as_the_prompt(model, inputs):
    inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids"))
    assert_equals_stock(model, inputs)
    assert ran(model) == GRAPH


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("padded", [False, True])
def test_a_cache_from_the_last_turn_continues_on_the_engine(graph_device, inputs, monkeypatch, family, padded):
    model = adapt(base_model(family, device=graph_device))

    def chat(strategy):
        cache, turn = DynamicCache(config=model.config), inputs
        for _ in range(3):
            output = generate(model, turn, 4, adafuse_strategy=strategy, **{CACHE: cache})
            assert cache_of(output) is cache
            reply = batch(3, length=9, device=graph_device, padded=padded)
            mask = torch.nn.functional.pad(turn["attention_mask"], (0, 4), value=1)
            turn = {
                "input_ids": torch.cat([output.sequences, reply["input_ids"]], 1),
                "attention_mask": torch.cat([mask, reply["attention_mask"]], 1),
            }
        return output, cache

    stock, stock_cache = chat("off")
    if family == "llama" or not padded:  # a window would count the padding between the turns
        monkeypatch.setattr(generation, "prefill", None)
    ours, our_cache = chat("auto")
    assert distance(logits_of(ours), logits_of(stock)) < 1e-4
    assert ran(model) == GRAPH and torch.equal(ours.sequences, stock.sequences)
    assert our_cache.get_seq_length() == stock_cache.get_seq_length()
    for mine, theirs in zip(our_cache.layers, stock_cache.layers, strict=True):
        assert distance(mine.keys[0], theirs.keys[0]) < 1e-4


def test_nothing_returned_changes_in_a_later_call(model, inputs, graph_device):
    output = generate(model, inputs)
    tensors = [output.sequences, *output.logits, *(layer.keys for layer in cache_of(output).layers)]
    before = [tensor.clone() for tensor in tensors]
    generate(model, batch(3, device=graph_device, seed=8))
    assert ran(model) == GRAPH and all(map(torch.equal, tensors, before))


def test_the_cache_grows_in_the_middle_of_a_call(model, graph_device, monkeypatch):
    monkeypatch.setattr(paged, "HEADROOM", 1)
    assert_equals_stock(model, batch(2, length=250, device=graph_device, padded=True), new=12)
    assert ran(model) == GRAPH


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"use_cache": False}, "no key-value cache"),
        ({"cache_implementation": "static", "disable_compile": True}, "StaticCache"),
        ({"output_hidden_states": True}, "output_hidden_states"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_fast_loop_cannot_serve_goes_to_the_stock_loop(model, graph_device, options, reason):
    inputs = batch(1, device=graph_device)
    output = generate(model, inputs, experts=["2"], **options)
    assert ran(model) == ("off", False, False, False) and reason in last_decode(model).reason
    assert distance(logits_of(output), logits_of(generate(model, inputs, experts="2"))) < 1e-4
    with pytest.raises(ValueError, match=reason):
        generate(model, inputs, adafuse_strategy="gather", **options)


def test_synced_and_sharded_calls_go_to_the_stock_loop(tmp_path):
    model, inputs = adapt(base_model()), batch(2)
    expected = generate(model, inputs).sequences
    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        assert torch.equal(generate(model, inputs, synced_gpus=True).sequences, expected)
        assert ran(model)[0] == "off" and "synced_gpus" in last_decode(model).reason
        fully_shard(model.get_decoder().layers[1], mesh=init_device_mesh("cpu", (1,)))
        assert torch.equal(generate(model, inputs).sequences, expected)
        assert ran(model)[0] == "off" and "sharded weights" in last_decode(model).reason
    finally:
        torch.distributed.destroy_process_group()


def test_offloaded_weights_go_to_the_stock_loop():
    model, inputs = adapt(base_model()), batch(2)
    expected = generate(model, inputs).sequences
    cpu_offload(model.get_decoder().layers[1].input_layernorm, torch.device("cpu"))
    assert torch.equal(generate(model, inputs).sequences, expected)
    assert ran(model)[0] == "off" and "offloaded weights" in last_decode(model).reason


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"adafuse_strategy": "fast"}, "must be one of"),
        ({"experts": "nobody"}, "Unknown expert 'nobody'"),
        ({"experts": ["0", "1"]}, "2 entries, but the batch has 3 rows"),
        ({"adafuse_strategy": "merge"}, "one route for the whole batch"),
        ({"adafuse_strategy": "merge_inplace", "experts": ["0", "1", "1"]}, "one route for the whole batch"),
    ],
)
def test_a_bad_call_names_the_cause_and_ends_the_streamer(options, message):
    model, inputs, streamer = adapt(base_model()), batch(3), Streamer()
    before = logits_of(generate(model, inputs))
    with pytest.raises(ValueError, match=message):
        generate(model, inputs, streamer=streamer, **options)
    assert streamer.seen()[-1] == "end" and torch.equal(logits_of(generate(model, inputs)), before)


def test_a_model_without_our_adapter_generates_as_before():
    base, inputs = base_model(), batch(1)
    generated = base.generate(**inputs, max_new_tokens=5)
    assert torch.equal(base(generated).logits[:, 6:-1].argmax(-1), generated[:, 7:])
    assert torch.equal(adapt(base).unload().generate(**inputs, max_new_tokens=5), generated)
