"""A mixture as a library: prompts without templates, chats, no examples, changed experts, and abstaining."""

import functools
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset

from peft_adafuse import add_expert, choose_experts, fit_router, from_loras

from . import imported
from .corpus import Row, packed
from .lab import Lab, Losses


def compare(lab: Lab) -> dict[str, Losses]:
    """Test losses on bare questions, by their label in the table."""
    imported.train_loras(lab, "bare")
    score = functools.partial(lab.score, style="bare")
    return lab.run(
        {
            "Bare, the right LoRA pinned": lambda: score(imported.mixture(lab, "bare"), experts=lambda row: row.domain),
            "Bare, fitted router": lambda: score(_fitted(lab)),
            "Bare, choose_experts": lambda: imported.score_chosen(lab, _fitted(lab), "bare"),
            "Bare, fitted on more rows": lambda: score(_fitted(lab, split="long fit")),
            "Bare, choose_experts on more rows": lambda: imported.score_chosen(
                lab, _fitted(lab, split="long fit"), "bare"
            ),
            "Bare, one added and one replaced": lambda: score(_changed(lab)),
            "Bare, one added and one replaced on more rows": lambda: score(_changed(lab, "long fit")),
            "Bare, abstaining": lambda: score(_abstaining(lab)),
            "Bare, fitted with no examples": lambda: score(imported.without_examples(lab, "bare")),
            "Bare, PEFT's Arrow": lambda: score(imported.arrow(lab, "bare")),
        }
    )


def right_in_chats(lab: Lab) -> dict[str, Losses]:
    """By domain, the share of test questions in the chat template for which `choose_experts` names the right expert."""

    def shares(model: Any) -> Losses:
        def right(domain: str, example: dict[str, str]) -> bool:
            (mix,) = choose_experts(model, input_ids=torch.tensor([_in_chat(lab, example["prompt"])]))
            return next(iter(mix), None) == domain

        sets = {domain: lab.corpus.examples("test", domain, "bare") for domain in lab.corpus.domains}
        return {domain: sum(right(domain, one) for one in own) / len(own) for domain, own in sets.items()}

    return lab.run(
        {
            "Chats, fitted on text": lambda: shares(_fitted(lab)),
            "Chats, one added and one replaced": lambda: shares(_changed(lab)),
            "Chats, fitted on plain batches": lambda: shares(imported.fitted(lab, "bare")),
        }
    )


def general_chat(lab: Lab, file: Path) -> dict[str, float]:
    """The loss on the answers in `file`, whose prompts go into the chat template."""
    examples = Dataset.from_json(str(file))
    rows = [lab.corpus.row("chat", _in_chat(lab, one["prompt"]), one["completion"]) for one in examples]
    models = {
        "the base model": lambda: lab.base(),
        "abstaining": lambda: _abstaining(lab),
        "not abstaining": lambda: _fitted(lab),
    }
    return lab.run({f"General chat, {name}": lambda make=make: _loss(make(), rows) for name, make in models.items()})


@torch.no_grad()
def _loss(model: Any, rows: list[Row]) -> float:
    total = sum(model.eval()(**batch).loss.item() * batch["labels"].numel() for batch in packed(rows, 4))
    return total / sum(len(row.completion) for row in rows)


def _in_chat(lab: Lab, prompt: str) -> list[int]:
    chat = [{"role": "user", "content": prompt.strip()}]
    return lab.corpus.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def _examples(lab: Lab, domains: list[str], split: str = "fit") -> dict[Any, Any]:
    return {domain: lab.corpus.examples(split, domain, "bare") for domain in domains}


def _fitted(lab: Lab, abstain: bool = False, split: str = "fit") -> Any:
    model = imported.mixture(lab, "bare")
    fit_router(model, _examples(lab, lab.corpus.domains, split), tokenizer=lab.corpus.tokenizer, abstain=abstain)
    return model


@functools.cache
def _abstaining(lab: Lab) -> Any:
    return _fitted(lab, abstain=True)


def _changed(lab: Lab, split: str = "fit") -> Any:
    """The last domain comes late. The first starts as the LoRA that was trained and fitted on templates."""
    imported.train_loras(lab)
    first, *middle, last = lab.corpus.domains
    sources, tokenizer = imported.loras(lab, "bare"), lab.corpus.tokenizer
    model = from_loras(lab.base(), {first: imported.loras(lab)[first], **{name: sources[name] for name in middle}})
    fit_router(model, {first: lab.corpus.examples(split, first), **_examples(lab, middle, split)}, tokenizer=tokenizer)
    for name, own in _examples(lab, [last, first], split).items():
        add_expert(model, name, sources[name], examples=own, tokenizer=tokenizer, replace=name == first)
    return model
