"""`vllm serve --middleware`: the model `auto` over vLLM's own LoRAs, which `peft-adafuse export` has written."""

import os

import pytest
from loras import save_lora, stock
from on_vllm import NEW, generated, hooked, save_base, serving
from tasks import ROLES_TEMPLATE, chat, chat_inputs, chat_tokenizer, examples
from transformers import AutoModelForCausalLM

from peft_adafuse import fit_router, from_loras
from peft_adafuse.cli.main import main

openai = pytest.importorskip("openai")
GENERAL = ["w3 w4 w90 w91", "w91 w4 w3 w92", "w92 w90 w3"]


def test_auto_becomes_one_of_vllms_loras_or_its_base(tmp_path):
    def base():
        return hooked(AutoModelForCausalLM.from_pretrained(tmp_path / "base"))

    save_base(tmp_path, num_hidden_layers=8, tie_word_embeddings=False)
    (tokenizer := chat_tokenizer(ROLES_TEMPLATE)).save_pretrained(tmp_path / "base")
    loras = {name: save_lora(tmp_path / name, seed, base(), lora_alpha=2) for seed, name in enumerate("abc")}
    fit_router(model := from_loras(base(), loras), {**examples(*"abc"), None: GENERAL}, tokenizer=tokenizer)
    model.save_pretrained(tmp_path / "mixture")
    main(["export", str(tmp_path / "mixture"), "--all", "-o", str(tmp_path / "fleet"), "--device", "cpu"])

    options = ["--served-model-name", "bare", "--api-key", "key", "--enable-lora", "--lora-modules"]
    options += [*(f"{name}={tmp_path / 'fleet' / name}" for name in "ab")]
    options += ["--middleware", "peft_adafuse.vllm.middleware.RouteByTurn"]
    variables = os.environ | {"ADAFUSE_ROUTER": str(tmp_path / "mixture"), "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with serving(tmp_path / "base", *options, env=variables) as client:

        def ask(messages, model="auto", **fields):
            options = {"max_tokens": NEW, "temperature": 0, "extra_body": {"return_token_ids": True, **fields}}
            answer = client.chat.completions.create(model=model, messages=messages, **options)
            return answer.model, answer.choices[0].token_ids

        def expected(name, messages):
            model = base() if name == "bare" else stock(loras[name], base())
            return name, generated(model, chat_inputs(messages).input_ids[0].tolist())[0]

        chats = {"a": chat("system:b", "a"), "b": chat("a", "assistant:a", "b")}
        chats["bare"] = [{"role": "user", "content": [{"type": "text", "text": "w4 w3 w91 w90"}]}]
        plain = chats | {"bare": [{"role": "user", "content": "w4 w3 w91 w90"}]}
        assert [*map(ask, chats.values())] == [expected(*pair) for pair in plain.items()]
        assert ask(chats["a"], "b") == expected("b", chats["a"])
        assert ask(chats["a"], experts=["b"])[0] != "a" and ask(chat("c"))[0] != "c"
        client.post("/load_lora_adapter", cast_to=str, body={"lora_name": "c", "lora_path": str(tmp_path / "fleet/c")})
        assert ask(chat("c")) == expected("c", chat("c"))

        texts = [chat(name)[0]["content"] for name in "ab"]
        assert {one.model for one in client.completions.create(model="auto", prompt=texts[1], stream=True)} == {"b"}
        with pytest.raises(openai.BadRequestError, match="different LoRAs"):
            client.completions.create(model="auto", prompt=texts)
        with pytest.raises(openai.BadRequestError, match="must list LoRAs"):
            ask(chats["a"], experts=["x"])
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").completions.create(model="auto", prompt=texts)
