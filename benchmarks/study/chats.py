"""Chats as they come: which reach the right expert, and what the answers are like. A MiniLM classifier stands beside.

It reads `routing/` in the data folder:
- `traffic.json`: three `tasks` among the domains, how many of their test rows to `skip`, and lists of `system` prompts,
  `documents`, `follow_ups` and `uncovered` requests.
- `many.fit.jsonl` and `many.test.jsonl`: a `text` and its `expert`, which is null if none covers it.
- `dialogues.fit.jsonl`: `messages` and their `expert`. `dialogues.test.jsonl` has `experts`, one for each answer.
"""

import functools
import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from peft import get_peft_model
from torch.nn import functional
from transformers import AutoModel, AutoTokenizer

from peft_adafuse import AdaFuseConfig, choose_experts, fit_router, from_loras

from . import imported
from .corpus import user
from .lab import Lab

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
CHATS, ANSWERED, NEW_TOKENS = 60, 12, 24
Messages = list[dict[str, str]]
Examples = dict[str, list[Messages]]


class Case(NamedTuple):
    """A request, who should answer it, and the data set's answer if it has one."""

    messages: Messages
    expert: str | None
    answer: str = ""


def reached(lab: Lab) -> dict[str, dict[str, float]]:
    """For each router, the share of each kind of chat that goes to the right expert, or rightly to the base."""

    def shares(problem: Callable[[Lab], Any], router: Callable[[Examples], Callable[[Messages], Any]]) -> Any:
        examples, kinds = problem(lab)
        choose = router(examples)
        return {
            kind: statistics.fmean(choose(one.messages) == one.expert for one in own) for kind, own in kinds.items()
        }

    routers = {
        "The turn router": functools.partial(_ours, lab),
        "MiniLM": functools.partial(_minilm, keeps=False),
        "MiniLM, keeping its choice": functools.partial(_minilm, keeps=True),
    }
    found = {}
    for name, router in routers.items():
        jobs = {f"{name}, {one.__name__}": functools.partial(shares, one, router) for one in (tasks, many, dialogues)}
        found[name] = {kind: share for own in lab.run(jobs).values() for kind, share in own.items()}
    return found


def answers(lab: Lab) -> dict[str, dict[str, float]]:
    """The overlap in words (F1) of greedy answers with the data set's; for uncovered requests, with the base's."""
    examples, kinds = tasks(lab)
    imported.train_loras(lab, "chat", list(examples))
    kinds = {
        kind: kinds[kind][:ANSWERED] for kind in ("Plain", "Under a system prompt", "A change of topic", "Uncovered")
    }

    @functools.cache
    def model() -> Any:
        mixture = from_loras(lab.base(), {name: imported.loras(lab, "chat")[name] for name in examples}).eval()
        fit_router(mixture, _rows(examples), tokenizer=lab.corpus.tokenizer)
        return mixture

    def written(cases: list[Case], experts: Any) -> list[str]:
        prompts, tokenizer = [lab.corpus.chat(case.messages) for case in cases], lab.corpus.tokenizer
        batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
        ids = model().generate(**batch, experts=experts, max_new_tokens=NEW_TOKENS, do_sample=False)
        return tokenizer.batch_decode(ids[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)

    def overlaps(way: str) -> dict[str, float]:
        model().active_peft_config.route_by = "token" if way == "By token" else "turn"
        found = {}
        for kind, cases in kinds.items():
            pinned = [case.expert or {} for case in cases]
            wanted = written(cases, {}) if kind == "Uncovered" else [case.answer for case in cases]
            found[kind] = statistics.fmean(map(_f1, written(cases, None if way[:2] == "By" else pinned), wanted))
        return found

    ways = ("The right LoRA, pinned", "By turn", "By token")
    found = lab.run({f"Answers, {way}": functools.partial(overlaps, way) for way in ways})
    return dict(zip(ways, found.values(), strict=True))


def tasks(lab: Lab) -> tuple[Examples, dict[str, list[Case]]]:
    traffic = json.loads((lab.corpus.folder / "routing/traffic.json").read_text())
    names, kinds = traffic["tasks"], defaultdict(list)

    def exchanges(split: str, name: str) -> list[Messages]:
        rows = lab.corpus.examples(split, name, "chat")
        return [[user(row["prompt"]), {"role": "assistant", "content": row["completion"].strip()}] for row in rows]

    rows = {name: exchanges("chats", name)[traffic["skip"] :] for name in names}
    for index in range(count := min(CHATS, *(len(own) - 1 for own in rows.values()))):
        turn, name = index // len(names), names[index % len(names)]
        before = rows[names[(index + 1 + turn % (len(names) - 1)) % len(names)]]
        (asked, answered), earlier = rows[name][index], before[index]
        system, document, follow_up = (
            traffic[k][turn % len(traffic[k])] for k in ("system", "documents", "follow_ups")
        )
        chats = {
            "Plain": [asked],
            "Under a system prompt": [{"role": "system", "content": system}, asked],
            "A change of topic": [*earlier, *before[index + 1], asked],
            "A follow-up with no topic words": [*earlier, asked, answered, user(follow_up)],
            "A document before the question": [user(f"{document}\n\n{asked['content']}")],
            "A document after the question": [user(f"{asked['content']}\n\n{document}")],
        }
        for kind, messages in chats.items():
            kinds[kind].append(Case(messages, name, answered["content"]))
    for index, text in enumerate(traffic["uncovered"]):
        kinds["Uncovered"].append(Case([user(text)], None))
        kinds["Uncovered, mid-chat"].append(Case([*rows[names[index % len(names)]][index % count], user(text)], None))
    return {name: exchanges("mix", name) for name in names}, kinds


def many(lab: Lab) -> tuple[Examples, dict[str, list[Case]]]:
    examples = _grouped((row["expert"], [user(row["text"])]) for row in _lines(lab, "many.fit"))
    cases = (Case([user(row["text"])], row["expert"]) for row in _lines(lab, "many.test"))
    return examples, _grouped(("Many experts" + ", uncovered" * (case.expert is None), case) for case in cases)


def dialogues(lab: Lab) -> tuple[Examples, dict[str, list[Case]]]:
    kinds = defaultdict(list)
    for row in _lines(lab, "dialogues.test"):
        for turn, expert in enumerate(row["experts"]):
            kinds["Dialogues, all turns"].append(case := Case(row["messages"][: 2 * turn + 1], expert))
            if turn and expert != row["experts"][turn - 1]:
                kinds["Dialogues, changes of topic"].append(case)
    return _grouped((row["expert"], row["messages"]) for row in _lines(lab, "dialogues.fit")), kinds


def _ours(lab: Lab, examples: Examples) -> Callable[[Messages], str | None]:
    """A fit on examples doesn't read the experts, so any will do."""
    config = AdaFuseConfig(
        num_experts=len(examples), r=1, target_modules=["o_proj"], layers_to_transform=0, expert_names=[*examples]
    )
    fit_router(model := get_peft_model(lab.base(), config).eval(), _rows(examples), tokenizer=lab.corpus.tokenizer)
    return lambda chat: next(iter(choose_experts(model, input_ids=torch.tensor([lab.corpus.chat(chat)]))[0]), None)


def _minilm(examples: Examples, keeps: bool) -> Callable[[Messages], str | None]:
    """The expert whose users' messages have the closest mean, if that is closer than for 5% of those messages.

    It reads the last user message. If it `keeps`, it goes back from an uncovered one to the ones before.
    """
    sets = [torch.stack([_embedded(text) for chat in own for text in _asked(chat)]) for own in examples.values()]
    means = functional.normalize(torch.stack([own.mean(0) for own in sets]), dim=1)
    bar = torch.cat([functional.cosine_similarity(own, own.sum(0) - own) for own in sets]).quantile(0.05)

    def choose(chat: Messages) -> str | None:
        scores = (means @ _embedded(text) for text in _asked(chat)[::-1][: None if keeps else 1])
        return next((list(examples)[own.argmax()] for own in scores if own.max() >= bar), None)

    return choose


@functools.cache
def _encoder() -> tuple[Any, Any]:
    return AutoTokenizer.from_pretrained(ENCODER), AutoModel.from_pretrained(ENCODER).requires_grad_(False)


@functools.cache
def _embedded(text: str) -> torch.Tensor:
    tokenizer, model = _encoder()
    states = model(**tokenizer(text, truncation=True, max_length=256, return_tensors="pt")).last_hidden_state
    return functional.normalize(states[0].mean(0), dim=0)


def _asked(chat: Messages) -> list[str]:
    return [message["content"] for message in chat if message["role"] == "user"]


def _rows(examples: Examples) -> dict[Any, Any]:
    return {name: [{"messages": chat} for chat in own] for name, own in examples.items()}


def _lines(lab: Lab, name: str) -> list[dict[str, Any]]:
    return [*map(json.loads, (lab.corpus.folder / f"routing/{name}.jsonl").read_text().splitlines())]


def _grouped(pairs: Iterable[tuple[str, Any]]) -> dict[str, list[Any]]:
    found = defaultdict(list)
    for key, value in pairs:
        found[key].append(value)
    return found


def _f1(written: str, wanted: str) -> float:
    own, other = Counter(written.lower().split()), Counter(wanted.lower().split())
    return 2 * (own & other).total() / (own.total() + other.total()) if own or other else 1.0
