"""Every tutorial's script, on a tiny local model. `tests/server` runs the HTTP client's."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import mock_hub
import pytest
import torch
from loras import logits, stock
from peft import PeftModel
from tiny import adapt, base_model, distance
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

EXAMPLES = Path(__file__).parents[1] / "examples"
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """In a folder with `base`, whose tokens are characters, and a random adapter for it in `my-adapter`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    tokens = ["<pad>", "<s>", "</s>", "\n", *map(chr, range(32, 127))]
    tokens = [token for token in tokens if token not in "`~^"]
    core = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, "?"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>").save_pretrained("base")
    (base := base_model()).save_pretrained("base")
    base.name_or_path = str(tmp_path / "base")
    adapt(base).save_pretrained("my-adapter")

    def run(script, arguments=""):
        monkeypatch.setattr(sys, "argv", [script, *arguments.split()])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    """For the scripts that need that library."""
    config = pytest.importorskip("datasets").config
    monkeypatch.setattr(config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


def loss(model, text="Swap: cat dog\ndog then cat"):
    ids = AutoTokenizer.from_pretrained("base")(text, return_tensors="pt").input_ids
    return model(ids, labels=ids.masked_fill(torch.arange(len(text)) <= text.rindex("\n"), -100)).loss.item()


def trained(folder="out"):
    return PeftModel.from_pretrained(base_model(), folder)


def test_fine_tune(run, datasets):
    assert "expert_load_min" in run("fine_tune.py", "--model base --steps 10 --output out")
    assert loss(trained()) < loss(base_model()) - 0.3


@pytest.mark.slow
def test_trl_on_a_4_bit_base_in_two_processes(run, datasets):
    pytest.importorskip("trl"), pytest.importorskip("bitsandbytes")
    ranks = min(torch.cuda.device_count() or 2, 2)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    script = [EXAMPLES / "trl_4bit.py", "--model", "base", "--steps", "10", "--output", "out"]
    environment = {**os.environ, "HF_HOME": "home", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    subprocess.run([*torchrun, f"--nproc-per-node={ranks}", *script], check=True, env=environment, timeout=400)
    assert loss(trained()) < loss(base_model()) - 0.3
    assert torch.load("out/training_args.bin", weights_only=False).distributed_state.num_processes == ranks


@pytest.mark.slow
def test_grpo(run, datasets):
    pytest.importorskip("trl")
    tokenizer = AutoTokenizer.from_pretrained("base")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    tokenizer.save_pretrained("base")
    assert re.search(r"Rewards: -?\d", run("grpo.py", "--model base --steps 5 --output out"))
    assert distance(logits(stock("out")), logits(base_model())) > 1e-3


def test_combine_loras(run, datasets):
    assert "Chosen: ['swap', 'json', 'range']" in run("combine_loras.py", "--model base --steps 2 --output out")
    assert distance(logits(trained(), experts="json"), logits(stock("out/json"))) < 1e-5
    assert stock("out/blend").peft_config["default"].r == 8


@pytest.mark.slow
def test_keep_library(run, datasets):
    run("combine_loras.py", "--model base --steps 2 --output loras")
    stages = {
        "combine": {"swap": "swap", "json": "json"},
        "add": {"swap": "swap", "json": "json", "range": "range"},
        "replace withdraw": {"json": "blend", "range": "range"},
    }
    for stage, sources in stages.items():
        printed = run("keep_library.py", f"{stage} --model base --loras loras --output out")
        assert printed.count("Loss per token") == len(stage.split())
        assert (model := trained()).peft_config["default"].expert_names == list(sources)
        for name, source in sources.items():
            assert distance(logits(model, experts=name), logits(stock(f"loras/{source}"))) < 1e-5


def share(folder):
    os.chdir(folder)
    sys.argv = ["share.py", "org/mine"]
    return logits(runpy.run_path(str(EXAMPLES / "share.py"))["theirs"].float()).tolist()


@pytest.mark.slow
def test_share(run, tmp_path):
    with mock_hub.serve(tmp_path / "home") as hub:
        assert distance(torch.tensor(hub.run(share, tmp_path)), logits(trained("my-adapter"))) < 1e-5
        assert b"import peft_adafuse" in hub.repos["org/mine"]["main"]["README.md"]


def test_generate_fast_on_a_cpu(run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    _, ours, our_text, _, theirs, their_text = run("generate_fast.py", "--tokens 5").splitlines()
    assert "strategy='gather'" in ours and "strategy='off'" in theirs and our_text == their_text


@pytest.mark.gpu
def test_generate_fast_on_a_gpu(run):
    _, ours, our_text, _, theirs, their_text = run("generate_fast.py", "--tokens 5").splitlines()
    assert "strategy='gather', kernels=True, graph=True, fused=True" in ours and "strategy='off'" in theirs
    # Both read the prompt with the same modules. After the first token, rounding may part them.
    first_token = len(repr("Swap: owl fox\n"))
    assert our_text[:first_token] == their_text[:first_token]


def test_shrink(run, datasets):
    whole, pruned, dropped, small = map(int, re.findall(r"(\d+) kB", run("shrink.py", "--output out")))
    assert whole > 1.7 * pruned and pruned == dropped > 2 * small
    assert trained().peft_config["default"].expert_bits == 4


def write_task(name, rows, **fields):
    Path("tasks").mkdir(exist_ok=True)
    Path(f"tasks/{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": f"tasks/{name}.jsonl"}}}
    task = {"task": name, **data, "test_split": "test", "doc_to_text": "text", "target_delimiter": "", **fields}
    Path(f"tasks/{name}.yaml").write_text(json.dumps(task))


@pytest.mark.slow
def test_lm_harness(run, datasets):
    pytest.importorskip("lm_eval")
    metrics = [{"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}]
    scoring = {"output_type": "loglikelihood", "doc_to_target": "{{target}}", "metric_list": metrics}
    write_task("mine", [{"text": "a\nb", "target": "c"}], **scoring)
    printed = re.findall(r"perplexity\|\S*\s*\|\s*([\d.]+)", run("lm_harness.py", "--tasks mine --task-folder tasks"))
    ids = AutoTokenizer.from_pretrained("base")("a\nbc", return_tensors="pt").input_ids
    expected = [1 / m(ids).logits[0, -2].softmax(-1)[ids[0, -1]].item() for m in (trained("my-adapter"), base_model())]
    assert list(map(float, printed)) == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_the_papers_domain_study(run, datasets):
    pytest.importorskip("lm_eval"), pytest.importorskip("trl")
    choices = {"label": list("ABC"), "text": list("xyz")}
    rows = {
        "scienceqa": {"question": "sun", "choices": ["x", "y"], "answer": 1, "hint": "", "image": None},
        "commonsenseqa": {"question": "why not", "choices": choices, "answerKey": "A"},
        "openbookqa": {"question_stem": "a long book", "choices": choices, "answerKey": "C"},
    }
    for name, row in rows.items():
        Path("data", name).mkdir(parents=True)
        for split in ("train", "validation", "test"):
            Path("data", name, f"{split}.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    run("paper_study.py", "domain --model base --local data --output out --epochs 60 --learning-rate 3e-3")
    scores = json.loads(Path("out/scores.json").read_text())
    assert scores["base"]["mean"] < 100 and scores["AdaFuse"] == dict.fromkeys([*rows, "mean"], 100)


@pytest.mark.slow
def test_the_papers_general_study(run, datasets):
    pytest.importorskip("lm_eval"), pytest.importorskip("trl")
    names = ("arc_challenge", "hellaswag", "mmlu", "truthfulqa_mc2", "winogrande")
    scoring = {"output_type": "multiple_choice", "doc_to_choice": list("abcdefgh"), "doc_to_target": "answer"}
    for name in names:
        write_task(name, [{"text": "q", "answer": 3, "id": number} for number in range(27)], **scoring)
    Path("train").mkdir()
    Path("train/train.jsonl").write_text("\n".join(json.dumps({"text": "qd\n\n" * n}) for n in (1, 6, 11, 26)))
    run(
        "paper_study.py",
        "general --model base --local tasks --train train --output out --epochs 40 --learning-rate 3e-3",
    )
    scores = json.loads(Path("out/scores.json").read_text())
    assert scores["base"]["mean"] < 100 and scores["AdaFuse"] == dict.fromkeys([*names, "mean"], 100)
