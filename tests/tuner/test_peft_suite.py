"""The life-cycle tests that PEFT runs on its own tuners, from the source distribution of the installed release."""

import importlib
import inspect
import re
import subprocess
import sys
import tarfile
import types

import peft
import pytest
from packaging.version import Version
from tiny import base_model, batch
from transformers import AutoModelForCausalLM

from peft_adafuse import AdaFuseConfig

pytestmark = [pytest.mark.network, pytest.mark.slow]

CASES = [
    ("model_attr", {}),
    ("adapter_name", {}),
    ("prepare_for_training", {}),
    ("load_model_low_cpu_mem_usage", {}),
    ("save_pretrained", {}),
    ("save_pretrained", {"safe_serialization": False}),
    ("save_pretrained_failure", {}),
    ("load_no_warning", {}),
    ("save_pretrained_selected_adapters", {}),
    ("save_pretrained_adapter_name_substring", {}),
    ("from_pretrained_config_construction", {}),
    ("load_multiple_adapters", {}),
    ("generate", {}),
    ("generate_pos_args", {"raises_err": False}),
    ("generate_half_prec", {}),
    ("training", {}),
    ("inference_safetensors", {}),
    ("training_layer_indexing", {}),
    ("training_gradient_checkpointing", {"use_reentrant": True}),
    ("training_gradient_checkpointing", {"use_reentrant": False}),
    ("peft_model_device_map", {}),
    ("delete_adapter", {}),
    ("delete_inactive_adapter", {}),
    ("delete_unknown_adapter_raises", {}),
    ("unload_adapter", {}),
    ("disable_adapter", {}),
    ("passing_input_embeds_works", {"test_name": ""}),
    ("get_base_model_state_dict", {}),
]
ADDED_IN = {"save_pretrained_failure": "0.22", "load_no_warning": "0.22"}
# Patterns for the tests that can't apply, and why.
LEFT_OUT = {
    "merge_layers.*|safe_merge.*|get_additive_delta.*": "a routed adapter has no one update to merge",
    "lora_conversion": "a routed adapter has no one update to convert",
    "adding_multiple_adapters_with_bias_raises": 'AdaFuse refuses `bias="all"`',
    "add_adapter_no_autocast_adapter_dtype": "it expects 16 bits throughout, and the router stays in fp32",
    ".*mixed_adapter_batches.*|weighted_combination.*": "PEFT runs it only for some of its own tuners",
    "training_prompt_learning_tasks": "it is for prompt learning",
}


@pytest.fixture(scope="module")
def tester(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peft")
    download = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", "peft", "--dest", folder]
    subprocess.run([*download, f"peft=={peft.__version__}"], check=True)
    package = folder / "peft_tests"
    package.mkdir()
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        for name in ("testing_common.py", "testing_utils.py"):
            (package / name).write_bytes(archive.extractfile(f"peft-{peft.__version__}/tests/{name}").read())

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setitem(sys.modules, "diffusers", types.SimpleNamespace(StableDiffusionPipeline=type("Unused", (), {})))
        patch.setitem(sys.modules, "datasets", types.SimpleNamespace(load_dataset=None))
        common = importlib.import_module("peft_tests.testing_common")
    # Release 0.21 skips GPT-2 for every tuner that isn't on a list of its own.
    common._skip_if_conv1d_not_supported = lambda *arguments: None

    class Tester(common.PeftCommonTester):
        transformers_class = AutoModelForCausalLM
        torch_device = "cpu"

        def prepare_inputs_for_testing(self):
            return batch()

    return Tester()


@pytest.fixture(scope="module", params=["llama", "opt", "gpt2"])
def model_id(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    base_model(request.param).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(("name", "options"), CASES, ids=[name for name, _ in CASES])
def test_common(tester, model_id, name, options, request):
    if Version(peft.__version__) < Version(ADDED_IN.get(name, "0")):
        pytest.skip(f"PEFT has this test from {ADDED_IN[name]} on")
    method = getattr(tester, f"_test_{name}")
    fixtures = {
        key: request.getfixturevalue(key)
        for key in ("tmp_path", "recwarn")
        if key in inspect.signature(method).parameters
    }
    config = {"task_type": "CAUSAL_LM", "num_experts": 4, "init_weights": False}
    try:
        method(model_id=model_id, config_cls=AdaFuseConfig, config_kwargs=config, **options, **fixtures)
    except pytest.skip.Exception as skip:  # as when the config refuses one of the test's arguments
        pytest.fail(f"PEFT's test skipped itself: {skip}")


def not_run(tester):
    names = {name.removeprefix("_test_") for name in dir(tester) if name.startswith("_test_")}
    return sorted(names - {name for name, _ in CASES})


@pytest.mark.parametrize("pattern", LEFT_OUT)
def test_left_out(tester, pattern):
    names = [name for name in not_run(tester) if re.fullmatch(pattern, name)]
    assert names, "PEFT no longer has such a test"
    pytest.skip(f"{', '.join(names)}: {LEFT_OUT[pattern]}")


def test_each_of_pefts_tests_is_run_or_has_a_reason_not_to(tester):
    assert [name for name in not_run(tester) if not re.fullmatch("|".join(LEFT_OUT), name)] == []
