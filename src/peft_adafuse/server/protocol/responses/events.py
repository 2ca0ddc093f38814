"""The response of `/v1/responses`. It is built by its events, whether or not they are sent."""

import itertools
import time
from typing import Any

from ...errors import Refusal
from ...reading.calls import ARGUMENTS, CALL
from ...reading.markup import CONTENT, REASONING
from ..answer import Envelope, to_json
from ..choices import BaseChoice, new_id
from ..planning import PlannedRequest
from ..tally import Tally
from .body import PACKED_REASONING, ResponsesBody
from .items import pack_reasoning


class ResponseEvents(Envelope):
    """Each run of reasoning or of text, and each call, is an item. One is open at a time."""

    def __init__(self, body: ResponsesBody, plan: PlannedRequest, tally: Tally) -> None:
        super().__init__(plan, tally, new_id("resp"))
        self._body, self._numbers = body, itertools.count()
        self._summarizes = body.reasoning is not None and body.reasoning.summary is not None
        self._items: list[dict[str, Any]] = []
        self._field, self._texts = "", list[str]()  # of the open item, as is the next
        self._logprobs: list[Any] = []
        self._unplaced: list[Any] = []  # log-probabilities of tokens whose text may still come
        self._response: dict[str, Any] = self._echo() | {"status": "in_progress", "output": self._items, "usage": None}
        self._send("created", response=self._response)
        self._send("in_progress", response=self._response)

    def advance(self, choice: BaseChoice) -> None:
        pieces, scores = choice.take()
        self._unplaced += scores
        for field, text in pieces:
            if field == CALL or (field in (CONTENT, REASONING) and field != self._field):
                self._close("completed")
                self._open(field, text)
            if field in (CONTENT, REASONING, ARGUMENTS):
                self._add(text)
        if choice.finish is not None:
            self._finish(choice.finish)

    def end_stream(self, failure: Refusal | None) -> None:
        if failure is not None:
            self._close("incomplete")
            self._response |= {"status": "failed", "error": {"code": "server_error", "message": failure.message}}
        self._send(self._response["status"], response=self.whole())

    def whole(self) -> dict[str, Any]:
        usage = self.tally.usage()
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.answer,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.answer,
        }
        return {**self._response, "usage": counts, **self.tally.experts()}

    def _finish(self, reason: str) -> None:
        """An answer that ended by itself has a message or a call, even if the message is empty."""
        if reason == "length":
            self._close("incomplete")
            self._response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
            return
        if all(item["type"] == "reasoning" for item in self._items):
            self._close("completed")
            self._open(CONTENT, "")
        self._close("completed")
        self._response |= {"status": "completed", "completed_at": int(time.time())}

    def _open(self, field: str, text: str) -> None:
        item: dict[str, Any]
        if field == CALL:
            namespace, function = self._body.functions[text]
            item = {"id": new_id("fc"), "type": "function_call", "call_id": new_id("call"), "name": function.name}
            item |= {"arguments": ""} | ({} if namespace is None else {"namespace": namespace.name})
        elif field == REASONING:
            item = {"id": new_id("rs"), "type": "reasoning", "summary": [], "content": []}
        else:
            item = {"id": new_id("msg"), "type": "message", "role": "assistant", "content": []}
            self._unplaced = _spelling(text, self._unplaced)
        self._field, self._texts, self._logprobs = field, [], []
        self._items.append(item | {"status": "in_progress"})
        self._send("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])
        if field != CALL:
            self._send_own("content_part.added", content_index=0, part=self._part(""))
        if field == REASONING and self._summarizes:
            self._send_own("reasoning_summary_part.added", summary_index=0, part={"type": "summary_text", "text": ""})

    def _add(self, text: str) -> None:
        logprobs, self._unplaced = self._unplaced, []
        self._texts.append(text)
        if self._field == CALL:
            self._send_own("function_call_arguments.delta", delta=text)
        elif self._field == CONTENT:
            self._logprobs += logprobs
            self._send_own("output_text.delta", content_index=0, delta=text, logprobs=logprobs)
        else:
            self._send_own("reasoning_text.delta", content_index=0, delta=text)
            if self._summarizes:
                self._send_own("reasoning_summary_text.delta", summary_index=0, delta=text)

    def _close(self, status: str) -> None:
        if not self._field:
            return
        item, text = self._items[-1], "".join(self._texts)
        if self._field == CALL:
            item["arguments"] = text
            self._send_own("function_call_arguments.done", name=item["name"], arguments=text)
        else:
            if self._field == CONTENT:
                self._send_own("output_text.done", content_index=0, text=text, logprobs=self._logprobs)
            else:
                self._close_reasoning(item, text)
            item["content"] = [self._part(text)]
            self._send_own("content_part.done", content_index=0, part=item["content"][0])
        item["status"], self._field = status, ""
        self._send("output_item.done", output_index=len(self._items) - 1, item=item)

    def _close_reasoning(self, item: dict[str, Any], text: str) -> None:
        if self._summarizes:
            item["summary"] = [{"type": "summary_text", "text": text}]
            self._send_own("reasoning_summary_text.done", summary_index=0, text=text)
            self._send_own("reasoning_summary_part.done", summary_index=0, part=item["summary"][0])
        if PACKED_REASONING in (self._body.include or ()):
            item["encrypted_content"] = pack_reasoning(text)
        self._send_own("reasoning_text.done", content_index=0, text=text)

    def _part(self, text: str) -> dict[str, Any]:
        if self._field == REASONING:
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs}

    def _send_own(self, kind: str, **fields: Any) -> None:
        """An event of the open item."""
        self._send(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _send(self, kind: str, **fields: Any) -> None:
        if self.streams:
            event = {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
            self.events.append(f"event: response.{kind}\ndata: {to_json(event)}\n\n")

    def _echo(self) -> dict[str, Any]:
        """A response repeats its request's settings."""
        body, sampling = self._body, self.plan.jobs[0].sampling
        given = body.model_dump(include={"tools", "text", "reasoning"}, by_alias=True, exclude_none=True)
        repeated = {"instructions", "max_output_tokens", "top_logprobs", "metadata"}
        return {
            **{"id": self.id, "object": "response", "created_at": int(time.time()), "model": self.model},
            **{"error": None, "incomplete_details": None, "previous_response_id": None},
            **{"store": False, "background": False, "truncation": "disabled"},
            **{"temperature": sampling.temperature, "top_p": sampling.top_p},
            **{"tool_choice": body.tool_choice or "auto", "parallel_tool_calls": body.parallel_tool_calls is not False},
            **{"tools": [], "text": {"format": {"type": "text"}}, **given},
            **body.model_dump(include=repeated),
        }


def _spelling(text: str, logprobs: list[Any]) -> list[Any]:
    """The last of these tokens, which spell the start of a message. Those before them were tags."""
    left, start = len(text.encode()), len(logprobs)
    while left > 0 and start > 0:
        start -= 1
        left -= len(logprobs[start]["bytes"])
    return logprobs[start:]
