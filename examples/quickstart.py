"""Fine-tune AdaFuse experts, save and reload them, generate, and see which experts each token used.

    python examples/quickstart.py                                # three small generated tasks
    python examples/quickstart.py --data sql.jsonl bash.csv      # your own; each file is one task
    python examples/quickstart.py --data org/name                # a data set on the Hub

Rows need a `prompt` and a `completion`, both text. The loss is taken on the completion.
"""

import argparse
import datetime
import glob
import json
import random
import sys
from pathlib import Path
from typing import Any

import torch
from datasets import load_dataset
from peft import PeftModel, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
    set_seed,
)

from peft_adafuse import AdaFuseConfig, record_routing

Row = dict[str, Any]
KEYS = ("prompt", "completion")
TABLES, MOST_COLUMNS = (".csv", ".tsv"), 1024
BATCH_SIZE = 4
HELD_OUT = 12  # rows of each task, at most


def generated_tasks() -> dict[str, list[Row]]:
    animals = ["cat", "dog", "fox", "owl", "bee", "cow", "hen", "pig", "ant", "elk", "bat", "rat"]
    pairs = [(first, second) for first in animals for second in animals if first != second]
    numbers = [(first, second) for first in range(1, 13) for second in range(1, 13)]
    tasks = {
        "swap": [(f"Swap: {a} {b}\n", f"{b} then {a}") for a, b in pairs],
        "json": [(f"Pet: {animals[a - 1]}, {b}\n", f'{{"{animals[a - 1]}": {b}}}') for a, b in numbers],
        "range": [(f"Bounds: {a} {b}\n", f"[{min(a, b)}..{max(a, b)}]") for a, b in numbers],
    }
    return {name: [{"prompt": prompt, "completion": answer} for prompt, answer in rows] for name, rows in tasks.items()}


def first_bad_line(path: Path) -> str | None:
    """The library's parse errors give no line number."""
    content, kind = path.read_bytes(), path.suffix.lower()
    for number, part in enumerate(content.splitlines() if kind == ".jsonl" else [content]):
        try:
            part.decode()
            if kind not in TABLES:
                json.loads(part if part.strip() else b"{}")
        except UnicodeDecodeError as error:
            return f"line {number + len(part[: error.start + 1].splitlines())} isn't UTF-8. Save the file as that."
        except json.JSONDecodeError as error:
            return f"line {number + error.lineno} isn't JSON ({error.msg})."
    return None


def read_table(path: Path) -> dict[str, Row]:
    """Every cell stays text, such as `007` and `None`. With the header read as a row, a longer row is an error."""
    first_line = path.read_bytes().lstrip().partition(b"\n")[0]
    separator = chr(max(b",;\t", key=first_line.count))
    spaced = f"{separator} ".encode() in first_line  # otherwise a space that starts a cell is part of its text
    as_text = {"converters": dict.fromkeys(range(MOST_COLUMNS), str), "na_filter": False}
    options = {"header": None, "skip_blank_lines": False, "skipinitialspace": spaced, **as_text}
    table = load_dataset("csv", data_files=glob.escape(str(path)), sep=separator, **options)["train"]
    lines = {
        f"row {number}": row.values() for number, row in enumerate(table, start=1) if "".join(row.values()).strip()
    }
    header = [name.strip().lower() for name in lines.pop(next(iter(lines)))]
    return {place: dict(zip(header, cells, strict=True)) for place, cells in lines.items()}


def read_rows(source: str) -> dict[str, Row]:
    """By their place, for messages."""
    path = Path(source)
    if path.suffix.lower() in TABLES:
        return read_table(path)
    data = load_dataset("json", data_files=glob.escape(source)) if path.is_file() else load_dataset(source)
    rows = data["train"].to_list()
    lines = path.read_bytes().splitlines() if path.suffix.lower() == ".jsonl" else []
    places = [f"line {number}" for number, line in enumerate(lines, start=1) if line.strip()]
    if len(places) != len(rows):
        places = [f"row {number}" for number in range(1, len(rows) + 1)]
    return dict(zip(places, rows, strict=True))


def read_task(source: str) -> list[Row]:
    """The rows of a file, or of the `train` split of a data set."""
    path = Path(source)
    if path.suffix.lower() in {".json", ".jsonl", *TABLES} and not path.is_file():
        sys.exit(f"{source}: no such file.")
    if path.is_file() and not path.stat().st_size:
        sys.exit(f"{source}: the file is empty.")
    try:
        rows = read_rows(source)
    except Exception as error:
        cause = first_bad_line(path) if path.is_file() else None
        hint = " A table starts with its header, and quotes cells that hold commas." * (path.suffix.lower() in TABLES)
        sys.exit(f"{source}: can't be read as a data set: {cause or repr(error.__cause__ or error) + hint}")
    for place, row in rows.items():
        if not row.keys() >= set(KEYS):
            sys.exit(f"{source}: rows need a `prompt` and a `completion`, and these have {list(row)}.")
        for key in KEYS:
            if isinstance(row[key], datetime.datetime):
                sys.exit(f"{source}: every `{key}` is a date, which `datasets` doesn't keep as text. Use a CSV file.")
            if not isinstance(row[key], str) or not row[key].strip():
                sys.exit(f"{source}: in {place}, `{key}` must be text that isn't empty; got {row[key]!r:.80}.")
    return [{key: row[key] for key in KEYS} for row in rows.values()]


def load_tasks(sources: list[str] | None) -> dict[str, list[Row]]:
    return {source: read_task(source) for source in sources} if sources else generated_tasks()


def split_task(name: str, rows: list[Row], tokenizer: Any, options: Any) -> tuple[list[Row], list[Row]]:
    """Tokenized rows to train on, and rows to hold out. No prompt is on both sides."""
    encoded = []
    rows = random.Random(0).sample(rows, min(len(rows), options.steps * BATCH_SIZE + HELD_OUT))
    for row in rows:
        prompt = tokenizer(row["prompt"]).input_ids
        answer = [*tokenizer(row["completion"], add_special_tokens=False).input_ids, tokenizer.eos_token_id]
        if len(prompt) < options.max_length:
            ids, labels = (prompt + answer)[: options.max_length], ([-100] * len(prompt) + answer)[: options.max_length]
            encoded.append({"input_ids": ids, "labels": labels, "prompt": row["prompt"]})
    if skipped := len(rows) - len(encoded):
        print(f"{name}: left out {skipped} of {len(rows)} sampled rows, whose prompts fill --max-length.")
    prompts = list(dict.fromkeys(row["prompt"] for row in encoded))
    if len(prompts) < 2:
        sys.exit(f"{name}: needs two different prompts shorter than --max-length, one to train on and one to hold out.")
    held = set(prompts[: max(1, min(HELD_OUT, len(prompts) // 5))])
    return [row for row in encoded if row["prompt"] not in held], [row for row in encoded if row["prompt"] in held]


@torch.no_grad()
def held_out_loss(model: Any, rows: list[Row]) -> float:
    """The mean over the completions' tokens."""
    total = tokens = 0
    for row in rows:
        inputs = {key: torch.tensor([row[key]], device=model.device) for key in ("input_ids", "labels")}
        count = int((inputs["labels"] != -100).sum())
        total, tokens = total + count * model.eval()(**inputs).loss.item(), tokens + count
    return total / tokens


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--data", nargs="+", help="JSON, JSON Lines or CSV files, or data sets on the Hub; each is one task"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the base model")
    parser.add_argument("--steps", type=int, default=40, help=f"training steps, of {BATCH_SIZE} rows each")
    parser.add_argument("--max-length", type=int, default=64, help="tokens in a row; longer completions are cut")
    parser.add_argument("--output", default="adafuse-quickstart", help="where the adapter is saved")
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    return options


def main(arguments: list[str] | None = None) -> None:
    options = parse_options(arguments)
    set_seed(0)
    tasks = load_tasks(options.data)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    splits = {name: split_task(name, rows, tokenizer, options) for name, rows in tasks.items()}
    bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)

    def load_base() -> Any:
        base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16 if bf16 else torch.float32)
        return base.to("cuda" if torch.cuda.is_available() else "cpu")

    config = AdaFuseConfig(num_experts=4, top_k=2, r=8, lora_alpha=16, task_type="CAUSAL_LM")
    model = get_peft_model(load_base(), config)
    model.print_trainable_parameters()
    before = {name: held_out_loss(model, held) for name, (_, held) in splits.items()}

    settings = TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=2e-3,
        bf16=bf16,
        logging_steps=10,
        save_strategy="no",
        report_to="none",
        dataloader_pin_memory=False,
    )
    training_rows = [row for rows, _ in splits.values() for row in rows]
    Trainer(model, settings, DataCollatorForSeq2Seq(tokenizer), training_rows).train()
    model.save_pretrained(options.output)

    model = PeftModel.from_pretrained(load_base(), options.output)
    print(f"\nSaved to {options.output} and reloaded. Held-out loss, before and after:")
    for name, (_, held) in splits.items():
        print(f"  {name}: {before[name]:.3f} -> {held_out_loss(model, held):.3f}")

    for name, (_, held) in splits.items():
        inputs = tokenizer(held[0]["prompt"], return_tensors="pt", return_token_type_ids=False).to(model.device)
        with record_routing(model) as record:
            model.generate(**inputs, max_new_tokens=24, do_sample=False, eos_token_id=tokenizer.eos_token_id)
        print(f"\n{name}: a held-out prompt and the model's answer")
        record.show(tokenizer)


if __name__ == "__main__":
    main()
