"""One server for the module, with a routed adapter and a key."""

import json
import os
import runpy
import signal
import socket
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from tiny import adapt

openai = pytest.importorskip("openai")
from running import CONTEXT, SMALL_CACHE, alone, save_base, serving, tiny_base  # noqa: E402

pytestmark = pytest.mark.xdist_group("serve an adapter")
KEY, NAMES, MOST_REQUESTS = "s3cret", ["sql", "org/bash {v2}", "数学", "base"], 20
MIX = {"sql": 0.5, "数学": -0.25, "base": 1}
CHOICES = [("auto", None), ("base", {}), *((name, name) for name in NAMES[:3]), ("auto", MIX)]


@pytest.fixture(scope="module")
def model():
    return adapt(tiny_base(eos_token_id=None), expert_names=NAMES)


@pytest.fixture(scope="module")
def server(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("served")
    model.peft_config["default"].base_model_name_or_path = save_base(folder / "base")
    model.save_pretrained(folder / "adapter")
    limits = ("--max-requests", MOST_REQUESTS, "--max-body-bytes", 50_000)
    with serving(folder / "adapter", *SMALL_CACHE, *limits, key=KEY) as server:
        yield server


def post(server, body, path="/v1/completions", key=KEY):
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    request = urllib.request.Request(server.url + path, data, {"Authorization": f"Bearer {key}"})
    try:
        with urllib.request.urlopen(request, timeout=60) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)["error"]["message"]


def test_it_says_what_it_serves(server):
    assert [entry.id for entry in server.client.models.list()] == ["auto", "base", *NAMES[:3]]
    assert server.client.models.retrieve(NAMES[1]).id == NAMES[1]
    for note in ("4 experts", "in float32 on cpu", "lone request decodes on PyTorch", "use continuous batching"):
        assert note in server.log
    assert "'base' can be had only through `experts`" in server.log and "Warning: anyone" not in server.log


def test_sixteen_concurrent_requests_each_get_what_generate_gives_alone(server, model):
    def check(index):
        (name, experts), chat = CHOICES[index % len(CHOICES)], index % 4 < 2
        prompt, new = " ".join(f"w{10 + (7 * index + n) % 80}" for n in range(1 + 5 * index)), 20 + index
        extra = {"experts": MIX} if experts is MIX else {}
        answer = server.ask(prompt, new, name, chat=chat, stream=index % 2 == 0, temperature=0, extra_body=extra)
        return answer, (f"w4 {prompt} w5" if chat else prompt, new), experts

    with ThreadPoolExecutor(16) as threads:
        results = list(threads.map(check, range(16)))
    for answer, request, experts in [*results, *map(check, range(6))]:
        assert answer == alone(model, *request, experts=experts)


@pytest.mark.parametrize("busy", [False, True])
def test_sampling_options_hold_alone_and_beside_a_batch(server, model, busy):
    streams = [server.endless("sql", temperature=1) for _ in range(2 * busy)]
    greedy = alone(model, "w7", 12)
    assert server.ask("w7", 12, "auto", temperature=2, extra_body={"top_k": 1}) == greedy
    assert server.ask("w7", 12, "auto", temperature=2, top_p=0) == greedy
    assert server.ask("w7", 12, "auto", temperature=1e-30) == greedy
    assert len({server.ask("w7", 12, "auto", temperature=1) for _ in range(3)} - {greedy}) == 3
    seeded = [server.ask("w7", 120, "auto", temperature=1, seed=seed) for seed in (1, 1, 2)]
    assert seeded[0] == seeded[1] != seeded[2]
    assert server.ask("w7", 3, "auto", logit_bias={"33": 100}) == "w33 w33 w33"
    assert server.ask("w7", 30, "auto", frequency_penalty=1) == alone(model, "w7", 30, repetition_penalty=2.0)
    for stream in streams:
        stream.close()


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("stream", [False, True])
def test_stop_strings_are_left_out(server, model, chat, stream):
    whole = alone(model, "w4 w7 w5" if chat else "w7", 12)
    stop = whole[13:21]
    answer = server.ask("w7", 12, "auto", chat=chat, stream=stream, stop=[stop, whole[:6] + "?"])
    assert answer == whole[: whole.index(stop)]
    assert server.ask("w7", 12, "auto", chat=chat, stream=stream, stop=whole[-2:] + "?") == whole


def test_usage_finish_reasons_and_the_end_of_a_stream(server, model):
    messages = [{"role": "user", "content": [{"type": "text", "text": "w7"}]}]
    variables = {"chat_template_kwargs": {"cue": "w6 w6"}}
    answer = server.client.chat.completions.create(
        model="sql", messages=messages, max_completion_tokens=4, n=1, user="me", extra_body=variables
    )
    assert answer.choices[0].message.content == alone(model, "w4 w7 w6 w6", 4, experts="sql")
    assert (answer.model, answer.choices[0].finish_reason, answer.usage.total_tokens) == ("sql", "length", 8)
    assert server.client.completions.create(model="sql", prompt="w7", stop=" ").choices[0].finish_reason == "stop"
    _, events = post(
        server, {"prompt": "w7", "max_tokens": 2, "stream": True, "stream_options": {"include_usage": True}}
    )
    assert '"total_tokens":3' in events and events.endswith("data: [DONE]\n\n")


@pytest.mark.parametrize("name", ["sqll", "org/repo", "/etc", "<b>"])
@pytest.mark.parametrize("field", ["model", "experts"])
def test_an_unknown_name_gets_openais_error(server, name, field):
    with pytest.raises(openai.NotFoundError) as refusal:
        server.ask("w7", 2, "auto", stream=True, extra_body={field: name})
    assert (refusal.value.code, refusal.value.param) == ("model_not_found", field)
    assert name in refusal.value.body["message"]


USER = {"role": "user", "content": "w7"}
REFUSED = [
    (b"{", "Invalid JSON"),
    (b"[]", "The body"),
    (b'{"prompt": "\\ud800"}', "Invalid JSON"),
    (b'{"prompt": "w7", "experts": {"sql": NaN}}', "experts.sql"),
    ({"prompt": ""}, "no tokens"),
    ({"prompt": ["w7"]}, "prompt"),
    ({"prompt": "w7 " * CONTEXT}, "4096 tokens"),
    ({"max_tokens": CONTEXT}, "together"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"temperature": -1}, "temperature"),
    ({"logit_bias": {"96": 1}}, "0 to 95"),
    ({"stop": [""]}, "stop"),
    ({"n": 2}, "n=2"),
    ({"logprobs": 0}, "logprobs"),
    ({"generation_config": '{"custom_generate": "org/repo"}'}, "generation_config"),
    ({"experts": {"sql": 1e30}}, "experts.sql"),
    ({"experts": ["sql"]}, "experts"),
    ({"model": "sql", "experts": {"数学": 1}}, "chooses otherwise"),
    ({"messages": []}, "messages"),
    ({"messages": [{"content": "w7"}]}, "role"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, "content"),
    ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "prompt can't be made"),
    ({"messages": [USER], "chat_template_kwargs": {"chat_template": "w7"}}, "chat_template"),
    ({"messages": [USER], "response_format": {"type": "json_object"}}, "response_format"),
]


@pytest.mark.parametrize(("body", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_bad_requests_name_the_cause(server, body, cause):
    chat = isinstance(body, dict) and "messages" in body
    body = {"prompt": "w7", **body} if isinstance(body, dict) and not chat else body
    status, message = post(server, body, "/v1/chat/completions" if chat else "/v1/completions")
    assert status == 400 and cause in message


def test_every_route_but_health_needs_the_key(server):
    for path, body in (
        ("/v1/models", None),
        ("/v1/completions", {"prompt": "w7"}),
        ("/docs", None),
        ("/health/", None),
    ):
        assert [post(server, body, path, key)[0] for key in ("", KEY[:-1], "é")] == [401] * 3
    assert post(server, None, "/health", "")[0] == 200
    assert {post(server, {"model": "org/repo"}, path)[0] for path in ("/load_model", "/reset", "/v1/responses")} == {
        404
    }


@pytest.mark.parametrize(
    "rest", ["Content-Length: 50001\r\n\r\n", f"Transfer-Encoding: chunked\r\n\r\nC351\r\n{'x' * 50001}"], ids=len
)
def test_a_large_body_is_refused_before_it_ends(server, rest):
    with socket.create_connection(("127.0.0.1", server.port), timeout=10) as connection:
        connection.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n{rest}".encode()
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_the_tutorials_client(server, model, monkeypatch, capsys):
    monkeypatch.setenv("ADAFUSE_API_KEY", KEY)
    monkeypatch.setattr("sys.argv", ["client", "--url", f"{server.url}/v1", "--prompt", "w7"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "http_client.py"))
    routed, *_, mixed = capsys.readouterr().out.splitlines()
    assert routed == f"auto: {alone(model, 'w7', 8)!r}"
    assert mixed.endswith(alone(model, "w4 w7 w5", 8, experts=dict.fromkeys(NAMES[1:3], 0.5)))


def test_a_full_queue_refuses_until_clients_hang_up(server):
    streams = [server.endless("auto") for _ in range(MOST_REQUESTS)]
    assert post(server, {"prompt": "w7"})[0] == 429 and post(server, None, "/health")[0] == 200
    for stream in streams:
        stream.close()
    time.sleep(1)
    assert post(server, {"prompt": "w7", "max_tokens": 2})[0] == 200
    before = sum(sum(member.cpu_times()[:2]) for member in server.family)
    time.sleep(1)
    assert sum(sum(member.cpu_times()[:2]) for member in server.family) - before < 0.15


def test_sigterm_finishes_what_is_in_flight(server, model):
    """It ends the module's server, so it comes last."""
    streams = [server.client.completions.create(model=n, prompt="w7", max_tokens=300, stream=True) for n in NAMES[:2]]
    os.killpg(server.process.pid, signal.SIGTERM)
    for name, stream in zip(NAMES, streams, strict=False):
        assert "".join(chunk.choices[0].text for chunk in stream) == alone(model, "w7", 300, experts=name)
    assert server.ended() == 0 and "Traceback" not in server.log
