"""The protocol without a model: a small chat tokenizer, and a client that plays back the tokens that it is given."""

import asyncio
import functools
import json
import math

import openai.types.chat
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from peft_adafuse.batching.request import Logprobs, Sampling
from peft_adafuse.server.link import Served
from peft_adafuse.server.loras import Conventions
from peft_adafuse.server.metrics import Metrics
from peft_adafuse.server.protocol.answer import Answer
from peft_adafuse.server.protocol.bodies import TextBody
from peft_adafuse.server.protocol.chat import ChatTemplate
from peft_adafuse.server.protocol.chat_body import ChatBody
from peft_adafuse.server.protocol.planning import Planner, Speaker
from peft_adafuse.server.vocabulary import Vocabulary

END = "<|im_end|>"
SPECIAL = ["<|im_start|>", END, "<|pad|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{{ reasoning_effort }}"
    "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}"
    "<|im_start|>{{ m.role }}{{ m.name }}\n{{ m.reasoning_content }}{{ m.content }}{% for call in m.tool_calls %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>{% endfor %}"
    "{{ '<|im_start|>assistant\n' }}{{ cue }}"
)
HI = [{"role": "user", "content": "hi"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Köln"]}}, "required": ["city"]}
CITY["additionalProperties"] = False
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]


@functools.cache
def chat_tokenizer(kind="byte level"):
    """A token for each byte: in GPT-2's alphabet, or as SentencePiece's fallback beside a few pieces."""
    if kind == "byte level":
        letters = sorted(pre_tokenizers.ByteLevel.alphabet())
        core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    else:
        pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abc", "▁a"]
        core = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        core.decoder = decoders.Sequence(steps)
    core.add_special_tokens(SPECIAL)
    if kind == "byte level":
        core.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END, chat_template=TEMPLATE)


def plan(body, kind="byte level", model_type="qwen3", own=None, **served):
    vocabulary = Vocabulary(tokenizer := chat_tokenizer(kind))
    defaults = Served(
        model_type, [], None, None, 4096, len(tokenizer), {tokenizer.eos_token_id}, Sampling(), False, None, []
    )
    served = defaults._replace(**served)
    read = (TextBody if "prompt" in body else ChatBody).read(json.dumps(body).encode())
    return Planner(read, served, vocabulary).plan([Speaker({}, ChatTemplate(vocabulary, served, own or Conventions()))])


class Playback:
    """Stands in for the `ModelClient`. Every job gets the same tokens, and ends as the batcher would end it."""

    def __init__(self, tokens):
        self._tokens = tokens

    def submit(self, jobs, listener):
        for number, job in enumerate(jobs):
            job.number, new = number, self._tokens[: job.max_new_tokens]
            for count, token in enumerate(new, 1):
                finish = "stop" if token in job.end_tokens else "length" if count == len(new) else None
                scores = (
                    None if job.logprobs is None else Logprobs(-1.0, [(token, -1.0), (0, -math.inf)][: job.logprobs], 0)
                )
                prompt = [scores] * (len(job.prompt) - 1) if job.prompt_logprobs and count == 1 else None
                asyncio.get_running_loop().call_soon(listener, (number, token, finish, None, scores, prompt, 0))

    def release(self, number, cancel):
        pass


def respond(body, tokens, **options):
    sent = []

    async def send(message):
        sent.append(message.get("body", b""))

    async def run():
        answer = Answer(plan(body, **options), Playback(tokens), Metrics(), None)
        await answer({"type": "http", "state": {"arrived": 0}}, None, send)

    asyncio.run(run())
    return b"".join(sent).decode()


def answer(body, written, **options):
    """The response to a model that writes this text or these tokens, after checking that a stream adds up to it."""
    tokenizer = chat_tokenizer(options.get("kind", "byte level"))
    tokens = tokenizer.encode(written) if isinstance(written, str) else written
    whole = json.loads(respond(body, tokens, **options))
    *events, done, _ = respond(
        body | {"stream": True, "stream_options": {"include_usage": True}}, tokens, **options
    ).split("\n\n")
    *chunks, usage = (json.loads(event.removeprefix("data: ")) for event in events)
    assert done == "data: [DONE]" and usage["usage"] == whole["usage"]
    (choice,), parts = whole["choices"], [chunk["choices"][0] for chunk in chunks]
    assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + [choice["finish_reason"]]
    for name, column in (choice["logprobs"] or {}).items():
        assert [entry for part in parts for entry in (part["logprobs"] or {}).get(name) or ()] == (column or [])
    if "prompt" in body:
        assert "".join(part["text"] for part in parts) == choice["text"]
        return whole
    openai.types.chat.ChatCompletion.model_validate(whole, strict=True)
    for chunk in chunks:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk, strict=True)
    for field in ("role", "content", "reasoning_content"):
        assert "".join(part["delta"].get(field, "") for part in parts) == (choice["message"].get(field) or "")
    calls = [(call["index"], call["function"]) for part in parts for call in part["delta"].get("tool_calls", ())]
    assert calls == list(enumerate(call["function"] for call in choice["message"].get("tool_calls", ())))
    return whole


def reply(written, body=None, **options):
    """A chat's content, reasoning, calls and `finish_reason`."""
    (choice,) = answer({"messages": HI, **(body or {})}, written, **options)["choices"]
    functions = [call["function"] for call in choice["message"].get("tool_calls", ())]
    calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
    return choice["message"]["content"], choice["message"].get("reasoning_content"), calls, choice["finish_reason"]
