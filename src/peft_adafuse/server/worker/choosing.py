"""Runs the turn router for the requests for `auto`, beside the batcher."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch

from ...tuner.state import State
from ...turns.pinning import choose, turn_router
from ...turns.router import NamedMix, Question, TurnRouter
from ..link import RoutingJob


class TurnChooser:
    """Has a thread of its own. The requests that have gathered during one reading share the next.

    Args:
        answer: Gets each call's number, with a mix for each of its prompts, or with an error.
        alone: Whether a choice must not depend on the others.
    """

    def __init__(self, state: State, tokenizer: Any, answer: Callable[[int, Any], None], alone: bool) -> None:
        self._state, self._tokenizer, self._answer, self._alone = state, tokenizer, answer, alone
        self._waiting: queue.SimpleQueue[tuple[int, RoutingJob]] = queue.SimpleQueue()
        if (router := turn_router(state)) is not None:
            router.check_base()
            ready: Future[None] = Future()
            threading.Thread(target=self._serve, args=(router, ready), name="adafuse-chooser", daemon=True).start()
            ready.result()

    def submit(self, number: int, routing: RoutingJob) -> None:
        self._waiting.put((number, routing))

    def _serve(self, router: TurnRouter, ready: Future[None]) -> None:
        """On a GPU it has a stream of its own, so that its many small kernels run beside the batcher's steps.

        Its graphs are captured here, because cuBLAS gives each thread a workspace that no other may use meanwhile.
        """
        try:
            if (device := self._state.model.device).type == "cuda":
                torch.cuda.set_stream(torch.cuda.Stream(device))
            router.warm_up()
        except Exception as error:
            return ready.set_exception(error)
        ready.set_result(None)
        while True:
            calls = [self._waiting.get()]
            while not self._waiting.empty():
                calls.append(self._waiting.get())
            try:
                chosen = iter(self._choose([routing for _, routing in calls]))
                results: list[Any] = [[next(chosen) for _ in range(len(routing.prompts) or 1)] for _, routing in calls]
            except Exception as error:
                results = [error] * len(calls)
            for (number, _), result in zip(calls, results, strict=True):
                self._answer(number, result)

    def _choose(self, requests: list[RoutingJob]) -> list[NamedMix]:
        router = turn_router(self._state, self._alone)
        assert router is not None
        questions = [
            Question(chat, routing.among, routing.salt)
            for routing in requests
            for chat in [*map(router.finder.in_ids, routing.prompts)]
            or [router.finder.in_messages(routing.messages, self._tokenizer)]
        ]
        return choose(self._state, router, questions)
