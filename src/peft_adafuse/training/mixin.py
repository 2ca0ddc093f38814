"""The trainer mixin."""

import functools
import warnings
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._compat.patches import EXPERTS_COLUMN
from .._compat.transformers import keeping_column, trainer_sums_losses
from ..routing.router import Router
from ..saving.card import write_card
from ..tuner.balance import Load, share_of_step
from ..tuner.state import optional_state
from .column import COLUMN, ExpertsCollator, check_column_kept, has_column, pinned_by_column

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object

_MOST_EXPERTS_LOGGED = 32


class AdaFuseTrainerMixin(_Base):
    """Adds the balance loss and routing metrics to any `Trainer` subclass, TRL's too. List it first:

        class MyTrainer(AdaFuseTrainerMixin, SFTTrainer): ...

    Training logs gain `router_balance_loss`, `router_entropy` (in nats), `expert_load_min`, `expert_load_max` and, for
    up to 32 experts, `expert_load/<name>` and `expert_weight/<name>`. A data set's `experts` column pins each row's
    route. On a model without an AdaFuse adapter, the mixin does nothing.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if optional_state(self.model) is not None:
            check_column_kept([*args, *kwargs.values()], [self.train_dataset, self.eval_dataset])
        self._routing_sums: Tensor | None = None  # passes, balance loss, tokens, entropy, choices, weights
        for module in self.model.modules():
            if isinstance(module, Router) and module.weight.element_size() < 4:
                module.float()  # on a quantized base, TRL casts every trainable weight to bf16

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        earlier = cls.__mro__[1 : cls.__mro__.index(AdaFuseTrainerMixin)]
        if any(not issubclass(base, AdaFuseTrainerMixin) and hasattr(base, "train") for base in earlier):
            raise TypeError(f"List `AdaFuseTrainerMixin` before the trainer among the bases of {cls.__name__}.")

    def get_train_dataloader(self) -> Any:
        with self._keeping_experts():
            return super().get_train_dataloader()

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self._keeping_experts(*args, *kwargs.values()):
            return super().get_eval_dataloader(*args, **kwargs)

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self._keeping_experts(*args, *kwargs.values()):
            return super().get_test_dataloader(*args, **kwargs)

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with pinned_by_column(model, inputs) as others:
            return super().prediction_step(model, others, *args, **kwargs)

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        with pinned_by_column(model, inputs) as others:
            result = self._balanced_loss(model, others, return_outputs, num_items_in_batch)
        if others is not inputs and torch.is_grad_enabled() and not return_outputs and not result.requires_grad:
            warnings.warn("A batch trained nothing: its rows are all pinned, and the experts are frozen.", stacklevel=1)
            result.requires_grad_()
        return result

    def _keeping_experts(self, *datasets: Any) -> AbstractContextManager:
        state = optional_state(self.model)
        if state is None or (adapter := state.active_adapter()) is None:
            return nullcontext()
        if EXPERTS_COLUMN.problem is not None:
            if any(map(has_column, (self.train_dataset, self.eval_dataset, *datasets))):
                EXPERTS_COLUMN.require()
            warnings.warn(EXPERTS_COLUMN.problem, stacklevel=1)  # not every data set tells its columns
            return nullcontext()
        return keeping_column(self, COLUMN, functools.partial(ExpertsCollator, config=state.config(adapter)))

    def _balanced_loss(self, model: nn.Module, inputs: Any, return_outputs: bool, num_items_in_batch: Any) -> Any:
        options = {"return_outputs": return_outputs, "num_items_in_batch": num_items_in_batch}
        state = optional_state(self.model)
        if state is None or (adapter := state.active_adapter()) is None or not model.training:
            return super().compute_loss(model, inputs, **options)
        share = self._share_of_step(inputs, num_items_in_batch)  # first: a trainer may take the labels out
        with state.balance.collect() as loads:
            result = super().compute_loss(model, inputs, **options)
        if not loads:
            return result
        self._count(loads)
        balance = torch.stack([load.loss for load in loads]).mean().to(self.args.device)
        loss = result[0] if return_outputs else result
        loss = loss + (state.config(adapter).router_aux_loss_coef * share * balance).to(loss.device)
        return (loss, *result[1:]) if return_outputs else loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        state = optional_state(self.model)
        if "loss" in logs and state is not None and (adapter := state.active_adapter()) is not None:
            logs.update(self._take_metrics(state.config(adapter)._names))
        super().log(logs, *args, **kwargs)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero():
            repo = getattr(self, "hub_model_id", None)
            revision = self.args.hub_revision if repo else None
            write_card(
                self.model, Path(self.args.output_dir), repo or self.args.output_dir, revision, on_hub=bool(repo)
            )

    def _share_of_step(self, inputs: Any, items_in_step: Any) -> Tensor | float:
        """The factor that makes a step's balance loss the mean over its micro-batches and ranks."""
        if not trainer_sums_losses(self, items_in_step):
            return 1.0
        if items_in_step is None or "labels" not in inputs:
            return 1 / self.current_gradient_accumulation_steps
        ranks = self.accelerator.num_processes // self.get_tp_size() if self.args.average_tokens_across_devices else 1
        return ranks * share_of_step(inputs["labels"], inputs.get("shift_labels"), items_in_step, self.args.device)

    @torch.no_grad()
    def _count(self, loads: list[Load]) -> None:
        for load in loads:
            totals = torch.stack([torch.ones_like(load.entropy), load.loss, load.tokens, load.entropy])
            sums = torch.cat([totals, load.choices, load.weights]).float().to(self.args.device)
            self._routing_sums = sums if self._routing_sums is None else self._routing_sums + sums

    def _take_metrics(self, names: list[str]) -> dict[str, float]:
        """The means since the last log, over all ranks."""
        sums, self._routing_sums = self._routing_sums, None
        sums = torch.zeros(4 + 2 * len(names), device=self.args.device) if sums is None else sums
        passes, balance, tokens, entropy, *by_expert = self.accelerator.reduce(sums, "sum").tolist()
        if not tokens:
            return {}
        choices, weights = by_expert[: len(names)], by_expert[len(names) :]
        shares = {f"expert_weight/{name}": weight / sum(weights) for name, weight in zip(names, weights, strict=True)}
        loads = {f"expert_load/{name}": count / tokens for name, count in zip(names, choices, strict=True)}
        return {
            "router_balance_loss": balance / passes,
            "router_entropy": entropy / tokens,
            "expert_load_min": min(loads.values()),
            "expert_load_max": max(loads.values()),
            **(loads | shares if len(loads) <= _MOST_EXPERTS_LOGGED else {}),
        }
