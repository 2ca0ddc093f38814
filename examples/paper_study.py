"""Repeat the paper's accuracy study. This has not been run at full size.

    python examples/paper_study.py domain --model mistralai/Mistral-7B-v0.1
    python examples/paper_study.py general --train org/instructions

The tasks, the 8 experts and Top-2 are the paper's. Prompts, shots, rank and training settings are ours.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, DatasetDict, concatenate_datasets, load_dataset
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import AutoModelForCausalLM, set_seed
from trl import SFTConfig, SFTTrainer

from peft_adafuse import AdaFuseConfig

DOMAIN = {  # the data set, its configuration, and the split to score: CommonsenseQA's test split has no answers
    "scienceqa": ("derek-thomas/ScienceQA", None, "test"),
    "commonsenseqa": ("tau/commonsense_qa", None, "validation"),
    "openbookqa": ("allenai/openbookqa", "main", "test"),
}
GENERAL = {  # the shots, and the metric
    "arc_challenge": (25, "acc_norm"),
    "hellaswag": (10, "acc_norm"),
    "mmlu": (5, "acc"),
    "truthfulqa_mc2": (0, "acc"),
    "winogrande": (5, "acc"),
}


def lettered(row: dict[str, Any]) -> dict[str, Any]:
    """A row of any of the three data sets, as a question whose answer is a letter."""
    if "answerKey" in row:
        texts, answer = row["choices"]["text"], row["choices"]["label"].index(row["answerKey"].strip())
    else:
        texts, answer = row["choices"], row["answer"]
    letters = list("ABCDEFGH"[: len(texts)])
    lines = [row.get("hint"), f"Question: {row.get('question') or row['question_stem']}"]
    lines += [*(f"{letter}. {text}" for letter, text in zip(letters, texts, strict=True)), "Answer:"]
    prompt = "\n".join(filter(None, lines))
    return {"prompt": prompt, "completion": f" {letters[answer]}", "letters": letters, "answer": answer}


def questions(name: str, split: str, local: Path | None) -> Dataset:
    """ScienceQA's questions about pictures are left out."""
    repo, configuration, _ = DOMAIN[name]
    data = load_dataset(str(local / name) if local else repo, None if local else configuration, split=split)
    return Dataset.from_list([lettered(row) for row in data if row.get("image") is None])


def domain_task(name: str, local: Path | None) -> dict[str, Any]:
    data = DatasetDict(test=questions(name, DOMAIN[name][2], local))
    fields = {"doc_to_text": "prompt", "doc_to_choice": "letters", "doc_to_target": "answer", "test_split": "test"}
    scoring = {"output_type": "multiple_choice", "metric_list": [{"metric": "acc", "aggregation": "mean"}]}
    return {"task": name, "custom_dataset": lambda **_: data, **fields, **scoring}


def score(model: Any, options: argparse.Namespace) -> dict[str, float]:
    domain, local = options.study == "domain", options.local
    harness, scores = HFLM(model, tokenizer=options.model, batch_size=options.batch_size), {}
    manager = TaskManager(include_path=local and str(local), include_defaults=not domain and not local)
    for name, (shots, metric) in (dict.fromkeys(DOMAIN, (0, "acc")) if domain else GENERAL).items():
        task = domain_task(name, local) if domain else name
        found = simple_evaluate(harness, tasks=[task], num_fewshot=shots, task_manager=manager, bootstrap_iters=0)
        scores[name] = 100 * found["results"][name][f"{metric},none"]
    return scores | {"mean": statistics.fmean(scores.values())}


def training_data(options: argparse.Namespace) -> Dataset:
    if options.study == "general":
        return load_dataset(options.train, split="train")
    data = concatenate_datasets([questions(name, "train", options.local) for name in DOMAIN])
    return data.select_columns(["prompt", "completion"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=("domain", "general"))
    parser.add_argument("--model", default="meta-llama/Llama-2-7b-hf")
    parser.add_argument("--train", help="for the general study: a data set in a format that TRL's SFTTrainer reads")
    parser.add_argument("--local", type=Path, help="in place of the Hub: a folder for each data set, or task files")
    parser.add_argument("--epochs", type=float, default=2)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--output", type=Path, default=Path("paper-study"))
    options = parser.parse_args()
    if (options.study == "general") != bool(options.train):
        parser.error("the general study needs --train, and the domain study takes none")

    set_seed(0)
    data, on_gpu = training_data(options), torch.cuda.is_available()
    dtype, device = (torch.bfloat16, "cuda:0") if on_gpu else (torch.float32, "cpu")
    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype, device_map=device)
    scores = {"base": score(base, options)}

    settings = SFTConfig(
        str(options.output),
        num_train_epochs=options.epochs,
        learning_rate=options.learning_rate,
        per_device_train_batch_size=options.batch_size,
        save_strategy="no",
        bf16=on_gpu,
        use_cpu=not on_gpu,
    )
    config = AdaFuseConfig(num_experts=8, top_k=2, r=16, lora_alpha=32, task_type="CAUSAL_LM")
    trainer = SFTTrainer(base, settings, train_dataset=data, peft_config=config)
    trainer.train()
    trainer.save_model()
    scores["AdaFuse"] = score(trainer.model, options)
    (options.output / "scores.json").write_text(report := json.dumps(scores, indent=2))
    print(report)


if __name__ == "__main__":
    main()
