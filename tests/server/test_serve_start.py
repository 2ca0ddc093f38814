"""Other ways to start the server, to fail to, and to end it."""

import copy
import os
import signal
import socket

import mock_hub
import pytest
from loras import save_lora, stock
from tiny import adapt
from transformers import GenerationConfig

from peft_adafuse.cli import main as cli
from peft_adafuse.schedule.request import Limits

openai = pytest.importorskip("openai")
from running import SMALL_CACHE, alone, save_base, serving, tiny_base  # noqa: E402
from running import tokenizer as base_tokenizer  # noqa: E402


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_on_the_hub_with_its_own_tokenizer_on_a_hybrid_base(tmp_path):
    """A hybrid's cache can't be paged. The server then ends on SIGTERM."""
    base, tokenizer = tiny_base(family="jamba"), copy.deepcopy(base_tokenizer())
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
            assert server.ask("new", 5, "auto") and "one by one" in server.log


@pytest.mark.slow
def test_sigterm_finishes_what_is_in_flight_and_waits_for_no_stalled_client(tmp_path):
    """The model's own settings are the defaults. It runs one request at a time."""
    base, model = save_base(tmp_path / "base"), adapt(tiny_base())
    model.save_pretrained(tmp_path / "adapter")
    defaults = {"repetition_penalty": 1.5, "max_new_tokens": 200, "suppress_tokens": [1, 2]}
    GenerationConfig(**defaults, no_repeat_ngram_size=2).save_pretrained(base)
    with serving(tmp_path / "adapter", "--base", base, "--no-continuous-batching", *SMALL_CACHE) as server:
        stalled = socket.create_connection(("127.0.0.1", server.port))
        stalled.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{")
        streams = [server.client.completions.create(model=name, prompt="w7", stream=True) for name in "01"]
        os.killpg(server.process.pid, signal.SIGTERM)
        for name, stream in zip("01", streams, strict=True):
            expected = alone(model, "w7", 200, experts=name, repetition_penalty=1.5, suppress_tokens=[1, 2])
            assert "".join(chunk.choices[0].text for chunk in stream) == f" {expected}"
        with stalled:
            assert server.ended() == 0 and stalled.recv(1) == b""
        assert "Traceback" not in server.log and "crashed" not in server.log
        assert "doesn't apply the model's no_repeat_ngram_size=2." in server.log and "wait their turn" in server.log


@pytest.mark.slow
def test_a_lora_on_the_hub_brings_its_template_and_the_server_exits_if_the_models_process_dies(tmp_path):
    base, lora = save_base(tmp_path / "base"), save_lora(tmp_path / "lora")
    files = {file.name: file.read_bytes() for file in (tmp_path / "lora").iterdir()}
    with mock_hub.serve(tmp_path / "home") as hub:
        hub.commit("org/lora", "main", files | {"chat_template.jinja": b"w8 {{ messages[0].content }}"})
        with serving("--base", base, "--lora", "a=org/lora", *SMALL_CACHE, environment=hub.environment) as server:
            assert server.ask("w7", 5, "a", chat=True) == alone(stock(lora, tiny_base()), "w8 w7", 5)
            stream = server.endless("a")
            next(member for member in server.family if "spawn_main" in str(member.cmdline())).kill()
            with pytest.raises(openai.APIError, match="crashed"):
                list(stream)
            assert server.ended() == 1


@pytest.mark.parametrize(
    ("flags", "limits"),
    [
        ("", Limits()),
        ("--cb-num-blocks 3 --max-model-len 99", Limits(pages=48, context=99)),
        ("--cb-num-blocks 3 --cb-block-size 32 --cb-max-batch-tokens 64", Limits(32, 3, step_tokens=64)),
        ("--cb-max-memory-percent 0.5 --no-cb-use-cuda-graph", Limits(memory_share=0.5, graphs=False)),
        ("--no-continuous-batching", Limits(running=1, reuses_prefixes=False)),
    ],
)
def test_flags_set_the_batchers_limits(monkeypatch, flags, limits):
    monkeypatch.setattr("peft_adafuse.server.app.serve", (served := []).append)
    cli.main(["serve", "adapter", *flags.split()])
    assert served[0].limits == limits


def test_listening_elsewhere_without_a_key_warns():
    from peft_adafuse.server import app

    for host, key, warned in (("0.0.0.0", None, True), ("0.0.0.0", "key", False), ("127.0.0.1", None, False)):
        with app._bind(host, 0) as never_listening:
            assert ("Warning" in app._notes(never_listening, [], key)[0]) == warned


@pytest.mark.slow(oldest=True)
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
        ("adapter --lora-root lora", "either ADAPTER"),
        ("--base base --lora-root missing", "missing isn't a folder"),
        ("adapter --port 70000", "at most 65535"),
        ("adapter --allow-origin site.example", "isn't an origin"),
        ("./missing", "isn't a folder"),
        ("base", "no adapter_config.json"),
        ("lora", "--lora NAME=SOURCE"),
        ("adapter", "Pass `--base`"),
        ("adapter --base base --dtype float7", "float7"),
        ("adapter --base base --port TAKEN", "in use"),
        pytest.param(
            "adapter --base base --max-model-len 5000", "longer than the model's context", marks=pytest.mark.slow
        ),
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
