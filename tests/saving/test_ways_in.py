"""Every way that PEFT and Transformers offer to get an adapter in, out, or copied."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel, get_peft_model, get_peft_model_state_dict, inject_adapter_in_model
from tiny import adapt, base_model, batch, distance, fingerprint, labelled, through_pickle, trainable, word_tokenizer
from transformers import AutoModelForCausalLM, pipeline

from peft_adafuse import AdaFuseConfig

CONFIG = {"num_experts": 4, "r": 4, "lora_alpha": 6, "init_weights": False}


def outputs(model):
    inputs = batch()
    tokens = model.generate(**inputs, max_new_tokens=3, experts=["1", None])
    return model(**inputs).logits.tolist(), model(**inputs, experts={"0": 1, "2": 2}).logits.tolist(), tokens.tolist()


def save(folder, **extra):
    base_model(tie_word_embeddings=bool(extra.get("ensure_weight_tying"))).save_pretrained(folder / "base")
    model = adapt(AutoModelForCausalLM.from_pretrained(folder / "base"), **extra)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder / "adapter")
    return model, str(folder / "adapter")


def base_of(path):
    return AutoModelForCausalLM.from_pretrained(AdaFuseConfig.from_pretrained(path).base_model_name_or_path)


def by_load_adapter(path, **options):
    base = base_of(path)
    base.load_adapter(path, **options)
    return base


LOADERS = {
    "PeftModel": lambda path: PeftModel.from_pretrained(base_of(path), path),
    "named": lambda path: PeftModel.from_pretrained(base_of(path), path, "router"),
    "low_cpu_mem_usage": lambda path: PeftModel.from_pretrained(base_of(path), path, low_cpu_mem_usage=True),
    "AutoPeftModel": AutoPeftModelForCausalLM.from_pretrained,
    "AutoModel": AutoModelForCausalLM.from_pretrained,
    "load_adapter": by_load_adapter,
    "load_adapter-named": lambda path: by_load_adapter(path, adapter_name="other", low_cpu_mem_usage=True),
}


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize(
    "extra",
    [
        {},
        {"modules_to_save": ["lm_head", "norm"], "trainable_token_indices": list(range(3, 40))},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ],
    ids="-".join,
)
def test_loaders(loader, extra, tmp_path):
    model, path = save(tmp_path, **extra)
    assert outputs(LOADERS[loader](path)) == outputs(model)


def test_transformers_keeps_the_router_in_fp32_and_frozen_experts_frozen(tmp_path):
    model, path = save(tmp_path, experts_frozen=True)
    base = base_model(dtype=torch.bfloat16)
    base.load_adapter(path, is_trainable=True)
    assert torch.equal(trainable(base), trainable(model))


@pytest.mark.parametrize(("upcast", "banks"), [(True, torch.float32), (False, torch.bfloat16)])
def test_autocast_adapter_dtype_decides_the_banks_alone(upcast, banks):
    model = get_peft_model(base_model(dtype=torch.bfloat16), AdaFuseConfig(), autocast_adapter_dtype=upcast)
    dtypes = {("router" in name, p.dtype) for name, p in model.named_parameters() if p.requires_grad}
    assert dtypes == {(True, torch.float32), (False, banks)}


def test_transformers_takes_a_state_dict():
    model, base = adapt(base_model()), base_model()
    weights = get_peft_model_state_dict(model)
    base.load_adapter(peft_config=copy.deepcopy(model.peft_config["default"]), adapter_state_dict=weights)
    assert outputs(base) == outputs(model)


def test_pipeline(tmp_path):
    model, path = save(tmp_path)
    tokenizer = word_tokenizer()
    inputs = tokenizer("w5 w6 w7", return_tensors="pt", return_token_type_ids=False)
    for source in (path, model):
        generator = pipeline("text-generation", source, tokenizer=tokenizer, device="cpu")
        for experts in (None, "2"):
            [result] = generator("w5 w6 w7", max_new_tokens=5, do_sample=False, experts=experts, return_tensors=True)
            assert (
                result["generated_token_ids"] == model.generate(**inputs, max_new_tokens=5, experts=experts)[0].tolist()
            )


@pytest.mark.parametrize(
    "add", [lambda base, config: base.add_adapter(config), lambda base, config: inject_adapter_in_model(config, base)]
)
def test_adding_without_a_peft_model_trains_alike(add):
    expected, base = adapt(base_model()).train(), base_model().train()
    torch.manual_seed(1)
    add(base, AdaFuseConfig(**CONFIG))
    for model in (expected, base):
        model(**labelled(batch())).loss.backward()
    assert torch.equal(trainable(base, "grad"), trainable(expected, "grad"))


def test_transformers_saves_disables_and_deletes(tmp_path):
    base = base_model()
    base.add_adapter(AdaFuseConfig(**CONFIG), "mine")
    base.eval().save_pretrained(tmp_path)
    assert outputs(PeftModel.from_pretrained(base_model(), tmp_path)) == outputs(base)
    bare = base_model()(**batch()).logits
    base.disable_adapters()
    assert torch.equal(base(**batch()).logits, bare)
    base.enable_adapters()
    assert distance(base(**batch()).logits, bare) > 0.05
    base.delete_adapter("mine")
    assert torch.equal(base(**batch()).logits, bare)


def test_several_adapters_with_different_routers_and_targets(tmp_path):
    alone = {
        "default": adapt(base_model(), target_modules=["up_proj"]),
        "other": adapt(base_model(), 5, target_modules=["v_proj"], router_input="token", num_experts=3, top_k=1),
    }
    alone["other"].save_pretrained(tmp_path / "other")
    model = adapt(base_model(), target_modules=["up_proj"])
    model.load_adapter(tmp_path / "other", "other")
    assert outputs(model) == outputs(alone["default"])
    model.save_pretrained(tmp_path / "both")
    for name, folder in {"other": "both/other", "default": "both"}.items():
        model.set_adapter(name)
        assert outputs(model) == outputs(alone[name])
        assert outputs(PeftModel.from_pretrained(base_model(), tmp_path / folder)) == outputs(alone[name])
    model.delete_adapter("default")
    assert model.active_adapters == ["other"]
    assert outputs(model) == outputs(alone["other"])
    assert not any(".default." in key for key in model.state_dict())


def test_a_second_get_peft_model_replaces_the_adapter():
    base = base_model()
    adapt(base, num_experts=6, router_input="token")
    with pytest.warns(UserWarning, match="second time"):
        again = adapt(base, target_modules=["up_proj"])
    assert outputs(again) == outputs(adapt(base_model(), target_modules=["up_proj"]))


def test_a_config_can_be_used_for_another_family():
    config = AdaFuseConfig(**CONFIG)
    get_peft_model(base_model(), config)
    assert get_peft_model(base_model("gpt2"), config).peft_config["default"].router_module.endswith("c_proj")


def test_unload_leaves_no_trace():
    base = base_model().requires_grad_(False)
    base.gradient_checkpointing_enable()
    base(**batch())
    before, function = fingerprint(base), base.model.layers[0]._gradient_checkpointing_func
    model = adapt(base).train()
    model(**labelled(batch())).loss.backward()
    model.eval().generate(**batch(), max_new_tokens=2)
    assert model.unload() is base
    assert [entry[:2] for entry in fingerprint(base)["modules"]] == [entry[:2] for entry in before["modules"]]
    assert base.model.layers[0]._gradient_checkpointing_func is function
    for module in base.modules():
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values(), *vars(module).values()]
        assert not [hook for hook in hooks if "peft_adafuse" in str(getattr(hook, "__module__", ""))]
    assert torch.equal(base(**batch()).logits, base_model()(**batch()).logits)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle])
def test_a_copy_is_equal_and_independent(duplicate):
    model = adapt(base_model())
    model.train()(**labelled(batch())).loss.backward()
    expected = outputs(model.eval())
    twin = duplicate(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert outputs(twin) == expected
    assert torch.equal(twin.unload()(**batch()).logits, base_model()(**batch()).logits)
    assert not model(**batch(), experts="1").logits.any()


@pytest.mark.parametrize("graph_break", [False, True])
@pytest.mark.slow
def test_torch_compile(graph_break):
    torch.compiler.reset()
    eager, model = (adapt(base_model(num_hidden_layers=1), router_aux_loss_coef=0.5).train() for _ in range(2))
    if graph_break:
        model.get_decoder().layers[0].mlp.register_forward_pre_hook(torch.compiler.disable(lambda *_: None))
    compiled = torch.compile(model, backend="eager" if graph_break else "aot_eager", fullgraph=not graph_break)
    for run in (eager, compiled):
        run(**labelled(batch(padded=True)), experts=[None, "1"], use_cache=False).loss.backward()
    assert distance(trainable(model, "grad"), trainable(eager, "grad")) < 1e-5


def test_four_threads_get_what_serial_calls_get():
    model, choices = adapt(base_model()), [None, "1", {"0": 1, "3": -1}, [{}, None]]

    def work(experts):
        logits = model(**batch(), experts=experts).logits.tolist()
        return logits, model.generate(**batch(), max_new_tokens=3, experts=experts, adafuse_strategy="off").tolist()

    expected = [work(experts) for experts in choices]
    barrier = threading.Barrier(4, timeout=60)

    def wait_until_all_have_routed(*_):
        barrier.wait()

    model.get_decoder().layers[1].register_forward_pre_hook(wait_until_all_have_routed)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, choices)) == expected
