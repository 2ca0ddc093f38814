"""The saved format, damaged files, failed saves, and that LoRA is left alone."""

import json
import subprocess
import sys

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from tiny import adapt, base_model, batch, fingerprint
from transformers import AutoModelForCausalLM, LlamaForCausalLM

from peft_adafuse import AdaFuseConfig

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
SITE = "base_model.model.model.layers.0.self_attn.o_proj"
BANK = "base_model.model.model.layers.1.mlp.up_proj.adafuse_B.weight"


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_format_1(tmp_path):
    adapt(base_model(), target_modules=["up_proj"], layers_to_transform=[1]).save_pretrained(tmp_path)
    assert set(contents(tmp_path)) == {CONFIG, WEIGHTS, "README.md"}
    assert {key: list(tensor.shape) for key, tensor in load_file(tmp_path / WEIGHTS).items()} == {
        f"{SITE}.adafuse_router.weight": [4, 64],
        f"{SITE}.adafuse_router.bias": [4],
        BANK.replace("_B", "_A"): [4, 4, 64],
        BANK: [4, 4, 96],
    }
    expected = {
        "peft_type": "ADAFUSE",
        "format_version": 1,
        "router_module": "model.layers.0.self_attn.o_proj",
        "router_ready": True,
        "expert_ranks": {"model.layers.1.mlp.up_proj": 4},
        "early_modules": [],
    }
    saved = json.loads((tmp_path / CONFIG).read_text())
    assert expected.items() <= saved.items() and not saved.keys() & {"head_module", "expert_vectors", "expert_edits"}


def weights(change):
    def damage(folder):
        tensors = load_file(folder / WEIGHTS)
        save_file({key: value.clone() for key, value in change(tensors).items()}, folder / WEIGHTS)

    return damage


def config(**changes):
    return lambda folder: (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | changes))


def without(part):
    return weights(lambda tensors: {key: value for key, value in tensors.items() if part not in key})


def raw(change):
    return lambda folder: (folder / WEIGHTS).write_bytes(change((folder / WEIGHTS).read_bytes()))


def text(change):
    return lambda folder: (folder / CONFIG).write_bytes(change((folder / CONFIG).read_text()))


def saved_on(**sizes):
    return lambda folder: adapt(base_model(**sizes), modules_to_save=["lm_head"]).save_pretrained(folder)


def lora_weights(_):
    return get_peft_model_state_dict(get_peft_model(base_model(), LoraConfig()))


DAMAGE = {
    "truncated": (raw(lambda data: data[: len(data) // 2]), WEIGHTS, "truncated"),
    "empty": (raw(lambda data: b""), WEIGHTS, "truncated"),
    "git-lfs-pointer": (raw(lambda data: b"version 1\noid sha256:0\nsize 9\n"), WEIGHTS, "safetensors format"),
    "lora": (weights(lora_weights), WEIGHTS, "aren't the weights of an AdaFuse adapter|missing"),
    "no-router": (without("router"), WEIGHTS, "router is missing"),
    "no-bank": (without(BANK), WEIGHTS, "missing.*up_proj"),
    "no-head": (without("lm_head"), WEIGHTS, "missing.*lm_head"),
    "stray": (weights(lambda t: t | {"base_model.model.model.norm.weight": torch.ones(64)}), WEIGHTS, "no place.*norm"),
    "nan": (weights(lambda t: t | {BANK: t[BANK] * torch.nan}), WEIGHTS, "up_proj.*NaN"),
    "integers": (weights(lambda t: t | {BANK: t[BANK].long()}), WEIGHTS, "up_proj.*int64"),
    "wider-base": (saved_on(intermediate_size=128), WEIGHTS, r"128.*96.*another base"),
    "deeper-base": (saved_on(num_hidden_layers=3), CONFIG, r"another base.*layers\.2"),
    "newer": (config(format_version=99, new_field=1), CONFIG, "format_version.*Upgrade"),
    "version-as-text": (config(format_version="1"), CONFIG, "format_version.*without quotes"),
    "version-as-float": (config(format_version=1.0), CONFIG, "format_version.*whole number"),
    "cut-config": (text(lambda saved: saved[:40].encode()), CONFIG, "isn't valid JSON.*line"),
    "empty-config": (text(lambda saved: b""), CONFIG, "empty"),
    "byte-order-mark": (text(lambda saved: saved.encode("utf-8-sig")), CONFIG, "BOM"),
    "utf-16": (text(lambda saved: saved.encode("utf-16")), CONFIG, "isn't UTF-8"),
    "no-object": (text(lambda saved: b"[]"), CONFIG, "JSON object"),
    "no-type": (text(lambda saved: saved.replace("peft_type", "type").encode()), CONFIG, "peft_type"),
    "many-experts": (config(num_experts=10**9), CONFIG, "num_experts.*1024"),
    "high-rank": (config(r=10**9), CONFIG, "`r`.*1024"),
    "no-router-module": (config(router_module=None), CONFIG, "router_module"),
    "wrong-type": (config(expert_ranks=[4]), CONFIG, "expert_ranks"),
}
LOADERS = {
    "from_pretrained": (base_model, PeftModel.from_pretrained),
    "second-adapter": (lambda: adapt(base_model(), 7), lambda model, path: model.load_adapter(path, "second")),
    "transformers": (base_model, lambda model, path: model.load_adapter(path)),
}


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("kind", DAMAGE)
def test_a_bad_adapter_is_named_and_changes_nothing(kind, loader, tmp_path):
    (damage, file, cause), (make, load) = DAMAGE[kind], LOADERS[loader]
    for name in ("good", "bad"):
        saved_on()(tmp_path / name)
    damage(tmp_path / "bad")
    model = make()
    before, logits = fingerprint(model), model(**batch()).logits
    with pytest.raises(ValueError, match=f"bad/{file}.*({cause})"):
        load(model, str(tmp_path / "bad"))
    assert fingerprint(model) == before
    assert torch.equal(model(**batch()).logits, logits)
    load(model, str(tmp_path / "good"))


@pytest.mark.parametrize("kind", [kind for kind, (_, file, _) in DAMAGE.items() if file == WEIGHTS])
def test_a_bad_checkpoint_overwrites_no_weight_of_a_live_adapter(kind, tmp_path):
    saved_on()(tmp_path)
    DAMAGE[kind][0](tmp_path)
    model = adapt(base_model(), 7, modules_to_save=["lm_head"])
    before = fingerprint(model)
    with pytest.raises(ValueError, match=WEIGHTS):
        model.load_adapter(tmp_path, "default")
    assert fingerprint(model) == before


def test_the_auto_class_names_the_file(tmp_path):
    saved_on()(tmp_path)
    config(format_version=99)(tmp_path)
    with pytest.raises(ValueError, match=f"{CONFIG}.*format_version"):
        AutoPeftModelForCausalLM.from_pretrained(str(tmp_path))


BROKEN = {kind: DAMAGE[kind] for kind in ("cut-config", "empty-config", "byte-order-mark", "utf-16", "no-object")}
BROKEN["null-base"] = (config(base_model_name_or_path=None), CONFIG, "no `base_model_name_or_path`")
BROKEN["no-base"] = (text(lambda saved: saved.replace("base_model_name", "x").encode()), CONFIG, "no `base_model_name")


@pytest.mark.parametrize("kind", BROKEN)
def test_transformers_names_a_configuration_that_it_can_t_take_the_base_from(kind, tmp_path):
    AdaFuseConfig(base_model_name_or_path=str(tmp_path / "base")).save_pretrained(tmp_path)
    damage, file, cause = BROKEN[kind]
    damage(tmp_path)
    for loader in (AutoModelForCausalLM, LlamaForCausalLM):
        with pytest.raises(ValueError, match=f"{tmp_path / file}.*{cause}"):
            loader.from_pretrained(tmp_path)


def added_by_transformers(seed):
    base = base_model()
    base.add_adapter(AdaFuseConfig(r=seed, init_weights=False))
    return base


@pytest.mark.skipif(sys.platform == "win32", reason="needs a file size limit")
@pytest.mark.parametrize("make", [lambda seed: adapt(base_model(), r=seed), added_by_transformers])
@pytest.mark.slow
def test_a_full_disk_leaves_the_last_save(make, tmp_path):
    import resource

    make(2).save_pretrained(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    before, model = contents(tmp_path), make(8)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))  # the config and the card fit; the weights don't
    try:
        with pytest.raises(OSError, match=f"too large: '{tmp_path / WEIGHTS}'"):
            model.save_pretrained(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before
    model.save_pretrained(tmp_path)
    assert set(contents(tmp_path)) == set(before)
    assert torch.equal(PeftModel.from_pretrained(base_model(), tmp_path)(**batch()).logits, model(**batch()).logits)


def test_an_interruption_after_the_weights_leaves_the_last_save(tmp_path, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    adapt(base_model()).save_pretrained(tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr(AdaFuseConfig, "save_pretrained", interrupt)
    with pytest.raises(KeyboardInterrupt):
        adapt(base_model(), r=8).save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_an_older_save_in_the_other_format_is_not_loaded(tmp_path):
    adapt(base_model()).save_pretrained(tmp_path)
    model = adapt(base_model(), 7)
    model.save_pretrained(tmp_path, safe_serialization=False)
    assert torch.equal(PeftModel.from_pretrained(base_model(), tmp_path)(**batch()).logits, model(**batch()).logits)


LORA_LIFE = """
import os, pathlib, warnings, torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

def base():
    torch.manual_seed(0)
    sizes = dict(vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **sizes))

def life(folder):
    os.mkdir(folder), os.chdir(folder)
    config = lambda: LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(base(), config()).save_pretrained("peft")
    plain = base()
    plain.add_adapter(config())
    plain.save_pretrained("transformers")
    seen = {str(path): path.read_bytes() for path in pathlib.Path().rglob("*.*")}
    file = "peft/adapter_model.safetensors"
    save_file({key: value for key, value in load_file(file).items() if "lora_A" in key}, file)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        seen["partial"] = PeftModel.from_pretrained(base(), "peft")(torch.tensor([[1, 2]])).logits.tolist()
    seen["warnings"] = [str(warning.message) for warning in caught]
    plain.load_adapter("transformers", "again")
    seen["loaded"] = plain(torch.tensor([[1, 2]])).logits.tolist(), sorted(vars(plain))
    pathlib.Path(file).write_bytes(b"")
    for name, load in {"peft": PeftModel.from_pretrained, "transformers": type(plain).load_adapter}.items():
        model = base()
        try:
            load(model, "peft")
        except Exception as error:
            seen["error", name] = repr(error), str(model)
    os.chdir("..")
    return seen

before = life("before")
import importlib, peft_adafuse
importlib.reload(peft_adafuse)
assert len(before) > 8 and life("after") == before
"""


@pytest.mark.slow
def test_lora_behaves_as_before_our_import(tmp_path):
    result = subprocess.run([sys.executable, "-c", LORA_LIFE], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
