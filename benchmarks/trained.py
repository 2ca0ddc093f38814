"""Trained weights on the fast path: the held-out loss, and how many greedy answers equal those of Transformers' loop.

    python benchmarks/trained.py --data DIR

DIR holds `<domain>.train.jsonl` and `<domain>.test.jsonl`, whose rows have a `prompt` and a `completion`. Pythia runs
on the generic graph. A small Llama, trained here on half of the training rows, runs on the fused step. Each gets an
adapter that is trained on the other half, saved, and loaded again.
"""

import argparse
import itertools
import json
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from harness import DEVICE, TINY, free_memory, record
from peft import PeftModel, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, get_linear_schedule_with_warmup

from peft_adafuse import AdaFuseConfig, last_decode, last_training_pass, set_fused_training

BASE_STEPS, ADAPTER_STEPS, TRAINING_ROWS = (3, 3, 2) if TINY else (400, 200, 32)
PROMPTS, DECODING_ROWS, ANSWER_TOKENS = (4, 2, 4) if TINY else (320, 64, 48)
HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
LLAMA = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}


class Row(NamedTuple):
    """An example's tokens. The completion ends with the end-of-text token, unless it was cut short."""

    prompt: list[int]
    completion: list[int]


def read(folder: Path, split: str, tokenizer: Any) -> list[Row]:
    """The rows of every domain, shuffled."""
    files = sorted(folder.glob(f"*.{split}.jsonl"))
    examples = [json.loads(line) for file in files for line in file.read_bytes().splitlines() if line.strip()]
    if len(examples) < PROMPTS:
        raise SystemExit(f"{folder} must hold at least {PROMPTS} rows in files named <domain>.{split}.jsonl.")
    random.Random(0).shuffle(examples)
    prompts = tokenizer([example["prompt"] for example in examples]).input_ids
    completions = tokenizer([example["completion"] for example in examples], add_special_tokens=False).input_ids
    ended = ([*completion, tokenizer.eos_token_id][:ANSWER_TOKENS] for completion in completions)
    return list(map(Row, prompts, ended))


def padded(rows: list[list[int]], value: int, side: str = "right") -> Tensor:
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, value, side).to(DEVICE)


def batches(rows: list[Row], size: int) -> Iterator[list[Row]]:
    return (rows[start : start + size] for start in range(0, len(rows), size))


def labelled(rows: list[Row], prompts_too: bool = False) -> dict[str, Any]:
    """Padding is on the right, where a causal model needs no mask for it."""
    labels = [(row.prompt if prompts_too else [-100] * len(row.prompt)) + row.completion for row in rows]
    tokens = padded([row.prompt + row.completion for row in rows], 0)
    return {"input_ids": tokens, "labels": padded(labels, -100), "use_cache": False}


def train(model: Any, rows: list[Row], steps: int, prompts_too: bool = False) -> None:
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(weights, 1e-3, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    draw = random.Random(0)
    model.train()
    for _ in range(steps):
        model(**labelled(draw.sample(rows, TRAINING_ROWS), prompts_too)).loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


@torch.no_grad()
def forward_loss(model: Any, rows: list[Row]) -> float:
    """Per completion token, from whole sequences."""
    model.eval()
    counted = [(batch, sum(len(row.completion) for row in batch)) for batch in batches(rows, TRAINING_ROWS)]
    total = sum(model(**labelled(batch)).loss.item() * tokens for batch, tokens in counted)
    return total / sum(tokens for _, tokens in counted)


class Dictation:
    """A logits processor that makes each row say its completion, and sums the loss of those tokens."""

    def __init__(self, rows: list[Row], end: int) -> None:
        self.targets, self.end = padded([row.completion for row in rows], -1), end
        self.start, self.loss = max(len(row.prompt) for row in rows), torch.zeros((), device=DEVICE)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        target = self.targets[:, input_ids.shape[1] - self.start]
        self.loss += torch.nn.functional.cross_entropy(scores, target, ignore_index=-1, reduction="sum")
        return torch.full_like(scores, -torch.inf).scatter(1, target.where(target >= 0, self.end)[:, None], 0.0)


class Decoder(NamedTuple):
    """One way to decode greedily. On a GPU, a call under "auto" fails unless it took the fast path."""

    model: Any
    strategy: str
    fused: bool
    end: int

    def answers(self, rows: list[Row], at_once: int = DECODING_ROWS) -> list[tuple[int, ...]]:
        outputs = [tokens for batch in batches(rows, at_once) for tokens in self._generate(batch)]
        return [tuple(tokens[: [*tokens, self.end].index(self.end)]) for tokens in outputs]

    def loss(self, rows: list[Row]) -> float:
        """Per completion token, from the logits of the decoding steps themselves."""
        total = 0.0
        for batch in batches(rows, DECODING_ROWS):
            self._generate(batch, logits_processor=[dictation := Dictation(batch, self.end)])
            total += dictation.loss.item()
        return total / sum(len(row.completion) for row in rows)

    def _generate(self, rows: list[Row], **options: Any) -> list[list[int]]:
        ids = padded([row.prompt for row in rows], self.end, "left")
        mask = padded([[1] * len(row.prompt) for row in rows], 0, "left")
        options |= {"do_sample": False, "max_new_tokens": ANSWER_TOKENS, "pad_token_id": self.end}
        output = self.model.generate(input_ids=ids, attention_mask=mask, adafuse_strategy=self.strategy, **options)
        report = last_decode(self.model)
        fast = report and report.kernels and report.graph and report.fused == self.fused
        if not TINY and self.strategy == "auto" and (not fast or "failed" in str(report.reason)):
            raise RuntimeError(f"The wrong path ran: {report}")
        return output[:, ids.shape[1] :].tolist()


def share_equal(some: list[tuple[int, ...]], others: list[tuple[int, ...]]) -> float:
    return sum(one == other for one, other in zip(some, others, strict=True)) / len(some)


def train_llama(rows: list[Row], tokenizer: Any, folder: Path) -> str:
    end = tokenizer.eos_token_id
    torch.manual_seed(0)
    with DEVICE:
        config = LlamaConfig(vocab_size=len(tokenizer), bos_token_id=end, eos_token_id=end, **LLAMA)
        model = AutoModelForCausalLM.from_config(config)
    train(model, rows, BASE_STEPS, prompts_too=True)
    model.save_pretrained(folder)
    return str(folder)


def trained_both_ways(source: str, half: str, training: list[Row], test: list[Row]) -> dict[str, list[float]]:
    """The held-out loss of adapters that are trained in 16 bits, by their seeds."""
    losses: dict[str, list[float]] = {"fused": [], "plain": []}
    for seed, way in itertools.product(range(2), losses):
        base = AutoModelForCausalLM.from_pretrained(source, dtype=HALVES[half]).to(DEVICE)
        torch.manual_seed(seed)
        set_fused_training(model := get_peft_model(base, AdaFuseConfig(task_type="CAUSAL_LM", r=16)), way == "fused")
        train(model, training, ADAPTER_STEPS)
        if not TINY and (report := last_training_pass(model)) and report.blocks != (way == "fused"):
            raise RuntimeError(f"The wrong path ran: {report}")
        losses[way].append(round(forward_loss(model, test), 4))
    return losses


def measure(
    source: str, fused: bool, half: str, training: list[Row], test: list[Row], tokenizer: Any, folder: Path
) -> dict[str, Any]:
    def base(dtype: torch.dtype) -> Any:
        return AutoModelForCausalLM.from_pretrained(source, dtype=dtype).to(DEVICE)

    torch.manual_seed(1)
    losses = {"no adapter, fp32": forward_loss(model := base(torch.float32), test)}
    model = get_peft_model(model, AdaFuseConfig(task_type="CAUSAL_LM", num_experts=8, top_k=2, r=16, lora_alpha=16))
    train(model, training, ADAPTER_STEPS)
    losses["before saving, fp32"] = forward_loss(model, test)
    model.save_pretrained(folder)

    narrow, full = (PeftModel.from_pretrained(base(dtype), folder) for dtype in (HALVES[half], torch.float32))
    ways = {"off, fp32": (full, "off"), f"off, {half}": (narrow, "off"), f"fast, {half}": (narrow, "auto")}
    decoders = {name: Decoder(*way, fused, tokenizer.eos_token_id) for name, way in ways.items()}
    losses |= {name: decoder.loss(test) for name, decoder in decoders.items()}
    exact, off, fast = (decoder.answers(test) for decoder in decoders.values())
    alone = decoders[f"fast, {half}"].answers(test[:DECODING_ROWS], at_once=1)
    shares = {
        f"fast and off, {half}": share_equal(fast, off),
        f"off in {half} and off in fp32": share_equal(off, exact),
        f"fast in {half} and off in fp32": share_equal(fast, exact),
        f"fast one row at a time and off, {half}, first {len(alone)}": share_equal(alone, off[: len(alone)]),
    }
    return {
        "path": str(last_decode(narrow)),
        "held-out loss": {name: round(loss, 4) for name, loss in losses.items()},
        "equal answers": {name: round(share, 3) for name, share in shares.items()},
        "prompts": len(test),
        "distinct answers": len(set(fast)),
        "tokens per answer": round(sum(map(len, fast)) / len(fast), 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--pythia", default="EleutherAI/pythia-14m", help="a name or folder; the Llama uses its tokens")
    parser.add_argument("--only", nargs="+", choices=("pythia", "llama"), default=["pythia", "llama"])
    parser.add_argument("--dtype", choices=HALVES, default="bf16")
    parser.add_argument("--output", type=Path, default=Path("trained.json"), help="other runs in it are kept")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans each new length, which would take most of the run
    tokenizer = AutoTokenizer.from_pretrained(options.pythia)
    training, test = read(options.data, "train", tokenizer), read(options.data, "test", tokenizer)[:PROMPTS]
    for name in options.only:
        start, fused = time.perf_counter(), name == "llama"
        with tempfile.TemporaryDirectory() as folder:
            source = train_llama(training[::2], tokenizer, Path(folder, "base")) if fused else options.pythia
            figures = measure(source, fused, options.dtype, training[1::2], test, tokenizer, Path(folder, "adapter"))
            record(options.output, f"{name}, {options.dtype}", figures, start)
            if fused:
                start = time.perf_counter()
                losses = trained_both_ways(source, options.dtype, training[1::2], test)
                record(options.output, f"both ways, {options.dtype}", losses, start)
        free_memory()


if __name__ == "__main__":
    main()
