"""If PEFT loads a LoRA, it gives PEFT's logits here, and changes nothing for the base."""

import tempfile
import warnings

import pytest
import torch
from loras import logits, save_trained, stock
from tiny import FAMILIES, VOCAB, base_model, distance

from peft_adafuse import ExpertPool, from_loras

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies


def leaves(model, is_wanted):
    return sorted({name.rpartition(".")[2] for name, module in model.named_modules() if is_wanted(module)})


def some(names, least=0):
    return st.lists(st.sampled_from(names), min_size=least, max_size=3, unique=True)


@st.composite
def loras(draw):
    family, tied = draw(st.sampled_from(sorted(FAMILIES))), draw(st.booleans())
    model = base_model(family, tie_word_embeddings=tied)
    layers = leaves(model, lambda m: isinstance(m, torch.nn.Linear | torch.nn.Embedding) or hasattr(m, "nf"))
    targets = draw(some(layers, 1) | st.just("all-linear"))
    options = {
        "r": draw(st.integers(1, 5)),
        "lora_alpha": draw(st.sampled_from([1, 2.5, 8])),
        "target_modules": targets,
        "use_rslora": draw(st.booleans()),
        "bias": draw(st.sampled_from(["none", "none", "all", "lora_only"])),
        "rank_pattern": dict.fromkeys(draw(some(layers)), 2),
        "alpha_pattern": dict.fromkeys(draw(some(layers)), 3),
        "ensure_weight_tying": draw(st.booleans()),
        **draw(st.sampled_from([{}, {"use_dora": True}, {"lora_bias": True}])),
    }
    whole = [name for name in (*layers, *leaves(model, lambda m: "Norm" in type(m).__name__)) if name not in targets]
    extras = [st.just({}), st.fixed_dictionaries({"modules_to_save": some(whole, 1)})]
    extras.append(st.fixed_dictionaries({"trainable_token_indices": some(range(VOCAB), 1)}))
    if family in ("mixtral", "qwen2_moe"):
        extras.append(
            st.fixed_dictionaries({"target_parameters": some(["experts.gate_up_proj", "experts.down_proj"], 1)})
        )
    return (
        family,
        tied,
        options | draw(st.one_of(extras)),
        {"save_embedding_layers": draw(st.sampled_from(["auto", True]))},
    )


@pytest.mark.slow
@hypothesis.settings(
    max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
@hypothesis.given(loras(), st.booleans())
def test_any_lora_that_peft_loads(lora, pooled):
    family, tied, options, saving = lora
    inputs = {"input_ids": torch.arange(VOCAB).view(2, -1)}

    def build():
        return base_model(family, tie_word_embeddings=tied)

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        try:
            expected = logits(stock(save_trained(folder, build(), saving=saving, **options), build()), inputs)
        except Exception:  # PEFT refuses many combinations, each in its own way
            hypothesis.reject()
        model = ExpertPool(build(), {"x": folder}, max_resident=1) if pooled else from_loras(build(), {"x": folder})
        ours = logits(model.eval(), inputs, experts=["x", {}])
    assert distance(ours[0], expected[0]) < 1e-4
    assert distance(ours[1], logits(build(), inputs)[1]) < 1e-5
