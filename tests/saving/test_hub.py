"""An adapter's round trip through a mock Hub, and its model card."""

import re

import mock_hub
import pytest
import torch
from huggingface_hub import ModelCard
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from tiny import adapt, base_model, batch, labelled, one_sgd_step
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from peft_adafuse import AdaFuseConfig, AdaFuseTrainerMixin


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with mock_hub.serve(tmp_path_factory.mktemp("home")) as hub:
        hub.run(push_base)
        yield hub


def logits(model):
    return model.eval()(**batch()).logits.tolist()


def push_base():
    base_model().push_to_hub("org/base")


def hub_base():
    return AutoModelForCausalLM.from_pretrained("org/base")


def run_snippet(card):
    [snippet] = re.findall(r"^```python\n(.*?)^```$", card, re.MULTILINE | re.DOTALL)
    assert snippet.startswith("import peft_adafuse")
    names = {}
    exec(snippet, names)
    return logits(names["model"])


def push(repo, seed=1, revision=None, name="default"):
    torch.manual_seed(seed)
    model = get_peft_model(hub_base(), AdaFuseConfig(init_weights=False, task_type="CAUSAL_LM"), name)
    model.push_to_hub(repo, revision=revision)
    return logits(model)


def pull(repo, revision):
    return [
        logits(PeftModel.from_pretrained(hub_base(), repo, revision=revision)),
        logits(AutoPeftModelForCausalLM.from_pretrained(repo, revision=revision)),
        logits(AutoModelForCausalLM.from_pretrained(repo, adapter_kwargs={"revision": revision})),
    ]


@pytest.mark.slow
def test_round_trip_by_revision(hub):
    pushed = {"main": hub.run(push, "org/adapter"), "second": hub.run(push, "org/adapter", 2, "second")}
    assert pushed["main"] != pushed["second"]
    for revision, expected in pushed.items():
        files = hub.repos["org/adapter"][revision]
        assert set(files) == {"README.md", "adapter_config.json", "adapter_model.safetensors"}
        assert hub.run(pull, "org/adapter", revision) == [expected] * 3
        assert hub.run(run_snippet, files["README.md"].decode()) == expected
        data = ModelCard(files["README.md"].decode()).data
        assert (data.library_name, data.base_model, data.tags) == ("peft", "org/base", ["adafuse"])


class CommitAtRequest(list):
    """In place of `hub.requests`: moves a branch when the repository gets its request of that `number`."""

    def __init__(self, hub, repo, number, files):
        self.hub, self.repo, self.number, self.files = hub, repo, number, files

    def append(self, path):
        if self.repo in path:
            super().append(path)
            if len(self) == self.number:
                self.hub.commit(self.repo, "main", self.files)


def push_with_scale(repo, seed):
    model = adapt(hub_base(), seed, lora_alpha=seed)
    model.push_to_hub(repo)
    return logits(model)


def pull_by(way, repo):
    return logits(PeftModel.from_pretrained(hub_base(), repo) if way is PeftModel else way.from_pretrained(repo))


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("way", [PeftModel, AutoPeftModelForCausalLM, AutoModelForCausalLM])
def test_a_commit_during_the_load_is_not_mixed_in(hub, way, monkeypatch):
    expected = [hub.run(push_with_scale, f"org/scale-{seed}", seed) for seed in (3, 9)]
    old, new = (hub.repos[f"org/scale-{seed}"]["main"] for seed in (3, 9))
    seen = set()
    for number in range(1, 100):
        hub.commit(repo := f"org/moving-{way.__name__}-{number}", "main", old)
        monkeypatch.setattr(hub, "requests", CommitAtRequest(hub, repo, number, new))
        seen.add(expected.index(hub.run(pull_by, way, repo)))
        if len(hub.requests) < number:
            break
    assert seen == {0, 1}


def pull_from_cache(repo):
    return logits(PeftModel.from_pretrained(base_model(), repo, local_files_only=True))


@pytest.mark.slow
def test_what_was_pulled_loads_from_the_cache(hub):
    expected = hub.run(push_with_scale, "org/cached", 5)
    assert hub.run(pull_by, PeftModel, "org/cached") == expected
    assert hub.run(pull_from_cache, "org/cached") == expected


def push_named(repo, folder):
    return push(repo, name="sql")


def push_by_transformers(repo, folder):
    base = hub_base()
    base.add_adapter(AdaFuseConfig(init_weights=False), "sql")
    base.save_pretrained(folder, push_to_hub=True, repo_id=repo)
    return logits(base)


def push_by_trainer(repo, folder):
    arguments = TrainingArguments(folder, **one_sgd_step(hub_model_id=repo))
    rows = [{key: value[0] for key, value in labelled(batch()).items()}]
    trainer = type("Mixed", (AdaFuseTrainerMixin, Trainer), {})(adapt(hub_base()), arguments, train_dataset=rows)
    trainer.train()
    trainer.push_to_hub()
    return logits(trainer.model)


@pytest.mark.parametrize("way", [push_named, push_by_transformers, push_by_trainer])
@pytest.mark.slow
def test_the_snippet_runs_however_the_adapter_was_pushed(hub, way, tmp_path):
    repo = f"org/{way.__name__}"
    expected = hub.run(way, repo, str(tmp_path))
    card = hub.repos[repo]["main"]["README.md"].decode()
    assert str(tmp_path) not in card
    assert hub.run(run_snippet, card) == expected


@pytest.mark.slow
def test_the_owner_s_card_is_kept(hub):
    hub.commit("org/kept", "main", {"README.md": b"---\nlicense: mit\n---\nMy own words.\n"})
    for seed in (1, 2):
        expected = hub.run(push, "org/kept", seed)
    card = hub.repos["org/kept"]["main"]["README.md"].decode()
    assert ModelCard(card).data.license == "mit"
    assert "My own words." in card
    assert hub.run(run_snippet, card) == expected


def push_lora():
    get_peft_model(hub_base(), LoraConfig()).push_to_hub("org/lora")


@pytest.mark.slow
def test_a_lora_s_card_is_not_touched(hub):
    hub.run(push_lora)
    card = hub.repos["org/lora"]["main"]["README.md"].decode()
    assert ModelCard(card).data.library_name == "transformers"
    assert "adafuse" not in card.lower()


def test_users_text_stays_text(tmp_path):
    odd = "it's \"\\1\n```\n<!-- /peft-adafuse -->\n<script>"
    base_model().save_pretrained(tmp_path / "it's a base")
    model = adapt(AutoModelForCausalLM.from_pretrained(tmp_path / "it's a base"), expert_names=[odd, "b", "c", "d"])
    for _ in range(2):
        model.save_pretrained(tmp_path / "a 'b' \\1")
    card = (tmp_path / "a 'b' \\1" / "README.md").read_text()
    assert run_snippet(card) == logits(model)
    assert card.count("<script>") == 1
    assert "<script>" not in re.sub(r"(?ms)^```python$.*?^```$", "", card)
