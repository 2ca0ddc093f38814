"""Takes away each upstream name that `_compat/patches.py` lists, as a later release might, and then imports us.

One interpreter imports the upstream libraries and forks for each name, so this module must not import the package.
"""

import copy
import functools
import inspect
import json
import os
import pkgutil
import re
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import peft
import pytest
import torch
import transformers

CHECKOUT = Path(__file__).parents[1]
SAVED = CHECKOUT / "tests" / "formats" / "1"
IDS = torch.tensor([[3, 4, 5, 6]])


@functools.cache
def stored_base():
    return transformers.AutoModelForCausalLM.from_pretrained(SAVED / "base")


def base():
    """A copy, since loading one may need the name that was taken away."""
    return copy.deepcopy(stored_base())


def config(**options):
    from peft_adafuse import AdaFuseConfig

    return AdaFuseConfig(num_experts=2, r=2, init_weights=False, task_type="CAUSAL_LM", **options)


def adapted(**options):
    return peft.get_peft_model(base(), config(**options))


def save_with_transformers(folder):
    (model := base()).add_adapter(config())
    model.save_pretrained(folder)


def tie(folder):
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(SAVED / "base", tie_word_embeddings=True)
    )
    peft.get_peft_model(model, config(modules_to_save=["embed_tokens"], ensure_weight_tying=True))


def checkpoint(folder):
    model = adapted().train()
    model.get_decoder().layers[0].gradient_checkpointing = True
    model(IDS)


def make_trainer(folder, rows=None):
    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to="none")
    return transformers.Trainer(adapted(), arguments, train_dataset=rows)


def load_rows(folder):
    rows = type("Rows", (list,), {"column_names": ["experts"]})([{"input_ids": [3, 4], "experts": "0"}])
    make_trainer(folder, rows).get_train_dataloader()


def run_each(folder):
    from peft_adafuse import forward_each

    forward_each(adapted(layers_to_transform=[1]).eval(), {"input_ids": IDS}, ["0", "1"])


USES = {
    "LOADING": lambda folder: peft.PeftModel.from_pretrained(base(), SAVED / "plain"),
    "TRANSFORMERS_LOADING": lambda folder: base().load_adapter(str(SAVED / "plain")),
    "TRANSFORMERS_ADDING": lambda folder: base().add_adapter(config()),
    "PEFT_SAVING": lambda folder: adapted().save_pretrained(folder),
    "TRANSFORMERS_SAVING": save_with_transformers,
    "MODEL_CARD": lambda folder: adapted().create_or_update_model_card(folder),
    "UPLOADING": lambda folder: adapted().push_to_hub("org/name"),
    "FAST_DECODING": lambda folder: adapted().generate(IDS, max_new_tokens=2, adafuse_strategy="gather"),
    "GENERATE_BATCH": lambda folder: adapted().generate_batch([[3, 4]], experts="0"),
    "WEIGHT_TYING": tie,
    "PATTERNS": lambda folder: adapted(rank_pattern={"up_proj": 4}),
    "CHECKPOINTING": checkpoint,
    "TRAINERS": make_trainer,
    "EXPERTS_COLUMN": load_rows,
    "FORWARD_EACH": run_each,
}


def take_away(target):
    """From its public path only, where it is a class: upstream's own modules have imported it by now."""
    module, _, path = target.partition(":")
    parent, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{parent}")
    if inspect.isclass(owner):
        delattr(next(kind for kind in owner.__mro__ if name in vars(kind)), name)
    else:
        delattr(owner, name)


def rename_in_code(target, name):
    found = pkgutil.resolve_name(target)
    for function in filter(inspect.isfunction, vars(found).values() if inspect.isclass(found) else [found]):
        code = (function := inspect.unwrap(function)).__code__
        function.__code__ = code.replace(co_names=tuple(f"{n}2" if n == name else n for n in code.co_names))


def check_without(target, mention, features, folder):
    rename_in_code(target, mention) if mention else take_away(target)
    from peft_adafuse._compat import patches

    trained = adapted().train()
    trained(IDS, labels=IDS).loss.backward()
    assert all(weight.grad.any() for weight in trained.parameters() if weight.requires_grad)
    for feature in features:
        with pytest.raises(patches.UpstreamError, match=rf"{mention or re.split('[:.]', target)[-1]}`.*5\.17 to"):
            USES[feature](folder)
    assert {name for name, feature in features_by_name().items() if feature.problem} == set(features)


def check_each(cases, folder):
    for target, _, _ in cases:
        pkgutil.resolve_name(target)
    base()(IDS)
    failed = False
    for case in cases:
        if (child := os.fork()) == 0:
            try:
                check_without(*case, folder)
                os._exit(0)
            except BaseException:
                print("Without", case, traceback.format_exc(), flush=True)
                os._exit(1)
        failed |= os.waitpid(child, 0)[1] != 0
    return failed


def features_by_name():
    from peft_adafuse._compat import patches

    return {name: value for name, value in vars(patches).items() if isinstance(value, patches.Feature)}


def test_a_method_that_another_library_has_wrapped_disables_nothing(monkeypatch):
    from transformers import GenerationMixin

    from peft_adafuse._compat.patches import FAST_DECODING, Feature

    def wrapped(original):
        return lambda *args, **options: original(*args, **options)

    for name in ("_prepare_cache_for_generation", "_prepare_special_tokens"):
        monkeypatch.setattr(GenerationMixin, name, wrapped(getattr(GenerationMixin, name)))
    assert Feature.problem.func(FAST_DECODING) is None


@pytest.mark.slow(oldest=True)
def test_a_missing_name_disables_its_features_alone(tmp_path):
    from peft_adafuse._compat.patches import PATCHES, PRIVATE_NAMES

    names = {feature: name for name, feature in features_by_name().items()}
    cases = [
        (need.target, mention, [names[feature] for feature in need.features])
        for need in (*PATCHES, *PRIVATE_NAMES)
        for mention in need.mentions[:1] + [None] * (not need.mentions or "." in need.target.partition(":")[2])
    ]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, __file__, json.dumps(cases), tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]


def test_no_feature_is_disabled_on_the_installed_releases():
    assert {name: feature.problem for name, feature in features_by_name().items()} == dict.fromkeys(USES)


def test_every_patch_is_listed_applied_and_documented():
    from peft_adafuse._compat.patches import PATCHES

    page = (CHECKOUT / "docs" / "compatibility.md").read_text()
    for need in PATCHES:
        assert hasattr(pkgutil.resolve_name(need.target), "_adafuse_original"), need.target
        assert f"{re.split('[:.]', need.target)[-1]}`" in page
    wrapping = [file.name for file in (CHECKOUT / "src").rglob("*.py") if "wrap_method(" in file.read_text()]
    assert sorted(wrapping) == ["patches.py", "wrapping.py"]


def test_a_renamed_argument_counts_as_missing():
    from peft_adafuse._compat.lookup import lacking

    assert lacking("peft:PeftModel.load_adapter", ["model_id"], []) is None
    assert "`source`" in lacking("peft:PeftModel.load_adapter", ["source"], [])


def test_generate_warns_and_stays_right_without_our_loop(monkeypatch):
    from peft_adafuse import last_decode

    model = adapted().eval()
    expected = model.generate(IDS, max_new_tokens=6, experts="1")
    monkeypatch.setitem(vars(features_by_name()["FAST_DECODING"]), "problem", "It needs `_prefill`.")
    with pytest.warns(UserWarning, match="_prefill"):
        assert torch.equal(model.generate(IDS, max_new_tokens=6, experts="1"), expected)
    assert last_decode(model).strategy == "off"


def test_lora_works_while_our_features_are_disabled(monkeypatch, tmp_path):
    for feature in features_by_name().values():
        monkeypatch.setitem(vars(feature), "problem", "Disabled.")
    lora = peft.get_peft_model(base(), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)).eval()
    lora.save_pretrained(tmp_path)
    assert torch.equal(peft.PeftModel.from_pretrained(base(), tmp_path)(IDS).logits, lora(IDS).logits)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.exit(check_each(json.loads(sys.argv[1]), sys.argv[2]))
