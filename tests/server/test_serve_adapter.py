"""One server for the module, with a routed adapter and a key."""

import runpy
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from tiny import adapt

from peft_adafuse import record_routing

openai = pytest.importorskip("openai")
import httpx2  # noqa: E402
from running import BOOLEAN, CONTEXT, SMALL_CACHE, alone, save_base, serving, tiny_base, tokenizer, wait_until  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("serve an adapter")]
KEY, NAMES, MOST_REQUESTS = "s3cret", ["sql", "org/bash {v2}", "数学", "base"], 20
SITE = "https://site.example"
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
    with serving(folder / "adapter", *SMALL_CACHE, *limits, "--allow-origin", f"{SITE}/", key=KEY) as server:
        yield server


@pytest.fixture(autouse=True)
def idle(server):
    """No test meets the streams that another has just hung up on."""
    server.wait_until_idle()


def test_it_says_what_it_serves(server):
    assert [entry.id for entry in server.client.models.list()] == ["auto", "base", *NAMES[:3]]
    assert server.client.models.retrieve(NAMES[1]).id == NAMES[1]
    for note in ("4 experts", "in float32 on cpu", "without CUDA graphs", f"may have {CONTEXT} tokens"):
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
    assert server.ask("w7", 12, "auto", temperature=2, extra_body={"min_p": 1}) == greedy
    repeating = server.ask("w7", 30, "auto", extra_body={"repetition_penalty": 2})
    assert repeating == alone(model, "w7", 30, repetition_penalty=2.0)

    def penalise(ids, scores):
        counts = ids[0, 1:].bincount(minlength=scores.shape[-1])
        return scores + 0.5 * counts - 1.5 * (counts > 0)

    penalised = server.ask("w7", 30, "auto", frequency_penalty=-0.5, presence_penalty=1.5)
    assert penalised == alone(model, "w7", 30, logits_processor=[penalise]) != alone(model, "w7", 30)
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
    _, events = server.post(
        {"prompt": "w7", "max_tokens": 2, "stream": True, "stream_options": {"include_usage": True}}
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
    ({"prompt": [7, 98]}, "token 98"),
    ({"prompt": "w7 " * CONTEXT}, "4096 tokens"),
    ({"max_tokens": CONTEXT}, "together"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"temperature": -1}, "temperature"),
    ({"logit_bias": {"98": 1}}, "0 to 97"),
    ({"best_of": 2}, "best_of=2"),
    ({"response_format": {**BOOLEAN, "json_schema": {"schema": {"type": "bool"}}}, "stream": True}, "schema can't"),
    ({"response_format": {"type": "json_object"}}, "can't follow the schema"),
    ({"generation_config": '{"custom_generate": "org/repo"}'}, "generation_config"),
    ({"experts": {"sql": 1e30}}, "experts.sql"),
    ({"experts": ["sql"]}, "experts"),
    ({"model": "sql", "experts": {"数学": 1}}, "chooses otherwise"),
    ({"messages": []}, "messages"),
    ({"messages": [{"content": "w7"}]}, "role"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, "content"),
    ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "prompt can't be made"),
    ({"messages": [USER], "chat_template_kwargs": {"chat_template": "w7"}}, "chat_template"),
    ({"messages": [USER], "response_format": {"type": "yaml"}}, "response_format"),
]


@pytest.mark.parametrize(("body", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_bad_requests_name_the_cause(server, body, cause):
    chat = isinstance(body, dict) and "messages" in body
    body = {"prompt": "w7", **body} if isinstance(body, dict) and not chat else body
    status, message = server.post(body, "/v1/chat/completions" if chat else "/v1/completions")
    assert status == 400 and cause in message


def test_a_page_of_an_allowed_origin_can_call_and_read_refusals(server):
    def ask(method, origin, **headers):
        headers = {"origin": origin, **{name.replace("_", "-"): value for name, value in headers.items()}}
        body = {"prompt": "w7", "max_tokens": 1, "stream": True}
        response = httpx2.request(method, f"{server.url}/v1/completions", headers=headers, json=body, trust_env=False)
        return response.status_code, response.headers.get("access-control-allow-origin")

    preflight = {
        "access_control_request_method": "POST",
        "access_control_request_headers": "authorization,x-stainless-os",
    }
    assert ask("OPTIONS", SITE, **preflight) == ask("POST", SITE, authorization=f"Bearer {KEY}") == (200, SITE)
    assert ask("POST", SITE) == (401, SITE)
    assert ask("OPTIONS", "https://other.example", **preflight) == (400, None)


def test_the_responses_api_gives_what_a_chat_does(server):
    request = {"model": "auto", "input": "w7 w8", "max_output_tokens": 6}
    whole = server.client.responses.create(**request)
    deltas = [
        event.delta for event in server.client.responses.create(**request, stream=True) if hasattr(event, "delta")
    ]
    assert whole.output_text == "".join(deltas) == server.ask("w7 w8", 6, "auto", chat=True)
    assert sum(whole.experts.values()) == pytest.approx(1, abs=1e-3)


def test_every_route_but_health_needs_the_key(server):
    for path, body in (
        ("/v1/models", None),
        ("/v1/completions", {"prompt": "w7"}),
        ("/docs", None),
        ("/metrics", None),
        ("/health/", None),
    ):
        assert [server.post(body, path, key)[0] for key in ("", KEY[:-1], "é")] == [401] * 3
    assert server.post(None, "/health", "")[0] == 200
    for path in ("/load_model", "/reset", "/v1/embeddings", "/v1/load_lora_adapter", "/v1/unload_lora_adapter"):
        assert server.post({"model": "org/repo"}, path)[0] == 404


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
    assert routed == f"auto: {' ' + alone(model, 'w7', 8)!r}"
    assert mixed.endswith(alone(model, "w4 w7 w5", 8, experts=dict.fromkeys(NAMES[1:3], 0.5)))


def test_a_full_queue_refuses_until_clients_hang_up(server):
    hung_up = server.metrics()["requests_total 499"] + MOST_REQUESTS
    streams = [server.endless("auto") for _ in range(MOST_REQUESTS)]
    assert server.post({"prompt": "w7"})[0] == 429 and server.post(None, "/health")[0] == 200
    busy = server.metrics()
    assert busy["requests_running"] + busy["requests_waiting"] == MOST_REQUESTS and busy["cache_pages_used"] > 0
    for stream in streams:
        stream.close()
    wait_until(lambda: server.metrics()["requests_total 499"] == hung_up)
    server.wait_until_idle()
    assert server.metrics()["steps_total"] - busy["steps_total"] < CONTEXT / 2
    assert server.post({"prompt": "w7", "max_tokens": 2})[0] == 200


def test_each_prompt_gets_n_choices_with_seeds_of_their_own(server, model):
    request = {"model": "sql", "prompt": [[7, 8], [9]], "n": 2, "max_tokens": 12}
    greedy = server.client.completions.create(**request)
    expected = [f" {alone(model, prompt, 12, experts='sql')}" for prompt in ("w7 w8", "w7 w8", "w9", "w9")]
    assert [(choice.index, choice.text) for choice in greedy.choices] == list(enumerate(expected))
    assert (greedy.usage.prompt_tokens, greedy.usage.completion_tokens) == (3, 48)
    whole = [choice.text for choice in server.client.completions.create(**request, temperature=1, seed=5).choices]
    streamed = [""] * 4
    for chunk in server.client.completions.create(**request, temperature=1, seed=5, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == whole and len(set(whole)) == 4


@pytest.mark.parametrize("new", [0, 3])
def test_log_probabilities_are_the_models(server, model, new):
    choice = server.client.completions.create(model="auto", prompt="w7 w8 w9", max_tokens=new, echo=True, logprobs=2)
    text, scores = choice.choices[0].text, choice.choices[0].logprobs
    ids = torch.tensor(tokenizer().encode(text))
    expected = model(ids[None]).logits[0, :-1].log_softmax(-1).detach()
    assert text.startswith("w7 w8 w9") and len(ids) == 3 + new and "".join(scores.tokens) == text
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    assert scores.token_logprobs[1:] == pytest.approx(expected.gather(1, ids[1:, None])[:, 0].tolist(), abs=1e-4)
    for top, (values, tokens) in zip(scores.top_logprobs[1:], zip(*expected.topk(2), strict=True), strict=True):
        assert [top[f" {word}"] for word in tokenizer().convert_ids_to_tokens(tokens)] == pytest.approx(
            values, abs=1e-4
        )


@pytest.mark.parametrize("stream", [False, True])
def test_a_routed_answer_says_who_wrote_it(server, model, stream):
    with record_routing(model) as record:
        alone(model, "w7", 12)
    expected = torch.zeros(len(NAMES)).index_add(0, record.ids.flatten(), record.weights.flatten()) / 12
    before = server.metrics()
    answer = server.client.completions.create(model="auto", prompt="w7", max_tokens=12, stream=stream)
    assert (list(answer)[-1] if stream else answer).experts == pytest.approx(
        dict(zip(NAMES, expected.tolist(), strict=True)), abs=1e-4
    )
    counted = [server.metrics()[key := f"expert_tokens_total {name}"] - before[key] for name in NAMES]
    assert counted == pytest.approx(12 * expected, abs=1e-3)
    assert not hasattr(server.client.completions.create(model="sql", prompt="w7", max_tokens=1), "experts")


@pytest.mark.parametrize("field", ["cache_salt", "user", "safety_identifier"])
def test_prefixes_are_shared_only_by_one_end_user_and_the_metrics_count_them(server, field):
    def ask(salt):
        request = {"model": "auto", "prompt": "w11 w12 " * 40, "max_tokens": 2, "extra_body": {field: salt}}
        return server.client.completions.create(**request)

    before = server.metrics()
    answers = [ask("ours"), ask("ours"), ask("theirs")]
    assert [answer.usage.prompt_tokens_details.cached_tokens for answer in answers] == [0, 64, 0]
    added = server.metrics() - before
    assert [added[f"{name}_tokens_total"] for name in ("prompt", "completion", "prefix_hit")] == [240, 6, 64]
    assert added["time_to_first_token_seconds_count"] == added["time_per_output_token_seconds_count"] == 3
    (line,) = (line for line in server.log.splitlines() if answers[0].id in line)
    assert " 200 " in line and "80 + 2 tokens" in line and "w11" not in server.log and "ours" not in line
