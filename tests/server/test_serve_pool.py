import functools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from loras import save_varied, stock_mix

openai = pytest.importorskip("openai")
from running import CONTEXT, SMALL_CACHE, alone, save_base, serving, tiny_base  # noqa: E402

pytestmark = pytest.mark.xdist_group("serve a pool")
END = 40
ENDLESS = {"logit_bias": {str(END): -100}}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return save_varied(tmp_path_factory.mktemp("loras"))


@pytest.fixture(scope="module")
def server(tmp_path_factory, sources):
    """Eager attention, which the batch replaces with one that `generate` can't use; and a token to end on."""
    base = save_base(tmp_path_factory.mktemp("base"), eos_token_id=END)
    loras = [f"{name}={source}" for name, source in {**sources, "broken": base}.items()]
    options = ("--max-resident", 2, "--attn-implementation", "eager", *SMALL_CACHE)
    with serving("--base", base, "--lora", loras[0], "--lora", *loras[1:], *options) as server:
        yield server


def test_a_pool_has_no_router(server, sources):
    assert [entry.id for entry in server.client.models.list()] == ["base", *sources, "broken"]
    with pytest.raises(openai.NotFoundError, match="auto"):
        server.ask("w7", 2, "auto")
    with pytest.raises(openai.BadRequestError, match="3 LoRAs at once"):
        server.ask("w7", 2, "base", extra_body={"experts": dict.fromkeys([*sources][:3], 0.3)})


@pytest.mark.parametrize("stream", [False, True])
def test_a_broken_lora_tells_its_path_to_the_operator_alone(server, stream):
    with pytest.raises(openai.InternalServerError, match="broken") as failure:
        server.ask("w7", 2, "broken", stream=stream)
    assert "/" not in failure.value.body["message"] and "no adapter_config.json" in server.log


def test_a_client_that_hangs_up_frees_its_slots(server, sources):
    both = {"experts": {"sql": 1, "upper": 1}}
    with pytest.raises(openai.APITimeoutError):
        server.ask("w7", CONTEXT - 1, "base", extra_body=both, timeout=0.5, **ENDLESS)
    server.endless("base", extra_body=both, **ENDLESS).close()
    expected = alone(stock_mix(sources, {"数学": 1}, tiny_base(eos_token_id=END)), "w7", 4)
    assert server.ask("w7", 4, "数学", timeout=5) == expected


def test_500_mixed_requests_lose_none_and_leave_memory_flat(server, sources):
    mixes = [{}, *({name: 1} for name in sources), {"sql": 0.5, "数学": -0.5}]
    references = [stock_mix(sources, mix, tiny_base(eos_token_id=END)) for mix in mixes]
    expected = functools.cache(lambda index, prompt: alone(references[index], prompt, 8))

    def request(number):
        draw = random.Random(number)
        index, prompt, stream = draw.randrange(len(mixes)), f"w{draw.randrange(10, 20)} w7", draw.random() < 0.5
        kind, mix = draw.choice(["good"] * 6 + ["hang up", "broken", "unknown", "too long"]), {"experts": mixes[index]}
        if kind == "good":
            return index, prompt, server.ask(prompt, 8, "base", stream=stream, extra_body=mix)
        if kind == "hang up":
            return server.endless("base", extra_body=mix).close()
        with pytest.raises(openai.APIStatusError) as failure:
            server.ask(
                prompt, CONTEXT if kind == "too long" else 8, "base" if kind == "too long" else kind, stream=stream
            )
        assert failure.value.status_code == {"broken": 500, "unknown": 404, "too long": 400}[kind]

    memory, answers = [], []
    with ThreadPoolExecutor(12) as threads:
        for numbers in (range(150), range(150, 500)):
            answers += filter(None, threads.map(request, numbers))
            memory.append([(member.memory_info().rss, member.num_threads()) for member in server.family])
    assert len(answers) > 280 and all(text == expected(index, prompt) for index, prompt, text in answers)
    assert any(text.endswith(f"w{END}") and len(text.split()) < 8 for _, _, text in answers)
    for (bytes_before, threads_before), (bytes_after, threads_after) in zip(*memory, strict=True):
        assert bytes_after - bytes_before < 10e6 and threads_after <= threads_before
    assert "Traceback" not in server.log


def test_the_server_exits_if_the_models_process_dies(server):
    """It ends the module's server, so it comes last."""
    stream = server.endless("sql", **ENDLESS)
    time.sleep(0.1)
    next(member for member in server.family if "spawn_main" in str(member.cmdline())).kill()
    with pytest.raises(openai.APIError, match="crashed"):
        list(stream)
    assert server.ended() == 1
