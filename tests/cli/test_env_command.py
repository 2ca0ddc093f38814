import pytest
import torch

from peft_adafuse.cli import main as cli
from peft_adafuse.ops import loader


@pytest.fixture
def report(capsys, monkeypatch):
    def report():
        loader.kernels_for.cache_clear()
        cli.main(["env"])
        loader.kernels_for.cache_clear()
        return capsys.readouterr().out

    for name in ("LOCAL_KERNELS", "ADAFUSE_KERNEL_REPO"):
        monkeypatch.delenv(name, raising=False)
    return report


def test_versions_and_the_kernels_source(report, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    text = report()
    assert f"- torch: {torch.__version__.partition('+')[0]}" in text
    assert "the copy in this package" in text and "can't run: the kernels need an NVIDIA GPU" in text


def test_a_kernel_that_cant_be_loaded_is_reported_not_raised(report, monkeypatch, tmp_path):
    monkeypatch.setenv("LOCAL_KERNELS", f"peft-adafuse/sgmm={tmp_path}")
    assert f"{tmp_path} names a kernel that can't be loaded" in report()


@pytest.mark.gpu
def test_the_card(report):
    assert torch.cuda.get_device_name(0) in (text := report()) and "Kernels on GPU 0: can run" in text
