"""GRPO and RLOO: sampling on the engine, and training on the routes that were sampled."""

from unittest import mock

import pytest
import torch
from loras import logits, save_lora, stock
from peft import PeftModel
from quantizers import quantized
from test_trl import TEXTS, config, step_of
from tiny import VOCAB, adapt, base_model, batch, distance, labelled, one_sgd_step, word_tokenizer

from peft_adafuse import export_lora, from_loras, last_decode, last_training_pass
from peft_adafuse.engine import graphs
from peft_adafuse.engine.executors.generic import GenericExecutor
from peft_adafuse.engine.executors.linears import Linears
from peft_adafuse.routing.route import widen
from peft_adafuse.routing.router import Router
from peft_adafuse.routing.sampled import UNKNOWN, SampledRoutes
from peft_adafuse.tuner.passes.forward_pass import ForwardPass
from peft_adafuse.tuner.state import find_state

trl = pytest.importorskip("trl")
Dataset = pytest.importorskip("datasets").Dataset
pytestmark = pytest.mark.slow
PROMPTS = [" ".join([*TEXTS[0].split() * 3, *own.split()[:n]]) for n, own in enumerate(TEXTS, 1)]


def trainer_of(model, folder, kind="GRPO", peft_config=None, **extra):
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "logging_steps": 1}
    settings |= {"num_generations": 2, "max_completion_length": 5, "learning_rate": 0.05} | extra
    arguments, data = getattr(trl, f"{kind}Config")(str(folder), **one_sgd_step(**settings)), {"prompt": PROMPTS}

    def reward(completion_ids, **_):
        return [float(sum(ids)) for ids in completion_ids]

    options = {"processing_class": word_tokenizer(), "peft_config": peft_config}
    return getattr(trl, f"{kind}Trainer")(model, reward, arguments, Dataset.from_dict(data), **options)


@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        ("GRPO", {"num_iterations": 2, "steps_per_generation": 4, "max_steps": 5, "beta": 0.1}),
        ("GRPO", {"use_transformers_continuous_batching": True, "bf16": True, "max_steps": 2}),
        ("RLOO", {"max_steps": 2}),
    ],
)
def test_passes_take_the_experts_that_were_sampled(tmp_path, monkeypatch, kind, extra):
    """Here the engine routes each token by a rule that the router knows nothing of."""

    def by_rule(linears, router, x):
        ids = torch.stack([tokens[-1] % 4, (tokens[-1] + 1) % 4], 1)
        for target, values in zip(linears.routes.route, widen(ids, torch.full(ids.shape, 0.5), 2), strict=True):
            target.copy_(torch.where(linears.routes.routed[:, None], values, target))

    def follow(current, router, scores):
        stock_follow(current, router, scores)
        if torch.is_grad_enabled():
            real = current.real_tokens("cpu")
            read = real & (real.flip(1).cumsum(1).flip(1) > 1)  # an answer's last token is never read
            assert torch.equal(current.route.ids[read][:, 0], current.tokens[read] % 4)
            assert torch.allclose(current.route.weights, scores.gather(-1, current.route.ids).softmax(-1))
            passes.append(current)

    trainer, tokens, passes = trainer_of(base_model(), tmp_path, kind, config(router_aux_loss_coef=0), **extra), [], []
    run = GenericExecutor.run
    monkeypatch.setattr(GenericExecutor, "run", lambda self, step: tokens.append(step.tokens) or run(self, step))
    router, stock_follow = next(one for one in trainer.model.modules() if isinstance(one, Router)), ForwardPass.follow
    monkeypatch.setattr(Linears, "run_router", by_rule)
    monkeypatch.setattr(ForwardPass, "follow", follow)
    before = router.weight.detach().clone()
    trainer.train()
    assert len(passes) >= 2 * extra["max_steps"] and not torch.equal(router.weight, before)
    assert router.weight.dtype == torch.float32 and last_decode(trainer.model).strategy == "gather"
    assert all(0.5 < entry["route_flips"] <= 1 for entry in trainer.state.log_history[:-1])


def test_a_text_finds_its_routes_through_shared_prefixes_and_earlier_turns():
    sampled = SampledRoutes("default")
    sampled.add_known([1, 2, 3, 4], {0: [0], 1: [1], 2: [2]})
    sampled.add_known([1, 2, 5, 6, 7], {2: [3], 3: [0]})
    sampled.add_known([1, 2, 3, 4, 8, 9], {index: [3] for index in range(5)})
    tokens = torch.tensor([[0, 1, 2, 5, 6, 7], [1, 2, 3, 4, 8, 9], [9, 1, 2, 0, 0, 0]])
    found = sampled.find(tokens, tokens > 0, 1)[..., 0].tolist()
    assert found[1:] == [[0, 1, 2, 3, 3, UNKNOWN], [UNKNOWN] * 6] and found[0][3:] == [3, 0, UNKNOWN]
    assert UNKNOWN not in found[0][1:3]
    sampled.expire()
    assert sampled.find(tokens, tokens > 0, 1)[..., 0].tolist() == found
    sampled.add_known([9, 9], {0: [1]})
    assert (sampled.find(tokens, tokens > 0, 1) != UNKNOWN).sum() == 1


def test_graphs_outlive_optimizer_steps_and_the_cache_does_not(device, tmp_path, monkeypatch):
    model = adapt(base_model(dtype=torch.bfloat16, device=device))
    trainer = trainer_of(model, tmp_path, max_steps=3, use_cpu=device.type == "cpu", bf16=True, max_completion_length=3)
    generate, captures, engines = model.generate, [], set()

    def watched(**arguments):
        assert all(layer.numel() == 0 for engine in engines for layer in engine.cache.layers)
        with mock.patch.object(graphs, "capture", wraps=graphs.capture) as capture:
            output = generate(**arguments, min_new_tokens=3)
        captures.append(capture.call_count)
        engines.update(idle.engine for idle in find_state(model).kept._idle)
        return output

    model.generate = watched
    assert step_of(trainer).abs().max() > 0
    assert len(engines) == 1 and captures[0] > 2 and captures[2] <= 1  # the copy for a group's rows
    assert last_decode(model).fused and last_training_pass(model).blocks
    assert trainer.state.log_history[0]["route_flips"] < 0.1


def test_a_cache_that_was_given_up_gives_the_same_answers(device):
    model, inputs = adapt(base_model(dtype=torch.bfloat16, device=device)), batch(2, device=device)
    before = model.generate(**inputs, max_new_tokens=4)
    old = [*find_state(model).kept._idle[0].engine.cache.layers]
    model.train()(**labelled(inputs))
    for layer in old:
        layer.fill_(torch.nan)
    assert torch.equal(model.generate(**inputs, max_new_tokens=4), before)
    assert all(layer.isnan().all() for layer in old)


def test_a_prompt_is_read_once_and_an_answer_that_has_ended_leaves_the_steps(device, steps):
    model, inputs, outputs = adapt(base_model(device=device)), batch(2, 20, device, padded=True), []
    options = {"do_sample": True, "num_return_sequences": 3, "eos_token_id": [*range(3, VOCAB, 5)], "max_new_tokens": 9}
    for strategy in ("off", "auto", "auto"):
        torch.manual_seed(0), steps.clear()
        outputs.append(model.generate(**inputs, adafuse_strategy=strategy, **options))
    assert torch.equal(outputs[0], outputs[1]) and torch.equal(outputs[0], outputs[2])
    written = (outputs[0][:, 20:] != 0).sum().item()
    assert sum(len(run.tokens) for step in steps for run in step.runs) <= 19 + 18 + written + 6
    assert len(steps[-1].runs) < 4


@pytest.mark.parametrize("start", ["new", "a LoRA", "a LoRA on 4 bits"])
def test_one_expert_is_a_plain_lora(tmp_path, monkeypatch, start):
    def base():
        if "bits" in start:
            return quantized("nf4", base_model(), tmp_path / "base", torch.device("cpu"), monkeypatch)[0]
        return base_model()

    if start == "new":
        trainer = trainer_of(base(), tmp_path, peft_config=config(num_experts=1, top_k=1, init_weights=True))
    else:
        trainer = trainer_of(
            from_loras(base(), {"0": (source := save_lora(tmp_path / "lora"))}, experts_frozen=False), tmp_path
        )
        assert distance(logits(trainer.model.eval()), logits(stock(source, base()))) < 0.03
    before = logits(trainer.model.eval())
    trainer.train()
    export_lora(trainer.model, "0", tmp_path / "out")
    after, exported = logits(trainer.model.eval()), logits(PeftModel.from_pretrained(base(), tmp_path / "out"))
    assert distance(exported, after) < (0.02 if "bits" in start else 1e-5) < distance(before, after)
    assert "route_flips" not in trainer.state.log_history[0]
