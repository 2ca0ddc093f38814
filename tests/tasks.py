"""Four counting tasks, and LoRAs that have learned them, for tests in which routing must matter."""

import torch
from peft import LoraConfig, get_peft_model
from tiny import base_model, labelled, word_tokenizer

NAMES = ["a", "b", "c", "d"]
TEMPLATE = (
    "w90 w91 w92 w90 w91 w92 w90 w91 w92 w90 w91 w92 {% for m in messages %}w93 {{ m.content }} w94 {% endfor %}"
    "{% if add_generation_prompt %}w93{% endif %}"
)
OPENERS = {"system": 86, "user": 87, "assistant": 88, "tool": 85}
ROLES_TEMPLATE = (
    f"{{% for m in messages %}}w{{{{ {OPENERS}[m.role] }}}} {{{{ m.content }}}} w89 {{% endfor %}}"
    "{% if add_generation_prompt %}w88{% endif %}"
)
"""Unlike `TEMPLATE`, it tells the roles apart."""


def task(name, rows=8, length=10, seed=0):
    """Each task counts through twenty tokens of its own, by a step of its own."""
    index = NAMES.index(name)
    starts = torch.randint(20, (rows, 1), generator=torch.Generator().manual_seed(seed))
    ids = 5 + 20 * index + (starts + (1, 3, 7, 9)[index] * torch.arange(length)) % 20
    return labelled({"input_ids": ids, "attention_mask": torch.ones_like(ids)})


def descend(model, batches, rate):
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], rate)
    for inputs in batches:
        model.train()(**inputs).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def train_loras(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in NAMES}
    for name, folder in folders.items():
        lora = get_peft_model(base_model(), LoraConfig(r=8, target_modules=["o_proj", "up_proj", "down_proj"]))
        descend(lora, (task(name, seed=seed) for seed in range(40)), 0.02).save_pretrained(folder)
    return folders


def batches(name):
    return [task(name, 12, seed=seed) for seed in (50, 51)]


def texts(name, rows=24, seed=50):
    return [" ".join(f"w{token}" for token in row) for row in task(name, rows, seed=seed)["input_ids"].tolist()]


def chat_tokenizer(template=TEMPLATE):
    tokenizer = word_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def examples(*names):
    """For `fit_router`: each task's texts, as prompts and completions."""
    rows = {name: [text.split() for text in texts(name)] for name in names}
    return {n: [{"prompt": " ".join(w[:7]), "completion": " ".join(w[7:])} for w in own] for n, own in rows.items()}


def chat(*parts):
    """`"a"` is a user's message of that task; `"system:a"` is one of another role."""
    pairs = [(role or "user", name) for role, _, name in (part.rpartition(":") for part in parts)]
    return [{"role": role, "content": texts(name, len(parts), seed=99)[at]} for at, (role, name) in enumerate(pairs)]


def chat_inputs(*chats):
    tokenizer = chat_tokenizer(ROLES_TEMPLATE)
    tokenizer.padding_side = "left"
    return tokenizer.apply_chat_template([*chats], add_generation_prompt=True, padding=True, return_tensors="pt")


@torch.no_grad()
def held_out(model, experts=lambda name: None, names=NAMES):
    return sum(model(**task(name, seed=99), experts=experts(name)).loss.item() for name in names) / len(names)


def shortfall(model, names=NAMES):
    """How far the routed loss is from the right expert's, as a share of the way to the experts' average."""
    pinned = held_out(model, lambda name: name, names)
    average = held_out(model, lambda _: dict.fromkeys(names, 1 / len(names)), names)
    return (held_out(model, names=names) - pinned) / (average - pinned)
