"""Finding a chat's turns in its token ids, under the templates that models are published with."""

import importlib.util
import re
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from peft_adafuse.turns.finding import MOST_TOKENS, MOST_TURNS, WINDOW, Finder
from peft_adafuse.turns.tokens import find_marks, token_kinds

TRL = importlib.util.find_spec("trl")
PUBLISHED = sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja")) if TRL else []
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
OWN = {
    "chatml": CHATML,
    "plain words": "{% for m in messages %}### {{ m.role }}:\n{{ m.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}### assistant:\n{% endif %}",
    "system text inside the first question": "{% for m in messages %}{% if m.role == 'system' %}[INST] <<SYS>>\n"
    "{{ m.content }}\n<</SYS>>\n\n{% elif m.role == 'user' %}{% if loop.first or loop.previtem.role != 'system' %}"
    "[INST] {% endif %}{{ m.content }} [/INST]{% else %} {{ m.content }} </s>{% endif %}{% endfor %}",
}
SYSTEM, CHAT = "Speak of tides.", [("Where is Bergen?", "In Norway."), ("And Oslo?", "")]
TOOL = {"name": "tide", "description": "High water.", "parameters": {"type": "object", "properties": {}}}
CALL = {"id": "abcde1234", "type": "function", "function": {"name": "tide", "arguments": {}}}


def tokenizer_for(template):
    """It reads bytes, but for whatever looks like a special token in the template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(sorted({"<s>", "</s>", *re.findall(r"<[|｜/\w▁:]+>|\[/?[A-Z_]{4,}\]", template)}))
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template)


class Reading:
    def __init__(self, template):
        self.tokenizer = tokenizer = tokenizer_for(template)
        kinds = token_kinds(tokenizer, len(tokenizer))
        self.finder = Finder(find_marks(tokenizer, kinds), kinds.numpy())

    def texts(self, chat):
        return [tuple(self.tokenizer.decode(ids.tolist()) for ids in turn) for turn in chat]

    def __call__(self, messages, **options):
        ids = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]
        return self.texts(self.finder.in_ids(ids))


def messages_of(turns, system=None):
    pairs = [("system", system), *(pair for turn in turns for pair in zip(("user", "assistant"), turn, strict=True))]
    return [{"role": role, "content": text} for role, text in pairs if text]


def questions(turns):
    return [question for question, _ in turns]


@pytest.mark.parametrize("name", OWN)
@pytest.mark.parametrize("system", [None, SYSTEM])
def test_ids_and_messages_give_the_same_turns(name, system):
    read, messages = Reading(OWN[name]), messages_of(CHAT, system)
    assert read(messages) == CHAT
    pairs = [(message["role"], message["content"]) for message in messages]
    assert read.texts(read.finder.in_messages(pairs, read.tokenizer)) == CHAT


@pytest.mark.slow
@pytest.mark.parametrize("file", [f for f in PUBLISHED if "training" not in f.name], ids=lambda file: file.stem)
def test_published_templates(file):
    if re.match("idefics|llava|smolvlm$", file.stem):  # they take lists of parts, and show no string
        with pytest.warns(UserWarning, match="each prompt as one message"):
            Reading(file.read_text())
        return
    read, source = Reading(file.read_text()), file.read_text()
    found = read(messages_of(CHAT))
    assert questions(found) == questions(CHAT) and found[0][1].endswith(CHAT[0][1])
    if file.stem in ("gemma", "mistral_v3"):  # they refuse system text
        return
    unmarked = re.match(r"gemma3$|mistral(_7b|_nemo|_v2|$)", file.stem)  # they join it to a question, unmarked
    under_system = questions(read(messages_of(CHAT, SYSTEM)))
    assert all(map(str.endswith if unmarked else str.__eq__, under_system, questions(CHAT))) and len(under_system) == 2
    if "tool_calls" in source and file.stem != "mistral_v2":  # it refuses a call without text
        call = CALL | {"function": {"name": "tide", "arguments": "{}"}} if "deepseekv3" in file.stem else CALL
        calling = [{"role": "assistant", "content": "", "tool_calls": [call]}]
        calling += [{"role": "tool", "name": "tide", "tool_call_id": CALL["id"], "content": "At noon."}]
        tools = [{"type": "function", "function": TOOL}]
        assert questions(read([*messages_of(CHAT), *calling], tools=tools)) == questions(CHAT)


def test_text_without_marks_is_one_question():
    read = Reading(CHATML)
    assert read.texts(read.finder.in_ids(read.tokenizer.encode("\n Where is Bergen?\n"))) == [("Where is Bergen?", "")]
    assert read.finder.in_ids([]) == read(messages_of([(" ", "")], SYSTEM)) == []


def test_only_a_bounded_part_of_any_chat_is_read():
    read, long = Reading(CHATML), "First." + " so on" * 50_000 + " Last?"
    ((question, _),) = found = read(messages_of([(long, "")]))
    assert question == long[:WINDOW] + long[-WINDOW:]
    assert read.texts(read.finder.in_messages([("user", long)], read.tokenizer)) == found
    short = [(f"Q{index}", "A") for index in range(999)] + [("Q", "")]
    assert read(messages_of(short)) == short[-MOST_TURNS:]
    assert (
        MOST_TOKENS <= sum(len(q + a) for q, a in read(messages_of([("q" * 300, "a" * 300)] * 50))) < 1.1 * MOST_TOKENS
    )
