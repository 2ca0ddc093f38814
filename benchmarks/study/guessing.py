"""How many tokens a step gives with `adafuse_speculate=True`, on greedy answers of the routed LoRAs."""

import functools
import math
from typing import Any

import torch

from peft_adafuse import last_decode, release_caches

from . import imported
from .lab import Lab

PROMPTS, NEW_TOKENS = {"The first 16 prompts": slice(16), "The next 32": slice(16, 48), "All 48": slice(48)}, 80
"""Guesses come from earlier answers too, so the figure is given for each of these."""
TOPICS = (
    "earthquakes, medieval castles, fermentation, interest rates, hurricanes, poker, the immune system, the blues, "
    "rivers, the telegraph, dairy farming, pensions, black holes, sonnets, anaesthesia, rowing, rainforests, the "
    "Incas, olive oil, juries, fog, film editing, dreams, tunnels, tundra, the Ottomans, crop rotation, tariffs, "
    "batteries, flamenco, asthma, satellites, octopuses, Confucius, chocolate, auctions, seasons, pottery, habits, "
    "canals, moss, the Enlightenment, salt, copyright, mirrors, rugby, bones, calendars"
)
FORMS = (
    "What should a curious child know about {}?",
    "Tell me a short tale in which {} matters.",
    "How would you correct a common myth about {}?",
    "Draft a note to a colleague on the subject of {}.",
)


def tokens_per_step(lab: Lab) -> dict[str, list[float]]:
    """For each domain's first test prompts, and for open questions in the chat template."""
    prompts = {name: [row.prompt for row in lab.corpus.rows("test", name)[:48]] for name in lab.corpus.domains}
    chats = [
        [{"role": "user", "content": FORMS[index % 4].format(topic)}] for index, topic in enumerate(TOPICS.split(", "))
    ]
    prompts["open questions"] = lab.corpus.tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    imported.train_loras(lab)
    model = functools.cache(lambda: imported.fitted(lab))
    results = lab.run({f"guessing {name}": lambda own=own: _measure(model(), own) for name, own in prompts.items()})  # type: ignore
    return dict(zip(prompts, results.values(), strict=True))


def _measure(model: Any, prompts: list[list[int]]) -> list[float]:
    """From an empty memory. The prompt's own pass gives the first token, and counts for neither."""
    release_caches(model)
    tokens, steps = [], []
    for prompt in (torch.tensor([prompt]) for prompt in prompts):
        options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "adafuse_speculate": True}
        new = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options).shape[1] - prompt.shape[1] - 1
        tokens.append(new)
        steps.append(new / last_decode(model).tokens_per_step)  # type: ignore[union-attr]
    return [sum(tokens[part]) / (sum(steps[part]) or math.nan) for part in PROMPTS.values()]
