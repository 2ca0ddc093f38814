"""Training, scoring, and a folder of finished results, from which an interrupted study resumes."""

import contextlib
import json
import random
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

from .corpus import BATCH_ROWS, Corpus, Row, packed

LEARNING_RATE = 1e-3
WARMUP_STEPS = 4

Losses = dict[str, float]
"""The loss per completion token, by domain."""
Around = Callable[[list[Row]], contextlib.AbstractContextManager]
"""Gives a context for the pass over these rows."""


class Lab:
    """The model and the data of a study, and its folder of results."""

    def __init__(self, model: str, data: Path, folder: Path, share: float) -> None:
        self.model, self.folder = model, folder
        self.corpus = Corpus(data, AutoTokenizer.from_pretrained(model), share)
        folder.mkdir(parents=True, exist_ok=True)
        settings = {"model": model, "domains": self.corpus.domains, "share": share}
        if (earlier := self.run({"settings": lambda: settings})["settings"]) != settings:
            raise SystemExit(f"{folder} holds a study with other settings, {earlier}. Choose another --out.")

    def base(self) -> Any:
        return AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.float32).requires_grad_(False)

    def run(self, jobs: Mapping[str, Callable[[], Any]]) -> dict[str, Any]:
        """Each job's result. Jobs that another process has begun are left to it, and waited for at the end."""
        for patience in (0, -1):
            for name, job in jobs.items():
                with contextlib.suppress(Timeout), FileLock(self.folder / f"{name}.lock", timeout=patience):
                    self._run_once(name, job)
        return {name: json.loads((self.folder / f"{name}.json").read_text())["result"] for name in jobs}

    def _run_once(self, name: str, job: Callable[[], Any]) -> None:
        if (file := self.folder / f"{name}.json").exists():
            return
        start = time.process_time()
        result = job()
        file.with_suffix(".part").write_text(json.dumps({"result": result, "cpu_s": time.process_time() - start}))
        file.with_suffix(".part").replace(file)
        print(name, result, flush=True)

    @torch.no_grad()
    def score(
        self,
        model: Any,
        split: str = "test",
        experts: Callable[[Row], Any] | None = None,
        rows_at_once: int = 4,
        style: str = "template",
        around: Around = contextlib.nullcontext,
    ) -> Losses:
        """`experts` gives a batch's `experts=` from its first row."""
        model.eval()
        losses = {}
        for domain in self.corpus.domains:
            rows, total = self.corpus.rows(split, domain, style), 0.0
            for index, batch in enumerate(packed(rows, rows_at_once)):
                own = rows[index * rows_at_once :][:rows_at_once]
                choice = {} if experts is None else {"experts": experts(own[0])}
                with around(own):
                    total += model(**batch, **choice).loss.item() * batch["labels"].numel()
            losses[domain] = total / sum(len(row.completion) for row in rows)
        return losses


def train(
    model: Any,
    rows: list[Row],
    seed: int,
    extra_loss: Callable[[], Any] = lambda: 0,
    around: Around = contextlib.nullcontext,
) -> None:
    """One epoch with `Trainer`'s optimizer, schedule and clipping."""
    batches = list(packed(rows := random.Random(seed).sample(rows, len(rows))))
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(weights, LEARNING_RATE, weight_decay=0, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, min(WARMUP_STEPS, len(batches) - 1), len(batches))
    model.train()
    for index, batch in enumerate(batches):
        with around(rows[index * BATCH_ROWS :][:BATCH_ROWS]):
            (model(**batch).loss + extra_loss()).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def mean(losses: Losses) -> float:
    return statistics.fmean(losses.values())
