"""The model `auto` under a turn router, over a mixture and over a pool."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from loras import stock
from tasks import ROLES_TEMPLATE, chat, chat_inputs, chat_tokenizer, examples
from tiny import base_model

from peft_adafuse import fit_router, from_loras

openai = pytest.importorskip("openai")
from running import SMALL_CACHE, serving  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("serve by turn")]
TOKENIZER = chat_tokenizer(ROLES_TEMPLATE)


@pytest.fixture(scope="module", params=["mixture", "pool"])
def server(request, tmp_path_factory, task_loras):
    root = tmp_path_factory.mktemp("served")
    base_model().save_pretrained(root / "base")
    TOKENIZER.save_pretrained(root / "base")
    loras = {name: shutil.copytree(folder, root / name) for name, folder in task_loras.items()}
    model = from_loras(base_model(), {name: loras[name] for name in "abc"})
    fit_router(model, {**examples(*"abc"), None: ["w3 w4 w90 w91", "w91 w4 w3 w92", "w92 w90 w3"]}, tokenizer=TOKENIZER)
    model.save_pretrained(root / "mixture")
    pooled = ["--lora", *(f"{n}={loras[n]}" for n in "abc"), "--lora-root", root, "--max-resident", 2, "--router"]
    with serving(
        "--base", root / "base", *SMALL_CACHE, *pooled * (request.param == "pool"), root / "mixture"
    ) as server:
        server.is_pool = request.param == "pool"
        yield server


def ask(server, messages, **fields):
    answer = server.client.chat.completions.create(model="auto", messages=messages, max_tokens=4, extra_body=fields)
    return answer.choices[0].message.content, {name: share for name, share in answer.experts.items() if share}


def expected(task_loras, name, messages):
    model = base_model() if name is None else stock(task_loras[name])
    text = TOKENIZER.decode(model.generate(**chat_inputs(messages), max_new_tokens=4)[0, -4:], skip_special_tokens=True)
    return text, {name: 1} if name else {}


def test_each_chat_gets_its_lora_and_is_told_so(server, task_loras):
    chats = {"a": chat("system:b", "a"), "b": chat("a", "assistant:a", "b"), "c": chat("c", "assistant:c", "tool:a")}
    chats[None] = [{"role": "user", "content": "w4 w3 w91 w90"}]
    before = server.metrics()
    with ThreadPoolExecutor(8) as clients:
        answers = list(clients.map(lambda messages: ask(server, messages), [*chats.values()] * 2))
    assert answers == [expected(task_loras, *pair) for pair in chats.items()] * 2
    added = server.metrics() - before
    assert [added[f"expert_tokens_total {name}"] for name in "abc"] == [8] * 3
    assert (added["base_tokens_total"], added["abstentions_total"]) == (8, 2)


def test_each_prompt_of_a_completion_is_routed(server):
    prompts = [chat_inputs(chat("c", "assistant:c", "a")).input_ids[0].tolist(), *[chat("b")[0]["content"]] * 3]
    answer = server.client.completions.create(model="auto", prompt=prompts, max_tokens=2)
    assert answer.experts == {"a": 0.25, "b": 0.75, "c": 0} and answer.model == "auto"


def test_a_request_may_limit_the_choice(server, task_loras):
    assert ask(server, chat("a"), experts=["a", "c"]) == expected(task_loras, "a", chat("a"))
    assert "a" not in ask(server, chat("a"), experts=["b", "c"])[1]
    for fields, status in (({"experts": ["x"]}, 404), ({"experts": []}, 400), ({"experts": ["a"], "model": "a"}, 400)):
        assert server.post({"prompt": "w7", **fields})[0] == status


def test_a_faint_expert_counts_as_faint(server):
    before = server.metrics()
    server.ask("w7", 10, "base", extra_body={"experts": {"a": 0.01}})
    added = server.metrics() - before
    assert (added["expert_tokens_total a"], added["base_tokens_total"]) == pytest.approx((0.1, 9.9))


def test_loras_come_and_go(server, task_loras):
    if not server.is_pool:
        pytest.skip("only a pool loads LoRAs")

    def load(name, **fields):
        return server.post({"lora_name": name, "lora_path": name, **fields}, "/v1/load_lora_adapter")

    server.post({"lora_name": "a"}, "/v1/unload_lora_adapter")
    assert "a" not in ask(server, chat("a"))[1]
    assert load("a")[0] == load("d")[0] == 200 and ask(server, chat("a"))[1] == {"a": 1}
    assert "d" not in ask(server, chat("d"))[1] and server.post({"prompt": "w7", "experts": ["d"]})[0] == 400
    status, message = load("d", examples=[{"colour": "red"}])
    assert status == 400 and "example 1" in message
    assert load("d", examples=examples("d")["d"])[0] == 200
    assert [ask(server, chat(name)) for name in "ad"] == [expected(task_loras, name, chat(name)) for name in "ad"]
