"""`peft-adafuse combine`, `fit` and `evaluate`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from peft import PeftModel
from tasks import chat_tokenizer, shortfall, task, texts
from tiny import base_model

from peft_adafuse import ExpertPool, choose_experts, evaluate_experts
from peft_adafuse.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:.*(run before the router|as its base model)")


@pytest.fixture
def run(tmp_path, task_loras, capsys, monkeypatch):
    """In a folder with a base, and for each task a LoRA and a file of examples."""
    monkeypatch.chdir(tmp_path)
    base_model().save_pretrained("base")
    chat_tokenizer().save_pretrained("base")
    for name, folder in task_loras.items():
        (tmp_path / name).symlink_to(folder)
        (tmp_path / f"{name}.txt").write_text("\n".join(texts(name)))

    def call(command):
        main(command.split())
        return capsys.readouterr().out

    return call


def load(folder="mix"):
    return PeftModel.from_pretrained(base_model(), folder)


@pytest.mark.slow
def test_a_library_through_its_life(run):
    report = run("combine --base base --lora a=a b=b --lora c=d --examples a=a.txt c=c.txt -o mix").splitlines()
    assert report[0] == "Saved 3 experts to mix." and report[2].endswith("by turn:")
    assert "b *" in report[5] and shortfall(load(), "ab") < 0.25

    assert "\nd  " in run("combine --adapter mix --lora d=d c=c --examples d=d.txt")
    assert shortfall(load()) < 0.4
    assert run("combine --adapter mix --remove a b -o less") == "Saved 2 experts to less.\n"
    run("combine --adapter less --route-by token")
    assert (load().active_peft_config.route_by, load("less").active_peft_config.route_by) == ("turn", "token")
    assert load("less").active_peft_config.expert_names == ["c", "d"] and load().active_peft_config.num_experts == 4
    run("combine --adapter less --remove c d --lora a=a")
    assert load("less").active_peft_config.expert_names == ["a"]

    table = run("evaluate mix --examples sums=a.txt")
    assert table == f"{evaluate_experts(load(), {'sums': texts('a')}, tokenizer=chat_tokenizer())}\n"
    assert "(none)" in run("combine --adapter less --examples a=a.txt --general b.txt")
    assert load("less").active_peft_config.abstains


@pytest.mark.slow
def test_a_router_apart_through_its_life(run, task_loras):
    def choices():
        (pool := ExpertPool(base_model(), task_loras, max_resident=1)).load_router("router")
        return [next(iter(choose_experts(pool, **task(name, 1, seed=99))[0]), None) for name in "abcd"]

    assert run("fit --base base --examples a=a.txt b=b.txt -o router").startswith("Saved a router for 2 LoRAs")
    assert choices()[:2] == ["a", "b"] and not {"c", "d"} & set(choices())
    assert "d *" in run("fit --router router --lora d=d --examples c=c.txt")
    assert choices() == ["a", "b", "c", "d"]
    run("fit --router router --remove a")
    assert "a" not in choices() and choices()[1:] == ["b", "c", "d"]


@pytest.mark.slow
def test_two_runs_on_one_folder_both_count(run):
    run("combine --base base --lora a=a b=b --examples a=a.txt b=b.txt -o mix")
    commands = [f"combine --adapter mix --lora {name}={name} --examples {name}={name}.txt".split() for name in "cd"]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(main, commands))
    assert sorted(load().active_peft_config.expert_names) == ["a", "b", "c", "d"]


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("combine --lora a=a -o out", "give --base"),
        ("combine --base base --lora a=a", "-o is needed"),
        ("combine --base base --lora a -o out", "NAME=SOURCE"),
        ("combine --base base --lora a=a a=b -o out", "is taken"),
        ("combine --base base --lora a=a --examples b=b.txt -o out", "no expert 'b'"),
        ("combine --base base --lora a=a --examples a=x.jsonl -o out", "x.jsonl: no such file"),
        ("combine --base base --lora a=a b=./x -o out", "'b'.*isn't a folder"),
        ("combine --base base --lora a=a -o b", "would overwrite"),
        ("combine --base base --lora a=a -o base", "whole model"),
        ("combine --adapter a --remove a", "isn't an AdaFuse adapter"),
        ("combine --adapter mix --remove x", "no expert 'x'"),
        ("combine --adapter mix --remove a b", "only expert"),
        ("combine --adapter mix --examples a=a.txt", "for every expert"),
        ("evaluate mix", "--examples"),
        ("fit --examples a=a.txt -o out", "give --base"),
        ("fit --base base --examples a=a.txt", "-o is needed"),
        ("fit --base base --lora a=a --examples b=b.txt -o out", "no --lora 'b'"),
        ("fit --base base --examples a=a.txt -o mix", "holds an adapter"),
        ("fit --router mix --remove x -o out", "no expert 'x'"),
        ("fit --router base --examples a=a.txt -o out", "isn't a folder with a turn_router"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(run, command, message, tmp_path, capsys):
    run("combine --base base --lora a=a b=b --examples a=a.txt b=b.txt -o mix")
    before = {file: file.read_bytes() for file in tmp_path.glob("*/*")}
    with pytest.raises(SystemExit) as stop:
        run(command)
    with pytest.raises(SystemExit, match=message):
        raise SystemExit(f"{stop.value} {capsys.readouterr().err}")
    assert {file: file.read_bytes() for file in tmp_path.glob("*/*")} == before and not (tmp_path / "out").exists()
