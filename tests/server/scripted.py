"""The server without a model: small chat tokenizers, and a client that plays back the answers that it is given."""

import asyncio
import functools
import itertools
import json
import math

import httpx2
import numpy
import openai
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from starlette.testclient import TestClient
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from peft_adafuse.sampling.settings import Logprobs, Sampling
from peft_adafuse.schedule.request import Limits
from peft_adafuse.server.errors import Refusal
from peft_adafuse.server.gate import Gate
from peft_adafuse.server.link import Served
from peft_adafuse.server.loras import Conventions
from peft_adafuse.server.metrics import Metrics
from peft_adafuse.server.models import Models
from peft_adafuse.server.protocol.bodies import TextBody
from peft_adafuse.server.protocol.chat import ChatTemplate
from peft_adafuse.server.protocol.chat_body import ChatBody
from peft_adafuse.server.protocol.planning import Planner, Speaker
from peft_adafuse.server.routes import make_app
from peft_adafuse.server.settings import Settings
from peft_adafuse.server.vocabulary import Vocabulary
from peft_adafuse.server.worker.masks import Grammars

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
_EVENT = TypeAdapter(ResponseStreamEvent)


def byte_level():
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return core


@functools.cache
def chat_tokenizer(kind="byte level"):
    """A token for each byte: in GPT-2's alphabet, or as SentencePiece's fallback beside a few pieces."""
    if kind == "byte level":
        core = byte_level()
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


def describe(tokenizer, model_type="qwen3", **served):
    ends = {tokenizer.eos_token_id}
    return Served(model_type, [], None, None, 1 << 17, len(tokenizer), ends, Sampling(), False, None, [])._replace(
        **served
    )


def plan(body, kind="byte level", own=None, tokenizer=None, **served):
    vocabulary = Vocabulary(tokenizer := tokenizer or chat_tokenizer(kind))
    served = describe(tokenizer, **served)
    read = (TextBody if "prompt" in body else ChatBody).read(json.dumps(body).encode())
    return Planner(read, served, vocabulary).plan([Speaker({}, ChatTemplate(vocabulary, served, own or Conventions()))])


@functools.cache
def grammars(tokenizer):
    return Grammars(Vocabulary(tokenizer), len(tokenizer))


def allowed(mask):
    return numpy.unpackbits(mask.allowed().view(numpy.uint8), bitorder="little").nonzero()[0].tolist()


class Playback:
    """Stands in for the `ModelClient`. A request's jobs get the next answer, and end as the batcher would end them.

    An answer is a text, or a list of tokens in which a `Refusal` is a failure. One that its grammar forbids is refused.
    """

    def __init__(self, tokenizer):
        self.tokenizer, self.answers, self.jobs = tokenizer, iter(()), []

    def submit(self, jobs, listener):
        written = next(self.answers)
        tokens = self.tokenizer.encode(written) if isinstance(written, str) else written
        for job in jobs:
            job.number = len(self.jobs)
            self.jobs.append(job)
            self._check(job, tokens)
            asyncio.get_running_loop().call_soon(self._play, listener, self._rows(job, tokens[: job.max_new_tokens]))

    def release(self, number, cancel):
        pass

    def _check(self, job, tokens):
        if job.constraint is not None:
            mask = grammars(self.tokenizer).mask(job.constraint, job.end_tokens)
            for at, token in enumerate(tokens):
                if token not in allowed(mask):
                    raise Refusal(418, f"The grammar forbids the end of {self.tokenizer.decode(tokens[: at + 1])!r}.")
                mask.accept(token)

    def _rows(self, job, tokens):
        for count, token in enumerate(tokens, 1):
            if isinstance(token, Refusal):
                yield job.number, None, token, None, None, None, 0
                return
            finish = "stop" if token in job.end_tokens else "length" if count == len(tokens) else None
            scores = (
                None if job.logprobs is None else Logprobs(-1.0, [(token, -1.0), (0, -math.inf)][: job.logprobs], 0)
            )
            prompt = [scores] * (len(job.prompt) - 1) if job.prompt_logprobs and count == 1 else None
            yield job.number, token, finish, None, scores, prompt, 0

    def _play(self, listener, rows):
        """A row for each turn of the loop, so that a stream has begun before it ends."""
        if (row := next(rows, None)) is not None:
            listener(row)
            asyncio.get_running_loop().call_soon(self._play, listener, rows)


class Scripted:
    """The server's gate and routes before a `Playback`. `own` are the conventions of its only model."""

    def __init__(self, kind="byte level", own=None, tokenizer=None, key=None, origins=(), **served):
        self.tokenizer = tokenizer = tokenizer or chat_tokenizer(kind)
        self.model, served, vocabulary = Playback(tokenizer), describe(tokenizer, **served), Vocabulary(tokenizer)
        settings = Settings(None, "base", {}, None, 1, 1, None, Limits(), "127.0.0.1", 0, 1 << 20, 8)
        names, metrics = Models(settings, served, vocabulary), Metrics()
        names._base_template = ChatTemplate(vocabulary, served, own or Conventions())
        self.app = Gate(make_app(self.model, names, metrics, False), metrics, key, 1 << 20, 8, origins)
        self.http = TestClient(self.app, "http://127.0.0.1:8000")

    @property
    def prompt(self):
        """The last request's."""
        return self.tokenizer.decode(self.model.jobs[-1].prompt)

    def writes(self, *answers):
        """The last answer repeats."""
        self.model.answers = itertools.chain(answers, itertools.repeat(answers[-1]))
        return self

    def client(self):
        """OpenAI's asynchronous one."""
        http = openai.DefaultAsyncHttpxClient(transport=httpx2.ASGITransport(self.app))
        options = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
        return openai.AsyncOpenAI(base_url="http://127.0.0.1:8000/v1", http_client=http, **options)

    def post(self, path, body):
        """The response's text. An error is raised again."""
        response = self.http.post(path, json={"model": "base", **body})
        if response.status_code != 200:
            error = response.json()["error"]
            raise Refusal(response.status_code, error["message"], error["code"], error["param"])
        return response.text

    def complete(self, body):
        """The response to a text or a chat, after checking that a stream adds up to it."""
        path = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
        whole = json.loads(self.post(path, body))
        streamed = self.post(path, body | {"stream": True, "stream_options": {"include_usage": True}})
        *events, done, _ = streamed.split("\n\n")
        *chunks, usage = (json.loads(event.removeprefix("data: ")) for event in events)
        assert done == "data: [DONE]" and usage["usage"] == whole["usage"]
        (choice,), parts = whole["choices"], [chunk["choices"][0] for chunk in chunks]
        assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + [choice["finish_reason"]]
        for name, column in (choice["logprobs"] or {}).items():
            assert [entry for part in parts for entry in (part["logprobs"] or {}).get(name) or ()] == (column or [])
        if "prompt" in body:
            assert "".join(part["text"] for part in parts) == choice["text"]
        else:
            ChatCompletion.model_validate(whole, strict=True)
            for chunk in (*chunks, usage):
                ChatCompletionChunk.model_validate(chunk, strict=True)
            _check_deltas([part["delta"] for part in parts], choice["message"])
        return whole

    def reply(self, written, body=None):
        """A chat's content, reasoning, calls and `finish_reason`. Arguments that aren't JSON stay a string."""
        (choice,) = self.writes(written).complete({"messages": HI, **(body or {})})["choices"]
        message = choice["message"]
        functions = [call["function"] for call in message.get("tool_calls", ())]
        calls = [(function["name"], _parsed(function["arguments"])) for function in functions]
        return message["content"], message.get("reasoning_content"), calls, choice["finish_reason"]

    def events(self, body):
        """Those of the Responses API, each valid."""
        blocks = [block.split("\n") for block in self.post("/v1/responses", body | {"stream": True}).split("\n\n")[:-1]]
        events = [json.loads(data.removeprefix("data: ")) for _, data in blocks]
        assert [name for name, _ in blocks] == [f"event: {event['type']}" for event in events]
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        for event in events:
            _EVENT.validate_python(event, strict=True)
        return events

    def respond(self, body):
        """The response of the Responses API, after checking that a stream adds up to it."""
        whole, events = json.loads(self.post("/v1/responses", body)), self.events(body)
        Response.model_validate(whole, strict=True)
        last = events[-1]["response"]
        assert _without_ids(last) == _without_ids(whole) and events[-1]["type"] == f"response.{whole['status']}"
        assert _add_up(events) == last["output"]
        return whole


def _check_deltas(deltas, message):
    for field in ("role", "content", "reasoning_content"):
        assert "".join(delta.get(field, "") for delta in deltas) == (message.get(field) or "")
    functions = []
    for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
        if "id" in call:
            functions.append({"name": call["function"]["name"], "arguments": ""})
        assert call["index"] == len(functions) - 1
        functions[-1]["arguments"] += call["function"]["arguments"]
    assert functions == [call["function"] for call in message.get("tool_calls", ())]


def _add_up(events):
    """The items, from their deltas. Each must equal what its closing events say."""
    items = []
    for event in events[2:-1]:
        kind, _, stage = event["type"].removeprefix("response.").partition(".")
        assert event["output_index"] == len(items) - (event["type"] != "response.output_item.added")
        if kind == "output_item":
            if stage == "added":
                items.append(event["item"])
            else:
                items[-1] |= {
                    key: value for key, value in event["item"].items() if key in ("status", "encrypted_content")
                }
                assert items[-1] == event["item"]
            continue
        assert event["item_id"] == items[-1]["id"]
        parts = items[-1].get("summary" if "summary" in kind else "content")
        if kind.endswith("_part"):
            parts += [event["part"]] * (stage == "added")
            assert parts[-1] == event["part"]
            continue
        holder, field = (items[-1], "arguments") if parts is None else (parts[-1], "text")
        if stage == "delta":
            holder[field] += event["delta"]
            holder.get("logprobs", []).extend(event.get("logprobs", ()))
        else:
            assert (holder[field], holder.get("logprobs")) == (event[field], event.get("logprobs"))
    return items


def _without_ids(value):
    if isinstance(value, list):
        return [*map(_without_ids, value)]
    changing = ("id", "call_id", "created_at", "completed_at")
    return {k: _without_ids(v) for k, v in value.items() if k not in changing} if isinstance(value, dict) else value


def _parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


@functools.cache
def _shared(**options):
    return Scripted(**options)


def scripted(own=None, **options):
    """Servers with the same options are made once."""
    return _shared(**options) if own is None else Scripted(own=own, **options)


def answer(body, written, **options):
    return scripted(**options).writes(written).complete(body)


def reply(written, body=None, **options):
    return scripted(**options).reply(written, body)
