"""One server for the module, with a pool whose LoRAs may change."""

import functools
import itertools
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from loras import edit_weights, save_lora, save_trained, save_varied, stock, stock_mix

openai = pytest.importorskip("openai")
from running import BOOLEAN, CONTEXT, SMALL_CACHE, alone, save_base, serving, tiny_base, tokenizer  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("serve a pool")]
END = 40
ENDLESS = {"logit_bias": {str(END): -100}}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("loras")


@pytest.fixture(scope="module")
def sources(root):
    return save_varied(root)


@pytest.fixture(scope="module")
def server(tmp_path_factory, root, sources):
    """Its base has a token to end on. One LoRA is no LoRA, and another's weights have been cut short."""
    base = save_base(tmp_path_factory.mktemp("base"), eos_token_id=END)
    cut = save_lora(root / "cut")
    (root / "cut" / "adapter_model.safetensors").write_bytes(b"12345678")
    loras = [f"{name}={source}" for name, source in {**sources, "broken": base, "cut": cut}.items()]
    options = ("--lora-root", root, "--max-resident", 2, "--attn-implementation", "eager", *SMALL_CACHE)
    with serving("--base", base, "--lora", loras[0], "--lora", *loras[1:], *options) as server:
        yield server


def reference(sources, mix):
    return stock_mix(sources, mix, tiny_base(eos_token_id=END))


def load(server, name, path, **fields):
    return server.post({"lora_name": name, "lora_path": str(path), **fields}, "/v1/load_lora_adapter")


def unload(server, name):
    return server.post({"lora_name": name}, "/v1/unload_lora_adapter")


def test_a_pool_has_no_router(server, sources):
    assert [entry.id for entry in server.client.models.list()] == ["base", *sources, "broken", "cut"]
    status, message = server.post({"prompt": "w7"})
    assert status == 400 and "`model` is missing" in message and all(repr(name) in message for name in sources)
    with pytest.raises(openai.NotFoundError, match="auto"):
        server.ask("w7", 2, "auto")
    with pytest.raises(openai.BadRequestError, match="3 LoRAs at once"):
        server.ask("w7", 2, "base", extra_body={"experts": dict.fromkeys([*sources][:3], 0.3)})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("name", "cause"), [("broken", "no adapter_config.json"), ("cut", "truncated")])
def test_a_broken_lora_tells_its_cause_to_all_and_its_path_to_the_operator(server, root, name, cause, stream):
    with pytest.raises(openai.BadRequestError, match=f"{name}.*{cause}") as failure:
        server.ask("w7", 2, name, stream=stream)
    assert "/" not in failure.value.body["message"] and f"{name!r} from {root.parent}" in server.log.replace("\\'", "'")


def test_a_broken_config_is_named_at_the_start(server):
    (warning,) = (line for line in server.log.partition("Listening on")[0].splitlines() if "Can't use" in line)
    assert "'broken'" in warning and "no adapter_config.json" in warning


def test_loras_are_added_replaced_and_removed_while_requests_keep_their_version(server, root):
    folders = {"old": save_lora(root / "old", 7), "new": save_lora(root / "deep" / "new", 8)}
    old, new = (alone(reference(folders, {name: 1}), "w7", 150, suppress_tokens=[END]) for name in folders)

    def begin():
        return server.client.completions.create(model="live", prompt="w7", max_tokens=150, stream=True, **ENDLESS)

    before = server.metrics()
    assert load(server, "live", "old")[0] == 200 and server.client.models.retrieve("live")
    streams = [begin()]
    assert load(server, "live", folders["new"], load_inplace=False)[0] == 400
    assert load(server, "live", folders["new"], load_inplace=True)[0] == 200
    assert load(server, "live", "cut")[0] == 400
    streams.append(begin())
    assert unload(server, "live")[0] == 200
    assert ["".join(chunk.choices[0].text for chunk in stream)[1:] for stream in streams] == [old, new] and old != new
    assert unload(server, "live")[0] == server.post({"model": "live", "prompt": "w7"})[0] == 404
    added = server.metrics() - before
    assert (added["pool_loads_total"], added["expert_tokens_total live"]) == (2, 300)


def test_loras_for_which_the_pool_must_grow_are_served_beside_others(server, root, sources):
    kinds = {
        "dora": {"use_dora": True, "target_modules": ["v_proj", "lm_head"]},
        "whole": {"modules_to_save": ["lm_head"]},
    }
    folders = {name: save_trained(root / name, tiny_base(), **options) for name, options in kinds.items()}
    for name, folder in folders.items():
        assert load(server, name, name)[0] == 200
        models = {"sql": sources["sql"], name: folder}
        expected = [
            alone(stock(one, tiny_base(eos_token_id=END)), "w7 w9", 12, suppress_tokens=[END])
            for one in models.values()
        ]
        with ThreadPoolExecutor(2) as clients:
            assert list(clients.map(lambda model: server.ask("w7 w9", 12, model, **ENDLESS), models)) == expected
        assert unload(server, name)[0] == 200


def test_loras_load_only_from_under_the_root(server, root, tmp_path):
    outside = save_lora(tmp_path / "outside")
    (root / "link").symlink_to(outside)
    shutil.copytree(outside, root / "half")
    (root / "half" / "adapter_model.safetensors").unlink()
    (root / "half" / "adapter_model.safetensors").symlink_to(f"{outside}/adapter_model.safetensors")
    for path in (outside, f"../{tmp_path.name}/outside", "link", "half", "org/repo", "nul\0", "x" * 5000):
        status, message = load(server, "stray", path)
        assert status == 400 and "under `--lora-root`" in message
    assert load(server, "base", "0")[0] == 400 and "stray" not in server.post(None, "/v1/models")[1]


def test_a_lora_brings_its_own_chat_template_and_end_token(server, root):
    folder = save_lora(root / "own")
    edit_weights(root / "own", lambda weights: {key: 0 * tensor for key, tensor in weights.items()})
    words = alone(tiny_base(), "w8 w7", 6).split()
    (root / "own" / "chat_template.jinja").write_text("w8 {{ messages[0].content }}")
    (root / "own" / "generation_config.json").write_text(f'{{"eos_token_id": {tokenizer().encode(words[3])}}}')
    assert load(server, "own", folder)[0] == 200
    assert server.ask("w7", 6, "own", chat=True).split() == words[: words.index(words[3]) + 1]
    assert server.ask("w7", 6, "base", chat=True) == alone(tiny_base(eos_token_id=END), "w4 w7 w5", 6)
    assert unload(server, "own")[0] == 200


def test_a_client_that_hangs_up_frees_its_slots(server, sources):
    both = {"experts": {"sql": 1, "upper": 1}}
    with pytest.raises(openai.APITimeoutError):
        server.ask("w7", CONTEXT - 1, "base", extra_body=both, timeout=0.5, **ENDLESS)
    server.endless("base", extra_body=both, **ENDLESS).close()
    assert server.ask("w7", 4, "数学", timeout=5) == alone(reference(sources, {"数学": 1}), "w7", 4)


def test_500_mixed_requests_lose_none_and_leave_memory_flat(server, sources):
    mixes = [{}, *({name: 1} for name in sources), {"sql": 0.5, "数学": -0.5}]
    references = [reference(sources, mix) for mix in mixes]
    expected = functools.cache(lambda index, prompt: alone(references[index], prompt, 8))

    for index, word in itertools.product(range(len(mixes)), range(10, 20)):
        expected(index, f"w{word} w7")

    def with_more_fields(draw, prompt, mix, greedy):
        def texts(**fields):
            fields |= {**mix, "cache_salt": str(draw.randrange(3))}
            answer = server.client.completions.create(model="base", prompt=prompt, max_tokens=8, extra_body=fields)
            return [choice.text for choice in answer.choices]

        match draw.randrange(4):
            case 0:
                assert texts(prompt=[prompt] * 2, n=2, echo=True, logprobs=3) == [f"{prompt} {greedy}"] * 4
            case 1:
                assert texts(response_format=BOOLEAN, temperature=1) in ([" true"], [" false"])
            case 2:
                options = {"temperature": 1, "seed": draw.randrange(99), "frequency_penalty": 1, "presence_penalty": 1}
                assert texts(**options) == texts(**options)
            case 3:
                assert texts(logit_bias={"33": 100}, stop="3 w33 w") == [" w3"]

    def request(number):
        draw = random.Random(number)
        index, prompt, stream = draw.randrange(len(mixes)), f"w{draw.randrange(10, 20)} w7", draw.random() < 0.5
        kind, mix = (
            draw.choice(["good"] * 6 + ["fields"] * 3 + ["hang up", "broken", "unknown", "too long"]),
            {"experts": mixes[index]},
        )
        if kind == "good":
            return index, prompt, server.ask(prompt, 8, "base", stream=stream, extra_body=mix)
        if kind == "fields":
            return with_more_fields(draw, prompt, mix, expected(index, prompt))
        if kind == "hang up":
            return server.endless("base", extra_body=mix).close()
        with pytest.raises(openai.APIStatusError) as failure:
            server.ask(
                prompt, CONTEXT if kind == "too long" else 8, "base" if kind == "too long" else kind, stream=stream
            )
        assert failure.value.status_code == {"broken": 400, "unknown": 404, "too long": 400}[kind]

    memory, answers, clients = [], [], 12
    with ThreadPoolExecutor(clients) as threads:
        for numbers in (range(150), range(150, 500)):
            answers += filter(None, threads.map(request, numbers))
            memory.append([(member.memory_info().rss, member.num_threads()) for member in server.family])
    assert len(answers) > 200 and all(text == expected(index, prompt) for index, prompt, text in answers)
    assert any(text.endswith(f"w{END}") and len(text.split()) < 8 for _, _, text in answers)
    for (bytes_before, threads_before), (bytes_after, threads_after) in zip(*memory, strict=True):
        assert bytes_after - bytes_before < 10e6
        # A thread pool grows when more requests overlap than before. A leak in any one kind would add about 25.
        assert threads_after - threads_before < clients
    server.wait_until_idle()
    assert "Traceback" not in server.log and server.metrics()["pool_evictions_total"] > 0
