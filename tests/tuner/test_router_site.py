"""Where the router and the experts go depends on the architecture alone."""

import pytest
import torch
from every_model import MODEL_TYPES, Unbuildable, build
from peft import LoraConfig, get_peft_model
from tiny import adapt, base_model, batch, distance, fingerprint

from peft_adafuse import from_loras

SITE = "model.layers.0.self_attn.o_proj"
REFUSED = {
    *("cpmant", "dory", "hrm_text", "phi4_multimodal", "prophetnet", "xlnet"),  # no layer can hold the router
    *("falcon_mamba", "jetmoe", "mamba", "mamba2", "nemotron_h", "zamba2"),  # none has context
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [None, 0.0, 1e-7, 6e4, torch.nan])
def test_the_site_ignores_weights_and_dtype(dtype, value):
    base = base_model("qwen3", dtype, head_dim=192)
    for weight in base.parameters() if value is not None else ():
        weight.data.fill_(value)
    assert adapt(base).peft_config["default"].router_module == SITE


def test_no_nan_reaches_the_bases_own_router():
    base, finite = base_model("mixtral"), []
    for block in base.model.layers:
        block.mlp.register_forward_pre_hook(lambda module, args: finite.append(bool(args[0].isfinite().all())))
    adapt(base)
    assert finite and all(finite)


def step_error(model, **options):
    """Of one cached step, against a full pass."""
    ids = batch()["input_ids"]
    with torch.no_grad():
        cache = model(input_ids=ids[:, :-1], use_cache=True, **options).past_key_values
        step = model(input_ids=ids[:, -1:], past_key_values=cache, **options).logits
        return distance(step, model(input_ids=ids, **options).logits[:, -1:])


def doge():
    base = build("doge", attn_implementation="eager", initializer_range=0.1)
    for block in base.model.layers:
        block.self_attn.A.data.fill_(1.0)  # it starts at zero, where `dt_proj` has no effect
    return base


def test_no_routed_experts_where_cached_tokens_are_read_again():
    with pytest.warns(UserWarning, match=r"dt_proj.*cached tokens"):
        named = adapt(doge(), target_modules=["dt_proj", "up_proj"])
    for model in (named, adapt(doge())):
        assert not any("dt_proj" in name for name in model.peft_config["default"].expert_ranks)
        assert step_error(model) < 1e-5
    assert any("dt_proj" in name for name in adapt(doge(), num_experts=1, top_k=1).peft_config["default"].expert_ranks)


def test_an_imported_lora_acts_there_when_it_is_pinned(tmp_path):
    lora = get_peft_model(doge(), LoraConfig(target_modules=["dt_proj", "up_proj"], init_lora_weights=False))
    lora.save_pretrained(tmp_path)
    model = from_loras(doge(), {"a": tmp_path, "b": tmp_path}).eval()
    assert any("dt_proj" in name for name in model.active_peft_config.early_modules)
    assert distance(model(**batch(), experts="a").logits, lora(**batch()).logits) < 1e-5
    assert step_error(model, experts="a") < 1e-5


def test_a_model_that_cannot_run_is_named():
    before = fingerprint(base := base_model())
    base.model.norm.forward = lambda x: 1 / 0
    with pytest.raises(ValueError, match=r"LlamaForCausalLM.*ZeroDivisionError"):
        adapt(base)
    assert fingerprint(base) == before


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_type_is_adapted_or_refused_by_name(model_type):
    try:
        base = build(model_type)
    except Unbuildable as error:
        pytest.skip(str(error))
    inputs, before = {"input_ids": batch()["input_ids"], "use_cache": False}, fingerprint(base)
    with torch.no_grad():
        expected = base(**inputs).logits
        try:
            model = adapt(base)
        except ValueError as error:
            assert model_type in REFUSED and type(base).__name__ in str(error)
            assert fingerprint(base) == before
            return
        assert distance(model(**inputs, experts={}).logits, expected) < 1e-5
        assert distance(model(**inputs).logits, expected) > 1e-5
