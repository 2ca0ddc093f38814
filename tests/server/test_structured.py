"""`response_format` and required tool calls: the masks, and how their answers are read."""

import json
import random

import pytest

pytest.importorskip("openai")
from scripted import CITY, END, HI, TOOLS, allowed, chat_tokenizer, grammars, plan, reply

from peft_adafuse.server.errors import Refusal

KINDS = ["byte level", "byte fallback"]
CITIES = [{"city": "Oslo"}, {"city": "Köln"}]
CALL = '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'


def formatted(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


def mask_for(body, kind="byte level"):
    (job,) = plan({"messages": HI, **body}, kind).jobs
    return grammars(chat_tokenizer(kind)).mask(job.constraint, job.end_tokens)


def random_replies(body, kind):
    """Those of a model that picks any token that it may, but doesn't reason."""
    tokenizer = chat_tokenizer(kind)
    for seed in range(12):
        mask, draw, tokens = mask_for(body, kind), random.Random(seed), []
        while tokenizer.eos_token_id not in tokens:
            tokens.append(draw.choice([t for t in allowed(mask) if t != tokenizer.vocab.get("<think>")]))
            mask.accept(tokens[-1])
        yield reply(tokens, body | {"max_tokens": len(tokens)}, kind=kind)


def follows(body, written):
    mask = mask_for(body)
    return all(token in allowed(mask) and not mask.accept(token) for token in chat_tokenizer().encode(written + END))


@pytest.mark.parametrize("kind", KINDS)
def test_any_model_follows_a_schema(kind):
    schema = {"$defs": {"city": CITY}, "type": "array", "items": {"$ref": "#/$defs/city"}, "minItems": 1, "maxItems": 2}
    for content, _, calls, finish in random_replies(formatted(schema), kind):
        assert (calls, finish) == ([], "stop") and all(city in CITIES for city in json.loads(content))


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("body", "names", "several"),
    [
        ({"tool_choice": "required"}, {"weather", "time"}, True),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {"weather", "time"}, False),
        ({"tool_choice": {"type": "function", "function": {"name": "weather"}}}, {"weather"}, False),
    ],
)
def test_any_model_makes_the_required_calls(kind, body, names, several):
    replies = list(random_replies({"tools": TOOLS, **body}, kind))
    assert all((content, finish) == (None, "tool_calls") for content, _, _, finish in replies)
    assert (max(len(calls) for _, _, calls, _ in replies) > 1) == several
    calls = [call for _, _, calls, _ in replies for call in calls]
    assert {name for name, _ in calls} == names
    assert all(arguments in (CITIES if name == "weather" else [{}]) for name, arguments in calls)


OBJECT = {"response_format": {"type": "json_object"}}
REQUIRED = {"tools": TOOLS, "tool_choice": "required"}
BEGUN = {"chat_template_kwargs": {"cue": "<think>\n"}}


@pytest.mark.parametrize(
    ("body", "written", "expected"),
    [
        (OBJECT, '{\n  "a": "<think>"\n}', ('{\n  "a": "<think>"\n}', None, [], "stop")),
        (OBJECT, "<think>{Hm</think>\n\n{}", ("{}", "{Hm", [], "stop")),
        (OBJECT | BEGUN, "Hm</think>{}", ("{}", "Hm", [], "stop")),
        (OBJECT | {"tools": TOOLS}, "{}", ("{}", None, [], "stop")),
        (OBJECT | {"tools": TOOLS}, CALL, (None, None, [("time", {})], "tool_calls")),
        (REQUIRED, f"<think>Hm</think>\n\n{CALL}\n{CALL}", (None, "Hm", [("time", {})] * 2, "tool_calls")),
        (OBJECT, '{"a": "\\u00f8"}', ('{"a": "\\u00f8"}', None, [], "stop")),
        (REQUIRED, f"{CALL}\n", (None, None, [("time", {})], "tool_calls")),
        (OBJECT, "[]", None),
        (OBJECT, "{", None),
        (OBJECT, "{} a", None),
        (OBJECT, "{" + " " * 40 + "}", None),
        (OBJECT, "<think>Hm", None),
        (OBJECT, "<think></think><think></think>{}", None),
        (REQUIRED, "{}", None),
    ],
)
def test_what_a_grammar_allows_and_how_it_is_read(body, written, expected):
    assert follows(body, written) == (expected is not None)
    assert expected is None or reply(written + END, body) == expected


def test_a_required_call_that_is_cut_off_is_a_length():
    assert reply(CALL[:30], REQUIRED) == ("", None, [], "length")


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (nested(32), "depth"),
        ({"enum": [str(number) for number in range(20_000)]}, "size"),
        ({"properties": {"a": {"$ref": "http://127.0.0.1:1/a.json"}}}, "own schema"),
        ({"anyOf": [{"$ref": "other.json#/a"}]}, "own schema"),
        ({"$ref": "#/missing"}, "missing"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
    ],
)
def test_a_schema_past_the_limits_is_refused(schema, cause):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": schema}}}}]
    for body in (formatted(schema), {"tools": tools, "tool_choice": "required"}):
        with pytest.raises(Refusal, match=cause) as refusal:
            mask_for(body)
        assert refusal.value.status == 400
    assert follows(formatted(nested(31)), "[[]]")
