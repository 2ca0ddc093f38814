"""A call's arguments: their types, their streaming, and the grammars that hold them to a strict schema."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("openai")
import jsonschema
from chat_templates import STOP, published
from scripted import END, HI, allowed, grammars, plan, reply, scripted

from peft_adafuse.server.errors import Refusal

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
PLACE = {"type": "object", "properties": {"pier": INTEGER}, "required": ["pier"], "additionalProperties": False}


def tools(properties, strict=None, **rest):
    parameters = {"type": "object", "properties": properties, "$defs": {"Place": PLACE, "Count": INTEGER}, **rest}
    return {"tools": [{"type": "function", "function": {"name": "f", "parameters": parameters, "strict": strict}}]}


def xml(body):
    return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>{END}"


def parameter(name, text):
    return f"<parameter={name}>\n{text}\n</parameter>\n"


def arguments(written, body, model_type="qwen3_5"):
    content, _, ((name, found),), finish = reply(written, body, model_type=model_type)
    assert (content, name, finish) == (None, "f", "tool_calls")
    return found


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        (STRING, "007", "007"),
        (STRING, "true", "true"),
        (STRING, '{"a": 1}', '{"a": 1}'),
        (STRING, '"quoted"', '"quoted"'),
        (STRING, "  two\n\nlines\n", "  two\n\nlines\n"),
        (STRING, "", ""),
        (STRING, "a </parameter> b </tool_call> c", "a </parameter> b </tool_call> c"),
        (INTEGER, "3", 3),
        (INTEGER, "3.0", 3),
        (INTEGER, "three", "three"),
        ({"type": "number"}, "1e3", 1000.0),
        ({"type": "boolean"}, "False", False),
        ({"type": ["integer", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [INTEGER, {"type": "null"}]}, "3", 3),
        ({"oneOf": [{"$ref": "#/$defs/Place"}, STRING]}, '{"pier": 3}', {"pier": 3}),
        ({"allOf": [{"$ref": "#/$defs/Count"}]}, "3", 3),
        ({"$ref": "#/$defs/Place"}, "{'pier': '3'}", {"pier": 3}),
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": ["1", "2"]}, "2", "2"),
        ({"const": True}, "true", True),
        ({"items": STRING}, "[1, 'a']", ["1", "a"]),
        ({"type": "array", "items": {"$ref": "#/$defs/Place"}}, '[{"pier": 1}]', [{"pier": 1}]),
        ({"$ref": "#/missing"}, "3", 3),
        ({"$ref": "#/properties/a"}, "x", "x"),
    ],
)
def test_a_value_between_tags_gets_the_type_of_its_schema(schema, text, expected):
    found = arguments(xml(parameter("a", text)), tools({"a": schema}))
    assert json.dumps(found) == json.dumps({"a": expected})


def test_a_schema_may_be_combined_at_its_top():
    body = tools({}, allOf=[{"$ref": "#/$defs/Place"}, {"properties": {"zip": STRING}}])
    assert arguments(xml(parameter("pier", 3) + parameter("zip", 5003)), body) == {"pier": 3, "zip": "5003"}


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (xml("<parameter=a>\nx\n" + parameter("b", 2)), {"a": "x", "b": 2}),
        (xml(parameter("a", "x") + "<parameter=b>\n2\n"), {"a": "x", "b": 2}),
        (xml(parameter("a", "x") + parameter("other", "y")), {"a": "x", "other": "y"}),
        (xml(parameter("c", "x") + parameter("c", "y")), {"c": ["x", "y"]}),
        (xml(""), {}),
    ],
)
def test_no_value_is_lost_where_tags_are_missing_or_repeat(written, expected):
    assert arguments(written, tools({"a": STRING, "b": INTEGER, "c": {"type": "array", "items": STRING}})) == expected


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ('{"name": "f", "arguments": {"a": 5003, "b": "2"}}', {"a": "5003", "b": 2}),
        ('{"arguments": {"b": 2}, "name": "f"}', {"b": 2}),
        ('{"name": "f", "parameters": {"b": 2}}', {"b": 2}),
        ('{"name": "f", "arguments": "{\\"b\\": 2}"}', {"b": 2}),
        ('{"name": "f"}', {}),
        ('{"name": "f", "arguments": {"a": "x"}, "b": 2}', {"a": "x", "b": 2}),
        ('{"name": "f", "arguments": {"a": "x"}, "id": "2"}', {"a": "x"}),
        ('{"name": "f", "arguments": {"a": "</tool_call>\n"}}', {"a": "</tool_call>\n"}),
        ("{'name': 'f', 'arguments': {'a': 'it\\'s', 'b': 2,}}", {"a": "it's", "b": 2}),
    ],
)
def test_json_calls_as_models_write_them(call, expected):
    assert arguments(f"<tool_call>\n{call}\n</tool_call>{END}", tools({"a": STRING, "b": INTEGER}), "qwen3") == expected


FUNCTION = f"<function=f>\n{parameter('a', 'x')}</function>\n"


@pytest.mark.parametrize(
    ("written", "content", "count"),
    [
        (f"Well.\n\n{FUNCTION}</tool_call>", "Well.", 1),
        (f"<tool_call>\n{FUNCTION}{FUNCTION}</tool_call>", None, 2),
        (f"<tool_call>\n{FUNCTION}<tool_call>\n{FUNCTION}</tool_call>", None, 2),
        (f"<tool_call>\n{FUNCTION}Done.", "Done.", 1),
    ],
)
def test_qwens_calls_without_their_outer_tags(written, content, count):
    found = reply(written + END, tools({"a": STRING}), model_type="qwen3_5")
    assert found == (content, None, [("f", {"a": "x"})] * count, "tool_calls")


def test_gemmas_keys_have_no_quotes_whatever_they_hold():
    written = f'<|tool_call>call:f{{a:{{New York:1,dc:title:<|"|>x:1<|"|>,filter[id]:[2]}}}}<tool_call|>{END}'
    expected = {"a": {"New York": 1, "dc:title": "x:1", "filter[id]": [2]}}
    assert arguments(written, tools({"a": {"type": "object"}}), "gemma4") == expected


def test_a_schema_of_countless_combinations_is_cut_short():
    options = [{"properties": {f"k{at}": {"title": title} for at in range(400)}} for title in "ab"]
    defined = {"$defs": {"B": {"allOf": [{"$ref": "#/$defs/C"}] * 30}, "C": {"anyOf": options}}}
    members = {f"p{at}": {"$ref": "#/$defs/B"} for at in range(50)}
    assert arguments(xml(parameter("p0", '{"k1": 1}')), tools(members, **defined)) == {"p0": {"k1": 1}}
    with pytest.raises(Refusal, match="intricate"):
        reply(END, tools(members, strict=True, **defined), model_type="qwen3_5")


def test_malformed_arguments_go_out_whole_and_arent_json():
    written = f'<tool_call>{{"name": "f", "arguments": {{"a": "x", "b": two}}}}</tool_call>{END}'
    assert arguments(written, tools({"a": STRING, "b": INTEGER}), "qwen3").startswith('{"a": "x", "b": two')


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(value=VALUES, in_ascii=st.booleans())
def test_any_json_value_comes_through(value, in_ascii):
    call = json.dumps({"name": "f", "arguments": {"a": value}}, ensure_ascii=in_ascii)
    schema = {"type": "string"} if isinstance(value, str) else {}
    found = arguments(f"<tool_call>{call}</tool_call>{END}", tools({"a": schema}), "qwen3")
    assert json.dumps(found) == json.dumps({"a": value})


@pytest.mark.parametrize(
    ("model_type", "written"),
    [
        ("qwen3", f'<tool_call>{{"name": "f", "arguments": {{"a": "0123456789"}}}}</tool_call>{END}'),
        ("qwen3_5", xml(parameter("a", "0123456789"))),
        ("gemma4", f'<|tool_call>call:f{{a:<|"|>0123456789<|"|>}}<tool_call|>{END}'),
    ],
)
def test_arguments_stream_as_they_are_written(model_type, written):
    body = {"messages": HI, "stream": True, **tools({"a": STRING})}
    events = scripted(model_type=model_type).writes(written).post("/v1/chat/completions", body).split("\n\n")[:-2]
    deltas = [json.loads(event.removeprefix("data: "))["choices"][0]["delta"] for event in events]
    pieces = [call["function"]["arguments"] for delta in deltas for call in delta.get("tool_calls", ())]
    assert [piece[-1] for piece in pieces if piece[-1:].isdigit()] == [*"0123456789"]


SHORT = {"type": "string", "maxLength": 3}
STRICT = {
    "unit": {"enum": ["m", "ft", 3, None]},
    "count": {"type": "integer", "minimum": 1, "maximum": 9},
    "code": {"type": "string", "pattern": "^[0-9]{2}$"},
    "host": {"type": "string", "format": "ipv4"},
    "note": {"anyOf": [SHORT, {"type": "null"}]},
    "flags": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
    "where": {"type": "object", "properties": {"name": SHORT}, "required": ["name"], "additionalProperties": False},
}
OPENERS = {
    "qwen2_5": '<tool_call>\n{"name": "f',
    "qwen3_coder": "<tool_call>\n<function=f",
    "glm4moe": "<tool_call>f",
    "gemma4": "<|tool_call>call:f",
    "llama3_1": '{"name": "f',
    "olmo3_instruct": "<function_calls>f",
    "mistral_medium_3_5": "[TOOL_CALLS]f",
    "gptoss": " to=functions.f",
    "deepseekv4_1_flash": '</think><｜DSML｜ calls>\n<｜DSML｜ invoke name="f',
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPENERS)
def test_a_strict_call_under_auto_follows_its_schema_whatever_the_model_picks(name):
    server = published(name)
    body = {"messages": HI, "parallel_tool_calls": False}
    body |= tools(STRICT, strict=True, required=[*STRICT][:-1], additionalProperties=False)
    (job,), tokenizer = plan(body, tokenizer=server.tokenizer, model_type="other").jobs, server.tokenizer
    for seed in range(8):
        mask, draw = grammars(tokenizer).mask(job.constraint, job.end_tokens), random.Random(seed)
        for token in (tokens := tokenizer.encode(OPENERS[name])):
            mask.accept(token)
        while tokenizer.eos_token_id not in (options := allowed(mask)):
            tokens.append(draw.choice(options))
            mask.accept(tokens[-1])
        calls = server.reply([*tokens, tokenizer.eos_token_id], body)[2]
        assert len(calls) == 1, tokenizer.decode(tokens)
        schema = body["tools"][0]["function"]["parameters"]
        jsonschema.validate(calls[0][1], schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "glm4moe", "llama3_1"])
def test_a_strict_tool_leaves_the_answer_free(name):
    for text in ("Hello, 🦊.", "It opens with <tool_call>.", "`<tool_call>` opens it.", '{"name": "Ada"}'):
        assert published(name).reply(text + STOP, tools(STRICT, strict=True)) == (text, None, [], "stop")


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "glm4moe"])
@pytest.mark.parametrize("before", ["", "Well.\n", "It is <tool_call>. So:\n"])
def test_a_strict_call_must_follow_its_tag(name, before):
    with pytest.raises(Refusal, match=r"grammar forbids .*<tool_call>!'"):
        published(name).reply(f"{before}<tool_call>!{STOP}", tools(STRICT, strict=True))


def test_llamas_json_answer_may_begin_like_the_name_of_a_strict_tool():
    body = {"tools": [{"type": "function", "function": {"name": "get_tide", "strict": True}}]}
    assert published("llama3_1").reply(f'{{"name": "gerda"}}{STOP}', body)[0] == '{"name": "gerda"}'


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("qwen3", '<think>\nI need:\n<tool_call>\n{"name": "other"}</think>Hi'),
        ("qwen3_thinking_2507", "I need:\n<tool_call>\nwith JSON</think>Hi"),
        ("qwen3", 'So:\n```json\n<tool_call>\n{"name": "NAME"}\n```'),
        ("qwen3", "The **<tool_call>** tag"),
        ("gptoss", "<|channel|>analysis<|message|>Call to=functions.f now<|end|><|channel|>final<|message|>Hi"),
    ],
)
def test_a_strict_tool_leaves_reasoning_and_code_free_but_not_what_follows(name, written):
    server, body = published(name), tools({"a": INTEGER}, strict=True, required=["a"])
    assert server.reply(written + STOP, body) == server.reply(written + STOP, tools({"a": INTEGER}))
    call = " to=functions.f<|message|>{}" if name == "gptoss" else '\n<tool_call>{"name": "f", "arguments": {}}'
    with pytest.raises(Refusal, match="grammar forbids"):
        server.reply(written + call, body)


@pytest.mark.parametrize(
    ("other", "text", "expected"),
    [
        (INTEGER | {"minimum": 0}, "5", 5),
        (INTEGER | {"minimum": 0}, "-5", "-5"),
        (PLACE, '{"pier": 1}', {"pier": 1}),
        (PLACE, "a {", "a {"),
        (PLACE, '{"other": 1}', None),
    ],
)
def test_a_strict_value_that_may_be_text_never_breaks_its_schema(other, text, expected):
    written, body = xml(parameter("a", text)), tools({"a": {"anyOf": [STRING, other]}}, strict=True)
    if expected is None:
        with pytest.raises(Refusal, match="grammar forbids"):
            arguments(written, body)
    else:
        assert arguments(written, body) == {"a": expected}


def test_a_tool_that_isnt_strict_stays_free_beside_one_that_is():
    body = tools({"a": INTEGER}, strict=True)
    body["tools"].append({"type": "function", "function": {"name": "g", "parameters": PLACE}})
    written = f'<tool_call>{{"name": "g", "arguments": {{"other": 1}}}}</tool_call>{END}'
    assert reply(written, body)[2] == [("g", {"other": 1})]


def test_a_strict_schema_that_tags_cant_be_held_to_is_refused_unless_the_call_is_required():
    body = tools({"a": {"type": "string", "format": "hostname", "contentEncoding": "base64"}}, strict=True)
    with pytest.raises(Refusal, match=r"`tools`.*contentEncoding"):
        reply(END, body, model_type="qwen3_5")
    body = tools({"a": INTEGER}, maxProperties=1, required=["a"]) | {"tool_choice": "required"}
    assert arguments(f'{{"name": "f", "arguments": {{"a": 1}}}}{END}', body) == {"a": 1}
