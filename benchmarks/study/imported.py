"""One LoRA for each domain, and the ways to combine them token by token."""

import functools
import time
from typing import Any

import torch
from peft import ArrowConfig, LoraConfig, create_arrow_model, get_peft_model

from peft_adafuse import fit_router, from_loras

from .corpus import packed
from .lab import Lab, Losses, train


def compare(lab: Lab) -> dict[str, Losses]:
    """The test losses of each way, by its label in the table."""
    domains = lab.corpus.domains
    train_loras(lab)

    def pinned(style: str = "template") -> Losses:
        return lab.score(mixture(lab), experts=lambda row: row.domain, style=style)

    return lab.run(
        {
            "The base model": lambda: lab.score(lab.base()),
            "The right LoRA, pinned": pinned,
            "Their average": lambda: lab.score(
                mixture(lab), experts=lambda _: dict.fromkeys(domains, 1 / len(domains))
            ),
            "PEFT's Arrow, Top-2": lambda: lab.score(arrow(lab)),
            "Fitted router, context input": lambda: lab.score(fitted(lab)),
            "Fitted router, token input": lambda: lab.score(fitted(lab, router_input="token")),
            "Fitted router, trained further": lambda: lab.score(_trained(lab, fitted(lab))),
            "Router trained without a fit": lambda: lab.score(_trained(lab, mixture(lab))),
            "Fitted with no examples": lambda: lab.score(without_examples(lab)),
            "Wrapped prompts, the right LoRA pinned": lambda: pinned("wrapped"),
            "Wrapped prompts, fitted router": lambda: lab.score(fitted(lab, "wrapped"), style="wrapped"),
        }
    )


def seconds_to_fit(lab: Lab) -> float:
    def job() -> float:
        model, batches = mixture(lab), _batches(lab, "template")
        start = time.process_time()
        fit_router(model, batches, route_by="token")
        return time.process_time() - start

    return lab.run({"seconds to fit": job})["seconds to fit"]


def train_loras(lab: Lab, style: str = "template", domains: list[str] | None = None) -> None:
    def job(domain: str) -> None:
        base = lab.base()
        torch.manual_seed(0)
        model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"))
        train(model, lab.corpus.rows("domain", domain, style), seed=0)
        model.save_pretrained(loras(lab, style)[domain])

    lab.run({f"train LoRA {name} {style}": functools.partial(job, name) for name in domains or lab.corpus.domains})


def loras(lab: Lab, style: str = "template") -> dict[str, str]:
    """Wrapped prompts go to the LoRAs that were trained on templates."""
    trained_on = "template" if style == "wrapped" else style
    return {domain: str(lab.folder / f"LoRA {domain} {trained_on}") for domain in lab.corpus.domains}


def mixture(lab: Lab, style: str = "template", **config: Any) -> Any:
    return from_loras(lab.base(), loras(lab, style), **config)


def fitted(lab: Lab, style: str = "template", **config: Any) -> Any:
    """By token, on tokenized batches."""
    fit_router(model := mixture(lab, style, **config), _batches(lab, style), route_by="token")
    return model


def without_examples(lab: Lab, style: str = "template") -> Any:
    fit_router(model := mixture(lab, style), tokenizer=lab.corpus.tokenizer)
    return model


def arrow(lab: Lab, style: str = "template") -> Any:
    return create_arrow_model(lab.base(), list(loras(lab, style).values()), ArrowConfig(top_k=2, rng_seed=0))


def _batches(lab: Lab, style: str) -> dict[Any, list[dict[str, Any]]]:
    return {domain: list(packed(lab.corpus.rows("fit", domain, style))) for domain in lab.corpus.domains}


def _trained(lab: Lab, model: Any) -> Any:
    train(model, lab.corpus.rows("router"), seed=0)
    return model
