"""benchmarks/quality.py, on a tiny local model."""

import importlib
import json
import re
import sys
from pathlib import Path

import pytest
import torch
from tasks import ROLES_TEMPLATE, chat_tokenizer
from tiny import base_model

datasets = pytest.importorskip("datasets")


def save_routing(folder):
    folder.mkdir()
    texts = {"system": ["w60"], "documents": ["w61 w62"], "follow_ups": ["w63"], "uncovered": ["w64"]}
    (folder / "traffic.json").write_text(json.dumps({"tasks": ["a", "b"], "skip": 0, **texts}))
    for name, word in (("a", "w10"), ("b", "w20")):
        turn = [{"role": "user", "content": word}, {"role": "assistant", "content": word}]
        row = {"expert": name, "text": word, "messages": turn, "experts": [name]}
        for file in ("many.fit", "many.test", "dialogues.fit", "dialogues.test"):
            with (folder / f"{file}.jsonl").open("a") as lines:
                lines.write(f"{json.dumps(row)}\n" * 2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_study_scores_completions_and_resumes(tmp_path, monkeypatch, capsys):
    base_model().save_pretrained(tmp_path / "base")
    chat_tokenizer(ROLES_TEMPLATE).save_pretrained(tmp_path / "base")
    for domain, word in (("a", 10), ("b", 20)):
        for split, seconds in (("train", range(30, 50)), ("test", [3] * 20)):
            rows = [json.dumps({"prompt": f"w{word} w{second}", "completion": f"w{word + 1}"}) for second in seconds]
            (tmp_path / f"{domain}.{split}.jsonl").write_text("\n".join(rows))
    save_routing(tmp_path / "routing")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    arguments = f"--data {tmp_path} --out {tmp_path}/out --model {tmp_path}/base --share 0.05"
    monkeypatch.setattr(sys, "argv", ["quality.py", *arguments.split()])
    quality = importlib.import_module("quality")
    monkeypatch.setattr(quality.shrinking, "REPEATS", 1)
    monkeypatch.setattr(quality.chats, "ENCODER", tmp_path / "base")

    quality.main()
    first = capsys.readouterr().out
    loss = base_model()(torch.tensor([[10, 3, 11, 2]]), labels=torch.tensor([[-100, -100, 11, 2]])).loss.item()
    assert float(re.search(r"\| The base model \| (\S+)", first)[1]) == pytest.approx(loss, abs=1e-3)
    plain, under_system = (
        re.search(rf"\| {kind} \| (.*%) \|", first)[1] for kind in ("Plain", "Under a system prompt")
    )
    assert plain == under_system and plain.count("%") == 3  # no router reads system text

    monkeypatch.delattr(quality.Lab, "base")  # so nothing can be computed again
    quality.main()
    assert first.endswith(second := capsys.readouterr().out) and "| 4 bits |" in second
