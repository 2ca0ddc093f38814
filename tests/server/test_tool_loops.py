"""Whole tool loops on published chat templates. The reference for what a model writes is its own template."""

import json
import re

import pytest

pytest.importorskip("openai")
from chat_templates import STOP, as_trained, published, with_template

from peft_adafuse.server.errors import Refusal

PLACE = {"type": "object", "properties": {"pier": {"type": "integer"}}, "required": ["pier"]}
FIELDS = {"harbour": {"type": "string"}, "zip": {"type": "string"}, "days": {"type": "integer"}, "place": PLACE}
FIELDS |= {"exact": {"type": "boolean"}, "tags": {"type": "array", "items": {"type": "string"}}}
TIDE = {"name": "tide", "description": "Finds high water"}
TIDE["parameters"] = {"type": "object", "properties": FIELDS, "required": ["harbour"], "additionalProperties": False}
TOOLS, STRICT = ([{"type": "function", "function": TIDE | strict}] for strict in ({}, {"strict": True}))
FULL = {"harbour": 'Bø "N"\n<b>', "zip": "5003", "days": 3, "exact": True, "place": {"pier": 2}, "tags": ["a", "1"]}
SHORT = {"harbour": "Oslo"}
ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "When is high water?"}]

ONE_CALL = ["llama3_1", "llama3_2", "gptoss"]
MANY_CALLS = ["qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507", "qwen3_coder", "qwen3_5_think"]
MANY_CALLS += ["qwen3_5_nothink", "gemma4", "gemma4_v10", "glm4moe", "glm4_7", "glm5", "olmo3_instruct", "lfm2_v2"]
MANY_CALLS += ["mistral_7b_v0_3", "mistral_nemo", "mistral_medium_3_5", "nemotron_3_nano"]
MANY_CALLS += ["deepseekv3", "deepseekv3_v5", "deepseekv4_1_flash"]
OBJECT = json.dumps({"name": "tide", "arguments": FULL})
KEYWORDS = ", ".join(f"{key}={json.dumps(value)}" for key, value in FULL.items())
NOT_IN_TEMPLATE = {
    "phi4_mini": f"<|tool_call|>[{OBJECT}]<|/tool_call|>",
    "smollm3": f"<tool_call>\n{OBJECT}\n</tool_call>",
    "olmo3_think": f"</think><function_calls>tide({KEYWORDS})</function_calls>",
}
"""These templates write no calls. The forms are those of their models' cards."""
ALL = [*ONE_CALL, *MANY_CALLS, *NOT_IN_TEMPLATE]


def calling(name, *arguments):
    """What the model writes to make these calls."""
    if name in NOT_IN_TEMPLATE:
        return NOT_IN_TEMPLATE[name] + STOP
    spell = json.dumps if name.startswith("deepseekv3") else dict
    functions = [{"name": "tide", "arguments": spell(one)} for one in arguments]
    calls = [{"id": f"call0000{at}", "type": "function", "function": one} for at, one in enumerate(functions)]
    return as_trained(published(name), ASKED, {"role": "assistant", "content": "", "tool_calls": calls}, TOOLS)


@pytest.mark.parametrize("name", ALL)
def test_ask_call_result_answer(name):
    server, body = published(name), {"messages": ASKED, "tools": TOOLS}
    (choice,) = server.writes(calling(name, FULL)).complete(body)["choices"]
    (call,), first_prompt = (message := choice["message"])["tool_calls"], server.prompt
    assert (message["content"], choice["finish_reason"]) == (None, "tool_calls")
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("tide", FULL)
    assert "Finds high water" in first_prompt and "Be brief." in first_prompt

    chat = [*ASKED, message, {"role": "tool", "tool_call_id": call["id"], "content": "at 12:07"}]
    written = as_trained(server, ASKED, {"role": "assistant", "content": "At noon."}, TOOLS)
    server.reply(STOP, body | {"messages": chat})
    written = "</think>" * server.prompt.rstrip().endswith("<think>") + written.rpartition("</think>")[2]
    assert server.reply(written, body | {"messages": chat}) == ("At noon.", None, [], "stop")
    places = [server.prompt.index(text) for text in ("When is high water?", "5003", "at 12:07")]
    assert places == sorted(places) and "Finds high water" in server.prompt and "Be brief." in server.prompt


@pytest.mark.parametrize("has_tags", [True, False], ids=["tokens", "spelled"])
@pytest.mark.parametrize("name", MANY_CALLS)
def test_several_calls_in_one_answer(name, has_tags):
    server, written = published(name, has_tags), calling(name, FULL, SHORT)
    both = [("tide", FULL), ("tide", SHORT)]
    assert server.reply(written, {"messages": ASKED, "tools": TOOLS}) == (None, None, both, "tool_calls")
    assert server.reply(written, {"messages": ASKED, "tools": TOOLS, "parallel_tool_calls": False})[2] == both[:1]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in ALL if name != "lfm2_v2"])  # a grammar has no single quotes
def test_a_grammar_lets_a_model_call_in_its_own_way_and_holds_it_to_the_schema(name):
    server, written = published(name), calling(name, FULL)
    for body in ({"tools": STRICT}, {"tools": TOOLS, "tool_choice": "required"}):
        assert server.reply(written, {"messages": ASKED, **body})[2] == [("tide", FULL)]
        with pytest.raises(Refusal, match="grammar forbids"):
            server.reply(written.replace("days", "dayz"), {"messages": ASKED, **body})


@pytest.mark.parametrize("name", ALL)
def test_the_model_sees_every_message_of_a_long_chat(name):
    functions = [{"name": "tide", "arguments": json.dumps({"harbour": city})} for city in ("Bergen", "Oslo")]
    calls = [{"id": f"call_{at}" * 4, "type": "function", "function": one} for at, one in enumerate(functions)]
    results = [{"role": "tool", "tool_call_id": one["id"], "content": f"Result {at}"} for at, one in enumerate(calls)]
    chat = [ASKED[0], {"role": "developer", "content": "Use metres."}, ASKED[1] | {"name": "Ada"}]
    chat += [{"role": "assistant", "content": "Let me look.", "tool_calls": calls}, *results[::-1]]
    later = [{"role": "system", "content": "It is Monday."}, {"role": "user", "content": "Thanks."}]
    for messages in (chat, [*chat, *later], [*chat, {"role": "assistant", "content": "Noon."}, *later]):
        (server := published(name)).reply(STOP, {"messages": messages, "tools": TOOLS})
        for text in (*(message["content"] for message in messages), "Ada", "Bergen", "Oslo"):
            assert text in server.prompt
        assert server.prompt.index("Result 0") < server.prompt.index("Result 1")


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_think", "llama3_1", "gemma4", "gptoss", "glm4_7"])
def test_a_chat_that_a_template_takes_whole_is_rendered_as_transformers_renders_it(name):
    call = {"id": "call00001", "type": "function", "function": {"name": "tide", "arguments": SHORT}}
    chat = [*ASKED, {"role": "assistant", "content": "", "tool_calls": [call]}]
    chat.append({"role": "tool", "tool_call_id": "call00001", "name": "tide", "content": "noon"})
    (server := published(name)).reply(STOP, {"messages": chat, "tools": TOOLS})
    options = {"tools": TOOLS, "add_generation_prompt": True, "tokenize": False}
    assert server.prompt == server.tokenizer.apply_chat_template(chat, **options)


@pytest.mark.parametrize("name", ["gemma", "gemma3", "mistral", "phi3", "llama3", "qwen3_5_think"])
def test_several_instructions_on_any_template(name):
    roles = ("system", "developer", "user", "user", "assistant", "system", "user")
    chat = [{"role": role, "content": f"Text {at}."} for at, role in enumerate(roles)]
    (server := published(name)).reply(STOP, {"messages": chat})
    assert [server.prompt.count(message["content"]) for message in chat] == [1] * len(chat)


THOUGHT = "<|channel|>analysis<|message|>Easy sum.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (f"{THOUGHT}<|channel|>final<|message|>four<|return|>", ("four", "Easy sum.", [], "stop")),
        ("<|channel|>final<|message|>four<|return|>", ("four", None, [], "stop")),
        (f"{THOUGHT}<|channel|>fin", ("", "Easy sum.", [], "length")),
        (
            f"{THOUGHT}<|channel|>commentary to=functions.tide <|constrain|>json<|message|>"
            '{"harbour":"Oslo"}<|call|>',
            (None, "Easy sum.", [("tide", SHORT)], "tool_calls"),
        ),
        (
            f"{THOUGHT}<|channel|>commentary<|message|>I will look.<|end|><|start|>assistant to=functions.tide"
            '<|channel|>commentary json<|message|>{"harbour":"Oslo"}<|call|>',
            ("I will look.", "Easy sum.", [("tide", SHORT)], "tool_calls"),
        ),
    ],
)
def test_gpt_oss_channels(written, expected):
    assert published("gptoss").reply(written, {"messages": ASKED, "tools": TOOLS}) == expected


def test_gpt_oss_reasons_before_structured_output():
    body = {"messages": ASKED, "response_format": {"type": "json_object"}}
    written = f"{THOUGHT}<|channel|>final <|constrain|>json<|message|>{{}}<|return|>"
    assert published("gptoss").reply(written, body) == ("{}", "Easy sum.", [], "stop")


@pytest.mark.parametrize("text", ['{"name": "Ada", "age": 3}', 'So {"name": "tide"} names it.', '{"a": 1}'])
def test_llamas_json_answer_is_no_call(text):
    assert published("llama3_1").reply(text + STOP, {"messages": ASKED, "tools": TOOLS}) == (text, None, [], "stop")


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "mistral_nemo", "gemma4", "olmo3_instruct", "qwen3_coder"])
def test_with_a_response_format_the_model_may_call_or_answer(name):
    person = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
    for answer, schema in (('{"name": "tina"}', person), ('{"age": 3}', {"type": "object"})):
        body = {"messages": ASKED, "tools": TOOLS}
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        assert published(name).reply(answer + STOP, body) == (answer, None, [], "stop")
        assert published(name).reply(calling(name, SHORT), body) == (None, None, [("tide", SHORT)], "tool_calls")


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gptoss", "gemma4", "deepseekv3_v5", "mistral_nemo"])
def test_each_result_follows_its_call_when_calls_are_messages_of_their_own(name):
    functions = {city: {"name": "tide", "arguments": json.dumps({"harbour": city})} for city in ("Bergen", "Oslo")}
    chat = [{"role": "assistant", "tool_calls": [{"id": id, "function": one}]} for id, one in functions.items()]
    chat += [{"role": "tool", "tool_call_id": id, "content": f"Result {at}"} for at, id in enumerate(functions)]
    (server := published(name)).reply(STOP, {"messages": [*ASKED, *chat], "tools": TOOLS})
    assert re.findall(r"Bergen|Oslo|Result \d", server.prompt) == ["Bergen", "Result 0", "Oslo", "Result 1"]


@pytest.mark.parametrize("name", ["mistral_nemo", "mistral_medium_3_5", "gemma3", "qwen3", "glm4_7", "deepseekv3"])
def test_a_greeting_an_empty_answer_and_a_mentioned_tag_can_be_in_the_history(name):
    texts = ["Welcome.", "Hello.", "", "Well?", "Before the `</think>` tag.", "Thanks."]
    chat = [{"role": ("assistant", "user")[at % 2], "content": text} for at, text in enumerate(texts)]
    (server := published(name)).reply(STOP, {"messages": [ASKED[0], *chat]})
    assert all(text.partition("<")[0] in server.prompt for text in ("Be brief.", *texts))


def test_gpt_oss_takes_any_default_of_an_enum():
    parameters = {"properties": {"a": {"type": "integer", "enum": [1, 2], "default": 2}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    (server := published("gptoss")).reply(STOP, {"messages": ASKED, "tools": tools})
    assert "default: 2" in server.prompt


def test_granite_lists_its_calls():
    source = (
        "{% if tools %}{{ tools | tojson }} To use one, write <|tool_call|> and a JSON list.{% endif %}"
        "{% for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}{% endfor %}"
    )
    server, written = with_template(source), f"<|tool_call|>[{OBJECT}, {OBJECT}]{STOP}"
    (choice,) = server.writes(written).complete({"messages": ASKED, "tools": TOOLS})["choices"]
    assert [json.loads(call["function"]["arguments"]) for call in choice["message"]["tool_calls"]] == [FULL] * 2
    server.reply(STOP, {"messages": [*ASKED, choice["message"]], "tools": TOOLS})
    assert json.loads(server.prompt.rpartition("<|tool_call|>")[2]) == [json.loads(OBJECT)] * 2


@pytest.mark.parametrize(
    ("name", "effort", "variables"),
    [
        ("qwen3", "none", {"enable_thinking": False}),
        ("gemma4", "low", {"enable_thinking": True}),
        ("deepseekv3_v5", "high", {"thinking": True}),
        ("gptoss", "high", {"reasoning_effort": "high"}),
        ("deepseekv4_1_flash", "none", {"enable_thinking": False}),
        ("deepseekv4_1_flash", "minimal", None),
        ("gptoss", "none", None),
        ("qwen3_thinking_2507", "none", None),
        ("llama3_1", "high", None),
    ],
)
def test_reasoning_effort_has_its_effect_or_is_refused(name, effort, variables):
    server, body = published(name), {"messages": ASKED, "reasoning_effort": effort}
    if variables is None:
        with pytest.raises(Refusal, match="`reasoning_effort`"):
            server.reply(STOP, body)
        return
    server.reply(STOP, body)
    given, default = (
        server.tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, tokenize=False, **own)
        for own in (variables, {})
    )
    assert server.prompt == given != default


@pytest.mark.parametrize("name", ["llama3_1", "qwen3", "qwen3_5_think", "gemma4", "gptoss", "mistral_nemo", "glm4_7"])
def test_continue_final_message(name):
    server, chat = published(name), [*ASKED, {"role": "assistant", "content": "High water is"}]
    body = {"messages": chat, "continue_final_message": True, "add_generation_prompt": False}
    assert server.reply(f" at noon.{STOP}", body) == (" at noon.", None, [], "stop")
    whole = server.tokenizer.apply_chat_template(chat, tokenize=False)
    turn = whole[whole.index("When is") : whole.index("High water is")]
    assert server.prompt.endswith(f"{turn}High water is") and "Be brief." in server.prompt
