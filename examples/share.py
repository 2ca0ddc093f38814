"""Upload an adapter to the Hub, and load it as somebody else would."""

import argparse

from peft import AutoPeftModelForCausalLM

import peft_adafuse  # noqa: F401  (PEFT knows the method only after this import)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("repo", help="org/name; it is made private")
parser.add_argument("--adapter", default="my-adapter")
options = parser.parse_args()

model = AutoPeftModelForCausalLM.from_pretrained(options.adapter)
commit = model.push_to_hub(options.repo, private=True)

theirs = AutoPeftModelForCausalLM.from_pretrained(options.repo)
print(f"{options.repo}@{commit.oid} has {theirs.peft_config['default'].num_experts} experts.")
