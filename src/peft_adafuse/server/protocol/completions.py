"""The response of `/v1/completions` and `/v1/chat/completions`, around its choices."""

import time
import uuid
from typing import Any

from ..errors import Refusal
from .answer import Envelope, to_json
from .bodies import StreamOptions
from .choices import BaseChoice
from .planning import PlannedRequest
from .tally import Tally


class Completion(Envelope):
    """In a stream, each choice ends with a chunk that has only its `finish_reason`."""

    def __init__(self, plan: PlannedRequest, tally: Tally) -> None:
        kind, options = type(plan.choices[0]), plan.body.stream_options or StreamOptions()
        super().__init__(plan, tally, f"{kind.ID_PREFIX}-{uuid.uuid4().hex}")
        name = kind.CHUNK_OBJECT if self.streams else kind.OBJECT
        self._head: dict[str, Any] = {"id": self.id, "object": name, "created": int(time.time()), "model": self.model}
        self._chunk_start = f'data: {to_json(self._head)[:-1]},"choices":['
        self._reports_usage, self._always_reports = options.include_usage, options.continuous_usage_stats
        self._chunk_end = '],"usage":null}\n\n' if options.include_usage else "]}\n\n"
        self._unfinished = len(plan.choices)

    def advance(self, choice: BaseChoice) -> None:
        if not self.streams:
            return
        if (chunk := choice.chunk()) is not None:
            if self._always_reports:
                self._send([chunk])
            else:
                self.events.append(f"{self._chunk_start}{to_json(chunk)}{self._chunk_end}")
        if choice.finish is not None:
            self._unfinished -= 1
            self._send([choice.chunk(last=True)], **({} if self._unfinished else self.tally.experts()))

    def end_stream(self, failure: Refusal | None) -> None:
        if failure is not None:
            self.events.append(f"data: {to_json(failure.body())}\n\n")
        elif self._reports_usage:
            self._send([], usage=self._usage(), **self.tally.experts())
        self.events.append("data: [DONE]\n\n")

    def whole(self) -> dict[str, Any]:
        choices = [choice.whole() for choice in self.plan.choices]
        return {**self._head, "choices": choices, "usage": self._usage(), **self.tally.experts()}

    def _send(self, choices: list[Any], **fields: Any) -> None:
        usage = {"usage": self._usage()} if self._always_reports else {"usage": None} if self._reports_usage else {}
        self.events.append(f"data: {to_json({**self._head, 'choices': choices, **usage, **fields})}\n\n")

    def _usage(self) -> dict[str, Any]:
        usage = self.tally.usage()
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.answer,
            "total_tokens": usage.prompt + usage.answer,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }
