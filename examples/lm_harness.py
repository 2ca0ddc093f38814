"""Score an adapter and its base model with lm-evaluation-harness."""

import argparse

from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from lm_eval.utils import make_table
from peft import AutoPeftModelForCausalLM

import peft_adafuse  # noqa: F401  (PEFT knows the method only after this import)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--adapter", default="my-adapter")
parser.add_argument("--tasks", nargs="+", default=["arc_easy"])
parser.add_argument("--task-folder", help="task files of your own, in place of the harness's")
parser.add_argument("--limit", type=int, help="examples of each task")
options = parser.parse_args()

model = AutoPeftModelForCausalLM.from_pretrained(options.adapter, device_map="auto")
harness = HFLM(model, tokenizer=model.peft_config["default"].base_model_name_or_path, batch_size=8)
manager = TaskManager(include_path=options.task_folder, include_defaults=options.task_folder is None)


def report(title: str) -> None:
    results = simple_evaluate(harness, tasks=options.tasks, limit=options.limit, task_manager=manager)
    print(title, make_table(results), sep="\n")


report("With the adapter")
with model.disable_adapter():
    report("The base model")
