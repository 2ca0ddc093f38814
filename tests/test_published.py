"""Each fused family as it is published: trained, saved, loaded by its card, combined, served, and fused."""

import re
from pathlib import Path

import pytest
import torch
from loras import logits, save_lora
from paths import Dictate, assert_as_exact_as_stock, generate, idle_engines, logits_of, ran
from peft import PeftModel, get_peft_model
from published import IMAGE, PUBLISHED, save_published
from tiny import adapt, batch, distance, labelled
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, GenerationConfig

from peft_adafuse import AdaFuseConfig, last_decode
from peft_adafuse.cli.main import main
from peft_adafuse.engine.families.catalogue import FAMILIES, MULTIMODAL
from peft_adafuse.loading import Loading, Sources

FUSED = ("gather", True, True, True)
pytestmark = pytest.mark.filterwarnings("ignore:.*run before the router")


def as_users_load(folder, **options):
    """`AutoModelForCausalLM` gives Qwen3.5's text class, and refuses Mistral 3."""
    is_mistral3 = '"mistral3"' in Path(folder, "config.json").read_text()
    return (AutoModelForImageTextToText if is_mistral3 else AutoModelForCausalLM).from_pretrained(folder, **options)


def as_commands_load(base, adapter=None, dtype="auto", device="cpu", quantization=None):
    sources = Sources.find(adapter and str(adapter), base, Loading(str(device), dtype, None, quantization, False))
    model = sources.load_adapted(sources.load_tokenizer()) if adapter else sources.load_base()
    for parameter in model.parameters():  # on a CPU they lie in the mapped file, at any address
        if type(parameter) is torch.nn.Parameter:
            parameter.data = parameter.data.clone()
    return model


def trained(base):
    model = get_peft_model(base, AdaFuseConfig(task_type="CAUSAL_LM", num_experts=4, r=4, lora_alpha=8))
    model.train()(**labelled(batch())).loss.backward()
    torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 0.05).step()
    with model.eval().disable_adapter():
        bare = logits(model)
    assert distance(logits(model), bare) > 0.05
    return model


def test_every_fused_family_has_a_published_shape():
    types = {part["model_type"] for whole in PUBLISHED.values() for part in (whole, whole.get("text_config", whole))}
    assert types == FAMILIES.keys() | MULTIMODAL.keys()


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("name", PUBLISHED)
def test_from_training_to_the_card_and_the_commands(tmp_path, name):
    base = save_published(name, tmp_path / "base")
    (model := trained(as_users_load(base))).save_pretrained(tmp_path / "adapter")
    snippet = re.search(r"```python\n(import peft_adafuse.*?)```", (tmp_path / "adapter/README.md").read_text(), re.S)
    exec(snippet[1], scope := {})
    assert torch.equal(logits(scope["model"]), logits(model))
    assert torch.equal(logits(as_commands_load(None, tmp_path / "adapter")), logits(model))

    targets = r".*(?<!encoder)(?<!transformer)\.layers\.\d\.self_attn\.o_proj"
    loras = [save_lora(tmp_path / f"{seed}", seed, as_users_load(base), target_modules=targets) for seed in (0, 1)]
    main(["combine", "--base", base, "--lora", f"a={loras[0]}", f"b={loras[1]}", "-o", str(tmp_path / "mix")])
    source = PeftModel.from_pretrained(as_users_load(base, dtype=torch.float32), loras[1])
    mix = PeftModel.from_pretrained(as_users_load(base, dtype=torch.float32), tmp_path / "mix")
    assert distance(logits(mix, experts="b"), logits(source)) < 1e-5

    prompt = batch(1, 9)["input_ids"]
    served = as_commands_load(None, tmp_path / "mix", "float32")
    (result,) = served.generate_batch(
        prompt.tolist(), GenerationConfig(max_new_tokens=3, eos_token_id=-1), experts="b"
    ).values()
    assert result.generated_tokens == source.generate(input_ids=prompt, max_new_tokens=3)[0, 9:].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5", "ministral3"])
def test_through_the_server(tmp_path, monkeypatch, name):
    """Starting one takes seconds, so the other families stop at its loader and its batcher, above."""
    monkeypatch.syspath_prepend(Path(__file__).with_name("server"))
    running = pytest.importorskip("running")
    model = trained(as_users_load(save_published(name, tmp_path / "base"), dtype=torch.float32))
    model.save_pretrained(tmp_path / "adapter")
    expected = model.generate(input_ids=torch.tensor([[5, 6, 7]]), max_new_tokens=4)[0, 3:]
    with running.serving(tmp_path / "adapter", "--dtype", "float32") as server:
        answer = server.client.completions.create(model="auto", prompt=[5, 6, 7], max_tokens=4, temperature=0)
    words = AutoTokenizer.from_pretrained(tmp_path / "base").decode(expected, skip_special_tokens=True).split()
    assert answer.choices[0].text.split() == words != []


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_class_that_the_commands_load_is_fused(device, tmp_path, name):
    if device.type == "cpu" and "text_config" not in PUBLISHED[name]:
        pytest.skip("the emulator runs this class in tests/generate/")
    model = adapt(as_commands_load(save_published(name, tmp_path), dtype="bfloat16", device=device))
    assert_as_exact_as_stock(model, batch(2, length=9, device=device, padded=True), FUSED, new=4, flips=0.2)
    assert last_decode(model).reason is None and len(idle_engines(model)) == 1
    model.generate_batch([[3, 4, 5]], GenerationConfig(max_new_tokens=2, eos_token_id=-1))
    assert ran(model) == FUSED, last_decode(model)


@pytest.mark.parametrize("images", [0, 1])
def test_qwen35_is_fused_on_what_its_processor_gives(device, tmp_path, images):
    """After an image, a token's position is less than its place in the text."""
    model, inputs = adapt(as_commands_load(save_published("qwen3_5", tmp_path), device=device)), batch(1, 14, device)
    if images:
        inputs["input_ids"][:, 2:11] = IMAGE
        inputs["pixel_values"] = torch.randn(36, 24).to(device, torch.bfloat16)
        inputs["image_grid_thw"] = torch.tensor([[1, 6, 6]], device=device)
    inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE).long()
    stock = generate(model, inputs, 4, experts="1", adafuse_strategy="off")
    ours = generate(model, inputs, 4, experts="1", logits_processor=[Dictate(stock.sequences)])
    assert ran(model) == FUSED, last_decode(model)
    assert distance(logits_of(ours), logits_of(stock)) < 0.03


@pytest.mark.parametrize(("dtype", "expected"), [("auto", torch.bfloat16), ("float16", torch.float16)])
def test_a_base_that_a_command_quantizes_computes_in_the_models_dtype(tmp_path, dtype, expected):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    base = as_commands_load(save_published("llama", tmp_path), dtype=dtype, quantization="bnb-4bit").train()
    logits(base)
    assert {layer.compute_dtype for layer in base.modules() if type(layer) is bitsandbytes.nn.Linear4bit} == {expected}
