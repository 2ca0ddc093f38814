"""Other ways to start the server, and to fail to."""

import socket

import mock_hub
import pytest
from loras import save_lora
from tiny import adapt, word_tokenizer

from peft_adafuse.cli import main as cli

pytest.importorskip("openai")
from running import alone, save_base, serving, tiny_base


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_on_the_hub_with_its_own_tokenizer_on_a_hybrid_base(tmp_path):
    """The engine can't batch a hybrid."""
    base, tokenizer = tiny_base(family="jamba"), word_tokenizer()
    tokenizer.add_tokens("new")
    tokenizer.chat_template = "w8 {{ messages[0].content }}"
    base.resize_token_embeddings(len(tokenizer))
    (model := adapt(base)).save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "adapter")
    save_base(tmp_path / "base", family="jamba")
    with mock_hub.serve(tmp_path / "home") as hub:
        hub.commit("org/tuned", "v2", {f"run/{f.name}": f.read_bytes() for f in (tmp_path / "adapter").iterdir()})
        with serving("org/tuned/run@v2", "--base", tmp_path / "base", environment=hub.environment) as server:
            assert server.ask("w7", 5, "1", chat=True) == alone(model, "w8 w7", 5, experts="1")
            assert server.ask("new", 5, "auto") and "wait their turn, because continuous batching can't" in server.log


def test_listening_elsewhere_without_a_key_warns():
    from peft_adafuse.server import app

    offer = app.Offer([], False, 1, 1, None, False, [])
    for host, key, warned in (("0.0.0.0", None, True), ("0.0.0.0", "key", False), ("127.0.0.1", None, False)):
        with app._bind(host, 0) as never_listening:
            assert ("Warning" in app._notes(never_listening, offer, key)[0]) == warned


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "either ADAPTER"),
        ("adapter --base base --lora a=lora", "either ADAPTER"),
        ("--lora a=lora", "either ADAPTER"),
        ("--base base --lora lora", "NAME=SOURCE"),
        ("--base base --lora base=lora", "'base' is taken"),
        ("--base base --lora a=lora a=lora", "'a' is taken"),
        ("adapter --max-resident 2", "go with --lora"),
        ("adapter --port 70000", "at most 65535"),
        ("./missing", "isn't a folder"),
        ("base", "no adapter_config.json"),
        ("lora", "--lora NAME=SOURCE"),
        ("adapter", "Pass `--base`"),
        ("adapter --base base --dtype float7", "float7"),
        ("adapter --base base --port TAKEN", "in use"),
        ("adapter --base base --max-model-len 5000", "longer than the model's context"),
    ],
)
def test_a_start_that_cant_work_names_the_cause(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    save_base(tmp_path / "base"), save_lora(tmp_path / "lora"), adapt(tiny_base()).save_pretrained("adapter")
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit) as ended:
        cli.main(["serve", "--port", "0", *arguments.replace("TAKEN", str(taken.getsockname()[1])).split()])
    assert cause in f"{ended.value} {capsys.readouterr().err}"


def test_an_empty_key_is_refused(monkeypatch):
    monkeypatch.setenv("ADAFUSE_API_KEY", "")
    with pytest.raises(SystemExit, match="ADAFUSE_API_KEY is empty"):
        cli.main(["serve", "adapter"])
