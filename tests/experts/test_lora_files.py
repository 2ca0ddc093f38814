"""LoRA files as people save and publish them: each gives the clean file's logits, or an error that names the cause."""

import json
import pathlib
import shutil
import warnings

import mock_hub
import pytest
import torch
from loras import edit_config, edit_weights, logits, save_lora, stock
from safetensors.torch import load_file
from tiny import base_model, distance, fingerprint, seeing_base

from peft_adafuse import from_loras

CONFIG, WEIGHTS, PICKLE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
Q = "base_model.model.model.layers.1.self_attn.q_proj"
TARGETS = ["q_proj", "down_proj"]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return save_lora(tmp_path_factory.mktemp("clean"), target_modules=TARGETS, alpha_pattern={"down_proj": 3})


@pytest.fixture
def folder(clean, tmp_path):
    return pathlib.Path(shutil.copytree(clean, tmp_path / "lora"))


def imported(source, **options):
    return logits(from_loras(base_model(), {"x": source}, **options).eval())


def config(**changes):
    return lambda folder: edit_config(folder, **changes)


def weights(change):
    return lambda folder: edit_weights(folder, change)


def renamed(old, new):
    return weights(lambda tensors: {key.replace(old, new): tensor for key, tensor in tensors.items()})


def added(key, make):
    return weights(lambda tensors: {**tensors, key: make(base_model())})


def without(part):
    return weights(lambda tensors: {key: tensor for key, tensor in tensors.items() if part not in key})


def pickled(wrap=lambda tensors: tensors):
    def change(folder):
        torch.save(wrap(load_file(folder / WEIGHTS)), folder / PICKLE)
        (folder / WEIGHTS).unlink()

    return change


def rewritten(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def only(*names):
    def change(folder):
        shutil.rmtree(folder)
        folder.mkdir()
        for name in names:
            (folder / name).write_text("{}")

    return change


def from_2023(folder):
    old = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": TARGETS, "alpha_pattern": {"down_proj": 3}}
    (folder / CONFIG).write_text(json.dumps({**old, "enable_lora": None, "merge_weights": True, "bias": "none"}))


SAME = {
    "pickle": pickled(),
    "old keys": from_2023,
    "new keys switched off": config(use_future=False, future_config=None, futures=[], future_mode="none"),
    "converted CorDA": config(corda_config={"corda_method": "ipm"}, init_lora_weights=True),
    "gaussian": config(init_lora_weights="gaussian"),
    "regex targets": config(target_modules=r".*\.(q|down)_proj"),
    "BOM and CRLF": rewritten(CONFIG, lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n")),
    "multimodal prefix": renamed("model.model.layers", "model.language_model.model.layers"),
    "newer multimodal prefix": renamed("model.model.layers", "model.model.language_model.layers"),
    "no prefix": renamed("base_model.model.", ""),
    "wrapped twice": renamed("base_model.model.", "module.base_model.model.base_model.model."),
    "compiled": renamed("base_model.model.", "_orig_mod.base_model.model."),
    "adapter's name kept": renamed(".weight", ".default.weight"),
    "the base's embeddings": added("base_model.model.model.embed_tokens.weight", lambda m: m.model.embed_tokens.weight),
    "the base's head in bf16": added("base_model.model.lm_head.weight", lambda m: m.lm_head.weight.bfloat16()),
    "the base's head, wrapped": added("base_model.model.lm_head.base_layer.weight", lambda m: m.lm_head.weight),
}


@pytest.mark.parametrize("change", SAME.values(), ids=SAME)
def test_same_as_the_clean_file(clean, folder, change):
    change(folder)
    assert distance(imported(folder), logits(stock(clean))) < 1e-5


def test_untrained_modules_to_save_are_harmless(tmp_path):
    source = save_lora(tmp_path, modules_to_save=["lm_head", "embed_tokens", "input_layernorm"])
    assert distance(imported(source), logits(stock(source))) < 1e-5


def test_a_text_only_lora_fits_the_multimodal_class(tmp_path):
    source = save_lora(tmp_path, base=seeing_base(), target_modules=r".*language_model.*\.q_proj")
    expected = logits(stock(source, seeing_base()))
    renamed("model.model.language_model", "model.model")(tmp_path)
    edit_config(tmp_path, target_modules=["q_proj"])
    assert distance(logits(from_loras(seeing_base(), {"x": source}).eval()), expected) < 1e-5


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the pickle was run",)


REFUSED = {
    "lora_magnitude_vector` is missing": config(use_dora=True),
    "aLoRA": config(alora_invocation_tokens=[5, 6]),
    "layer_replication": config(layer_replication=[[0, 2], [1, 2]]),
    "use_qalora=True": config(use_qalora=True),
    "PiSSA": config(init_lora_weights="pissa_niter_4"),
    "OLoRA": config(init_lora_weights="olora"),
    "CorDA": config(init_lora_weights="corda"),
    "LoftQ": config(init_lora_weights="loftq", loftq_config={"loftq_bits": 4}),
    "init_lora_weights='future'": config(init_lora_weights="future"),
    "an IA³ adapter": config(peft_type="IA3"),
    "a prefix-tuning adapter": config(peft_type="PREFIX_TUNING"),
    "GGUF": only("lora-f16.gguf"),
    "a merged model": only("config.json", "model.safetensors"),
    "`target_parameters` must list names": config(target_parameters=7),
    "rank, 8": config(r=8),
    "`lora_alpha` holds 'sixteen'": config(lora_alpha="sixteen"),
    "`rank_pattern` is malformed": config(rank_pattern={"(": 2}),
    "no LoRA weights that fit": config(target_modules=["k_proj"]),
    "resize_token_embeddings(97)": added("base_model.model.model.embed_tokens.weight", lambda _: torch.ones(97, 64)),
    "[32], not [64]": added("base_model.model.model.norm.weight", lambda _: torch.zeros(32)),
    "several adapters": added(f"{Q}.lora_A.other.weight", lambda _: torch.ones(4, 64)),
    "aren't finite": added(f"{Q}.lora_A.weight", lambda _: torch.full((4, 64), torch.nan)),
    "another base model": added(f"{Q}.lora_A.weight", lambda _: torch.ones(4, 32)),
    "q_proj.lora_B.weight` is missing": without(f"{Q}.lora_B"),
    "smaller base model": without("layers.1."),
    "blocks are 0 to 1": renamed("layers.1.mlp", "layers.2.mlp"),
    "trained for another model": renamed("model.layers.1.mlp", "model.language_model.layers.31.mlp"),
    "no LoRA weights": without("lora"),
    "truncated": rewritten(WEIGHTS, lambda data: data[:-100]),
    "Git LFS": rewritten(WEIGHTS, lambda _: b"version https://git-lfs.github.com/spec/v1\n"),
    "objects other than tensors": pickled(lambda tensors: {**tensors, "trap": Trap()}),
    "dict of tensors": pickled(lambda tensors: {"model": tensors}),
    "isn't valid JSON": rewritten(CONFIG, lambda text: text[:-5]),
    "has no adapter_config.json": lambda folder: (folder / CONFIG).unlink(),
    "has neither": lambda folder: (folder / WEIGHTS).unlink(),
    "isn't a folder": shutil.rmtree,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refused_by_name(clean, folder, cause):
    REFUSED[cause](folder)
    before = fingerprint(base := base_model())
    with pytest.raises(ValueError, match="Can't use the LoRA 'second'") as refusal:
        from_loras(base, {"first": clean, "second": str(folder)})
    assert cause in str(refusal.value)
    assert fingerprint(base) == before


@pytest.mark.parametrize("place", [(0, 0), (1, 37), (3, 63)])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_one_bad_value_is_refused(folder, place, value):
    factor = torch.ones(4, 64)
    factor[place] = value
    added(f"{Q}.lora_A.weight", lambda _: factor)(folder)
    with pytest.raises(ValueError, match=r"lora_A\.weight` holds values that aren't finite"):
        imported(folder)


def test_a_prediction_layer_that_is_numbered_after_the_blocks_is_skipped(folder):
    """As in DeepSeek-V3 and GLM-4.5, whose checkpoints have such a layer, and whose classes don't."""
    expected, base = logits(stock(folder)), base_model(num_nextn_predict_layers=1)
    edit_weights(folder, lambda own: own | {key.replace("layers.1.", "layers.2."): own[key] for key in own})
    with pytest.warns(UserWarning, match="layers.2.*skipped"):
        assert distance(logits(from_loras(base, {"a": folder})), expected) < 1e-5


SKIPPED = {
    "trainer_notes": config(trainer_notes={"steps": 3}),
    "down_proj": config(target_modules=["q_proj"]),
    "lora_magnitude_vector": added(f"{Q}.lora_magnitude_vector", lambda _: torch.ones(64)),
    "lora_B.bias": added(f"{Q}.lora_B.bias", lambda _: torch.ones(64)),
    "score.weight": added("base_model.model.score.weight", lambda _: torch.ones(2)),
    "lm_head.base_layer": added("base_model.model.lm_head.base_layer.weight", lambda m: m.lm_head.weight + 1),
    "mtp.layers.7.mlp": renamed("model.layers.1.mlp", "mtp.layers.7.mlp"),
    "visual.layers.7.mlp": renamed("model.layers.1.mlp", "model.visual.layers.7.mlp"),
    "smaller base model": without("layers.1."),
}


@pytest.mark.parametrize("subject", SKIPPED)
def test_what_peft_skips_gets_one_warning(folder, subject):
    edit_config(folder, init_lora_weights=True, also_unknown=1)
    SKIPPED[subject](folder)
    with pytest.warns(UserWarning, match="also_unknown") as caught:
        ours = imported(folder)
    assert len(caught) == 1 and subject in str(caught[0].message)
    with warnings.catch_warnings(action="ignore"):
        assert distance(ours, logits(stock(folder))) < 1e-5


def test_another_name_for_the_base_only_warns(clean, folder):
    edit_config(folder, base_model_name_or_path="unsloth/llama-4bit")
    base = base_model()
    base.name_or_path = "meta/llama"
    with pytest.warns(UserWarning, match="unsloth/llama-4bit.*meta/llama"):
        assert distance(logits(from_loras(base, {"x": folder}).eval()), logits(stock(clean))) < 1e-5


def from_hub(source, token=None):
    try:
        return imported(source, token=token).tolist()
    except ValueError as error:
        return str(error)


@pytest.mark.slow
def test_the_hub(clean, folder, tmp_path):
    def files(folder, prefix=""):
        return {prefix + file.name: file.read_bytes() for file in pathlib.Path(folder).iterdir()}

    other = save_lora(tmp_path / "other", seed=5)
    pickled()(folder)
    with mock_hub.serve(tmp_path / "home") as hub:
        first = hub.commit("org/lora", "main", files(clean))
        hub.commit("org/lora", "main", files(other))
        hub.commit("org/lora", "refs/pr/1", files(folder, "runs/step-5/"))
        hub.commit("org/secret", "main", files(clean))
        hub.private["org/secret"] = "key"
        for arguments, source in {
            ("org/lora",): other,
            (f"org/lora@{first}",): clean,
            ("org/lora/runs/step-5@refs/pr/1",): clean,
        }.items():
            assert distance(torch.tensor(hub.run(from_hub, *arguments)), logits(stock(source))) < 1e-5
        for missing in ("org/secret", "org/none", "org/lora@none", "org/lora/none"):
            assert "no LoRA could be fetched" in hub.run(from_hub, missing)
        assert distance(torch.tensor(hub.run(from_hub, "org/secret", "key")), logits(stock(clean))) < 1e-5
