"""What routing by turn adds to a first token, and the seconds that `fit_router` takes."""

import functools
import statistics
import warnings
from typing import Any

import harness
import serve
import torch

from peft_adafuse import choose_experts, fit_router

TEMPLATE = "{% for m in messages %}{{ m.role[0] }} {{ m.content }} </s> {% endfor %}{{ 'a' * add_generation_prompt }}"
CALLS = 3 if harness.TINY else 40


def first_token() -> dict[str, Any]:
    """On the Qwen3-8B shape. Every call has a new last turn of 128 tokens, and routed and pinned calls take turns."""
    base = harness.base_model("Qwen3-8B")
    tokenizer, names = serve.word_tokenizer(base.config.vocab_size), serve.ROUTED[:8]
    tokenizer.chat_template = TEMPLATE

    def said(role: str, name: str) -> dict[str, str]:
        return {"role": role, "content": " ".join(serve.words(harness.PROMPT, topic=name))}

    def call(earlier: list[dict[str, str]], name: str, experts: str | None) -> float:
        chat = [*earlier, said("user", name)]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(harness.DEVICE)
        took = harness.seconds(lambda: model.generate(**inputs, experts=experts, max_new_tokens=1, do_sample=False))
        harness.require(model, "fused")
        right.append(choose_experts(model, **inputs) == [{name: 1}])
        return 1e3 * took

    figures, right = {}, []
    with harness.adapted(base) as model, warnings.catch_warnings():
        warnings.filterwarnings("error", "The turn router reads without")
        warnings.filterwarnings("ignore", "The router can't tell")  # this tokenizer can't read what it decodes
        figures["fit, s"] = harness.seconds(lambda: fit_router(model, serve.examples(names), tokenizer=tokenizer))
        history = [said(role, "0") for _ in range(4) for role in ("user", "assistant")]
        for label, earlier, topics in (("one topic", [], "1"), ("changing", [], names), ("fifth turn", history, "1")):
            topics = [topics[index % len(topics)] for index in range(CALLS + 4)]
            for way in ("pinned", "routed") * 2:
                times = [call(earlier, name, name if way == "pinned" else None) for name in topics][4:]
                figures.setdefault(f"{label}, {way}, ms", []).append(statistics.median(times))
    return figures | {"routed right": statistics.fmean(right)}


def many_experts() -> dict[str, float]:
    """On the CPU, with a small random Llama, and 10 examples of 32 tokens for each expert."""
    warnings.filterwarnings("ignore", "The router can't tell|Without `tokenizer=`")
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "head_dim": 64}
    base, figures = harness.base_model(device=torch.device("cpu"), **sizes).float(), {}
    for count in (80, 800):
        examples = {str(expert): {"input_ids": torch.randint(500, (10, 32))} for expert in range(count)}
        with harness.adapted(base, num_experts=count, r=1) as model:
            figures[f"{count} experts, s"] = harness.seconds(functools.partial(fit_router, model, examples))
    return figures


if __name__ == "__main__":
    harness.run_sections(__doc__, {"first_token": first_token, "many_experts": many_experts}, "routing.json")
