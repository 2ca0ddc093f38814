"""Rows as people keep them give the tokens of clean rows."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from peft_adafuse.experts.examples import Encoder, Example, each_example

pytestmark = pytest.mark.filterwarnings("error")
CALLS = "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}"
TEMPLATES = {
    "a default system prompt": (
        "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.{{ tools | tojson if tools }}<|im_end|>\n"
        "{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}" + CALLS + "<|im_end|>\n"
        "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    ),
    "a BOS, and reasoning": (
        "{{ bos_token }}{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ '<think>\n\n</think>\n\n' if loop.last and m.role == 'assistant' }}{{ m.content }}" + CALLS + "<|im_end|>\n"
        "{% endfor %}{{ '<|im_start|>assistant\n<think>\n' if add_generation_prompt }}"
    ),
    "no opening of an answer": (
        "{{ bos_token }}{{ tools | tojson if tools }}{% for m in messages %}{% if m.role == 'assistant' %}"
        "{{ ' ' + m.content }}" + CALLS + "{{ eos_token }}{% elif m.role == 'tool' %}[RESULT]{{ m.content }}[/RESULT]"
        "{% elif m.role == 'system' %}[SYS]{{ m.content }}[/SYS]{% else %}[INST] {{ m.content }}[/INST]{% endif %}"
        "{% endfor %}"
    ),
}
"""In the manners of SmolLM2, Qwen3 and Mistral."""


def make_tokenizer(template=TEMPLATES["a default system prompt"]):
    """A token for each byte, after a BOS."""
    letters = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    core.add_special_tokens(["<s>", "</s>", "<|im_start|>", "<|im_end|>", "[INST]", "[/INST]", "[/RESULT]"])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template)


def turns(*texts, system=None):
    roles = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + roles


def shared(*pairs):
    return [{"from": role, "value": text} for role, text in pairs]


def both(encoder, row):
    """What a loss and a fit are made from."""
    return encoder.as_given(example := Example.of(row)), encoder.in_both_forms(example)


def halves(encoder, row):
    ids, start = encoder.as_given(Example.of(row))
    return encoder.tokenizer.decode(ids[:start]), encoder.tokenizer.decode(ids[start:])


FUNCTION = {"name": "tide", "parameters": {"port": {"type": "string", "default": None}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "tide", "arguments": {"port": "Bergen"}}
AS_SENT = {"name": "tide", "arguments": '{"port": "Bergen"}'}
CALLING = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]}
AFTER = [{"role": "tool", "content": "high"}, {"role": "assistant", "content": "A"}]
PAIR = {"prompt": "Q\n\nI", "completion": "A"}
CHAT = {"messages": turns("Q", "B", "R s", "A", system="S")}
USING = {"messages": [*turns("Q"), CALLING, *AFTER], "tools": TOOLS}
PARTS = [{"type": "text", "text": "R"}, {"type": "text", "text": "s"}]
FORMS = [
    (PAIR, {"instruction": "Q", "input": "I", "output": "A", "text": "### Instruction: Q I ### Response: A"}),
    (PAIR, {"Instruction": "Q\n\nI", "Input": "", "Output": "A", "history": [], "system": ""}),
    (PAIR, {"instruction": "Q", "context": "I", "response": "A", "category": "qa"}),
    (PAIR, {" PROMPT": "Q\n\nI", "Answer": "A", "id": 7, "completion": None}),
    (PAIR, {"question": "Q\n\nI", "answer": "A"}),
    (PAIR, {"input": "Q\n\nI", "output": "A"}),
    (CHAT, {"conversations": shared(("system", "S"), ("human", "Q"), ("gpt", "B"), ("human", "R s"), ("gpt", "A"))}),
    (CHAT, {"System": "S", "Messages": shared(("User", "Q"), ("Assistant", "B"), ("User", "R s"), ("GPT", "A"))}),
    (CHAT, {"system": "S", "history": [["Q", "B"]], "instruction": "R s", "output": "A"}),
    (CHAT, {"messages": [{"role": "developer", "content": "S"}, *turns("Q", "B", PARTS, "A")], "prompt": "Q"}),
    (CHAT, {"messages": json.dumps(CHAT["messages"])}),
    (CHAT, {"messages": CHAT["messages"][:-1], "response": "A"}),
    (CHAT, {"prompt": CHAT["messages"][:-1], "completion": "A"}),
    (CHAT, {"prompt": CHAT["messages"][:-1], "completion": CHAT["messages"][-1:]}),
    (
        USING,
        {
            "messages": [*turns("Q"), CALLING | {"content": None, "tool_calls": [{"function": AS_SENT}]}, *AFTER],
            "tools": TOOLS,
            "parallel_tool_calls": False,
        },
    ),
    (
        USING,
        {
            "messages": [*turns("Q"), {"role": "assistant", "function_call": AS_SENT}, *AFTER],
            "functions": [FUNCTION],
        },
    ),
    (
        USING,
        {
            "conversations": shared(
                ("human", "Q"), ("function_call", json.dumps(CALL)), ("observation", "high"), ("gpt", "A")
            ),
            "tools": json.dumps([FUNCTION]),
        },
    ),
]


@pytest.fixture(scope="module")
def encoder():
    return Encoder(make_tokenizer(), 999)


@pytest.mark.parametrize(("clean", "row"), FORMS)
def test_a_row_gives_the_tokens_of_its_clean_form(encoder, clean, row):
    assert both(encoder, row) == both(encoder, clean)
    columns = {key: [value] * 2 for key, value in row.items()}
    if clean is not USING:  # in columns, the tool's `None` counts as a gap
        assert [*each_example("x", columns, True)] == [Example.of(row)] * 2


def test_what_is_scored(encoder):
    assert halves(encoder, PAIR) == ("<s>Q\n\nI", "A</s>")
    assert halves(encoder, {"prompt": "<s>Q", "completion": "A</s>"}) == ("<s>Q", "A</s>")
    asking = f"<|im_start|>system\nBe kind.{json.dumps(TOOLS)}<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n"
    assert halves(encoder, {"messages": [*turns("Q"), CALLING], "tools": TOOLS}) == (
        f"{asking}<|im_start|>assistant\n",
        f"<call>{json.dumps(CALL)}</call><|im_end|>\n",
    )


def test_a_data_set_gives_the_examples_of_its_rows():
    other = {"role": "assistant", "tool_calls": [{"function": {"name": "moon", "arguments": {"day": "1"}}}]}
    rows = [{"messages": [*turns("Q"), answer]} for answer in (CALLING, other)]
    data = pytest.importorskip("datasets").Dataset.from_list(rows)
    assert [*each_example("x", data, True)] == [*each_example("x", data[:2], True)] == [*map(Example.of, rows)]
    assert [*each_example("x", data.to_pandas(), True)] == [*map(Example.of, rows)]


def test_a_chat_gives_the_servers_tokens():
    pytest.importorskip("openai")
    from peft_adafuse.server.link import Served
    from peft_adafuse.server.loras import Conventions
    from peft_adafuse.server.protocol.chat import ChatTemplate
    from peft_adafuse.server.protocol.chat_body import ChatBody
    from peft_adafuse.server.vocabulary import Vocabulary

    with_tools = "{{ cue }}{{ messages[2].thinking }}" + TEMPLATES["a BOS, and reasoning"]
    tokenizer = make_tokenizer({"default": TEMPLATES["a default system prompt"], "tool_use": with_tools})
    calling = {"role": "assistant", "reasoning": "Hm", "tool_calls": [{"id": "1", "function": AS_SENT}]}
    messages = [{"role": "developer", "content": "S"}, *turns(PARTS), calling, AFTER[0]]
    row = {"messages": messages, "tools": [FUNCTION], "chat_template_kwargs": {"cue": "!"}}
    served = Served._make([None] * len(Served._fields))._replace(model_type="llama", end_tokens=frozenset())
    prompt = ChatTemplate(Vocabulary(tokenizer), served, Conventions()).render(ChatBody.read(json.dumps(row).encode()))
    assert Encoder(tokenizer, 999).chat(Example.of(row)).ids == prompt.tokens
    assert tokenizer.decode(prompt.tokens).startswith(f"!Hm<s>{json.dumps(TOOLS)}<|im_start|>system\nS")


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize(
    "row", [{"messages": turns("Q")}, {"messages": turns("Q", "A")}, {"messages": turns("Q", "B", "R")}, CHAT, USING]
)
def test_text_that_has_been_through_the_template_equals_its_chat(template, row):
    encoder = Encoder(tokenizer := make_tokenizer(TEMPLATES[template]), 999)

    def text_of(messages, asks=False):
        return tokenizer.apply_chat_template(messages, row.get("tools"), add_generation_prompt=asks, tokenize=False)

    *earlier, last = messages = row["messages"]
    text = text_of(messages)
    forms = [text, f"<s>{text}", text.removeprefix("<s>").strip(), text_of(messages, asks=True)]
    if last["role"] == "assistant":
        forms += [f"{text}</s>", *({"prompt": text_of(earlier, True), "completion": one} for one in ("A", "A</s>"))]
    if last["role"] == "assistant" and template == "a BOS, and reasoning":
        del forms[3]  # with an answer opened after it, the last one has lost its reasoning
    for form in forms:
        assert encoder.as_given(Example.of(form)) == encoder.as_given(Example.of(row)), form
        assert row is USING or both(encoder, form) == both(encoder, row), form


def test_text_in_the_template_by_hand(encoder):
    asking = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    for row in (f"{asking}A b<|im_end|>", f"{asking}A b", {"prompt": f"{asking}A", "completion": " b"}):
        assert both(encoder, row) == both(encoder, {"messages": turns("Q", "A b")})
    assert not encoder.is_chat(Example.of("Why is <|im_start|>assistant\n in my prompt?"))


def test_the_answer_is_found_where_a_template_drops_the_system_message_of_an_answered_chat():
    source = (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
        "{{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    with pytest.warns(UserWarning, match="would drop this 'system' message"):
        found = halves(Encoder(make_tokenizer(source), 99), {"messages": turns("Q", "A", system="S")})
    assert found == ("[INST]Q[/INST]", "A</s>")


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        ({"prompt": "Q", "SQL": "A"}, None, "left out: `SQL`. If one holds the answer, name it `completion`"),
        ({"prompt": "Q", "completion": "A", "answer": "B"}, None, "left out: `answer`"),
        ({"prompt": "Q", "response": None}, None, "nothing in `response`"),
        (USING, None, "no chat template, so `tools`"),
        ({**CHAT, "tools": TOOLS}, "{% for m in messages %}{{ m.content }}{% endfor %}", "`tools`"),
        ("<s>[INST] Q [/INST] A</s>", TEMPLATES["a default system prompt"], "another model's chat template"),
    ],
)
def test_what_is_left_out_or_misread_is_named(row, template, message):
    with pytest.warns(UserWarning, match=message):
        both(Encoder(make_tokenizer(template), 999), row)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Q", "response": "A", "answer": "B"}, "`response`, `answer` could be its completion"),
        ({"prompt": "Q", "Prompt": "R"}, "both `prompt`, `Prompt`"),
        ({"prompt": "Q", "Answer": 42}, "`Answer` must be text"),
        ({"messages": "[{'role': 'user'}]"}, "`messages` is text that isn't JSON"),
        ({"messages": [{"role": "user", "txt": "Q"}]}, "`messages.0` must be a dict with a `role` and a `content`"),
        ({"messages": turns([{"type": "image"}])}, "`messages.0.content`.*'image'"),
        ({"messages": [CALLING | {"tool_calls": [{"name": "f", "arguments": "{"}]}]}, "`messages.0.tool_calls`"),
        ({**CHAT, "tools": ["tide"]}, "`tools` must be a list of dicts"),
    ],
)
def test_an_unclear_row_is_refused_with_its_number_and_its_column(row, message):
    with pytest.raises((TypeError, ValueError), match=f"example 2 of 'x'.*{message}"):
        list(each_example("x", ["fine", row], True))


def test_examples_that_the_context_cuts_are_named():
    examples = [Example("Q", "A"), Example("Q", "A" * 20), Example("Q" * 20, "A"), Example("Q" * 7)]
    with pytest.warns(UserWarning, match="4 examples of 'x'.* 8 tokens: 2, 3. Cut short: 1. Left out.*: 1.$"):
        texts = Encoder(make_tokenizer(), 8).for_loss("x", examples)
    assert [(len(text.ids), text.start) for text in texts] == [(4, 2), (8, 2), (8, 21), (8, 0)]
