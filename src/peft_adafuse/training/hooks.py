"""What runs around the methods of a trainer whose model has an AdaFuse adapter."""

import functools
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.patches import EXPERTS_COLUMN
from .._compat.trainer import AroundMethod, keeping_column, trainer_sums_losses
from ..config import AdaFuseConfig
from ..saving.card import write_card
from ..tuner.balance import share_of_step
from ..tuner.state import find_state, optional_state
from .column import COLUMN, ExpertsCollator, has_column, pinned_by_column
from .metrics import RoutingMetrics

Method = Callable[..., Any]


class TrainerHooks:
    """Each hook gets the trainer's own method, and then its arguments."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._metrics = RoutingMetrics()
        self._run: ExitStack | None = None
        for name in ("train", "call_model_init", "compute_loss", "log", "create_model_card"):
            AroundMethod(trainer, name, getattr(self, name))
        for name in ("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader"):
            AroundMethod(trainer, name, self.make_loader)
        for name in ("training_step", "prediction_step"):
            AroundMethod(trainer, name, self.step)

    def train(self, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        self._metrics = RoutingMetrics()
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

    def step(self, stock: Method, /, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with pinned_by_column(model, inputs) as others:
            return stock(model, others, *args, **kwargs)

    def compute_loss(self, stock: Method, /, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """The trainer's loss, whatever it is made of, plus the balance loss of the passes that it ran."""
        if (config := self._active_config()) is None or not model.training:
            return self.step(stock, model, inputs, *args, **kwargs)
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
        stock(logs, *args, **kwargs)

    def create_model_card(self, stock: Method, /, *args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        trainer = self._trainer
        if trainer.is_world_process_zero():
            repo, folder = trainer.hub_model_id, trainer.args.output_dir
            revision = trainer.args.hub_revision if repo else None
            write_card(trainer.model, Path(folder), repo or str(folder), revision, on_hub=bool(repo))

    def _join_run(self, model: nn.Module) -> None:
        if self._run is not None and (state := optional_state(model)) is not None:
            self._run.enter_context(state.training_run())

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
