"""What `Trainer` and TRL's trainers offer no public way to do. Nothing here imports either."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .imports import when_imported
from .lookup import find
from .patches import patch
from .wrapping import PendingCall, Wrapper

_MODULE = "transformers.trainer"
_NOTE = "_adafuse_note"
_TRL_WITH_REFERENCE = ("DPOTrainer", "KTOTrainer", "GRPOTrainer", "RLOOTrainer")


def patch_trainer(note: Callable[[dict[str, Any]], Any], made: Callable[[Any, Any], None], train: Wrapper) -> None:
    """Once `Trainer` is imported, have it and all its subclasses call these.

    Args:
        note: Gets the constructor's arguments before any `__init__` runs, since TRL's change them and the model.
        made: Gets the trainer and what `note` returned, when `Trainer.__init__` ends.
        train: Wraps `Trainer.train`.
    """

    def init(call: PendingCall) -> None:
        trainer = call.args[0]
        noted = vars(trainer).pop(_NOTE, None) or note({})
        call()
        made(trainer, noted)

    def apply() -> None:
        stock = find(f"{_MODULE}:Trainer")

        def new(cls: Any, *args: Any, **kwargs: Any) -> Any:
            trainer = super(stock, cls).__new__(cls)
            if args or kwargs:  # copying and unpickling pass none
                vars(trainer)[_NOTE] = note(_by_name(cls, args) | kwargs)
            return trainer

        new.__signature__ = inspect.signature(stock.__init__)  # type: ignore[attr-defined]
        stock.__new__ = staticmethod(new)
        patch(f"{_MODULE}:Trainer.__init__", init)
        patch(f"{_MODULE}:Trainer.train", train)

    when_imported(_MODULE, apply)


def _by_name(cls: type, args: tuple) -> dict[str, Any]:
    """A constructor that takes `*args` is assumed to hand them on."""
    for kind in cls.__mro__:
        parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]  # type: ignore[misc]
        names = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
        if len(names) >= len(args):
            return dict(zip(names, args, strict=False))
    return {}


class AroundMethod:
    """Takes the place of a method on one trainer, and so runs around the overrides of every subclass."""

    def __init__(self, trainer: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the method, and then its arguments."""
        self._trainer, self._name, self._wrapper = trainer, name, wrapper
        self._replaced = vars(trainer).get(name)
        setattr(trainer, name, self)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._replaced or getattr(type(self._trainer), self._name).__get__(self._trainer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self.__wrapped__, *args, **kwargs)


@contextmanager
def keeping_column(trainer: Any, column: str, wrap_collator: Callable[[Any], Any]) -> Iterator[None]:
    """Have the data loaders that `trainer` makes meanwhile keep `column`, and collate with a wrapped collator."""
    trainer._set_signature_columns_if_needed()
    columns, collator = trainer._signature_columns, trainer.data_collator
    trainer._signature_columns, trainer.data_collator = [*columns, column], wrap_collator(collator)
    try:
        yield
    finally:
        trainer._signature_columns, trainer.data_collator = columns, collator


def trainer_sums_losses(trainer: Any, items_in_step: Any) -> bool:
    """Whether `trainer` adds up the losses of a step's micro-batches, where it would otherwise average them."""
    if (declared := getattr(trainer, "loss_is_scaled_for_ga", None)) is not None:
        return declared
    return (trainer.model_accepts_loss_kwargs and items_in_step is not None) or trainer.compute_loss_func is not None


def compares_with_reference(trainer: Any) -> bool:
    """Whether it is one of TRL's trainers that run the adapter `"ref"`, or else the base, as the starting policy."""
    return _is_of_trl(trainer, _TRL_WITH_REFERENCE) and trainer.args.beta != 0


def samples_answers(trainer: Any) -> bool:
    """Whether it is one of TRL's trainers that learn from what the model itself writes."""
    return _is_of_trl(trainer, ("GRPOTrainer", "RLOOTrainer"))


def _is_of_trl(trainer: Any, names: tuple[str, ...]) -> bool:
    return any(kind.__name__ in names and kind.__module__.startswith("trl.") for kind in type(trainer).__mro__)


def precomputes_reference(trainer: Any) -> bool:
    return getattr(trainer.args, "precompute_ref_log_probs", False)


def packs_evaluation(trainer: Any) -> bool:
    packs = getattr(trainer.args, "eval_packing", None)
    return getattr(trainer.args, "packing", False) if packs is None else packs


def skips_head(arguments: dict[str, Any]) -> bool:
    """Whether this call of a model is TRL's, which multiplies by the head's weight and never calls the head."""
    return bool(arguments.get("fused_lm_head"))
