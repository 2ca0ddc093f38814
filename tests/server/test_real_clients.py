"""`openai`'s helpers and `lm-eval`, on a random chat model that can spell any text."""

import json
from typing import Literal

import pytest
from tiny import adapt, base_model

openai = pytest.importorskip("openai")
from pydantic import BaseModel  # noqa: E402
from running import SMALL_CACHE, serving  # noqa: E402
from scripted import HI, chat_tokenizer  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("real clients")]
NO_REASONING = {"extra_body": {"chat_template_kwargs": {"cue": "<think></think>"}}}


class Weather(BaseModel):
    """The weather in a city."""

    city: Literal["Oslo", "Köln"]
    rainy: bool


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="module")
def model(folder):
    tokenizer = chat_tokenizer()
    base = base_model("qwen3", vocab_size=len(tokenizer) + 9, eos_token_id=tokenizer.eos_token_id)
    base.save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    (model := adapt(base)).save_pretrained(folder / "adapter")
    return model


@pytest.fixture(scope="module")
def server(folder, model):
    with serving(folder / "adapter", "--base", folder / "base", *SMALL_CACHE) as server:
        yield server


def test_parse_whole_and_streamed(server):
    request = {"model": "auto", "messages": HI, "response_format": Weather, "n": 3, "temperature": 1, "seed": 0}
    whole = server.client.chat.completions.parse(**request, **NO_REASONING)
    with server.client.chat.completions.stream(**request, **NO_REASONING) as stream:
        streamed = stream.get_final_completion()
    parsed = [choice.message.parsed for choice in whole.choices]
    assert [type(value) for value in parsed] == [Weather] * 3
    assert [choice.message.parsed for choice in streamed.choices] == parsed


def test_a_tool_calls_round_trip(server):
    tools = [openai.pydantic_function_tool(Weather)]
    options = {"model": "auto", "tools": tools, **NO_REASONING}
    asked = server.client.chat.completions.parse(
        messages=HI, tool_choice="required", parallel_tool_calls=False, **options
    )
    (call,) = (message := asked.choices[0].message).tool_calls
    assert asked.choices[0].finish_reason == "tool_calls" and type(call.function.parsed_arguments) is Weather
    result = {"role": "tool", "tool_call_id": call.id, "content": "12 degrees"}
    told = server.client.chat.completions.create(messages=[*HI, message, result], max_tokens=1, **options)
    function = {"name": "Weather", "arguments": json.loads(call.function.arguments)}
    chat = [
        *HI,
        {"role": "assistant", "content": "", "tool_calls": [{"function": function}]},
        result | {"name": "Weather"},
    ]
    expected = chat_tokenizer().apply_chat_template(chat, tools=tools, cue="<think></think>")["input_ids"]
    assert told.usage.prompt_tokens == len(expected)


def test_the_longest_chain_of_references_doesnt_overflow_the_stack(server):
    links = {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(200)}
    for _ in range(28):
        links = {name: {"items": link} for name, link in links.items()}
    schema = {"schema": {"$defs": {**links, "200": {}}, "$ref": "#/$defs/0"}}
    body = {"prompt": "a", "max_tokens": 4, "response_format": {"type": "json_schema", "json_schema": schema}}
    assert server.post(body)[0] == server.post(None, "/health")[0] == 200


def test_lm_evals_scores_equal_those_in_process(server, folder, model):
    pytest.importorskip("lm_eval")
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    pairs = [("The capital of Norway is", " Oslo"), ("Zwei Füchse:", " 🦊🦊"), ("a" * 150, "b"), ("1 + 1 =", " 2")]
    requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]
    options = {"tokenizer": str(folder / "base"), "tokenizer_backend": "huggingface", "batch_size": 3}
    remote = LocalCompletionsAPI(f"{server.url}/v1/completions", model="auto", **options).loglikelihood(requests)
    local = HFLM(model, tokenizer=str(folder / "base"), backend="causal", device="cpu").loglikelihood(requests)
    assert [score for score, _ in remote] == pytest.approx([score for score, _ in local], abs=1e-3)
    assert [greedy for _, greedy in remote] == [greedy for _, greedy in local]
