"""The life-cycle tests that PEFT runs on its own tuners, from the source distribution of the installed release."""

import importlib
import inspect
import subprocess
import sys
import tarfile
import types

import peft
import pytest
from tiny import base_model, batch
from transformers import AutoModelForCausalLM

from peft_adafuse import AdaFuseConfig

pytestmark = pytest.mark.network

# The rest skip themselves for an outside tuner, test merging or `bias="all"`, which we refuse, or expect a 16-bit
# adapter throughout, where our router stays in fp32.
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
    if (method := getattr(tester, f"_test_{name}", None)) is None:
        pytest.skip(f"PEFT {peft.__version__} has no such test")
    fixtures = {
        key: request.getfixturevalue(key)
        for key in ("tmp_path", "recwarn")
        if key in inspect.signature(method).parameters
    }
    config = {"task_type": "CAUSAL_LM", "num_experts": 4, "init_weights": False}
    method(model_id=model_id, config_cls=AdaFuseConfig, config_kwargs=config, **options, **fixtures)
