"""How many tokens a step gives with `adafuse_speculate=True`, on greedy answers of the routed LoRAs."""

import functools
from typing import Any

import torch

from peft_adafuse import last_decode, release_caches

from . import imported
from .lab import Lab

PROMPTS, NEW_TOKENS = (8, 24), 80
"""The guesser learns from earlier answers, so the figure is given after each of these numbers of prompts."""
QUESTIONS = (
    "Why does ice float on water?",
    "How did the printing press change Europe?",
    "What should I think about before adopting a dog?",
    "How does a central bank set interest rates?",
    "What makes a short story memorable?",
    "Why do we have seasons?",
    "How can I sleep better?",
    "What is the difference between a virus and a bacterium?",
)


def tokens_per_step(lab: Lab) -> dict[str, list[float]]:
    """For each domain's first test prompts, and for open questions in the chat template."""
    prompts = {
        name: [row.prompt for row in lab.corpus.rows("test", name)[: PROMPTS[-1]]] for name in lab.corpus.domains
    }
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts["open questions"] = lab.corpus.tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    imported.train_loras(lab)
    model = functools.cache(lambda: imported.fitted(lab))
    results = lab.run({f"guessing {name}": lambda own=own: _measure(model(), own) for name, own in prompts.items()})  # type: ignore
    return dict(zip(prompts, results.values(), strict=True))


def _measure(model: Any, prompts: list[list[int]]) -> list[float]:
    """From an empty memory. The prompt's own pass gives the first token, and counts for neither."""
    release_caches(model)
    tokens, steps, so_far = 0, 0.0, []
    for prompt in (torch.tensor([prompt]) for prompt in prompts):
        options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "adafuse_speculate": True}
        new = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options).shape[1] - prompt.shape[1] - 1
        tokens, steps = tokens + new, steps + new / last_decode(model).tokens_per_step  # type: ignore[union-attr]
        so_far.append(tokens / steps)
    return [so_far[:count][-1] for count in PROMPTS]
