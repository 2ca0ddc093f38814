"""From a request's body to its jobs."""

import json
import math

import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from loras import edit_config, save_lora

pytest.importorskip("openai")
from openai.types import completion_create_params as text_params
from openai.types.chat import completion_create_params as chat_params
from scripted import END, HI, TEMPLATE, TOOLS, chat_tokenizer, plan

from peft_adafuse.experts.importing.sources import LoraError, LoraFiles
from peft_adafuse.sampling.settings import Sampling
from peft_adafuse.server.errors import Refusal
from peft_adafuse.server.loras import Conventions, inspect_lora
from peft_adafuse.server.protocol.bodies import TextBody
from peft_adafuse.server.protocol.chat_body import ChatBody
from peft_adafuse.server.vocabulary import Vocabulary

CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}


def own_template(source):
    return {"own": Conventions({"default": source})}


def prompt(body, **options):
    return chat_tokenizer().decode(plan(body, **options).jobs[0].prompt)


@pytest.mark.parametrize(
    ("ours", "theirs", "refused"),
    [(TextBody, text_params, set()), (ChatBody, chat_params, {"audio", "moderation", "web_search_options"})],
)
def test_every_field_of_openais_client_has_been_decided_on(ours, theirs, refused):
    fields = theirs.CompletionCreateParamsStreaming.__annotations__.keys()
    assert fields - {*ours.model_fields, *ours.IGNORED, *ours.NEUTRAL} == refused
    given = {"prompt": "a"} if ours is TextBody else {"messages": HI}
    assert len(plan(dict.fromkeys(fields) | given).jobs) == 1


@pytest.mark.parametrize("stop", ["", [], [""], None])
def test_bodies_as_clients_send_them(stop):
    body = {"prompt": [7.0, 8], "stop": stop, "max_tokens": 24.0, "n": 2.0, "best_of": 2, "top_k": -1.0, "seed": 3.0}
    first, second = plan(body | {"logprobs": 1.0, "temperature": 1, "suffix": "", "user": "me"}).jobs
    assert (first.prompt, first.max_new_tokens, first.logprobs, first.sampling.top_k) == ([7, 8], 24, 1, 0)
    assert first.sampling.seed != second.sampling.seed


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": "a", "max_tokens": 2.5}, "max_tokens"),
        ({"prompt": "a", "max_tokens": True}, "max_tokens"),
        ({"prompt": "a", "n": 129}, "n"),
        ({"prompt": "a", "logprobs": 21}, "logprobs"),
        ({"prompt": "a", "logprobs": 20, "n": 128}, "logprobs"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "presence_penalty": 2.5}, "presence_penalty"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [[]]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": ["a"] * 9, "n": 128}, "prompt"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"echo": True}, "echo"),
        ({"messages": HI * 2049}, "messages"),
        ({"stream_options": {"include_obfuscation": True}}, "stream_options.include_obfuscation"),
        ({"messages": [{"role": "user", "content": "a", "images": ["b"]}]}, "messages.0.images"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"continue_final_message": True, "response_format": {"type": "json_object"}}, "continue_final_message"),
        ({"continue_final_message": True, "messages": [{"role": "assistant"}]}, "continue_final_message"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"functions": [TOOLS[0]["function"]]}, "functions"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": "any", "tools": TOOLS}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "other"}}, "tools": TOOLS}, "tool_choice"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools.0.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"messages": [{"role": "sytsem", "content": "a"}, *HI]}, "messages.0.role"),
        ({"messages": [*HI, {"role": "function", "name": "f", "content": "a"}]}, "messages.1.role"),
        ({"messages": [{"role": "user", "content": [{"type": "file", "file": {}}]}]}, "messages.0.content"),
        ({"messages": [{"role": "assistant", "audio": {"id": "1"}}]}, "messages.0.audio"),
        ({"messages": [{"role": "assistant", "function_call": CALL["function"]}]}, "messages.0.function_call"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"function": {"arguments": "{"}}]}]},
            "messages.0.tool_calls",
        ),
    ],
)
def test_a_bad_field_is_refused_by_name(fields, param):
    with pytest.raises(Refusal) as refusal:
        plan(fields if "prompt" in fields else {"messages": HI, **fields})
    assert refusal.value.status == 400 and refusal.value.param.startswith(param)


def test_every_part_of_a_chat_reaches_the_template():
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "be"}, {"type": "text", "text": "brief"}]},
        {"role": "user", "name": "Ada", "content": "hi"},
        {"role": "assistant", "content": "Well", "reasoning": "Hm", "tool_calls": [CALL], "audio": None},
        {"role": "tool", "tool_call_id": "1", "content": "rain"},
        {"role": "assistant", "content": None, "refusal": "No"},
    ]
    call = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
    turns = ["system\nbe brief", "userAda\nhi", f"assistant\nHmWell{call}", "toolweather\nrain", "assistant\nNo"]
    chat = "".join(f"<|im_start|>{turn}{END}" for turn in turns) + "<|im_start|>assistant\n"
    assert (
        prompt({"messages": messages, "tools": TOOLS, "reasoning_effort": "low"})
        == f"{json.dumps(TOOLS, ensure_ascii=False)}low{chat}"
    )


def test_roles_that_a_template_knows_stay():
    messages = [{"role": "developer", "content": "a"}, {"role": "ipython", "content": "b"}]
    knowing = own_template(TEMPLATE.replace("'tool'", "'developer', 'ipython'"))
    assert prompt({"messages": messages}, **knowing).startswith(f"<|im_start|>developer\na{END}<|im_start|>ipython\nb")


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"messages": [{"role": "assistant", "content": "hi"}, *HI]}, "messages.0.role"),
        ({"messages": [{"role": "assistant", "tool_calls": [CALL]}, *HI]}, "messages.0.tool_calls"),
        ({"messages": HI, "tools": TOOLS}, "tools"),
        ({"messages": HI, "reasoning_effort": "high"}, "reasoning_effort"),
    ],
)
def test_what_a_template_would_drop_is_refused(body, param):
    with pytest.raises(Refusal) as refusal:
        plan(body, model_type="llama", **own_template("{{ messages[-1].content }}"))
    assert refusal.value.param == param


def test_a_template_without_tools_is_told_of_those_that_must_be_called():
    body = {"messages": HI, "tools": TOOLS, "tool_choice": "required"}
    text = prompt(body, model_type="llama", **own_template("{{ messages[-1].content }}"))
    assert all(json.dumps(tool["function"], ensure_ascii=False) in text for tool in TOOLS) and text.endswith("hi")


def test_a_schema_is_shown_only_if_it_has_descriptions():
    def asked(**given):
        return prompt({"messages": HI, "response_format": {"type": "json_schema", "json_schema": given}})

    assert asked(schema={"properties": {"description": {"type": "string"}}}) == prompt({"messages": HI})
    assert "In metres" in asked(schema={"properties": {"depth": {"description": "In metres"}}})
    assert "A sounding" in asked(description="A sounding", schema={})


def test_a_call_that_was_cut_off_can_be_sent_back():
    call = CALL | {"function": {"name": "weather", "arguments": '{"city": "Os'}}
    assert json.dumps('{"city": "Os') in prompt({"messages": [*HI, {"role": "assistant", "tool_calls": [call]}]})


def test_only_requests_of_one_end_user_share_a_salt():
    users = [{}, {"user": "a"}, {"user": "b"}, {"safety_identifier": "a"}, {"cache_salt": "a"}]
    users += [
        {"user": "a", "cache_salt": "a"},
        {"user": "b", "cache_salt": "a"},
        {"user": "a", "safety_identifier": "b"},
    ]
    salts = [plan({"prompt": "a", **user}).jobs[0].cache_salt for user in users]
    assert len({*salts}) == len(users) and salts[0] is None
    assert [plan({"messages": HI, **user}).jobs[0].cache_salt for user in users] == salts


def test_a_template_may_change_case_and_refuse_text_beside_a_call():
    source = "{% for m in messages %}{{ raise_exception('both') if m.tool_calls and m.content else m.content | upper }}"
    source += "{% for call in m.tool_calls %}{{ call.function.name }}{% endfor %}{% endfor %}"
    messages = [*HI, {"role": "assistant", "tool_calls": [CALL]}, *HI]
    assert prompt({"messages": messages}, **own_template(source)) == "HIweatherHI"


def test_a_response_template_that_transformers_cant_read_stops_only_chats():
    own = Conventions(response_template={"start_anchor": "a", "fields": {"content": {"content": "from the future"}}})
    with pytest.raises(Refusal, match=r"response_template.*from the future"):
        plan({"messages": HI}, own=own)
    assert prompt({"prompt": "a"}, own=own) == "a"


def test_tool_choice_narrows_the_tools():
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    assert prompt({"messages": HI, "tools": TOOLS, "tool_choice": allowed}).startswith(json.dumps(TOOLS[1:]))
    (job,) = plan({"messages": HI, "tools": TOOLS, "tool_choice": "none"}).jobs
    assert job.sampling.logit_bias == {chat_tokenizer().convert_tokens_to_ids("<tool_call>"): -math.inf}
    assert job.prompt == plan({"messages": HI}).jobs[0].prompt


def test_the_models_settings_are_the_defaults():
    own = Sampling(repetition_penalty=1.1, temperature=0.6, top_k=20, top_p=0.9, min_p=0.1)

    def sampling(samples, **fields):
        return plan({"prompt": "a", **fields}, sampling=own, samples=samples).jobs[0].sampling

    assert sampling(True) == own and sampling(False, top_p=0.9) == own
    assert sampling(False) == sampling(True, temperature=0) == Sampling(repetition_penalty=1.1)
    assert sampling(True, temperature=1, top_k=0, top_p=1, min_p=0, repetition_penalty=1) == Sampling(temperature=1)


def test_a_loras_conventions_come_from_the_files_that_a_tokenizer_saves(tmp_path):
    vocabulary, folder = Vocabulary(tokenizer := chat_tokenizer()), save_lora(tmp_path)
    assert inspect_lora("a", folder, vocabulary, 4) == Conventions()
    templates = {
        "default": "{{ messages[0].content }}{{ eos_token }}",
        "tool_use": "{{ messages[0].content }}{{ tools }}",
    }
    for as_jinja in (False, True):
        type(tokenizer)(tokenizer_object=vocabulary.core, eos_token="<|pad|>", chat_template=templates).save_pretrained(
            folder, save_jinja_files=as_jinja
        )
        own = inspect_lora("a", folder, vocabulary, 4)
        assert prompt({"messages": HI}, own=own) == "hi<|pad|>"
        assert prompt({"messages": HI, "tools": TOOLS}, own=own) == f"hi{TOOLS}"
        assert plan({"prompt": "a"}, own=own).jobs[0].end_tokens == {*tokenizer.encode(f"{END}<|pad|>")}


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda folder: edit_config(folder, r=8), "rank 8"),
        (lambda folder: edit_config(folder, rank_pattern={"q_proj": 9}), "rank 9"),
        (lambda folder: edit_config(folder, alora_invocation_tokens=[5]), "aLoRA"),
        (lambda folder: (folder / "tokenizer_config.json").write_text("{"), "tokenizer_config.json"),
        (lambda folder: (folder / "tokenizer_config.json").write_text('{"eos_token": "<new>"}'), "<new>"),
    ],
)
def test_a_lora_that_cant_be_served_is_named_with_the_cause(tmp_path, spoil, cause):
    folder = save_lora(tmp_path)
    spoil(tmp_path)
    with pytest.raises(LoraError, match=f"'invoices'.*{cause}"):
        inspect_lora("invoices", folder, Vocabulary(chat_tokenizer()), 4)


def test_a_lora_whose_chat_template_cant_be_fetched_is_refused(tmp_path, monkeypatch):
    def unreachable(*args, **kwargs):
        raise LocalEntryNotFoundError("no connection")

    files = LoraFiles.find(save_lora(tmp_path))._replace(commit="0" * 40)
    monkeypatch.setattr(LoraFiles, "find", lambda source: files)
    monkeypatch.setattr("peft_adafuse.server.loras.hf_hub_download", unreachable)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with pytest.raises(LoraError, match=r"can't be asked .* chat_template.jinja"):
        inspect_lora("a", "org/repo", Vocabulary(chat_tokenizer()), 4)
