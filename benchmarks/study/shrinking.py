"""The trained adapter, quantized, pruned or with blocks dropped: its loss against its size and time."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from peft import PeftModel

from peft_adafuse import adapter_drop, prune_experts, quantize_experts

from .corpus import packed
from .lab import Lab, mean
from .scratch import Recipe, trained

CALIBRATION_STRIDE = 8
PROMPT, NEW, REPEATS = 256, 16, 5


class Outcome(NamedTuple):
    """`megabytes` are those of the weights file, and times are CPU milliseconds."""

    loss: float
    megabytes: float
    experts: int
    dropped: int
    prefill: float
    token: float


def compare(lab: Lab, recipe: Recipe) -> dict[str, Outcome]:
    batches = list(packed(lab.corpus.rows("validation")[::CALIBRATION_STRIDE]))
    changes: dict[str, Callable[[Any], Any]] = {"As trained": lambda model: None}
    for budget in (0.01, 0.05):
        changes[f"Blocks dropped within {budget}"] = functools.partial(
            adapter_drop, batches=batches, max_loss_increase=budget
        )
    changes["The lower half of the blocks dropped"] = lambda model: adapter_drop(
        model, range(model.config.num_hidden_layers // 2)
    )
    changes |= {f"{bits} bits": functools.partial(quantize_experts, bits=bits) for bits in (8, 4)}
    changes |= {f"{part} of the rank": functools.partial(prune_experts, rank_fraction=part) for part in (0.5, 0.25)}
    changes["Unused experts removed"] = functools.partial(prune_experts, unused_on=batches)

    def shrink(label: str) -> list[float]:
        changes[label](model := trained(lab, recipe))
        model.save_pretrained(folder := lab.folder / label)
        config, size = model.peft_config["default"], (folder / "adapter_model.safetensors").stat().st_size
        return [mean(lab.score(load(label))), size / 1e6, config.num_experts, len(config.dropped_layers)]

    def load(label: str) -> Any:
        return PeftModel.from_pretrained(lab.base(), lab.folder / label)

    shrunk = lab.run({f"shrink {label}": functools.partial(shrink, label) for label in changes})
    times = lab.run({"time shrunk": lambda: _times([load(label) for label in changes])})["time shrunk"]
    return {label: Outcome(*a, *b) for label, a, b in zip(changes, shrunk.values(), times, strict=True)}


def _times(models: list[Any]) -> list[tuple[float, float]]:
    """Each model's best prefill and decoding step. They take turns, so that a busy spell slows all alike."""
    ids = torch.randint(3, models[0].config.vocab_size, (1, PROMPT), generator=torch.Generator().manual_seed(0))

    def milliseconds(model: Any, prompt: int, new: int) -> float:
        start = time.process_time()
        model.generate(ids[:, :prompt], max_new_tokens=new, min_new_tokens=new, do_sample=False)
        return 1e3 * (time.process_time() - start)

    calls = ((PROMPT, 1), (1, 2), (1, 2 + NEW))
    runs = [[[milliseconds(model, *call) for call in calls] for model in models] for _ in range(REPEATS)]
    return [(prefill, (long - short) / NEW) for prefill, short, long in torch.tensor(runs).amin(0).tolist()]
