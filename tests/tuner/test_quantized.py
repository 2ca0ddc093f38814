"""Quantized bases: train, save, load, generate."""

import pytest
import torch
from peft import PeftModel, prepare_model_for_kbit_training
from per_token import PerToken
from tiny import adapt, base_model, batch, distance, labelled, one_sgd_step, trainable, word_tokenizer
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TorchAoConfig

from peft_adafuse import AdaFuseConfig, AdaFuseTrainerMixin, record_routing
from peft_adafuse.tuner.passes.recording import replay_routing


def quantization(kind):
    if kind == "torchao":
        return TorchAoConfig(pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig())
    pytest.importorskip("bitsandbytes")
    if kind == "int8":
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")


@pytest.fixture(params=["nf4", "int8", "torchao"])
def kind(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    return request.param


@pytest.fixture
def load(kind, place, tmp_path):
    def load(dtype=torch.float32):
        options = {"quantization_config": quantization(kind), "device_map": place, "dtype": dtype}
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "base", **options)
        for module in model.modules():
            if hasattr(module, "support_avx512bf16_for_cpu"):  # that path downloads a kernel, and differs by CPU
                module.support_avx512bf16_for_cpu = False
        return model

    base_model(intermediate_size=128).save_pretrained(tmp_path / "base")
    return load


def dequantized(quantized):
    """A plain model with the weights that the quantized layers apply."""
    plain = base_model(intermediate_size=128)
    for name, module in plain.model.layers.named_modules():
        if isinstance(module, torch.nn.Linear):
            identity = torch.eye(module.in_features, device=quantized.device)
            module.weight.data = quantized.model.layers.get_submodule(name)(identity).detach().T.float().cpu()
    return plain


def test_logits_and_gradients_against_the_reference(load, kind, place):
    model = adapt(prepare_model_for_kbit_training(load()), top_k=4, router_aux_loss_coef=0).train()
    reference = PerToken(dequantized(load()), model, top_k=4)
    actual, expected = model(**labelled(batch(device=place))), reference(**labelled(batch()))
    actual.loss.backward()
    expected.loss.backward()
    limit = 0.1 if kind == "int8" else 1e-4  # LLM.int8() also rounds each layer's input
    assert distance(actual.logits, expected.logits) < limit
    assert distance(trainable(model, "grad"), reference.gradients(model)) < 2 * limit
    assert distance(load()(**batch(device=place)).logits, expected.logits) > 0.5


@pytest.mark.slow(oldest=True)
@pytest.mark.filterwarnings("ignore:.*the captured step failed")  # LLM.int8 can't be captured
def test_train_save_load_generate(load, kind, place, tmp_path):
    model, inputs = adapt(load(), init_weights=True).train(), labelled(batch(device=place))
    optimizer, losses = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2), []
    for _ in range(8):
        losses.append(model(**inputs).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 1
    model.eval().save_pretrained(tmp_path / "adapter")
    by_transformers = load()
    by_transformers.load_adapter(str(tmp_path / "adapter"))
    for loaded in (PeftModel.from_pretrained(load(), tmp_path / "adapter"), by_transformers):
        assert torch.equal(loaded(**inputs).logits, model(**inputs).logits)
        with record_routing(loaded) as record:
            options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
            result = loaded.generate(**batch(device=place), **options)
        with replay_routing(model, record.ids, record.weights):
            expected = model(input_ids=result.sequences[:, :-1]).logits[:, -3:]
        assert distance(torch.stack(result.logits, 1), expected) < (0.05 if kind == "int8" else 1e-4)


@pytest.mark.parametrize("strategy", ["merge", "merge_inplace"])
def test_merging_is_refused(load, place, strategy):
    with pytest.raises(ValueError, match="quantized"):
        adapt(load()).generate(**batch(device=place), max_new_tokens=2, adafuse_strategy=strategy)


@pytest.mark.parametrize(("kind", "place"), [("nf4", "cpu")])
def test_sft_on_a_4_bit_base_keeps_the_router_in_fp32(load, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    settings = one_sgd_step(bf16=True, max_steps=6, optim="adamw_torch", learning_rate=1e-2, logging_steps=1)
    trainer = type("Mixed", (AdaFuseTrainerMixin, trl.SFTTrainer), {})(
        load(torch.bfloat16),
        trl.SFTConfig(str(tmp_path), **settings),
        train_dataset=datasets.Dataset.from_dict({"input_ids": batch(4)["input_ids"].tolist()}),
        processing_class=word_tokenizer(),
        peft_config=AdaFuseConfig(task_type="CAUSAL_LM"),
    )
    trainer.train()
    assert {p.dtype for name, p in trainer.model.named_parameters() if "adafuse_router" in name} == {torch.float32}
    assert trainer.state.log_history[5]["loss"] < trainer.state.log_history[0]["loss"] - 0.5


def test_adding_an_adapter_leaves_4_bit_weights_trainable_through(tmp_path):
    """Some CPUs repack them, for inference only, on the first call in eval mode."""
    base_model(intermediate_size=128).save_pretrained(tmp_path)
    base = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=quantization("nf4"), device_map="cpu")
    layer = base.model.layers[1].mlp.up_proj
    before = layer.weight.data.clone()
    adapt(base)
    assert torch.equal(layer.weight.data, before)


def test_a_layer_that_refuses_training_mode_takes_experts():
    """As gptqmodel's Marlin and Machete layers do."""

    class Frozen(torch.nn.Linear):
        SUPPORTS_TRAINING = False

        def train(self, mode=True):
            if mode:
                raise NotImplementedError
            return super().train(mode)

    base = base_model()
    base.model.layers[1].mlp.up_proj.__class__ = Frozen
    assert torch.equal(adapt(base)(**batch()).logits, adapt(base_model())(**batch()).logits)


@torch.no_grad()
def test_a_layer_whose_output_was_made_in_inference_mode():
    """As gptqmodel's AWQ layers do."""

    class Inferring(torch.nn.Linear):
        forward = torch.inference_mode()(torch.nn.Linear.forward)

    base = base_model()
    base.model.layers[1].mlp.up_proj.__class__ = Inferring
    torch.testing.assert_close(adapt(base)(**batch()).logits, adapt(base_model())(**batch()).logits)
