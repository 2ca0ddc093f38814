"""From a model's tokens to the response. `answer` also checks each stream against its unstreamed response."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("openai")
from scripted import END, HI, TEMPLATE, TOOLS, answer, chat_tokenizer, reply, scripted

from peft_adafuse.server.loras import Conventions

KINDS = ["byte level", "byte fallback"]
OSLO = ("weather", {"city": "Oslo"})
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
IN_CODE = {"messages": [*HI, {"role": "assistant", "content": "```\na"}], "continue_final_message": True}
TEXT = st.text("ab \né🦊\ufffd", min_size=1, max_size=12)
quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def text_of(body, written, **options):
    return answer(body, written, **options)["choices"][0]["text"]


@pytest.mark.parametrize("kind", KINDS)
@quick
@given(prompt=TEXT, rest=TEXT, stops=st.lists(st.text("ab \n🦊", min_size=1, max_size=3), max_size=2))
def test_a_completion_is_the_text_after_its_prompt_up_to_a_stop_string(kind, prompt, rest, stops):
    prompt, rest, tokenizer = prompt.rstrip(" ") or "b", rest.replace("\ufffd", "c"), chat_tokenizer(kind)
    tokens = tokenizer.encode(prompt + rest)[len(tokenizer.encode(prompt)) :]
    expected, count, finish = rest, len(tokens), "length"
    for used in range(len(tokens), 0, -1):  # the shortest answer that holds a stop string
        text = tokenizer.decode(tokenizer.encode(prompt) + tokens[:used])[len(prompt) :]
        if rest.startswith(text) and (found := [text.index(stop) for stop in stops if stop in text]):
            expected, count, finish = text[: min(found)], used, "stop"
    whole = answer({"prompt": prompt, "stop": stops}, tokens, kind=kind)
    assert (whole["choices"][0]["text"], whole["choices"][0]["finish_reason"]) == (expected, finish)
    assert whole["usage"]["completion_tokens"] == count


@pytest.mark.parametrize("kind", KINDS)
def test_broken_characters_spoil_only_themselves(kind):
    tokens = chat_tokenizer(kind).encode("b\n🦊c")[-7:]
    assert text_of({"prompt": "a"}, tokens[:4], kind=kind) == "b\n\ufffd"
    assert text_of({"prompt": "a"}, [*tokens[:4], *tokens[-1:] * 2], kind=kind) == "b\n\ufffdcc"
    assert text_of({"prompt": [tokens[0], *tokens[2:4]]}, tokens[4:], kind=kind) == "🦊c"


def test_special_tokens_are_no_text_but_can_be_stops():
    assert text_of({"prompt": "a", "stop": "bc"}, "ab<|pad|>cd") == "a"
    assert text_of({"prompt": "a", "stop": "<|pad|>"}, "ab<|pad|>cd") == "ab"
    assert reply(f"<think>a<|pad|>{END}") == ("", "a", [], "stop")


@pytest.mark.parametrize("kind", KINDS)
def test_log_probabilities_spell_the_text(kind):
    tokens = chat_tokenizer(kind).encode("b aé")[-4 + (kind != KINDS[0]) :]
    (choice,) = answer({"prompt": "a c", "echo": True, "logprobs": 2}, tokens, kind=kind)["choices"]
    *words, first, second = choice["logprobs"]["tokens"]
    assert choice["text"] == "a c aé" == "".join(words) + "é" and (first, second) == ("bytes:\\xc3", "bytes:\\xa9")
    assert choice["logprobs"]["text_offset"] == [*(len("".join(words[:at])) for at in range(len(words))), 5, 5]
    assert list(choice["logprobs"]["top_logprobs"][-1].values()) == [-1, -9999]
    (choice,) = answer({"messages": HI, "logprobs": True, "top_logprobs": 1}, f"a é{END}", kind=kind)["choices"]
    assert bytes(byte for entry in choice["logprobs"]["content"] for byte in entry["bytes"]).decode() == "a é"


@pytest.mark.parametrize(
    ("written", "body", "expected"),
    [
        (f"<think>\nHm.\n</think>\n\nHi there\n{END}", {}, ("Hi there", "Hm.", [], "stop")),
        (f"Hm.</think>Hi{END}", {"chat_template_kwargs": {"cue": "<think>\n"}}, ("Hi", "Hm.", [], "stop")),
        (f"Hi{END}", {"chat_template_kwargs": {"cue": "<think>a</think>Well: "}}, ("Hi", None, [], "stop")),
        (f"Hi{END}", {"messages": [{"role": "user", "content": "<think>"}]}, ("Hi", None, [], "stop")),
        ("<think>a\nb</think>\n\nHi \nthere", {"stop": "\n"}, ("Hi ", "a\nb", [], "stop")),
        ("<think>Hm", {}, ("", "Hm", [], "length")),
        ("a <thi", {}, ("a <thi", None, [], "length")),
        ("ab", {"stop": "b", "max_tokens": 2}, ("a", None, [], "stop")),
        (f"a{END}", {"max_tokens": 2}, ("a", None, [], "stop")),
        (f"{CALL}\n{CALL}{END}", {"stop": "Oslo"}, (None, None, [OSLO] * 2, "tool_calls")),
        (f"Well\n{CALL}\n{CALL}{END}", {"parallel_tool_calls": False}, ("Well", None, [OSLO], "tool_calls")),
        (f"Well{CALL}{END}", {"stop": "ll"}, ("We", None, [], "stop")),
        (f"{CALL}{CALL[:30]}", {}, (None, None, [OSLO], "length")),
        (f"Well{CALL[:-18]}", {}, ("Well", None, [("weather", '{"city": "Os')], "length")),
        (f"a<tool_call>{{oh</tool_call> b{END}", {}, ("a<tool_call>{oh</tool_call> b", None, [], "stop")),
        (f"<tool_call>[1]</tool_call>{END}", {}, ("<tool_call>[1]</tool_call>", None, [], "stop")),
        (f"<tool_call>{{{END}", {}, ("<tool_call>{", None, [], "stop")),
        (f"{CALL}{END}", {"tool_choice": "none"}, (CALL, None, [], "stop")),
        (f"Write {CALL}.{END}", {"tools": None}, (f"Write {CALL}.", None, [], "stop")),
        (f"Use <think> and </think> so.{END}", {}, ("Use <think> and </think> so.", None, [], "stop")),
        (f"<think>a</think>b<think>c</think>{END}", {}, ("b<think>c</think>", "a", [], "stop")),
        (f"<think>{CALL}</think>Hi{END}", {}, ("Hi", CALL, [], "stop")),
        (f"It opens with <tool_call>.{END}", {}, ("It opens with <tool_call>.", None, [], "stop")),
        (f"So:\n```\n{CALL}\n```{END}", {}, (f"So:\n```\n{CALL}\n```", None, [], "stop")),
        (f"```\na\n```\n{CALL}{END}", {}, ("```\na\n```", None, [OSLO], "tool_calls")),
        (f"~~~\n{CALL}\n~~~{END}", {}, (f"~~~\n{CALL}\n~~~", None, [], "stop")),
        (f"````\n```\n{CALL}\n```\n````{END}", {}, (f"````\n```\n{CALL}\n```\n````", None, [], "stop")),
        (f"So ``{CALL}``{END}", {}, (f"So ``{CALL}``", None, [], "stop")),
        (f"So: ```sh\na```\n{CALL}{END}", {}, ("So: ```sh\na```", None, [OSLO], "tool_calls")),
        (f"No ``` here.\n{CALL}{END}", {}, ("No ``` here.", None, [OSLO], "tool_calls")),
        (f"A ` and `b`.{CALL}{END}", {}, ("A ` and `b`.", None, [OSLO], "tool_calls")),
        (f"Run `ls`{CALL}{END}", {}, ("Run `ls`", None, [OSLO], "tool_calls")),
        (f"\n```\n{CALL}{END}", IN_CODE, ("\n```", None, [OSLO], "tool_calls")),
        (f"\n{CALL}{END}", IN_CODE, (f"\n{CALL}", None, [], "stop")),
        (CALL.replace("weather", "other") + END, {}, (CALL.replace("weather", "other"), None, [], "stop")),
        (f"{CALL} and <think>{END}", {}, ("and <think>", None, [OSLO], "tool_calls")),
        (f"{CALL[:-12]}{END}", {}, (None, None, [OSLO], "tool_calls")),
    ],
)
def test_reasoning_content_and_calls(written, body, expected):
    assert reply(written, {"tools": TOOLS, **body}) == expected


@pytest.mark.parametrize(
    ("model_type", "written"),
    [
        ("qwen3", f"<think>Hm</think>Well{CALL}"),
        (
            "qwen3_5",
            "<think>Hm</think>Well<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>",
        ),
        ("gemma4", '<|channel>thought\nHm<channel|>Well<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>'),
    ],
)
def test_each_familys_call_whole_and_cut_off(model_type, written):
    tokens = chat_tokenizer().encode(written)
    assert reply(written + END, {"tools": TOOLS}, model_type=model_type) == ("Well", "Hm", [OSLO], "tool_calls")
    for length in range(len(chat_tokenizer().encode(written.partition("Well")[0])) + 4, len(tokens)):
        content, _, calls, finish = reply(tokens[:length], {"tools": TOOLS}, model_type=model_type)
        assert (content, finish) == ("Well", "length")
        for _, arguments in calls:  # the start of their JSON, and never an object that lacks a value
            assert arguments == OSLO[1] or '{"city": "Oslo"}'.startswith(arguments)


def test_a_tokenizers_own_response_template_and_none():
    fields = {"thinking": {"open": "[", "close": "]"}, "content": {"close": END, "optional": False}}
    own = Conventions(response_template={"start_anchor": "assistant\n", "fields": fields})
    assert reply(f"[Hm] Hi{END}", own=own) == ("Hi", "Hm", [], "stop")
    assert reply("[Hm", own=own) == ("", "Hm", [], "length")
    plain = Conventions({"default": TEMPLATE.replace("tool_call>", "call>")})
    options = {"own": plain, "model_type": "llama", "kind": "byte fallback"}
    assert reply(f"<think>a\n{END}", **options) == ("<think>a\n", None, [], "stop")


def test_calls_in_a_tokenizers_own_format_get_the_types_of_their_schema():
    calls = {"open": "<<", "close": ">>", "content": "json", "repeats": True}
    own = Conventions(response_template={"start_anchor": "assistant\n", "fields": {"content": {}, "tool_calls": calls}})
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"n": {"type": "integer"}}}}}]
    written = 'a<<{"name": "f", "arguments": {"n": "3"}}>>'
    assert reply(written + END, {"tools": tools}, own=own) == ("a", None, [("f", {"n": 3})], "tool_calls")
    assert reply(written + END, own=own) == (written, None, [], "stop")
    assert reply(f"a<<{{oh>>{END}", {"tools": tools}, own=own) == ("a<<{oh>>", None, [], "stop")


@pytest.mark.parametrize("kind", KINDS)
def test_a_continued_message_gets_the_text_that_follows_it(kind):
    server, begun = scripted(kind=kind), {"role": "assistant", "content": "It is"}
    tokens = server.tokenizer.encode(f"It is a <think>{END}")[len(server.tokenizer.encode("It is")) :]
    assert server.reply(tokens, {"messages": [*HI, begun], "continue_final_message": True})[:2] == (" a <think>", None)
    assert server.prompt.endswith("assistant\nIt is")


def test_continued_reasoning_is_reasoning():
    body = {"messages": [*HI, {"role": "assistant", "content": "<think>Let"}], "continue_final_message": True}
    assert reply(f" me see</think>Hi{END}", body)[:2] == ("Hi", " me see")


def test_usage_counts_the_reasoning_and_can_come_with_every_chunk():
    usage = answer({"messages": HI}, f"<think>abc</think>Hi{END}")["usage"]
    assert (usage["completion_tokens"], usage["completion_tokens_details"]) == (8, {"reasoning_tokens": 5})
    body = {"prompt": "a", "stream": True, "stream_options": {"continuous_usage_stats": True}}
    events = scripted().writes("abc").post("/v1/completions", body).split("\n\n")[:-2]
    assert [json.loads(event.removeprefix("data: "))["usage"]["completion_tokens"] for event in events] == [1, 2, 3, 3]
