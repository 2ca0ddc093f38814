"""The turn router's part of a base, loaded without the rest."""

import pytest
from tasks import task
from tiny import adapt, base_model, distance

from peft_adafuse.loading import Loading, Sources
from peft_adafuse.tuner.state import find_state
from peft_adafuse.turns.alone import load_trunk
from peft_adafuse.turns.trunk import DEPTH


@pytest.mark.parametrize(("family", "tied"), [("llama", False), ("gemma2", True), ("mixtral", False), ("opt", True)])
def test_it_holds_only_the_first_blocks_and_reads_the_same(family, tied, tmp_path):
    (base := base_model(family, num_hidden_layers=DEPTH + 2, tie_word_embeddings=tied)).save_pretrained(tmp_path)
    trunk = load_trunk(Sources.find(None, str(tmp_path), Loading("cpu", "float32", None, None, False)).load_base)
    held = [name for name, _ in trunk.model.named_parameters()]
    assert not any(f".{DEPTH}." in name or "lm_head" in name for name in held) and any(
        f".{DEPTH - 1}." in n for n in held
    )
    ids = task("a", 2)["input_ids"]
    assert distance(trunk.states(ids, replays=False), find_state(adapt(base)).trunk.states(ids, replays=False)) < 1e-6
