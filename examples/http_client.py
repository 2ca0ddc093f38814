"""Ask a running `peft-adafuse serve` for each of its models, and then for a mix."""

import argparse
import os

from openai import OpenAI

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
parser.add_argument("--prompt", default="Swap: owl fox\n")
options = parser.parse_args()

client = OpenAI(base_url=options.url, api_key=os.environ.get("ADAFUSE_API_KEY", "none"))
names = [model.id for model in client.models.list()]

for name in names:
    answer = client.completions.create(model=name, prompt=options.prompt, max_tokens=8, temperature=0)
    print(f"{name}: {answer.choices[0].text!r}")
    if name == "auto":
        print("  written by:", {expert: round(share, 2) for expert, share in answer.experts.items()})

mix = {name: 0.5 for name in names[-2:] if name not in ("auto", "base")}
messages = [{"role": "user", "content": options.prompt}]
print(f"{mix}: ", end="")
for chunk in client.chat.completions.create(
    model="base", messages=messages, max_tokens=8, stream=True, extra_body={"experts": mix}
):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
