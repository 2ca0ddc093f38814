"""Adapters as each format's release saved them. Never regenerate these files: migrate them in the loader."""

import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from tiny import distance
from transformers import AutoModelForCausalLM

from peft_adafuse import Fuse, choose_experts
from peft_adafuse.config import FORMAT_VERSION

KINDS = {
    1: ("plain", "imported", "8-bit", "4-bit", "houlsby", "pfeiffer", "parallel"),
    2: ("vectors", "edits", "abstaining", "fusion", "shared"),
    3: ("turns",),
}


@pytest.mark.filterwarnings("ignore:An expert changes", "error:router_summaries")
@pytest.mark.parametrize(("version", "kind"), [(v, kind) for v in range(1, FORMAT_VERSION + 1) for kind in KINDS[v]])
def test_it_loads_and_can_be_saved_again(version, kind, tmp_path):
    folder = Path(__file__).parent / str(version)
    saved = load_file(folder / "logits.safetensors")
    base = folder / ("fusion-base" if kind == "fusion" else "base")
    for source in (folder / kind, tmp_path):
        model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), source)
        routes = (None, "b", "a", Fuse("a", "c"))[: len(saved[kind])]
        logits = torch.stack([model(saved["tokens"], experts=experts).logits for experts in routes])
        assert distance(logits, saved[kind]) < 1e-5
        assert model.active_peft_config.route_by == ("turn" if kind == "turns" else "token")
        if kind == "turns":
            assert choose_experts(model, input_ids=saved["chats"]) == [{"a": 1}, {"b": 1}, {}]
        with model.disable_adapter():
            assert min(distance(model(saved["tokens"]).logits, expected) for expected in saved[kind]) > 0.01
        model.save_pretrained(tmp_path)
        assert json.loads((tmp_path / "adapter_config.json").read_text())["format_version"] == version
