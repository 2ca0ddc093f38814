"""What runs around the methods of a trainer whose model has an AdaFuse adapter."""

import functools
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.trainer_utils import get_last_checkpoint

from .._compat.patches import EXPERTS_COLUMN
from .._compat.trainer import AroundMethod, keeping_column, packs_evaluation, samples_answers, trainer_sums_losses
from ..config import AdaFuseConfig
from ..routing.sampled import SampledRoutes
from ..saving.card import write_card
from ..tuner.passes.balance import share_of_step
from ..tuner.state import find_state, optional_state
from .column import COLUMN, ONE_ROW_EACH, ExpertsCollator, has_column, pinned_by_column
from .metrics import RoutingMetrics, flips_since_last
from .resuming import freeze_as_saved, keep_in_optimizer, note_frozen

Method = Callable[..., Any]


class TrainerHooks:
    """Each hook gets the trainer's own method, and then its arguments."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._metrics = RoutingMetrics()
        self._sampled: dict[tuple[str, bool], SampledRoutes] = {}  # by the adapter, and whether it trains on them
        self._run: ExitStack | None = None
        self._checkpoint: Any = None
        for name in ("train", "call_model_init", "evaluate", "compute_loss", "log", "save_model", "create_model_card"):
            AroundMethod(trainer, name, getattr(self, name))
        for name in ("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader"):
            AroundMethod(trainer, name, self.make_loader)
        for name in ("training_step", "prediction_step"):
            AroundMethod(trainer, name, functools.partial(self.step, name == "training_step"))

    def train(self, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        self._metrics = RoutingMetrics()
        resume = args[0] if args else kwargs.get("resume_from_checkpoint")
        folder = self._trainer.args.output_dir
        self._checkpoint = get_last_checkpoint(folder) if resume is True and Path(folder).is_dir() else resume
        try:
            with ExitStack() as self._run:
                self._join_run(self._trainer.model)
                return stock(*args, **kwargs)
        finally:
            self._run = None

    def call_model_init(self, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        """With `model_init`, `train` makes a new model."""
        self._join_run(model := stock(*args, **kwargs))
        return model

    def evaluate(self, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        if packs_evaluation(self._trainer) and any(map(has_column, (*args, *kwargs.values()))):
            raise ValueError(ONE_ROW_EACH)
        return stock(*args, **kwargs)

    def make_loader(self, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        if (config := self._active_config()) is None:
            return stock(*args, **kwargs)
        if EXPERTS_COLUMN.problem is not None:
            if any(map(has_column, (trainer.train_dataset, trainer.eval_dataset, *args, *kwargs.values()))):
                EXPERTS_COLUMN.require()
            warnings.warn(EXPERTS_COLUMN.problem, stacklevel=1)  # not every data set tells its columns
            return stock(*args, **kwargs)
        with keeping_column(trainer, COLUMN, functools.partial(ExpertsCollator, config=config)):
            return stock(*args, **kwargs)

    def step(self, trains: bool, stock: Method, /, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with pinned_by_column(model, inputs) as others, self._as_passes_choose(), self._on_sampled_routes(trains):
            return stock(model, others, *args, **kwargs)

    def compute_loss(self, stock: Method, /, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """The trainer's loss, whatever it is made of, plus the balance loss of the passes that it ran."""
        if (config := self._active_config()) is None or not model.training:
            return self.step(False, stock, model, inputs, *args, **kwargs)
        state, device = find_state(self._trainer.model), self._trainer.args.device
        items_in_step = args[1] if len(args) > 1 else kwargs.get("num_items_in_batch")
        share = self._share_of_step(inputs, items_in_step)  # first: a trainer may take the labels out
        with pinned_by_column(model, inputs) as others:
            pinned = state.channel.scope.default_choice is not None
            with state.balance.collect(replicas=isinstance(model, nn.DataParallel)) as loads:
                result = stock(model, others, *args, **kwargs)
        loss, *outputs = result if isinstance(result, tuple) else (result,)
        if loads:
            for load in loads:
                self._metrics.add(load, device)
            balance = torch.stack([load.loss.to(device) for load in loads]).mean()
            loss = loss + (config.router_aux_loss_coef * share * balance).to(loss.device)
        elif pinned and torch.is_grad_enabled() and not loss.requires_grad:
            warnings.warn("A batch trained nothing: its rows are all pinned, and the experts are frozen.", stacklevel=1)
            loss.requires_grad_()
        return (loss, *outputs) if isinstance(result, tuple) else loss

    def log(self, stock: Method, /, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Only the trainer's own log of a step is sure to come on every rank."""
        if {"loss", "learning_rate"} <= logs.keys() and (config := self._active_config()) is not None:
            logs.update(self._metrics.take(config._names, self._trainer.accelerator))
            for sampled in (own for (_, trains), own in self._sampled.items() if trains):
                logs.update(flips_since_last(sampled, self._trainer.accelerator))
        stock(logs, *args, **kwargs)

    def save_model(self, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        folder, state = args[0] if args else kwargs.get("output_dir"), optional_state(self._trainer.model)
        in_run = self._run is not None and self._trainer.args.should_save
        if folder and in_run and state is not None and (adapter := state.active_adapter()) is not None:
            note_frozen(state, adapter, folder)
        return result

    def create_model_card(self, stock: Method, /, *args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        trainer = self._trainer
        if trainer.is_world_process_zero():
            repo, folder = trainer.hub_model_id, trainer.args.output_dir
            revision = trainer.args.hub_revision if repo else None
            write_card(trainer.model, Path(folder), repo or str(folder), revision, on_hub=bool(repo))

    def _join_run(self, model: nn.Module) -> None:
        if self._run is None or (state := optional_state(model)) is None:
            return
        self._run.enter_context(state.training_run())
        if (adapter := state.active_adapter()) is None:
            return
        if isinstance(self._checkpoint, str | Path):
            freeze_as_saved(state, adapter, self._checkpoint)
        elif self._trainer.state.global_step and self._trainer.optimizer is not None:
            keep_in_optimizer(state, adapter, self._trainer.optimizer)

    def _as_passes_choose(self) -> AbstractContextManager:
        """While a fusion trains, the passes use it. So must what the trainer samples."""
        state = optional_state(self._trainer.model)
        if state is None or not state.in_training_run or state.channel.scope.default_choice is not None:
            return nullcontext()
        choice = state.unnamed_choice(learning=True)
        return state.channel.scoped(default_choice=choice) if choice.fuses else nullcontext()

    def _on_sampled_routes(self, trains: bool) -> AbstractContextManager:
        """Rounding would send about 1% of tokens to other experts in a pass than when they were sampled.

        An evaluation may come between two steps on the same answers, so it keeps its own.
        """
        state = optional_state(self._trainer.model)
        if state is None or (adapter := state.active_adapter()) is None or state.channel.scope.sampled is not None:
            return nullcontext()
        if not (samples_answers(self._trainer) and state.config(adapter)._has_router):
            return nullcontext()
        sampled = self._sampled.setdefault((adapter, trains), SampledRoutes(adapter))
        sampled.expire()
        return state.channel.scoped(sampled=sampled)

    def _active_config(self) -> AdaFuseConfig | None:
        state = optional_state(self._trainer.model)
        return None if state is None or (adapter := state.active_adapter()) is None else state.config(adapter)

    def _share_of_step(self, inputs: Any, items_in_step: Any) -> Tensor | float:
        """The factor that makes a step's balance loss the mean over its micro-batches and ranks."""
        trainer, settings = self._trainer, self._trainer.args
        if not trainer_sums_losses(trainer, items_in_step):
            return 1.0
        if items_in_step is None or "labels" not in inputs:
            return 1 / getattr(trainer, "current_gradient_accumulation_steps", settings.gradient_accumulation_steps)
        share = share_of_step(inputs["labels"], inputs.get("shift_labels"), items_in_step, settings.device)
        if settings.average_tokens_across_devices:
            return share * (trainer.accelerator.num_processes // trainer.get_tp_size())
        return share / max(settings.n_gpu, 1)  # under `DataParallel`, the count is that of one replica
