"""Runs a plan, and writes OpenAI's response."""

import asyncio
import json
import logging
import time
import uuid
from collections import defaultdict
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..client import ModelClient
from ..errors import Refusal
from ..link import Row
from ..metrics import Metrics
from ..settings import AUTO, BASE
from .choices import Choice
from .planning import Plan

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

logger = logging.getLogger(__name__)


class Answer(Response):
    """The response to a completion. `_take` gets each row as it arrives, and `__call__` sends what is ready.

    The headers wait for the first token, so that a stream whose LoRA or schema can't be used gets an error status too.

    Args:
        candidates: The experts that a router could choose; `None` if the request named its own.
    """

    def __init__(self, plan: Plan, client: ModelClient, metrics: Metrics, candidates: list[str] | None) -> None:
        super().__init__()
        self._plan, self._client, self._metrics, self._candidates = plan, client, metrics, candidates
        body, kind = plan.body, type(plan.choices[0])
        self._streams = bool(body.stream)
        self._head: dict[str, Any] = {
            "id": f"{kind.ID_PREFIX}-{uuid.uuid4().hex}",
            "object": kind.CHUNK_OBJECT if self._streams else kind.OBJECT,
            "created": int(time.time()),
            "model": body.model or (BASE if candidates is None else AUTO),
        }
        if self._streams and (body.stream_options or {}).get("include_usage"):
            self._head["usage"] = None
        self._chunk_start = f'data: {_to_json(self._head)[:-1]},"choices":['
        self._events: list[str] = []
        self._changed = asyncio.Event()
        self._failure: Refusal | None = None
        self._open: dict[int, Choice] = {}  # by their jobs' numbers
        self._began: dict[int, float] = {}  # by the choices' indices, as are the next
        self._cached: dict[int, int] = {}
        self._routed: dict[int, float] = defaultdict(float)  # what the token router gave each expert, in tokens

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state, jobs = scope["state"], self._plan.jobs
        self._client.submit(jobs, self._take)
        self._open = {job.number: choice for job, choice in zip(jobs, self._plan.choices, strict=True)}
        try:
            await self._changed.wait()
            if self._failure is not None:
                raise self._failure
            if self._streams:
                await self._stream(send)
                state["status"] = 200 if self._failure is None else self._failure.status
            else:
                whole = {**self._head, "choices": [choice.whole() for choice in self._plan.choices]}
                whole |= {"usage": self._usage(), **self._experts()}
                await Response(_to_json(whole), media_type="application/json")(scope, receive, send)
        finally:
            self._cancel_the_rest()
            state["summary"] = self._account(state["arrived"])

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while self._open:
            self._changed.clear()
            events, self._events = self._events, []
            await send({"type": "http.response.body", "body": "".join(events).encode(), "more_body": True})
            await self._changed.wait()
        if self._failure is not None:
            self._events.append(f"data: {_to_json(self._failure.body())}\n\n")
        elif "usage" in self._head:
            last = {**self._head, "choices": [], "usage": self._usage(), **self._experts()}
            self._events.append(f"data: {_to_json(last)}\n\n")
        await send({"type": "http.response.body", "body": "".join([*self._events, "data: [DONE]\n\n"]).encode()})

    def _take(self, row: Row) -> None:
        """It runs in the task that reads the link for all requests, so it must neither wait nor raise."""
        try:
            self._advance(row)
        except Exception as error:
            if not isinstance(error, Refusal):
                logger.exception("A request failed.")
            self._failure = error if isinstance(error, Refusal) else Refusal.unexpected()
            self._cancel_the_rest()
        if self._streams or not self._open:
            self._changed.set()

    def _advance(self, row: Row) -> None:
        number, token, finish, route, logprobs, prompt_logprobs, cached = row
        if isinstance(finish, Refusal):
            raise finish
        if (choice := self._open.get(number)) is None:
            return
        if choice.index not in self._began:
            self._began[choice.index], self._cached[choice.index] = time.monotonic(), cached
            choice.begin(prompt_logprobs)
        choice.add(token, logprobs, finish)
        for expert, weight in route or ():
            self._routed[expert] += weight
        if self._streams and (chunk := choice.chunk()) is not None:
            self._events.append(f"{self._chunk_start}{_to_json(chunk)}]}}\n\n")
        if choice.finish is not None:
            self._client.release(number, cancel=finish is None)
            del self._open[number]
            if choice.tokens > 1:
                self._metrics.per_token.observe((time.monotonic() - self._began[choice.index]) / (choice.tokens - 1))
            if self._streams:
                last = {**self._head, "choices": [choice.chunk(last=True)], **({} if self._open else self._experts())}
                self._events.append(f"data: {_to_json(last)}\n\n")

    def _expert_tokens(self) -> dict[str, float]:
        """A token counts for each expert by its weight, and for one token at most. The rest is the base's."""
        found = defaultdict(float, {(self._candidates or [])[index]: own for index, own in self._routed.items()})
        for job, choice in zip(self._plan.jobs, self._plan.choices, strict=True):
            for name, weight in (mix := job.experts or {}).items():
                found[name] += choice.tokens * abs(weight) / max(1, sum(map(abs, mix.values())))
        return found

    def _cancel_the_rest(self) -> None:
        while self._open:
            self._client.release(self._open.popitem()[0], cancel=True)

    def _experts(self) -> dict[str, Any]:
        if self._candidates is None:
            return {}
        tokens, found = max(sum(choice.tokens for choice in self._plan.choices), 1), self._expert_tokens()
        return {"experts": {name: found.get(name, 0.0) / tokens for name in self._candidates}}

    def _usage(self) -> dict[str, Any]:
        """A prompt counts once, however many choices it has."""
        firsts = range(0, len(self._plan.jobs), self._plan.body.n or 1)
        prompt = sum(len(self._plan.jobs[index].prompt) for index in firsts)
        completion = sum(choice.tokens for choice in self._plan.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached.get(index, 0) for index in firsts)},
        }

    def _account(self, arrived: float) -> str:
        """Add the request to the metrics, and return its part of the log's line."""
        summary = f", {self._head['id']}, model {self._head['model']!r}"
        if not self._began:
            return summary
        usage, metrics, wait = self._usage(), self._metrics, min(self._began.values()) - arrived
        prompt, completion = usage["prompt_tokens"], usage["completion_tokens"]
        metrics.first_token.observe(wait)
        metrics.prompt_tokens.inc(prompt)
        metrics.completion_tokens.inc(completion)
        for name, tokens in (shares := self._expert_tokens()).items():
            metrics.expert_tokens.labels(name).inc(tokens)
        metrics.base_tokens.inc(max(0, completion - sum(shares.values())))
        if self._candidates is not None:
            metrics.abstentions.inc(sum(job.experts == {} for job in self._plan.jobs[:: self._plan.body.n or 1]))
        finishes = "/".join(sorted({choice.finish or "unfinished" for choice in self._plan.choices}))
        return f"{summary}, {prompt} + {completion} tokens, the first after {wait:.3f} s, {finishes}"
