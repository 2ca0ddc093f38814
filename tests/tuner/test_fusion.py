"""AdapterFusion by attention."""

import json

import pytest
import torch
from bottlenecks import KINDS, Bottlenecks
from loras import logits
from paths import assert_equals_stock, ran
from peft import PeftModel
from tiny import adapt, base_model, batch, distance, fingerprint, labelled, one_sgd_step, trainable
from transformers import GenerationConfig, Trainer, TrainingArguments

from peft_adafuse import AdaFuseTrainerMixin, Fuse, Stack, add_fusion, quantize_experts, remove_expert, rename_expert

FUSE = Fuse("3", "0", "2")


class Fused(Bottlenecks):
    """The first row uses the fusion of experts 0, 2 and 3."""

    def _linear(self, name, x, y):
        if (outputs := super()._linear(name, x, y)) is None:
            return None
        a, b = (self.weights[f"{name}.adafuse_{factor}.weight"] for factor in "AB")
        query, key, value = (self.weights[f"{name}.adafuse_fusion.{part}"] for part in ("query", "key", "value"))
        tokens = list(outputs.flatten(0, -2))
        for index, own in enumerate(y.flatten(0, -2)[: self.length]):
            source = self.mlp_input[index] if self.kind == "parallel" else own
            changes = [self.scale * b[e].T @ torch.nn.functional.gelu(a[e] @ source) for e in (0, 2, 3)]
            scores = [((query @ unit(own)) @ (key @ unit(change)) / 8).exp() for change in changes]
            mixed = sum(score / sum(scores) * change for score, change in zip(scores, changes, strict=True))
            tokens[index] = own + mixed + value @ mixed
        return torch.stack(tokens).view(y.shape)


def unit(x):
    return x / (x.square().mean() + 1e-6).sqrt()


def fused(base, kind="houlsby", **config):
    """With an attention that is far from its start."""
    add_fusion(model := adapt(base, expert_type=kind, **config), ["0", "2", "3"])
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data += 0.1 * torch.randn(weight.shape).to(weight)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "opt"])
@pytest.mark.parametrize("kind", KINDS)
def test_matches_the_reference_is_saved_and_decodes_on_a_graph(tmp_path, graph_device, kind, family):
    model, inputs, rows = fused(base_model(family), kind), labelled(batch(3)), [FUSE, None, "1"]
    reference = Fused(family, model, kind, stacks=[()] * 3)
    (expected := reference([{}, None, {1: 1.0}], **inputs)).loss.backward()
    (output := model(**inputs, experts=rows)).loss.backward()
    assert distance(output.logits, expected.logits) < 1e-5
    assert distance(trainable(model, "grad"), reference.gradients(model)) < 1e-4

    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["format_version"] == 2
    loaded = PeftModel.from_pretrained(base_model(family), tmp_path)
    assert torch.equal(logits(loaded, inputs, experts=rows), logits(model, inputs, experts=rows))
    for count, experts in ((3, rows), (1, FUSE), (2, [FUSE, "1" if kind == "parallel" else Stack("1", "2")])):
        assert_equals_stock(loaded.to(graph_device), batch(count, device=graph_device), experts=experts)
        assert ran(loaded) == ("gather", False, True, False)


@pytest.mark.parametrize("kind", ["houlsby", "parallel"])
def test_it_decodes_beside_the_kernels(device, kind):
    model = fused(base_model(dtype=torch.bfloat16, device=device), kind)
    inputs, rows = batch(2, device=device), [FUSE, "1"]
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True, "experts": rows}
    ours = model.generate(**inputs, **options)
    assert ran(model) == ("gather", True, True, False)
    whole = {"input_ids": ours.sequences[:, :-1]}
    assert distance(torch.stack(ours.logits, 1), logits(model.float(), whole, experts=rows)[:, -3:]) < 0.05


def test_requests_in_one_batch_use_it_or_not():
    model, prompts, rows = fused(base_model()), batch(3)["input_ids"], [None, FUSE, "2"]
    config = GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1)
    results = model.generate_batch(prompts.tolist(), config, experts=rows)
    expected = model.generate(prompts, max_new_tokens=5, experts=rows, adafuse_strategy="off")[:, -5:]
    assert [result.generated_tokens for result in results.values()] == expected.tolist()


def test_it_starts_as_the_average_and_changes_no_other_route():
    model = adapt(base_model(), expert_type="pfeiffer")
    quantize_experts(model, 8)
    before = logits(model)
    add_fusion(model, ["0", "1"])
    assert torch.equal(logits(model), before)
    assert distance(logits(model, experts=Fuse("1", "0")), logits(model, experts={"0": 0.5, "1": 0.5})) < 1e-5


class RoutedTrainer(AdaFuseTrainerMixin, Trainer):
    pass


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "column", "settings"),
    [(Trainer, {}, {}), (Trainer, {}, {"gradient_checkpointing": True}), (RoutedTrainer, {"experts": FUSE}, {})],
)
def test_a_trainer_trains_and_evaluates_the_fusion_alone(tmp_path, trainer, column, settings):
    model, inputs = fused(base_model()), labelled(batch(4))
    assert {name.split(".")[-3] for name, p in model.named_parameters() if p.requires_grad} == {"adafuse_fusion"}
    model(**inputs, experts=FUSE).loss.backward()
    expected, others = trainable(model) - trainable(model, "grad"), logits(model)
    model.zero_grad()
    rows = [{key: value[row] for key, value in inputs.items()} | column for row in range(4)]
    run = trainer(
        model, TrainingArguments(tmp_path, **one_sgd_step(save_strategy="epoch", **settings)), train_dataset=rows
    )
    run.train()
    assert distance(trainable(model), expected) < 1e-5 and torch.equal(logits(model.eval()), others)
    assert run.evaluate(rows)["eval_loss"] == pytest.approx(model(**inputs, experts=FUSE).loss.item())
    resumed = PeftModel.from_pretrained(base_model(), tmp_path / "checkpoint-1", is_trainable=True)
    assert torch.equal(trainable(resumed), trainable(model))


def test_it_follows_its_experts(tmp_path):
    model = fused(base_model())
    before = logits(model, experts=FUSE)
    remove_expert(model, "1")
    rename_expert(model, "2", "x")
    assert torch.equal(logits(model, experts=Fuse("0", "x", "3")), before)
    remove_expert(model, "0")
    model.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(base_model(), tmp_path)
    assert torch.equal(logits(loaded, experts=Fuse("x", "3")), logits(model, experts=Fuse("x", "3")))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: add_fusion(model, "02"), "list"),
        (lambda model: add_fusion(model, ["0", "0"]), "different"),
        (lambda model: add_fusion(model, ["0", "x"]), "Unknown expert"),
        (lambda model: add_fusion(model, ["0", "1"]), "only one"),
        (lambda model: logits(model, experts=Fuse("0", "2")), r"Its fusion is Fuse\('0', '2', '3'\)"),
        (lambda model: Fuse(["0", "2"]), "takes the names"),
        (lambda model: add_fusion(adapt(base_model()), ["0", "1"]), "these are LoRAs"),
        (lambda model: logits(adapt(base_model()), experts=FUSE), "`add_fusion`"),
    ],
)
def test_refusals(call, message):
    before = fingerprint(model := fused(base_model()))
    with pytest.raises((ValueError, TypeError), match=message):
        call(model)
    assert fingerprint(model) == before
