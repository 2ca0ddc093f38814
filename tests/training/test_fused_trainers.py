"""The fused pass under trainers and wrappers moves the weights as the plain one does."""

import sys
from unittest import mock

import pytest
import torch
from test_fused_pass import BF16, llama, right_padded, step
from tiny import distance, one_sgd_step, text, trainable, word_tokenizer
from torch.distributed.fsdp import fully_shard
from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

from peft_adafuse import last_training_pass, set_fused_training

pytestmark = pytest.mark.slow
TEXTS = [" ".join(f"w{min(token, 90)}" for token in text(6 + 2 * n, n)) for n in range(4)]
PINNED = {"router_aux_loss_coef": 0.1, "top_k": 4}
"""With all experts chosen, rounding can't change a route."""


def trainer_of(kind, model, folder):
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "bf16": True}
    settings, tokenizer = one_sgd_step(use_cpu=model.device.type == "cpu", **settings), word_tokenizer()
    if kind == "Trainer":
        rows = [dict.fromkeys(("input_ids", "labels"), ids) for ids in tokenizer(TEXTS)["input_ids"]]
        return Trainer(model, TrainingArguments(folder, **settings), DataCollatorForSeq2Seq(tokenizer), rows)
    trl, make = pytest.importorskip("trl"), pytest.importorskip("datasets").Dataset.from_dict
    if kind == "DPO":
        data = make({"prompt": TEXTS, "chosen": [" w4 w5"] * 4, "rejected": [" w6 w7 w8"] * 4})
        return trl.DPOTrainer(
            model, args=trl.DPOConfig(folder, **settings), train_dataset=data, processing_class=tokenizer
        )
    arguments = trl.SFTConfig(folder, packing=kind == "packed SFT", max_length=20, **settings)
    return trl.SFTTrainer(model, arguments, train_dataset=make({"text": TEXTS}), processing_class=tokenizer)


@pytest.mark.parametrize("kind", ["Trainer", "SFT", "packed SFT", "DPO"])
def test_a_step_of_a_trainer(device, tmp_path, kind):
    moves = []
    for enabled in (False, True):
        set_fused_training(model := llama(device, config=PINNED), enabled)
        before, trainer = trainable(model), trainer_of(kind, model, str(tmp_path))
        trainer.train()
        moves.append(before - trainable(model))
    assert last_training_pass(model).blocks and last_training_pass(model).reason is None
    assert distance(moves[1], moves[0]) < 0.08


@pytest.fixture
def one_rank(device, tmp_path):
    kind = "nccl" if device.type == "cuda" else "gloo"
    torch.distributed.init_process_group(kind, f"file://{tmp_path}/rank", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_data_parallel(device, one_rank, wrapper):
    inputs, model = right_padded(2, 9, device), llama(device, config=PINNED)
    set_fused_training(plain := llama(device, config=PINNED), False)
    step(plain, inputs, autocast=True)
    if wrapper == "FSDP2":
        mesh = torch.distributed.init_device_mesh(device.type, (1,))
        for part in (*model.get_decoder().layers, model):
            fully_shard(part, mesh=mesh)
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if wrapper == "DDP" else model
    for _ in range(3):
        wrapped.train().zero_grad()
        with torch.autocast(device.type, BF16):
            loss = wrapped(**inputs).loss
        loss.backward()
    grads = [getattr(p.grad, "full_tensor", p.grad.clone)().flatten() for p in model.parameters() if p.requires_grad]
    assert distance(torch.cat(grads), trainable(plain, "grad")) < 0.05
    assert last_training_pass(model).experts and last_training_pass(model).graph == (wrapper == "DDP")


def test_under_torch_compile(device):
    inputs, model = right_padded(2, 9, device), llama(device, config=PINNED)
    expected, found = step(model, inputs), step(torch.compile(model, backend="aot_eager"), inputs)
    assert "torch.compile" in last_training_pass(model).reason
    assert all(distance(found[kind], expected[kind]) < 0.08 for kind in expected)


@pytest.mark.gpu
def test_with_liger():
    patch = pytest.importorskip("liger_kernel.transformers.monkey_patch")._apply_liger_kernel_to_instance
    inputs, model = right_padded(2, 9, "cuda"), llama("cuda", config=PINNED)
    expected, base = step(model, inputs), model.get_base_model()
    with mock.patch.dict(vars(sys.modules[type(base).__module__])):
        patch(base)
        found = step(model, inputs)
    assert last_training_pass(model).experts
    assert all(distance(found[kind], expected[kind]) < 0.08 for kind in expected)
