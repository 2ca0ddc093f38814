"""`/v1/responses`. `respond` validates every event with OpenAI's types, and checks that they add up to the response."""

import pytest

pytest.importorskip("openai")
from openai.types.responses import response_create_params
from scripted import CITY, END, TOOLS, scripted

from peft_adafuse.server.errors import Refusal
from peft_adafuse.server.protocol.responses.body import ResponsesBody

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
FUNCTIONS = [{"type": "function", **tool["function"]} for tool in TOOLS]


def respond(written, **body):
    return scripted().writes(written).respond({"input": "hi", **body})


def summary(response):
    """Each item's type, status and text."""

    def text(item):
        return item["arguments"] if "arguments" in item else "".join(part["text"] for part in item["content"])

    return [(item["type"], item["status"], text(item)) for item in response["output"]]


def prompt_of(path, body):
    scripted().writes(END).post(path, body)
    return scripted().prompt


def test_reasoning_text_and_calls_are_items():
    response = respond(f"<think>Hm</think>Well é\n{CALL}\n{CALL}{END}", tools=FUNCTIONS, metadata={"a": "b"})
    call = ("function_call", "completed", '{"city": "Oslo"}')
    assert summary(response) == [("reasoning", "completed", "Hm"), ("message", "completed", "Well é"), call, call]
    assert len({item["call_id"] for item in response["output"][2:]}) == 2
    assert (response["status"], response["tools"], response["metadata"]) == ("completed", FUNCTIONS, {"a": "b"})
    usage, (job,) = response["usage"], scripted().model.jobs[-1:]
    assert (usage["input_tokens"], usage["output_tokens_details"]) == (len(job.prompt), {"reasoning_tokens": 4})
    assert usage["total_tokens"] == usage["input_tokens"] + usage["output_tokens"]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("<think>Hm", [("reasoning", "incomplete", "Hm")]),
        ("Well", [("message", "incomplete", "Well")]),
        (CALL[:-18], [("function_call", "incomplete", '{"city": "Os')]),
    ],
)
def test_an_answer_that_is_cut_off_is_incomplete(written, expected):
    count = len(scripted().tokenizer.encode(written))
    response = respond(f"{written} and more{END}", tools=FUNCTIONS, max_output_tokens=count)
    assert summary(response) == expected
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})


def test_an_empty_answer_is_an_empty_message():
    assert summary(respond(END)) == [("message", "completed", "")]


def test_a_failure_ends_the_stream():
    server = scripted()
    *_, last = server.writes([*server.tokenizer.encode("Well"), Refusal(500, "It broke.")]).events({"input": "hi"})
    assert (last["type"], last["response"]["error"]["message"]) == ("response.failed", "It broke.")
    assert summary(last["response"]) == [("message", "incomplete", "Well")]


def test_input_items_make_the_prompt_of_the_same_chat():
    output = respond(f"<think>Hm</think>Well{CALL}{END}", tools=FUNCTIONS)["output"]
    asked = [{"role": "developer", "content": "Use metres."}]
    asked.append({"type": "message", "role": "user", "content": [{"type": "input_text", "text": "hi"}]})
    result = {"type": "function_call_output", "call_id": output[2]["call_id"], "output": "rain"}
    items = [*asked, *output, result, {"role": "assistant", "content": "Wet."}, {"role": "user", "content": "Thanks"}]
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [{"role": "system", "content": "Be brief."}, asked[0], {"role": "user", "content": "hi"}]
    messages += [{"role": "assistant", "content": "Well", "reasoning_content": "Hm", "tool_calls": [call]}]
    messages += [{"role": "tool", "tool_call_id": "1", "content": "rain"}, *items[-2:]]
    body = {"input": items, "instructions": "Be brief.", "tools": FUNCTIONS, "reasoning": {"effort": "low"}}
    chat = {"messages": messages, "tools": TOOLS, "reasoning_effort": "low"}
    assert prompt_of("/v1/responses", body) == prompt_of("/v1/chat/completions", chat)


@pytest.mark.parametrize("kept", ["content", "summary", "encrypted_content"])
def test_reasoning_comes_back_in_any_of_its_forms(kept):
    asked = {"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"]}
    reasoning, message = respond(f"<think>Höm</think>Well{END}", **asked)["output"]
    items = [{"type": "reasoning", "summary": [], kept: reasoning[kept]}, message]
    assert "assistant\nHömWell" in prompt_of("/v1/responses", {"input": items})


def test_structured_output_and_tool_choice_are_enforced():
    text = {"format": {"type": "json_schema", "name": "place", "schema": CITY, "strict": True}}
    response = respond(f'{{"city": "Oslo"}}{END}', text=text)
    assert summary(response) == [("message", "completed", '{"city": "Oslo"}')] and response["text"] == text
    named = {"type": "function", "name": "weather"}
    for choice in ("required", named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        assert respond(CALL + END, tools=FUNCTIONS, tool_choice=choice)["output"][0]["name"] == "weather"
    strict = [FUNCTIONS[0] | {"strict": True}]
    for written, body in [("Hi", {"text": text}), ("Hi", {"tool_choice": named}), (CALL.replace("O", "A"), {})]:
        with pytest.raises(Refusal, match="grammar forbids"):
            respond(written + END, tools=strict, **body)


def test_a_response_is_valid_though_its_request_left_out_a_name_or_a_description():
    text, tools = {"format": {"type": "json_schema", "schema": {}}}, [{"type": "namespace", "name": "met"}]
    assert respond(f"1{END}", text=text, tools=tools)["status"] == "completed"


def test_a_function_in_a_namespace():
    tools = [{"type": "namespace", "name": "met", "description": "Forecasts.", "tools": FUNCTIONS}]
    (call,) = respond(CALL.replace("weather", "met.weather") + END, tools=tools)["output"]
    assert (call["namespace"], call["name"]) == ("met", "weather")
    assert prompt_of("/v1/responses", {"input": [call], "tools": tools}).count('"met.weather"') == 2


def test_log_probabilities_are_those_of_the_text():
    asked = {"include": ["message.output_text.logprobs"], "top_logprobs": 1}
    _, message = respond(f"<think>Hm</think>\n\na é{END}", **asked)["output"]
    logprobs = message["content"][0]["logprobs"]
    assert bytes(byte for entry in logprobs for byte in entry["bytes"]).decode() == "a é"
    assert all(len(entry["top_logprobs"]) == 1 for entry in logprobs)


def test_sampling_and_the_end_user_are_those_of_a_chat():
    server, shared = scripted().writes(END), {"temperature": 0.5, "top_k": 3, "seed": 1, "user": "ada"}
    server.post("/v1/responses", {"input": "hi", **shared})
    server.post("/v1/chat/completions", {"messages": [{"role": "user", "content": "hi"}], **shared})
    ours, chats = server.model.jobs[-2:]
    assert (ours.sampling, ours.cache_salt) == (chats.sampling, chats.cache_salt) and ours.sampling.top_k == 3


def test_every_field_of_openais_client_is_read_ignored_or_refused():
    fields = response_create_params.ResponseCreateParamsStreaming.__annotations__.keys()
    assert summary(respond(f"a{END}", **dict.fromkeys(fields - {"input", "model", "stream"})))
    for name in fields - {*ResponsesBody.model_fields, *ResponsesBody.IGNORED}:
        with pytest.raises(Refusal, match=f"`{name}="):
            respond(END, **{name: "something"})


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"store": True}, "store"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"tools": [{"type": "web_search"}]}, "tools.0"),
        ({"tools": [FUNCTIONS[0] | {"defer_loading": True}]}, "tools.0.defer_loading"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice"),
        ({"tool_choice": TOOLS[0], "tools": FUNCTIONS}, "tool_choice"),
        ({"include": ["file_search_call.results"]}, "include.0"),
        ({"reasoning": {"summary": "concise"}}, "reasoning.summary"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format.schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"$ref": "a.json"}}}}, "text.format"),
        ({"input": []}, "input"),
        ({"input": [{"id": "msg_1"}]}, "input.0.type"),
        ({"input": [{"type": "web_search_call", "id": "a"}]}, "input.0.type"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input.0.content.0.type"),
        ({"input": [{"type": "reasoning", "encrypted_content": "gAAAAABo-_"}]}, "input.0.encrypted_content"),
        ({"input": [{"type": "function_call", "name": "f", "arguments": "{}"}]}, "input.0.call_id"),
        ({"instructions": "a", "input": [{"role": "critic", "content": "b"}]}, "input.0"),
        ({"max_output_tokens": 1 << 20}, "input"),
    ],
)
def test_what_cant_be_served_is_refused_by_its_own_name(body, param):
    with pytest.raises(Refusal) as refusal:
        respond(END, **body)
    assert (refusal.value.status, refusal.value.param) == (400, param)
    assert "messages" not in refusal.value.message
