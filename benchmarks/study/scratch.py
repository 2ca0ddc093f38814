"""Adapters trained from scratch on the mix of all domains: tuned on the validation split, compared on the test one."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from peft_adafuse import AdaFuseConfig

from .lab import Lab, Losses, mean, train
from .per_layer import route_every_layer
from .starts import STARTS

EXPERTS, TOP_K, RANK = 8, 2, 8
BOTTLENECKS, WIDTH = ("houlsby", "pfeiffer", "parallel"), 64
SEEDS = (0, 1, 2)
ALPHAS = {"context": (8, 32, 64, 128, 256), "lora": (32, 64, 128, 256)}
CHALLENGERS = {"init": ("shared-A", "small-router"), "balance": (0.0, 0.1)}
MARGIN = 0.003
"""On one seed, a setting replaces the one before it only if it lowers the validation loss by this share."""


class Recipe(NamedTuple):
    """`method` is `"lora"`, `"per-layer"`, AdaFuse's `router_input`, or one of `BOTTLENECKS`."""

    method: str
    alpha: float
    balance: float = 0.01
    init: str = "independent"
    seed: int = 0

    @property
    def name(self) -> str:
        return "{} alpha={} balance={} init={} seed={}".format(*self)


def tune(lab: Lab) -> tuple[Recipe, Recipe, dict[Recipe, Losses]]:
    """The best AdaFuse and LoRA recipes, one setting at a time, and every validation loss on the way."""
    scales = [[Recipe(method, alpha) for alpha in alphas] for method, alphas in ALPHAS.items()]
    seen = _trials(lab, [recipe for recipes in scales for recipe in recipes], "validation")

    def winner(holder: Recipe, challengers: Iterable[Recipe]) -> Recipe:
        best = min(challengers, key=lambda recipe: mean(seen[recipe]))
        return best if mean(seen[best]) < (1 - MARGIN) * mean(seen[holder]) else holder

    start, lora = (winner(recipes[0], recipes) for recipes in scales)
    variants = {key: [start._replace(**{key: value}) for value in values] for key, values in CHALLENGERS.items()}
    seen |= _trials(lab, [recipe for recipes in variants.values() for recipe in recipes], "validation")
    best = start._replace(**{key: getattr(winner(start, recipes), key) for key, recipes in variants.items()})
    return best, lora, seen


def compare(lab: Lab, best: Recipe, lora: Recipe) -> tuple[dict[Recipe, Losses], dict[Recipe, Losses]]:
    """Test losses of the four methods, and validation losses of the two router inputs, on every seed."""
    routed = [best._replace(method=method) for method in ("context", "token", "per-layer")]
    recipes = [recipe._replace(seed=seed) for seed in SEEDS for recipe in (*routed, lora)]
    test = _trials(lab, recipes, "test")
    return test, _trials(lab, [recipe for recipe in recipes if recipe.method in ("context", "token")], "validation")


def bottlenecks(lab: Lab, best: Recipe) -> dict[Recipe, Losses]:
    """Test losses on one seed, with the settings that were tuned for LoRA experts."""
    return _trials(lab, [best._replace(method=kind) for kind in BOTTLENECKS], "test")


def with_starts(lab: Lab, best: Recipe) -> dict[str, list[dict[str, Losses]]]:
    """For each way to help the router and each seed, the losses on the validation and the test split."""
    ways = [*STARTS, "shared expert"]

    def job(start: str, seed: int) -> dict[str, Losses]:
        model, rows = fresh(lab, best._replace(seed=seed), shared_expert=start not in STARTS), lab.corpus.rows("mix")
        train(model, rows, seed, around=STARTS[start](model, rows) if start in STARTS else contextlib.nullcontext)
        return {split: lab.score(model, split) for split in ("validation", "test")}

    jobs = {f"start {start} {seed}": functools.partial(job, start, seed) for seed in SEEDS for start in ways}
    results = lab.run(jobs)
    return {start: [results[f"start {start} {seed}"] for seed in SEEDS] for start in ways}


def trained(lab: Lab, recipe: Recipe) -> Any:
    """The trained model of any recipe but the per-layer baseline's, which PEFT can't save."""
    folder = lab.folder / recipe.name

    def job() -> None:
        model = fresh(lab, recipe)
        train(model, lab.corpus.rows("mix"), recipe.seed)
        model.save_pretrained(folder)

    lab.run({f"train {recipe.name}": job})
    return PeftModel.from_pretrained(lab.base(), folder)


def _trials(lab: Lab, recipes: list[Recipe], split: str) -> dict[Recipe, Losses]:
    results = lab.run({f"{split} {recipe.name}": functools.partial(_trial, lab, recipe, split) for recipe in recipes})
    return dict(zip(recipes, results.values(), strict=True))


def _trial(lab: Lab, recipe: Recipe, split: str) -> Losses:
    if recipe.method != "per-layer":
        return lab.score(trained(lab, recipe), split)
    return train_and_score(lab, recipe, "mix", split)


def train_and_score(lab: Lab, recipe: Recipe, rows: str, split: str = "test") -> Losses:
    if recipe.method != "per-layer":
        train(model := fresh(lab, recipe), lab.corpus.rows(rows), recipe.seed)
        return lab.score(model, split)
    model = lab.base()
    torch.manual_seed(recipe.seed)
    layers = route_every_layer(model, experts=EXPERTS, top_k=TOP_K, rank=RANK, alpha=recipe.alpha)
    for layer in layers:
        _initialise(recipe.init, layer.down.weight.view(EXPERTS, RANK, -1), layer.router.weight)

    def balance() -> torch.Tensor:
        return recipe.balance * torch.stack([layer.balance for layer in layers]).mean()

    train(model, lab.corpus.rows(rows), recipe.seed, balance)
    return lab.score(model, split)


def fresh(lab: Lab, recipe: Recipe, num_experts: int = EXPERTS, top_k: int = TOP_K, **options: Any) -> Any:
    base = lab.base()
    torch.manual_seed(recipe.seed)
    if recipe.method == "lora":
        return get_peft_model(base, LoraConfig(r=TOP_K * RANK, lora_alpha=recipe.alpha, target_modules="all-linear"))
    kind: dict[str, Any] = {"r": RANK, "router_input": recipe.method}
    if recipe.method in BOTTLENECKS:
        kind = {"r": WIDTH, "router_input": "context", "expert_type": recipe.method}
    config = AdaFuseConfig(
        num_experts=num_experts,
        top_k=top_k,
        lora_alpha=recipe.alpha,
        router_aux_loss_coef=recipe.balance,
        **kind | options,
    )
    model = get_peft_model(base, config)
    for name, weight in model.named_parameters():
        if ".adafuse_A." in name:
            _initialise(recipe.init, down=weight)
        elif ".adafuse_router." in name and weight.ndim == 2:
            _initialise(recipe.init, router=weight)
    return model


@torch.no_grad()
def _initialise(init: str, down: torch.Tensor | None = None, router: torch.Tensor | None = None) -> None:
    """Draws every weight anew, so that the study doesn't follow the package's defaults."""
    for weight in (down, router):
        if weight is not None:
            weight.uniform_(-1, 1).mul_(weight.shape[-1] ** -0.5)
    if down is not None and init == "shared-A":
        down.copy_(down[0].clone())
    if router is not None and init == "small-router":
        router.mul_(0.01)
