"""Two CPU ranks against one process: DDP, FSDP2 and tensor parallelism."""

import socket
from contextlib import ExitStack, nullcontext
from unittest import mock

import pytest
import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin, ParallelismConfig
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import DistributedType
from peft import PeftModel
from peft.utils.other import fsdp_auto_wrap_policy
from tiny import adapt, base_model, batch, distance, labelled, one_sgd_step, trainable
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from transformers.distributed import DistributedConfig
from workers import worker

from peft_adafuse import freeze_experts, record_routing
from peft_adafuse.routing.router import Router
from peft_adafuse.tuner.layers.linear import Bank

UNUSED = 3
COEF = 0.5


@pytest.fixture(scope="module")
def on_two_ranks():
    """Calls a module-level function on both ranks, and gives their results."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    shared |= {"CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "true"}
    with ExitStack() as stack:
        ranks = [stack.enter_context(worker({**shared, "RANK": rank, "LOCAL_RANK": rank})) for rank in "01"]

        def run(function, *arguments):
            calls = [rank.apply_async(_afresh, (function, *arguments)) for rank in ranks]
            return [call.get(timeout=180) for call in calls]

        yield run


def _afresh(function, *arguments):
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    return function(*arguments)


def with_an_unused_expert(checkpointing=None):
    model = adapt(base_model(), router_aux_loss_coef=COEF).train()
    next(module for module in model.modules() if isinstance(module, Router)).bias.data[UNUSED] = -30
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    return model


def rows_of(step, rank):
    return {key: value[2 * rank : 2 * rank + 2] for key, value in labelled(batch(4, seed=step)).items()}


def descend(model, loss_of_step, optimizer=None):
    optimizer = optimizer or torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
    for step in range(2):
        optimizer.zero_grad()
        loss_of_step(step).backward()
        optimizer.step()


def data_parallel(kind, checkpointing, folder):
    model, accelerator = with_an_unused_expert(checkpointing), Accelerator(cpu=True)
    if kind != "ddp":  # Accelerate turns FSDP on only for accelerators; the rest of its path is the same on a CPU
        accelerator.state.distributed_type = DistributedType.FSDP
        blocks = ["LlamaDecoderLayer", *(["Bank", "Router"] if kind == "fsdp-each-bank" else [])]
        accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            transformer_cls_names_to_wrap=blocks,
            activation_checkpointing=checkpointing is None,
        )
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
    model, optimizer = accelerator.prepare(model, optimizer)
    descend(model, lambda step: model(**rows_of(step, accelerator.process_index), use_cache=False).loss, optimizer)
    accelerator.unwrap_model(model).save_pretrained(folder, is_main_process=accelerator.is_main_process)
    return all(isinstance(module.weight, DTensor) for module in model.modules() if isinstance(module, Bank))


def saved_weights(folder, base=None):
    return trainable(PeftModel.from_pretrained(base or base_model(), folder, is_trainable=True))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ddp", "fsdp", "fsdp-each-bank"])
@pytest.mark.parametrize("checkpointing", [None, "reentrant", "non-reentrant"])
def test_data_parallel(on_two_ranks, kind, checkpointing, tmp_path):
    assert on_two_ranks(data_parallel, kind, checkpointing, tmp_path) == [kind != "ddp"] * 2
    model = with_an_unused_expert()
    start = trainable(model)
    with record_routing(model) as record:
        descend(model, lambda step: sum(model(**rows_of(step, rank)).loss for rank in range(2)) / 2)
    assert set(record.ids.unique().tolist()) == {0, 1, 2}
    assert distance(saved_weights(tmp_path) - start, trainable(model) - start) < 1e-4


def banks_of(model):
    return torch.cat([module.weight.detach().flatten(1) for module in model.modules() if isinstance(module, Bank)], 1)


def frozen_under_fsdp1(original_parameters, decay):
    freeze_experts(model := adapt(base_model()).train(), names=["0", "2"])
    before, options = banks_of(model), {"device_id": torch.device("cpu"), "use_orig_params": original_parameters}
    wrapped = FullyShardedDataParallel(model, auto_wrap_policy=fsdp_auto_wrap_policy(model), **options)
    optimizer = torch.optim.AdamW([p for p in wrapped.parameters() if p.requires_grad], weight_decay=decay)
    with pytest.raises(ValueError, match="would move the frozen experts") if decay else nullcontext():
        descend(wrapped, lambda step: wrapped(**rows_of(step, torch.distributed.get_rank())).loss, optimizer)
    with pytest.raises(ValueError, match="before the model is wrapped"):
        freeze_experts(wrapped)
    with FullyShardedDataParallel.summon_full_params(wrapped):
        return (banks_of(model) != before).any(1).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("original_parameters", [False, True])
def test_frozen_experts_under_fsdp1_stay_or_the_step_is_refused(on_two_ranks, original_parameters):
    assert on_two_ranks(frozen_under_fsdp1, original_parameters, 0) == [[False, True, False, True]] * 2
    assert on_two_ranks(frozen_under_fsdp1, original_parameters, 0.5) == [[False] * 4] * 2


def trainer_step(accumulation, folder, base=None):
    model = adapt(base or base_model(), router_aux_loss_coef=COEF)
    inputs = labelled(batch(4, padded=True))
    settings = one_sgd_step(per_device_train_batch_size=1, gradient_accumulation_steps=accumulation, logging_steps=1)
    trainer = Trainer(
        model,
        TrainingArguments(folder, **settings),
        train_dataset=[{key: value[row] for key, value in inputs.items()} for row in range(4)],
    )
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history[0]


def tensor_parallel_trainer_step(folder):
    with mock.patch.object(ParallelismConfig, "_validate_accelerator"):  # it accepts no CPU ranks
        return trainer_step(4, folder / "two", sharded(folder))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ddp", "tensor-parallel"])
def test_trainer(on_two_ranks, kind, tmp_path):
    base_model().save_pretrained(tmp_path / "base")
    if kind == "ddp":
        logs = on_two_ranks(trainer_step, 2, tmp_path / "two")
    else:
        logs = on_two_ranks(tensor_parallel_trainer_step, tmp_path)
    assert logs == [pytest.approx(trainer_step(4, tmp_path / "one"), rel=1e-4)] * 2
    start = trainable(adapt(base_model()))
    assert distance(saved_weights(tmp_path / "two") - start, saved_weights(tmp_path / "one") - start) < 1e-4


def sharded(folder, **sizes):
    config = DistributedConfig(**(sizes or {"tp_size": 2}))
    return AutoModelForCausalLM.from_pretrained(folder / "base", distributed_config=config)


def life(model, folder):
    descend(model.train(), lambda step: model(**labelled(batch(seed=step)), experts=[None, {"0": 1, "2": 2}]).loss)
    model.eval().save_pretrained(folder)
    return behaviour(model)


def behaviour(model):
    with record_routing(model) as record:
        tokens = model.generate(**batch(padded=True), max_new_tokens=3)
    batched = model.generate_batch([[3, 4, 5], [6]], max_new_tokens=3, experts=[None, "1"]).values()
    tokens = tokens.tolist() + [result.generated_tokens for result in batched]
    return {"tokens": tokens, "route": record.ids.tolist(), "logits": model(**batch()).logits.tolist()}


def tensor_parallel(folder):
    base = sharded(folder)
    assert isinstance(base.model.layers[0].self_attn.o_proj.weight, DTensor)
    trained = life(adapt(base, seed=1 + torch.distributed.get_rank()), folder / "two")  # rank 0's start must win
    by_transformers = sharded(folder)
    by_transformers.load_adapter(str(folder / "one"))
    with pytest.raises(ValueError, match="sharded weights"):
        by_transformers.init_continuous_batching()
    return trained, behaviour(PeftModel.from_pretrained(sharded(folder), folder / "one")), behaviour(by_transformers)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_tensor_parallel(on_two_ranks, family, tmp_path):
    base_model(family).save_pretrained(tmp_path / "base")
    model = adapt(base_model(family))
    start, expected = trainable(model), life(model, tmp_path / "one")
    for results in on_two_ranks(tensor_parallel, tmp_path):
        for result in results:
            assert (result["tokens"], result["route"]) == (expected["tokens"], expected["route"])
            assert distance(torch.tensor(result["logits"]), torch.tensor(expected["logits"])) < 1e-4
    assert distance(saved_weights(tmp_path / "two", base_model(family)) - start, trainable(model) - start) < 1e-4


def pipeline_parallel(folder):
    adapt(sharded(folder, pp_size=2))


def test_pipeline_parallelism_is_refused(on_two_ranks, tmp_path):
    base_model().save_pretrained(tmp_path / "base")
    with pytest.raises(ValueError, match="pipeline parallelism"):
        on_two_ranks(pipeline_parallel, tmp_path)


def interleaved_columns(folder):
    plan = {"model.layers.*.mlp.gate_up_proj": "packed_colwise", "model.layers.*.mlp.down_proj": "rowwise"}
    model = adapt(sharded(folder, tp_size=2, tp_plan=plan), exclude_modules=["gate_up_proj"])
    logits = model(**batch()).logits.tolist()
    with pytest.raises(ValueError, match="exclude_modules"):
        adapt(model.unload())(**batch())
    return logits


def test_a_layer_with_interleaved_columns_must_be_excluded(on_two_ranks, tmp_path):
    base_model("phi3").save_pretrained(tmp_path / "base")
    expected = adapt(base_model("phi3"), exclude_modules=["gate_up_proj"])(**batch()).logits
    for logits in on_two_ranks(interleaved_columns, tmp_path):
        assert distance(torch.tensor(logits), expected) < 1e-5
