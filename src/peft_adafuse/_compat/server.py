"""The parts of `transformers serve`. All are private, which is why the `serve` extra pins Transformers."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.model_manager import EngineClient, ModelLoader
from transformers.cli.serving.utils import (
    BaseHandler,
    CancelOnDisconnect,
    Detokenizer,
    EngineDeadError,
    GenerationState,
    Modality,
    parse_model_id,
    run_until_parent_exits,
    set_torch_threads_for_serving,
)
from transformers.cli.serving.utils import _StreamError as StreamError
from transformers.generation.continuous_batching.utils import WorkloadHints

__all__ = [
    "CancelOnDisconnect",
    "ChatHandler",
    "Detokenizer",
    "Engine",
    "EngineDeadError",
    "GenerationState",
    "StreamError",
    "TextHandler",
    "TextLoader",
    "WorkloadHints",
    "run_until_parent_exits",
    "set_torch_threads_for_serving",
]


class TextLoader(ModelLoader):
    """Loads a tokenizer and never a processor, which would fetch the images that a request names."""

    def __init__(self, tokenizer_folder: Path | None, **options: Any) -> None:
        super().__init__(**options)
        self._tokenizer_folder = tokenizer_folder

    def load_processor(self, model_id: str) -> Any:
        repo, revision, _ = parse_model_id(str(self._tokenizer_folder or model_id))
        return AutoTokenizer.from_pretrained(repo, revision=revision, trust_remote_code=self.trust_remote_code)


class Engine(EngineClient):
    """The client of a model's process that is already running.

    That process gets `("generate", number, job, True)` and `("cancel", number)`.
    """

    def __init__(self, base: str, loader: TextLoader, process: Any, requests: Any, results: Any) -> None:
        super().__init__(base, loader)
        self.managed_process, self.requests_queue, self.results_queue = process, requests, results
        self._start_reading_results()

    async def run(self, job: dict[str, Any], reader: Detokenizer) -> None:
        """An exception from `reader` cancels the job, and is raised here."""
        if self.is_dead:
            raise EngineDeadError(self.fatal_error)
        await self._send_request("generate", (job,), reader)


class _Handler(BaseHandler):
    """Serves one request. `exchange` stands in for the engine, and also has `trim(text)` and `stopped`."""

    def __init__(self, exchange: Any) -> None:
        super().__init__(None, None)
        self._exchange = exchange
        exchange.modality, exchange.use_cb = Modality.LLM, True  # text alone, and tokens as lists

    def _get_finish_reason(self, job: dict[str, Any], tokens: int, tool_calls: bool = False) -> str:
        return super()._get_finish_reason({} if self._exchange.stopped else job, tokens, tool_calls)


class ChatHandler(_Handler, ChatCompletionHandler):
    async def read_prompt(self, body: dict[str, Any]) -> list[int]:
        return (await self.run_in_thread(self.render_messages, self._exchange, body["messages"], body))["input_ids"]

    async def answer(self, name: str, job: dict[str, Any], body: dict[str, Any]) -> Any:
        arguments = (name, self._exchange, {"input_ids": job["prompt"]}, job, body.get("tools"))
        if body.get("stream"):
            return self._streaming(*arguments, body.get("stream_options"))
        return await self._non_streaming(*arguments)

    def _build_completion(self, name: str, content: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """A response template takes the content from the tokens, stop string and all."""
        return super()._build_completion(name, self._exchange.trim(content), *args, **kwargs)


class TextHandler(_Handler, CompletionHandler):
    async def read_prompt(self, body: dict[str, Any]) -> list[int]:
        return (await self.run_in_thread(self._exchange.processor, body["prompt"]))["input_ids"]

    async def answer(self, name: str, job: dict[str, Any], body: dict[str, Any]) -> Any:
        arguments = (name, self._exchange, {"input_ids": job["prompt"]}, job)
        if body.get("stream"):
            return self._streaming(*arguments, None, body.get("stream_options"))
        return await self._non_streaming(*arguments)
