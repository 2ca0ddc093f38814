"""The routes that need no model, and who may call any of them."""

import json

import pytest

pytest.importorskip("openai")
from scripted import END, HI, TOOLS, Scripted, byte_level, scripted
from tokenizers import processors
from transformers import PreTrainedTokenizerFast

from peft_adafuse.server.errors import Refusal
from peft_adafuse.server.origins import read_origin


def post(path, server=None, **body):
    return json.loads((server or scripted()).post(path, body))


def test_tokenize_gives_the_prompt_that_a_chat_would_get():
    server, chat = scripted().writes(END), {"messages": HI, "tools": TOOLS, "reasoning_effort": "low"}
    server.post("/v1/chat/completions", chat)
    tokens = server.model.jobs[-1].prompt
    assert post("/tokenize", **chat) == {
        "count": len(tokens),
        "max_model_len": 1 << 17,
        "tokens": tokens,
        "token_strs": None,
    }
    assert post("/detokenize", tokens=tokens) == {"prompt": server.prompt}


def test_only_a_prompt_gets_the_tokenizers_special_tokens_by_default():
    (core := byte_level()).add_special_tokens(["<s>"])
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 256)])
    template = "{{ messages[0].content }}{{ '>' if add_generation_prompt }}"
    server = Scripted(tokenizer=PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<s>", chat_template=template))

    def pieces(**body):
        return "|".join(post("/tokenize", server, return_token_strs=True, model=None, **body)["token_strs"])

    assert (pieces(prompt="hi"), pieces(prompt="hi", add_special_tokens=False)) == ("<s>|h|i", "h|i")
    assert (pieces(messages=HI), pieces(messages=HI, add_generation_prompt=False)) == ("h|i|>", "h|i")
    assert pieces(messages=HI, add_special_tokens=True) == "<s>|h|i|>"


@pytest.mark.parametrize(
    ("path", "body", "status", "param"),
    [
        ("/tokenize", {}, 400, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": HI}, 400, "prompt"),
        ("/tokenize", {"messages": HI, "chat_template": "{{ 1 }}"}, 400, "chat_template"),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404, "model"),
        ("/detokenize", {"tokens": [1 << 40]}, 400, "tokens"),
        ("/detokenize", {"tokens": [-1]}, 400, "tokens.0"),
    ],
)
def test_a_bad_request_for_tokens(path, body, status, param):
    with pytest.raises(Refusal) as refusal:
        post(path, **body)
    assert (refusal.value.status, refusal.value.param) == (status, param)


@pytest.mark.parametrize(
    ("path", "status"), [("/v1/embeddings", 404), ("/v1/responses/resp_1", 404), ("/tokenize", 405)]
)
def test_an_unknown_route_names_those_that_exist(path, status):
    response = scripted().http.get(path)
    message = response.json()["error"]["message"]
    assert response.status_code == status
    assert all(route in message for route in ("POST /v1/chat/completions", "POST /v1/responses", "GET /health"))


@pytest.mark.parametrize(
    ("options", "headers", "status"),
    [
        ({}, {}, 200),
        ({}, {"origin": "https://site.example"}, 403),
        ({}, {"origin": "null"}, 403),
        ({}, {"origin": "http://127.0.0.1:3000"}, 403),
        ({}, {"origin": "http://site.example:8000", "host": "site.example:8000"}, 403),
        ({}, {"origin": "http://[", "host": "["}, 403),
        ({}, {"origin": "http://127.0.0.1:8000"}, 200),
        ({"origins": ("https://site.example",)}, {"origin": "https://site.example"}, 200),
        ({"origins": ("https://site.example",)}, {"origin": "https://site.example.net"}, 403),
        ({"origins": ("*",)}, {"origin": "https://site.example"}, 200),
        ({"key": "k"}, {"origin": "https://site.example"}, 401),
        ({"key": "k"}, {"origin": "https://site.example", "authorization": "Bearer k"}, 200),
    ],
)
def test_another_sites_post_is_refused_before_it_runs(options, headers, status):
    server, body = Scripted(**options).writes(END), json.dumps({"model": "base", "prompt": "a"})
    response = server.http.post("/v1/completions", content=body, headers={"content-type": "text/plain", **headers})
    assert (response.status_code, len(server.model.jobs)) == (status, status == 200)


def test_an_origin_is_read_as_a_browser_sends_it():
    given = ["HTTPS://Site.Example:443/", "http://localhost:3000", "http://[::1]:80", "https://bücher.example"]
    sent = ["https://site.example", "http://localhost:3000", "http://[::1]", "https://xn--bcher-kva.example"]
    assert [*map(read_origin, given)] == sent
    for text in ("site.example", "localhost:3000", "https://site.example/app", "https://*.example", "null"):
        with pytest.raises(ValueError, match="isn't an origin"):
            read_origin(text)
