"""The turn router's choice in `generate`, `pipeline` and `generate_batch`, in saving, and around training."""

import copy
import json

import pytest
import torch
from loras import save_trained, stock
from peft import PeftModel
from tasks import NAMES, ROLES_TEMPLATE, chat, chat_inputs, chat_tokenizer, examples, task
from tiny import FAMILIES, OTHER_FAMILIES, adapt, base_model, distance, labelled, one_sgd_step, through_pickle
from transformers import GenerationConfig, Trainer, TrainerCallback, TrainingArguments, pipeline

from peft_adafuse import choose_experts, fit_router, from_loras, record_routing, release_caches, rename_expert
from peft_adafuse.engine import graphs
from peft_adafuse.tuner.state import find_state
from peft_adafuse.turns.trunk import Trunk

TOKENIZER = chat_tokenizer(ROLES_TEMPLATE)
CHATS = {"a": chat("system:b", "a"), "b": chat("a", "assistant:a", "b"), "c": chat("c", "assistant:c", "tool:a")}
WHOLE = {"target_modules": "all-linear", "modules_to_save": ["lm_head"]}
LOGITS = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
TURNS = "turn_router.safetensors"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """They adapt the layers ahead of the token router too."""
    folders = {name: tmp_path_factory.mktemp(name) for name in NAMES}
    return {
        n: save_trained(folders[n], base_model(), seed, target_modules="all-linear") for seed, n in enumerate(NAMES)
    }


def fitted(model, names="abc"):
    fit_router(model, {**examples(*names), None: examples("d")["d"]}, tokenizer=TOKENIZER)
    return model.eval()


@pytest.fixture(scope="module")
def original(sources):
    return fitted(from_loras(base_model(), {name: sources[name] for name in "abc"}))


@pytest.fixture
def model(original):
    return copy.deepcopy(original)


def logits_of(model, *chats, **options):
    return torch.stack(model.generate(**chat_inputs(*chats).to(model.device), **LOGITS, **options).logits, 1)


def test_each_row_gets_its_loras_own_logits(model, sources):
    found = logits_of(model, *CHATS.values(), chat("d"), chat("a"), experts=[None] * 4 + ["b"])
    expected = [logits_of(stock(sources[name]), own) for name, own in CHATS.items()]
    expected += [logits_of(base_model(), chat("d")), logits_of(stock(sources["b"]), chat("a"))]
    assert max(map(distance, found, torch.cat(expected))) < 1e-5
    model.active_peft_config.route_by = "token"
    assert distance(logits_of(model, CHATS["a"]), expected[0]) > 0.01


def test_whole_modules_apply(sources, tmp_path):
    whole = save_trained(tmp_path, base_model(), 7, **WHOLE)
    model = fitted(from_loras(base_model(), {"a": whole, "b": sources["b"]}), "ab")
    assert distance(logits_of(model, CHATS["a"]), logits_of(stock(whole), CHATS["a"])) < 1e-5


def test_beams_pipelines_and_batches_follow_the_choice(model, sources):
    def alone(name, **options):
        inputs = chat_inputs(CHATS[name])
        return stock(sources[name]).generate(**inputs, max_new_tokens=5, **options)[0, -5:].tolist()

    beams = model.generate(**chat_inputs(*CHATS.values()), max_new_tokens=5, num_beams=2)
    assert beams[:, -5:].tolist() == [alone(name, num_beams=2) for name in CHATS]
    prompts = [chat_inputs(own)["input_ids"][0].tolist() for own in CHATS.values()]
    results = model.generate_batch(prompts, GenerationConfig(max_new_tokens=5, eos_token_id=-1), progress_bar=False)
    assert [result.generated_tokens for result in results.values()] == [*map(alone, CHATS)]
    options = {"max_new_tokens": 5, "do_sample": False, "return_tensors": True}
    (answer,) = pipeline("text-generation", model, tokenizer=TOKENIZER, device="cpu")(CHATS["b"], **options)
    assert answer["generated_token_ids"][-5:] == alone("b")


@pytest.mark.parametrize(("first", "reused"), [("b", True), ("a", False)])
def test_a_cache_of_another_expert_is_not_reused(model, sources, first, reused):
    messages = chat(first, f"assistant:{first}", "b")
    options = {"max_new_tokens": 1, "return_dict_in_generate": True}
    cache = model.generate(**chat_inputs(messages[:1]), **options).past_key_values
    if not reused:
        new = {key: value[:, cache.get_seq_length() :] for key, value in chat_inputs(messages).items()}
        with pytest.raises(ValueError, match="whole chat"):
            model.generate(new["input_ids"], attention_mask=chat_inputs(messages).attention_mask, past_key_values=cache)
    with record_routing(model) as record:
        found = logits_of(model, messages, past_key_values=copy.deepcopy(cache))
    assert distance(found, logits_of(stock(sources["b"]), messages)) < 1e-5
    assert (record.ids.shape[1] < chat_inputs(messages).input_ids.shape[1]) == reused


def test_embeddings_alone_are_routed_by_token_and_not_in_silence(model):
    embeddings = model.get_input_embeddings()(task("a", 1)["input_ids"])
    with pytest.warns(UserWarning, match="routed by token"), record_routing(model) as record:
        model.generate(inputs_embeds=embeddings, max_new_tokens=1)
    assert record.ids.shape[2] == 2


def test_two_experts_share_a_close_case_unless_one_has_whole_modules(model, sources, tmp_path):
    inputs = {"input_ids": torch.stack([task(name, 40, 6)["input_ids"] for name in "ab"], 2).flatten(1)}
    mixes = choose_experts(model, **inputs)
    assert {len(mix) for mix in mixes} == {1, 2} and all(sum(mix.values()) == 1 for mix in mixes)
    assert torch.equal(*(model.generate(**inputs, max_new_tokens=3, experts=own) for own in (None, mixes)))
    whole = fitted(
        from_loras(base_model(), {n: sources[n] for n in "ab"} | {"c": save_trained(tmp_path, base_model(), **WHOLE)})
    )
    assert choose_experts(whole, **inputs) == [{next(iter(mix)): 1} for mix in mixes]


def test_earlier_turns_are_read_once(model, monkeypatch):
    rows, states = [], Trunk.states
    monkeypatch.setattr(Trunk, "states", lambda self, ids, replays: rows.append(len(ids)) or states(self, ids, replays))
    messages = chat("system:c", "a", "assistant:a", "b", "assistant:b", "c")
    choices = [choose_experts(model, **chat_inputs(messages[:end])) for end in (2, 4, 6, 6)]
    assert choices == [[{name: 1}] for name in "abcc"] and rows == [1, 2, 2]


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("family", [*FAMILIES, *OTHER_FAMILIES])
def test_every_family_is_read_as_its_bare_base(family):
    model, ids = adapt(base_model(family)).train(), task("a", 2)["input_ids"]
    bare, seen = base_model(family), []
    bare.get_submodule(next(n for n, m in model.get_base_model().named_modules() if m is find_state(model).blocks))[
        -1
    ].register_forward_hook(lambda _, __, out: seen.append(out if torch.is_tensor(out) else out[0]))
    bare(input_ids=ids)
    expected = torch.stack([bare.get_input_embeddings()(ids), seen[0]], 2)
    expected = expected / expected.square().mean(-1, keepdim=True).sqrt()
    assert distance(find_state(model).trunk.states(ids, replays=False), expected) < 1e-5


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_graphs_read_the_same_and_follow_the_weights(family, graph_device, monkeypatch):
    model = fitted(adapt(base_model(family, device=graph_device), expert_names=[*"abc"], num_experts=3))
    captures, capture = [], graphs.capture
    monkeypatch.setattr(graphs, "capture", lambda *args: captures.append(args) or capture(*args))
    trunk = find_state(model).trunk

    def check(rows, length):
        ids = task("b", rows, length, seed=length)["input_ids"]
        assert distance(trunk.states(ids, replays=True), trunk.states(ids, replays=False)) < 1e-3
        return len(captures)

    assert [check(3, 20), check(4, 9), check(1, 60)] == [1, 1, 2]
    weight = model.get_base_model().model.layers[0].mlp.up_proj.base_layer.weight
    weight.data = 2 * weight.data
    assert check(4, 9) == 3
    release_caches(model)
    inputs = chat_inputs(*CHATS.values()).to(graph_device)
    assert choose_experts(model, **inputs) == [{name: 1} for name in CHATS] and len(captures) == 4


def test_the_router_is_saved_with_its_adapter(model, tmp_path):
    rename_expert(model, "b", "b/2")
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (config["route_by"], config["format_version"]) == ("turn", 3)
    (base := base_model()).load_adapter(str(tmp_path))
    for one in (PeftModel.from_pretrained(base_model(), tmp_path), base):
        assert choose_experts(one, **chat_inputs(*CHATS.values(), chat("d"))) == [{"a": 1}, {"b/2": 1}, {"c": 1}, {}]
        assert distance(logits_of(one, CHATS["b"]), logits_of(model, CHATS["b"], experts="b/2")) < 1e-6


def test_the_router_is_pickled_with_its_model(model):
    assert choose_experts(through_pickle(model), **chat_inputs(CHATS["b"], chat("d"))) == [{"b": 1}, {}]


@pytest.mark.parametrize(
    ("damage", "message"), [(None, "is missing"), (b"", "truncated"), (b"version https", "truncated")]
)
def test_without_its_turn_router_the_adapter_is_refused(model, tmp_path, damage, message):
    model.save_pretrained(tmp_path)
    (tmp_path / TURNS).unlink() if damage is None else (tmp_path / TURNS).write_bytes(damage)
    with pytest.raises(ValueError, match=f"{TURNS}.*{message}"):
        PeftModel.from_pretrained(base := base_model(), tmp_path)
    assert not hasattr(base, "peft_config")


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_training_the_router_makes_it_route_by_token(model, mode):
    getattr(model, mode)()
    model.get_base_model().model.embed_tokens.requires_grad_()
    model(**task("a"), experts="a").loss.backward()
    assert model.active_peft_config.route_by == "turn"
    model(**task("a")).loss.backward()
    assert model.active_peft_config.route_by == "token"


@pytest.mark.parametrize("batched", [False, True])
def test_a_loop_cant_train_by_token_on_what_it_sampled_by_turn(model, batched):
    def step():
        ids = chat_inputs(CHATS["b"])["input_ids"]
        if batched:
            (result,) = model.generate_batch(
                ids.tolist(), GenerationConfig(max_new_tokens=4), progress_bar=False
            ).values()
            ids = torch.tensor([result.prompt_ids + result.generated_tokens])
        else:
            ids = model.generate(ids, max_new_tokens=4)
        model.train()(**labelled({"input_ids": ids, "attention_mask": torch.ones_like(ids)})).loss.backward()

    with pytest.raises(RuntimeError, match="sampled by turn"):
        step()
    step()


def test_a_trainer_samples_by_token_from_its_start(model, tmp_path):
    class Sampling(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            self.logits = logits_of(model, CHATS["b"])[:, 0]

    expected = model(**chat_inputs(CHATS["b"])).logits[:, -1].detach()
    rows = [{key: value[row] for key, value in task("b").items()} for row in range(4)]
    Trainer(
        model, TrainingArguments(tmp_path, **one_sgd_step()), train_dataset=rows, callbacks=[seen := Sampling()]
    ).train()
    assert distance(seen.logits, expected) < 1e-5 and model.active_peft_config.route_by == "token"
