"""On a GPU, recent releases of Transformers load a model with Hub kernels for its norms, activations and rotation."""

from unittest import mock

import kernels
import pytest
import torch
from paths import assert_as_exact_as_stock, generate, ran
from tiny import adapt, base_model, batch
from transformers.utils import is_kernels_available

from peft_adafuse import last_decode
from peft_adafuse.ops import build

LAYERS = """
import torch
from torch.nn import functional

calls = set()


class RMSNorm(torch.nn.Module):
    def forward(self, hidden_states):
        calls.add("RMSNorm")
        return functional.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)


class SiLU(torch.nn.Module):
    def forward(self, input):
        calls.add("SiLU")
        return input * input.sigmoid()


class rotary_pos_emb(torch.nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        calls.add("rotary_pos_emb")
        cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
        return [x * cos + torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1) * sin for x in (q, k)]
"""
NAMES = {"RMSNorm", "SiLU", "rotary_pos_emb"}


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    source, repo = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("repo")
    (source / "__init__.py").write_text("from . import layers")
    (source / "layers.py").write_text(LAYERS)
    with mock.patch.object(build, "SOURCE", source):
        return build.build(repo)


def kernelized(repo, device, family):
    base = base_model(family, torch.bfloat16, device)
    assert is_kernels_available(), "Transformers should accept the installed `kernels`"
    mapping = {name: {device.type: kernels.LocalLayerRepository(repo, layer_name=name)} for name in NAMES}
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        return adapt(kernels.kernelize(base, mode=kernels.Mode.INFERENCE, device=device.type))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "fused"), [("llama", True), ("qwen3", True), ("gemma2", False)])
def test_hub_kernels_keep_the_fast_path(repo, device, family, fused):
    model, calls = kernelized(repo, device, family), kernels.get_local_kernel(repo).layers.calls
    calls.clear()
    assert_as_exact_as_stock(model, batch(3, device=device, padded=True), ("gather", True, True, fused))
    assert calls >= (NAMES if fused else {"rotary_pos_emb"})


def test_a_forward_put_over_a_hub_kernel_still_counts_as_replaced(repo, graph_device):
    model = kernelized(repo, graph_device, "llama")
    norm = model.get_base_model().model.norm
    norm.forward = (lambda self, x: x).__get__(norm)
    generate(model, batch(device=graph_device))
    assert ran(model)[0] == "off" and "replaced" in last_decode(model).reason
