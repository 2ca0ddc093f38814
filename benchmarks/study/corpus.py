"""The study's data: one file pair for each domain, cut into splits that share no row."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from datasets import Dataset

COMPLETION_TOKENS, BATCH_ROWS = 40, 6
WRAPPER = "Below is a request. Write a response that completes it.\n\n{}"
_SPLITS = {  # the file, and the rows of each domain
    "mix": ("train", 0, 120),
    "long": ("train", 0, 320),
    "domain": ("train", 0, 240),
    "fit": ("train", 240, 280),
    "router": ("train", 240, 320),
    "validation": ("train", 320, 360),
    "test": ("test", 0, 64),
}


class Row(NamedTuple):
    domain: str
    prompt: list[int]
    completion: list[int]


class Corpus:
    """Reads `<domain>.train.jsonl` and `<domain>.test.jsonl`. `share` shrinks every split."""

    def __init__(self, folder: Path, tokenizer: Any, share: float) -> None:
        self.folder, self.tokenizer, self.share = folder, tokenizer, share
        self.domains = sorted(file.name.removesuffix(".train.jsonl") for file in folder.glob("*.train.jsonl"))
        if len(self.domains) < 2:
            raise SystemExit(f"{folder} must hold <domain>.train.jsonl and <domain>.test.jsonl for several domains.")

    def rows(self, split: str, domain: str | None = None, wrapped: bool = False) -> list[Row]:
        if domain is None:
            return [row for name in self.domains for row in self.rows(split, name, wrapped)]
        part, *bounds = _SPLITS[split]
        start, stop = (round(bound * self.share) for bound in bounds)
        file = self.folder / f"{domain}.{part}.jsonl"
        examples = Dataset.from_json(str(file))
        if len(examples) < stop:
            raise SystemExit(f"{file} has {len(examples)} rows, and the study needs {stop}. Lower --share.")
        encode, end = self.tokenizer.encode, self.tokenizer.eos_token_id
        return [
            Row(
                domain,
                encode(WRAPPER.format(example["prompt"]) if wrapped else example["prompt"]),
                [*encode(example["completion"], add_special_tokens=False)[:COMPLETION_TOKENS], end],
            )
            for example in examples.select(range(start, stop))
        ]


def packed(rows: Sequence[Row], size: int = BATCH_ROWS) -> Iterator[dict[str, Any]]:
    """Batches without padding: `size` rows end to end, kept apart by their positions. Only completions get logits."""
    for start in range(0, len(rows), size):
        batch = rows[start : start + size]
        tokens = torch.tensor([token for row in batch for token in row.prompt + row.completion])
        positions = torch.cat([torch.arange(len(row.prompt + row.completion)) for row in batch])
        scored = torch.tensor([flag for row in batch for flag in [0] * len(row.prompt) + [1] * len(row.completion)])
        targets = scored.nonzero()[:, 0]
        yield {
            "input_ids": tokens[None],
            "position_ids": positions[None],
            "logits_to_keep": targets - 1,
            "labels": tokens[None, targets],
            "shift_labels": tokens[None, targets],
            "use_cache": False,
        }
