"""`peft-adafuse export`, against stock PEFT and Transformers."""

import json
import shlex
from pathlib import Path

import pytest
import torch
from loras import edit_config, logits, save_trained, save_varied, stock, stock_mix
from tasks import chat_tokenizer
from tiny import adapt, base_model, distance
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedTokenizerBase

from peft_adafuse import from_loras
from peft_adafuse.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:.*(run before the router|as its base model)")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return save_varied(tmp_path_factory.mktemp("loras"))


@pytest.fixture
def export(tmp_path, sources, capsys, monkeypatch):
    """In a folder with `base` and `mix`."""
    monkeypatch.chdir(tmp_path)
    base_model().save_pretrained("base")
    chat_tokenizer().save_pretrained("base")
    combine(sources, "mix")

    def call(arguments):
        main(["export", *shlex.split(arguments)])
        return capsys.readouterr().out

    return call


def load(folder="base"):
    return AutoModelForCausalLM.from_pretrained(folder)


def combine(loras, folder):
    from_loras(load(), loras).save_pretrained(folder)


def tree():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def test_a_mix_as_a_lora_and_as_a_model(export, sources):
    expected = logits(stock_mix(sources, {"sql": 1, "bash (v2.1)": -0.2}))
    assert export("mix --experts sql 'bash (v2.1)=-0.2' -o new/lora") == "Saved new/lora: a LoRA of rank 6.\n"
    assert distance(logits(stock("new/lora")), expected) < 1e-5

    Path("base/generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": [2, 9]}')
    Path("model").mkdir()
    export("mix --experts sql=1 --experts 'bash (v2.1)=-0.2' --merge -o model")
    assert distance(logits(load("model")), expected) < 1e-5 and not [*Path("model").glob("adapter*")]
    settings = GenerationConfig.from_pretrained("model")
    assert (settings.temperature, settings.eos_token_id) == (0.6, [2, 9])
    assert AutoTokenizer.from_pretrained("model").chat_template == chat_tokenizer().chat_template


def test_a_cut_says_its_error(export, sources):
    said = export("mix --experts sql --rank 2 -o cut")
    layers = [layer for layer in stock(sources["sql"]).modules() if hasattr(layer, "get_delta_weight")]
    squares = torch.stack([torch.linalg.svdvals(layer.get_delta_weight("default"))[:4] ** 2 for layer in layers])
    assert f"rank 2, with a relative error of {(squares[:, 2:].sum() / squares.sum()).sqrt():.3g}." in said
    assert stock("cut").peft_config["default"].r == 2


def test_every_expert_gets_a_subfolder_and_the_adapters_own_tokenizer(export, sources):
    (tokenizer := chat_tokenizer()).chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained("mix")
    export("mix --all -o fleet")
    assert {folder.name for folder in Path("fleet").iterdir()} == set(sources)
    for name, source in sources.items():
        assert distance(logits(stock(f"fleet/{name}")), logits(stock(source))) < 1e-5
        assert AutoTokenizer.from_pretrained(f"fleet/{name}").chat_template == tokenizer.chat_template


@pytest.mark.filterwarnings("ignore:.*(tie|tied)")
@pytest.mark.parametrize("config", [{"use_dora": True}, {"target_modules": ["lm_head", "v_proj"]}], ids=str)
def test_a_single_expert_merges_into_a_base_with_tied_embeddings(export, config):
    base_model(tie_word_embeddings=True).save_pretrained("base")
    combine({"only": save_trained("lora", load(), **config)}, "one")
    export("one --merge -o model")
    assert distance(logits(load("model")), logits(stock("lora", load()))) < 1e-5
    assert json.loads(Path("model/config.json").read_text())["tie_word_embeddings"] == ("use_dora" in config)


def test_a_merged_model_that_sees_keeps_its_processors_settings(export):
    base_model("gemma3").save_pretrained("seeing")
    chat_tokenizer().save_pretrained("seeing")
    Path("seeing/preprocessor_config.json").write_text('{"size": 16}')
    (model := adapt(load("seeing"))).save_pretrained("adapter")
    export("adapter --experts 1 --merge -o model")
    assert distance(logits(load("model")), logits(model, experts="1")) < 1e-5
    assert Path("model/preprocessor_config.json").read_text() == '{"size": 16}'


def test_a_refusal_names_its_cause_and_changes_nothing(export, sources, capsys):
    combine({"sql": sources["sql"], "dora": save_trained("dora", load(), use_dora=True)}, "with-dora")
    adapt(load(), expert_type="houlsby").save_pretrained("bottlenecks")
    before = tree()
    for arguments, message in {
        "mix --experts sql -o mix": "overwrites nothing",
        "mix --experts sql --merge -o base": "overwrites nothing",
        "mix --experts sql -o dora": "overwrites nothing",
        "mix --all -o .": "overwrites nothing",
        "mix --all -o base/config.json": "overwrites nothing",
        "mix --all -o missing/../base": "overwrites nothing",
        "mix -o out": "--all, or --experts with some of sql",
        "mix --experts sq1 -o out": "Unknown expert 'sq1'",
        "mix --experts sql sql=2 -o out": "twice",
        "mix --experts sql=0,5 -o out": "with a number",
        "mix --experts sql=nan -o out": "with a number",
        "mix --experts sql=1e300 -o out": "infinite",
        "mix --experts sql=1e300 --merge -o out": "infinite",
        "mix --experts sql --rank 0 -o out": "1 or more",
        "mix --experts sql --rank 2 --merge -o out": "not allowed with",
        "mix --all --merge -o out": "can't go with --all",
        "mix --experts sql --merge --quantization bnb-4bit -o out": "can't go with --quantization",
        "dora --all -o out": "isn't an AdaFuse adapter",
        "bottlenecks --all -o out": "non-linearity",
        "with-dora --all -o new/out": "Can't export 'dora'.*--merge",
    }.items():
        with pytest.raises(SystemExit) as stop:
            export(arguments)
        with pytest.raises(SystemExit, match=message):
            raise SystemExit(f"{stop.value} {capsys.readouterr().err}")
        assert tree() == before, arguments


@pytest.mark.parametrize("name", ["../outside", "..", ".", "org/sql", "a\\b", "C:", "SQL"])
def test_a_name_that_is_no_folders_is_refused_but_exports_alone(export, sources, name):
    edit_config(Path("mix"), expert_names=[*list(sources)[:3], name])
    before = tree()
    with pytest.raises(SystemExit, match="can't have a subfolder"):
        export("mix --all -o fleet")
    assert tree() == before
    export(f"mix --experts '{name}' -o alone")
    assert distance(logits(stock("alone")), logits(stock(sources["upper"]))) < 1e-5


def test_a_full_disk_leaves_nothing_behind(export, monkeypatch):
    def fail(*args, **kwargs):
        raise OSError("No space left on device")

    before = tree()
    monkeypatch.setattr(PreTrainedTokenizerBase, "save_pretrained", fail)
    with pytest.raises(SystemExit, match="No space"):
        export("mix --experts sql --merge -o new/model")
    assert tree() == before
