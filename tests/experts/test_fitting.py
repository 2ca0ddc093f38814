"""Fitting a router on text, on no examples and for no expert; its report; and `evaluate_experts`."""

import json

import pytest
import torch
from loras import logits, stock
from paths import assert_as_exact_as_stock, assert_equals_stock
from peft import PeftModel
from per_token import PerToken
from tasks import NAMES, ROLES_TEMPLATE, batches, chat, chat_tokenizer, examples, shortfall, task, texts
from tiny import adapt, base_model, batch, distance, fingerprint, labelled, trainable, word_tokenizer

from peft_adafuse import (
    add_expert,
    choose_experts,
    evaluate_experts,
    fit_router,
    from_loras,
    prune_experts,
    record_routing,
    remove_expert,
)
from peft_adafuse.experts.fitting import regression

pytestmark = pytest.mark.filterwarnings("ignore:.*run before the router", "ignore:Without `tokenizer=`")
quiet = pytest.mark.filterwarnings("ignore:The router can't tell")


@pytest.fixture
def sources(task_loras):
    return task_loras


@pytest.fixture
def model(sources):
    return from_loras(base_model(), sources).eval()


def choices(model, tokenizer, name):
    chats = [[{"role": "user", "content": text[:19].rpartition(" ")[0]}] for text in texts(name, 20, seed=99)]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    return [next(iter(mix), None) for mix in choose_experts(model, **inputs)]


def halves(text):
    words = text.split()
    return " ".join(words[:5]), " ".join(words[5:])


def as_turns(text):
    return [{"role": role, "content": part} for role, part in zip(("user", "assistant"), halves(text), strict=True)]


FORMS = {
    "strings": lambda own: own,
    "a generator of rows": lambda own: ({"text": text, "id": 1} for text in own),
    "columns": lambda own: {"text": own},
    "completions": lambda own: [dict(zip(("prompt", "completion"), halves(text), strict=True)) for text in own],
    "chats": lambda own: [{"messages": as_turns(text)} for text in own],
    "chats in two parts": lambda own: [{"prompt": as_turns(t)[:1], "completion": as_turns(t)[1:]} for t in own],
    "a data set": lambda own: pytest.importorskip("datasets").Dataset.from_dict({"messages": [*map(as_turns, own)]}),
}


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("form", FORMS)
def test_text_in_any_form_routes_plain_prompts_and_chats(model, form):
    tokenizer = chat_tokenizer()
    fit_router(model, {name: FORMS[form](texts(name)) for name in NAMES}, tokenizer=tokenizer)
    assert shortfall(model) < 0.2
    assert sum(choices(model, tokenizer, name).count(name) for name in NAMES) >= 0.95 * 80


@quiet
def test_plain_batches_alone_would_misroute_those_chats(model):
    fit_router(model, {name: batches(name) for name in NAMES})
    assert sum(choices(model, chat_tokenizer(), name).count(name) for name in NAMES) < 0.8 * 80


@pytest.mark.slow
@pytest.mark.parametrize("given", ["", "ac"])
def test_experts_without_examples_write_their_own(model, given, capsys):
    model.generation_config.update(eos_token_id=30, num_beams=2, do_sample=True)
    report = fit_router(model.train(), {name: texts(name) for name in given}, tokenizer=word_tokenizer())
    assert all(module.training for module in model.modules()) and "writing examples" in capsys.readouterr().err
    assert shortfall(model.eval()) < 0.25
    assert set(report.written) == set(NAMES) - set(given) and "b *" in str(report)


@pytest.mark.slow
@quiet
@pytest.mark.parametrize(("family", "kind"), [("gpt2", "lora"), ("opt", "parallel"), ("mixtral", "lora")])
def test_other_models_and_experts_write_examples_too(family, kind):
    model = adapt(base_model(family), expert_type=kind, layers_to_transform=[1], lora_alpha=60)
    report = fit_router(model, tokenizer=chat_tokenizer())
    assert sum(report.accuracy.values()) / 4 > 0.4


@pytest.mark.parametrize("route_by", ["turn", "token"])
def test_the_report_is_on_held_out_requests_and_names_twins(model, route_by):
    noise = {name: batch(40, 3, seed=seed) for seed, name in enumerate("cd")}  # it can be learned by heart
    with pytest.warns(UserWarning, match="can't tell .*('c' from 'd'|'d' from 'c')"):
        report = fit_router(model, {"a": batches("a"), "b": batches("b"), **noise}, route_by=route_by, abstain=False)
    assert min(report.accuracy["a"], report.accuracy["b"]) > 0.8 and report.accuracy["c"] + report.accuracy["d"] < 1.3
    assert report.confusion["c"].total() == 8 and report.accuracy["c"] == report.confusion["c"]["c"] / 8
    title, *_, c, _, every, _ = (line.split() for line in str(report).splitlines())
    assert title[-1] == f"{route_by}:" and c[:3] == ["c", "8", f"{report.accuracy['c']:.0%}"] and every[1] == "26"


@quiet
def test_the_report_shows_what_earlier_text_does_to_each_router(model):
    def right(route_by):
        report = fit_router(model, examples(*NAMES), tokenizer=chat_tokenizer(ROLES_TEMPLATE), route_by=route_by)
        assert all(setting in str(report) for setting in report.settings) and min(report.accuracy.values()) >= 0.8
        return {setting: sum(won[name][name] for name in NAMES) for setting, won in report.settings.items()}

    assert right("turn") == {"Under a system prompt": 20, "After another's turn": 20}
    assert max(right("token").values()) < 18


def test_many_experts_are_fitted_in_closed_form(tmp_path, monkeypatch):
    monkeypatch.setattr(regression, "_minimise", None)
    model = adapt(base_model(), num_experts=90, r=1, target_modules=["up_proj"])
    report = fit_router(model, {str(index): {"input_ids": torch.full((5, 4), 3 + index)} for index in range(90)})
    assert set(report.accuracy.values()) == {1} and "12 of 90" in str(report) and len(str(report).splitlines()) == 16
    assert next(iter(choose_experts(model, input_ids=torch.tensor([[20, 20]]))[0])) == "17"


def test_text_under_none_gets_the_bare_base(sources, tmp_path):
    model = from_loras(base_model(), {name: sources[name] for name in "ab"}).eval()
    report = fit_router(model, {"a": batches("a"), None: batches("d"), "b": batches("b")}, route_by="token")
    assert report.accuracy[None] > 0.8
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["format_version"] == 2
    add_expert(model := PeftModel.from_pretrained(base_model(), tmp_path), "c", sources["c"], examples=batches("c"))
    general = task("d", seed=99)
    with record_routing(model) as record:
        routed = logits(model, general)
    assert (record.ids[..., 0] == -1).float().mean() > 0.8 and not record.weights[record.ids == -1].any()
    bare = logits(base_model(), general)
    assert distance(routed, bare) < 0.3 * distance(logits(model, general, experts="a"), bare)
    assert choose_experts(model, **general) == [{}] * 8 and shortfall(model, "abc") < 0.2

    remove_expert(model, "b")
    prune_experts(model, unused_on={"input_ids": torch.full((1, 2), 10)})
    assert choose_experts(model, **general) == [{}] * 8
    fit_router(model, {name: batches(name) for name in model.active_peft_config.expert_names}, route_by="token")
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["format_version"] == 1


def test_a_single_lora_can_abstain_on_the_bases_own_text(sources, tmp_path):
    model = from_loras(base_model(), {"a": sources["a"]}).eval()
    assert "no router" in str(fit_router(model, {"a": batches("a")}, abstain=False))
    fit_router(model, {"a": texts("a")}, tokenizer=word_tokenizer(), abstain=True, route_by="token")
    assert evaluate_experts(model, {"other": task("c")})["other"].routing[None] > 0.7
    fit_router(model, {"a": batches("a")})
    model.save_pretrained(tmp_path)
    for one in (model, PeftModel.from_pretrained(base_model(), tmp_path)):
        assert [list(mix) for mix in choose_experts(one, **task("a", 4, seed=99))] == [["a"]] * 4
        assert choose_experts(one, **task("c", 4, seed=99)) == [{}] * 4
        assert evaluate_experts(one, {"other": task("c")})["other"].routing[None] > 0.7
        assert distance(logits(one, experts="a"), logits(stock(sources["a"]))) < 1e-5


def abstaining(base, **config):
    model = adapt(base, **config)
    fit_router(model, {name: batch(4, seed=seed) for seed, name in enumerate([*"0123", None])}, route_by="token")
    for name, weight in model.named_parameters():
        weight.data /= 8 if "router" in name else 1  # so that second choices count
    return model


@quiet
@pytest.mark.parametrize("top_k", [1, 2])
def test_an_abstaining_router_matches_the_reference_and_decodes(top_k, graph_device):
    model, inputs = abstaining(base_model(), top_k=top_k, router_aux_loss_coef=0), labelled(batch(4, seed=9))
    reference = PerToken(base_model(), model, top_k=top_k)
    (expected := reference(**inputs)).loss.backward()
    (output := model.train()(**inputs)).loss.backward()
    assert any(len(route) < top_k for row in reference.routes for route in row)
    assert distance(output.logits, expected.logits) < 1e-5
    assert distance(trainable(model, "grad"), reference.gradients(model)) < 1e-4
    model.eval().to(graph_device)
    for rows, strategy in ((4, "auto"), (1, "auto"), (1, "merge")):
        assert_equals_stock(model, batch(rows, device=graph_device, seed=9), adafuse_strategy=strategy)


@quiet
def test_the_kernels_abstain(device):
    model = abstaining(base_model(dtype=torch.bfloat16, device=device))
    assert_as_exact_as_stock(model, batch(2, device=device, seed=9), ("gather", True, True, True), new=3, flips=0.3)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ({"a": ["w5", ""]}, {}, "example 2 of 'a'. It is empty"),
        ({"a": [{"question": "w5"}]}, {}, r"`text`.*has values for \['question'\]"),
        ({"a": [{"prompt": "w5", "completion": 7}]}, {}, "`completion` must be text"),
        ({"a": [{"messages": [{"from": "human"}]}]}, {}, "with a `role`"),
        ({"a": 5}, {}, "must be a string"),
        ({"x": ["w5"]}, {}, "some or each of"),
        (["w5"], {}, "takes a dict"),
        ({}, {"abstain": ["w5"]}, "key None"),
        ({}, {"route_by": "prompt"}, "'turn' or 'token'"),
        ({}, {"tokenizer": "gpt2"}, "tokenizer itself"),
        ({name: task(name) for name in NAMES}, {"tokenizer": None, "abstain": True}, "needs `tokenizer=`"),
        (
            {None: {"input_ids": torch.zeros(1, 3).long(), "attention_mask": torch.zeros(1, 3)}},
            {},
            "no (tokens|text) .*None|None.*no text",
        ),
    ],
)
def test_bad_examples_change_nothing(model, given, options, message):
    before = fingerprint(model), model.active_peft_config.to_dict()
    with pytest.raises((ValueError, TypeError), match=message):
        fit_router(model, given, **{"tokenizer": word_tokenizer(), **options})
    assert (fingerprint(model), model.active_peft_config.to_dict()) == before


def test_evaluation_gives_each_loss_and_the_routing(sources):
    model = from_loras(base_model(), sources, modules_to_save=["norm"]).eval()
    assert evaluate_experts(model, {"x": task("a")})["x"].routed is None
    fit_router(model, {name: batches(name) for name in NAMES}, route_by="token")
    sets = {
        "batch": task("a"),
        "text": ["w25 w28 w31", "w28 w31"],
        "completion": [{"prompt": "w45 w52", "completion": "w59"}],
        "chat\n": [{"messages": as_turns("w65 w74 w83 w72 w81 w70")}],
    }
    chat = [90, 91, 92] * 4 + [93, 65, 74, 83, 72, 81, 94, 93]
    rows = {"text": [([25], [28, 31]), ([28], [31])], "completion": [([45, 52], [59, 2])], "chat\n": [(chat, [70, 94])]}
    rows["batch"] = [(row[:1], row[1:]) for row in task("a")["input_ids"].tolist()]

    def loss(one, name):
        def total(prompt, answer):
            scores = logits(one, {"input_ids": torch.tensor([prompt + answer])})[0, len(prompt) - 1 : -1]
            return torch.nn.functional.cross_entropy(scores, torch.tensor(answer), reduction="sum").item()

        return sum(total(*row) for row in rows[name]) / sum(len(answer) for _, answer in rows[name])

    results = evaluate_experts(model, sets, tokenizer=chat_tokenizer())
    for name, scores in results.items():
        assert (scores.routed, scores.base) == pytest.approx((loss(model, name), loss(base_model(), name)), abs=1e-4)
        assert scores.pinned == pytest.approx({one: loss(stock(sources[one]), name) for one in NAMES}, abs=1e-4)
    with record_routing(model) as record:
        logits(model, task("a"))
    writers = record.ids[..., 0].mode(1).values
    shares = {name: (writers == index).float().mean().item() for index, name in enumerate([*NAMES, None])}
    assert results["batch"].routing == pytest.approx(shares)
    assert len(str(results).splitlines()) == 6 and f"{results['text'].pinned['b']:.3f}" in str(results)

    model.get_base_model().model.norm.modules_to_save["default"].weight.data *= 2
    before = fingerprint(model)
    assert evaluate_experts(model, {"x": task("a")})["x"].base == pytest.approx(results["batch"].base)
    assert fingerprint(model) == before


def test_evaluation_by_turn_judges_each_request_as_generate_would(model):
    tokenizer = chat_tokenizer(ROLES_TEMPLATE)
    fit_router(model, examples(*NAMES), tokenizer=tokenizer)
    a, b = ({"messages": chat("system:c", "d", "assistant:d", name, f"assistant:{name}")} for name in "ab")
    results = evaluate_experts(model, {"a": [a, a, a, b], "b": [b], "mine": [a]}, tokenizer=tokenizer)
    assert results.accuracy == {"a": 0.75, "b": 1, "mine": None} and results["a"].routing["b"] == 0.25
    first, second = results["mine"].pinned["a"], results["b"].pinned["b"]
    assert results["a"].routed == pytest.approx((3 * first + second) / 4, abs=1e-5)
    assert str(results).splitlines()[2].split()[-4:] == ["75%", "0%", "b", "25%"]


def test_evaluation_names_the_examples_that_dont_fit():
    model = adapt(base_model(max_position_embeddings=8))
    rows = [{"prompt": "w5 " * 9, "completion": "w6"}, {"prompt": "w5", "completion": "w6"}]
    with pytest.warns(UserWarning, match="context of 8 tokens: 1. .*fills the context: 1"):
        evaluate_experts(model, {"long": rows}, tokenizer=word_tokenizer())
