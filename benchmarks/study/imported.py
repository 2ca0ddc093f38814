"""One LoRA for each domain, and the ways to combine them."""

import functools
import time
from typing import Any

import torch
from peft import ArrowConfig, LoraConfig, create_arrow_model, get_peft_model

from peft_adafuse import choose_experts, fit_router, from_loras

from .corpus import Row, packed
from .lab import Lab, Losses, train


def compare(lab: Lab) -> dict[str, Losses]:
    """The test losses of each way, by its label in the table."""
    domains = lab.corpus.domains
    _train_loras(lab)

    def pinned(**options: Any) -> Losses:
        return lab.score(_imported(lab), experts=lambda row: row.domain, **options)

    def chosen(**options: Any) -> Losses:
        model = _fitted(lab, **options)

        def mix(row: Row) -> Any:
            return choose_experts(model, input_ids=torch.tensor([row.prompt]))

        return lab.score(model, experts=mix, rows_at_once=1, **options)

    return lab.run(
        {
            "The base model": lambda: lab.score(lab.base()),
            "The right LoRA, pinned": pinned,
            "Their average": lambda: lab.score(
                _imported(lab), experts=lambda _: dict.fromkeys(domains, 1 / len(domains))
            ),
            "PEFT's Arrow, Top-2": lambda: lab.score(_arrow(lab)),
            "Fitted router, context input": lambda: lab.score(_fitted(lab)),
            "Fitted router, token input": lambda: lab.score(_fitted(lab, router_input="token")),
            "Fitted router, trained further": lambda: lab.score(_trained(lab, _fitted(lab))),
            "Router trained without a fit": lambda: lab.score(_trained(lab, _imported(lab))),
            "choose_experts": chosen,
            "Wrapped prompts, the right LoRA pinned": functools.partial(pinned, wrapped=True),
            "Wrapped prompts, fitted router": lambda: lab.score(_fitted(lab, wrapped=True), wrapped=True),
            "Wrapped prompts, choose_experts": functools.partial(chosen, wrapped=True),
        }
    )


def seconds_to_fit(lab: Lab) -> float:
    def job() -> float:
        model, batches = _imported(lab), _examples(lab, wrapped=False)
        start = time.process_time()
        fit_router(model, batches)
        return time.process_time() - start

    return lab.run({"seconds to fit": job})["seconds to fit"]


def routed(lab: Lab) -> Any:
    """The LoRAs under a fitted router."""
    _train_loras(lab)
    return _fitted(lab)


def _train_loras(lab: Lab) -> None:
    lab.run({f"train LoRA {domain}": functools.partial(_train_lora, lab, domain) for domain in lab.corpus.domains})


def _train_lora(lab: Lab, domain: str) -> None:
    base = lab.base()
    torch.manual_seed(0)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    train(model, lab.corpus.rows("domain", domain), seed=0)
    model.save_pretrained(lab.folder / f"LoRA {domain}")


def _loras(lab: Lab) -> dict[str, str]:
    return {domain: str(lab.folder / f"LoRA {domain}") for domain in lab.corpus.domains}


def _imported(lab: Lab, **config: Any) -> Any:
    return from_loras(lab.base(), _loras(lab), **config)


def _examples(lab: Lab, wrapped: bool) -> dict[str, list[dict[str, Any]]]:
    return {domain: list(packed(lab.corpus.rows("fit", domain, wrapped))) for domain in lab.corpus.domains}


def _fitted(lab: Lab, wrapped: bool = False, **config: Any) -> Any:
    model = _imported(lab, **config)
    fit_router(model, _examples(lab, wrapped))
    return model


def _trained(lab: Lab, model: Any) -> Any:
    train(model, lab.corpus.rows("router"), seed=0)
    return model


def _arrow(lab: Lab) -> Any:
    return create_arrow_model(lab.base(), list(_loras(lab).values()), ArrowConfig(top_k=2, rng_seed=0))
