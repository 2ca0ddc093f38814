"""Time `generate` with an adapter, on our loop and on Transformers' own."""

import argparse
import time

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

from peft_adafuse import last_decode

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--adapter", default="my-adapter")
parser.add_argument("--prompt", default="Swap: owl fox\n")
parser.add_argument("--tokens", type=int, default=50)
options = parser.parse_args()

# The kernels need 16 bits, and the whole model on one GPU.
device, dtype = ("cuda:0", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
model = AutoPeftModelForCausalLM.from_pretrained(options.adapter, dtype=dtype, device_map=device)
tokenizer = AutoTokenizer.from_pretrained(model.peft_config["default"].base_model_name_or_path)
inputs = tokenizer(options.prompt, return_tensors="pt").to(device)
settings = {"max_new_tokens": options.tokens, "min_new_tokens": options.tokens, "do_sample": False}

for strategy in ("auto", "off"):
    model.generate(**inputs, **settings, adafuse_strategy=strategy)  # the first call compiles and captures
    start = time.perf_counter()
    output = model.generate(**inputs, **settings, adafuse_strategy=strategy).tolist()
    print(f"{strategy}: {1000 * (time.perf_counter() - start) / options.tokens:.1f} ms per token")
    print(last_decode(model))
    print(repr(tokenizer.decode(output[0], skip_special_tokens=True)))
