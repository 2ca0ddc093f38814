"""The study's data: one file pair for each domain, cut into splits that share no row."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from datasets import Dataset

COMPLETION_TOKENS, BATCH_ROWS = 40, 6
WRAPPER = "Below is a request. Write a response that completes it.\n\n{}"
_LABEL = re.compile(r"^\w+: ?", re.MULTILINE)
_SPLITS = {  # the file, and the rows of each domain
    "mix": ("train", 0, 120),
    "long": ("train", 0, 320),
    "domain": ("train", 0, 240),
    "fit": ("train", 240, 280),
    "long fit": ("train", 240, 360),
    "router": ("train", 240, 320),
    "validation": ("train", 320, 360),
    "test": ("test", 0, 64),
    "chats": ("test", 0, 80),
}


def _question(prompt: str) -> str:
    """The text after the last label that has any, such as `Question:`. A line break ends it in every domain."""
    return [part for part in map(str.strip, _LABEL.split(prompt)) if part][-1] + "\n"


STYLES: dict[str, Callable[[str], str]] = {"template": str, "wrapped": WRAPPER.format, "bare": _question}
STYLES["chat"] = lambda prompt: _question(prompt).strip()
"""The forms of a prompt: as the file has it, after an instruction that all share, as the question alone, and as that
question in the chat template."""


def user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


class Row(NamedTuple):
    """An example in tokens."""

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

    def examples(self, split: str, domain: str, style: str = "template") -> list[dict[str, str]]:
        part, *bounds = _SPLITS[split]
        start, stop = (round(bound * self.share) for bound in bounds)
        file = self.folder / f"{domain}.{part}.jsonl"
        examples = Dataset.from_json(str(file))
        if len(examples) < stop:
            raise SystemExit(f"{file} has {len(examples)} rows, and the study needs {stop}. Lower --share.")
        return [
            example | {"prompt": STYLES[style](example["prompt"])} for example in examples.select(range(start, stop))
        ]

    def rows(self, split: str, domain: str | None = None, style: str = "template") -> list[Row]:
        if domain is None:
            return [row for name in self.domains for row in self.rows(split, name, style)]
        examples = self.examples(split, domain, style)
        if style == "chat":
            return [self.row(domain, self.chat([user(one["prompt"])]), one["completion"].strip()) for one in examples]
        return [self.row(domain, self.tokenizer.encode(one["prompt"]), one["completion"]) for one in examples]

    def chat(self, messages: list[dict[str, str]]) -> list[int]:
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    def row(self, domain: str, prompt: list[int], completion: str) -> Row:
        answer = self.tokenizer.encode(completion, add_special_tokens=False)[:COMPLETION_TOKENS]
        return Row(domain, prompt, [*answer, self.tokenizer.eos_token_id])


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
