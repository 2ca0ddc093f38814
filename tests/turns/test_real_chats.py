"""The turn router on a real model and its template. The chats are model-written and model-labelled."""

import itertools
import random

import pytest
import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from peft_adafuse import AdaFuseConfig, choose_experts, fit_router

pytestmark = [pytest.mark.network, pytest.mark.slow, pytest.mark.xdist_group("real chats")]
BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS = {
    "shell": (
        ["Delete", "Compress", "Copy", "Print the size of", "Change the owner of", "Locate"],
        ["all .log files", "empty directories", "every hidden file", "files larger than 1 GB", "the *.tmp files"],
        ["under /var.", "in the current folder.", "in my home directory", "below /srv/data, recursively."],
        "find . -type f -exec du {} +",
    ),
    "trains": (
        ["When is", "Book me a seat on", "How much is a ticket for", "From which platform leaves", "I must catch"],
        ["the next train", "the night express", "the first connection", "a direct service", "the last intercity"],
        ["to Hamburg?", "from Leeds to York on Monday", "towards Milan tomorrow morning?", "between Ghent and Paris"],
        "It leaves at 9:14 from platform 3.",
    ),
    "garden": (
        ["How deep do I plant", "When should I prune", "Which soil suits", "What is eating", "Should I fertilise"],
        ["my roses", "young apple trees", "tulip bulbs", "the tomato seedlings", "a beech hedge"],
        ["in spring?", "in a shady bed?", "after the frost", "on the allotment?"],
        "Mulch them well, and water the roots weekly.",
    ),
}
REQUESTS = {"shell": "Remove the old backup files in /opt.", "trains": "Is there a train to Vienna tonight?"}
REQUESTS |= {"garden": "How do I prune a plum tree?"}
SYSTEM = "You are the assistant of a railway company. Help passengers with tickets, platforms and timetables. " * 20
DOCUMENT = (
    "The museum was opened in 1887 with a gift of three hundred paintings. A second wing followed after the war, and "
    "the collection now ranges from altarpieces to video art. Entry is free on Sundays. The director hopes to double "
    "the number of school visits, and has asked the city for a larger grant. A decision is expected in the autumn. "
) * 6


@pytest.fixture(scope="module")
def choose():
    tokenizer, examples = AutoTokenizer.from_pretrained(BASE), {}
    for name, (*parts, answer) in TASKS.items():
        prompts = random.Random(0).sample([*map(" ".join, itertools.product(*parts))], 30)
        examples[name] = [{"prompt": prompt, "completion": answer} for prompt in prompts]
    base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32, num_hidden_layers=6)
    model = get_peft_model(base, AdaFuseConfig(num_experts=3, expert_names=list(TASKS), r=1))
    fit_router(model, examples, tokenizer=tokenizer)

    def chosen(*texts, system=None, last=()):
        pairs = [("system", system), *zip(itertools.cycle(("user", "assistant")), texts), *last]
        messages = [{"role": role, "content": text} for role, text in pairs if text]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        return next(iter(choose_experts(model, **inputs)[0]), None)

    return chosen


@pytest.mark.parametrize(("name", "other"), list(itertools.permutations(TASKS, 2)))
def test_a_chat_is_read_as_a_person_would(choose, name, other):
    asked, answer, earlier = REQUESTS[name], TASKS[name][-1], (REQUESTS[other], TASKS[other][-1])
    assert choose(asked) == choose(asked, system=SYSTEM) == choose(*earlier, *earlier, asked) == name
    assert choose(f"{DOCUMENT}\n\n{asked}") == choose(f"{asked}\n\n{DOCUMENT}") == choose(f"{DOCUMENT}{asked}") == name
    assert choose(*earlier, asked, answer, "hm, could you redo that?") == name
    assert choose(asked, *[answer, "Carry on."] * 20) == name
    assert choose(asked, "One moment.", last=[("tool", REQUESTS[other])]) == name


@pytest.mark.parametrize(
    "text", ["Who composed the Four Seasons?", "Write a limerick about a cat.", "Hello, my friend!"]
)
def test_what_no_expert_covers_goes_to_the_base(choose, text):
    assert choose(text) is choose(text, system=SYSTEM) is choose(REQUESTS["shell"], TASKS["shell"][-1], text) is None
