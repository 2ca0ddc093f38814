"""`vllm serve --middleware peft_adafuse.vllm.middleware.RouteByTurn`: routes `auto` over vLLM's own LoRAs.

vLLM passes a middleware no options, so they come from the environment. It imports nothing of vLLM.
"""

import asyncio
import json
import logging
import os
import secrets
from collections.abc import Awaitable, Callable, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

from ..experts.router_folder import find_turn_fit
from ..loading import Loading, Sources
from ..turns.alone import load_trunk
from ..turns.finding import Turns
from ..turns.router import Question, TurnRouter

AUTO = "auto"
ROUTER, DEVICE = "ADAFUSE_ROUTER", "ADAFUSE_ROUTER_DEVICE"
_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
Event = MutableMapping[str, Any]

logger = logging.getLogger("vllm.adafuse")  # vLLM shows the messages of its own loggers only


class RouteByTurn:
    """ASGI middleware. Any request that isn't for `auto` reaches vLLM as it came."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        if not (source := os.environ.get(ROUTER)):
            raise ValueError(f"Set {ROUTER} to the folder that `peft-adafuse fit` or `combine` wrote.")
        self._app, self._fit, self._thread = app, find_turn_fit(source), ThreadPoolExecutor(1, "adafuse-router")
        self._router: TurnRouter | None = None

    async def __call__(self, scope: Event, receive: Callable[[], Awaitable[Event]], send: Callable[..., Any]) -> None:
        if self._router is None:  # the first event is the server's start, and the first to show vLLM's settings
            try:
                self._load(scope["app"].state.args)
            except Exception as error:
                if scope["type"] == "lifespan":  # uvicorn would take an exception for a lack of support, and go on
                    await send({"type": "lifespan.startup.failed", "message": f"AdaFuse can't route: {error}"})
                raise
        if scope["type"] != "http" or scope["method"] != "POST" or not scope["path"].rstrip("/").endswith(_PATHS):
            return await self._app(scope, receive, send)
        if not _may_pass(request := Request(scope, receive)):
            return await self._app(scope, receive, send)
        try:
            data = await self._routed(await request.body(), scope["app"].state.openai_serving_models)
        except ClientDisconnect:
            return None
        except ValueError as error:
            refusal = {"message": str(error), "type": "BadRequestError", "param": None, "code": 400}
            return await JSONResponse({"error": refusal}, 400)(scope, receive, send)
        headers = [pair for pair in scope["headers"] if pair[0] not in (b"content-length", b"transfer-encoding")]
        scope["headers"], unread = [*headers, (b"content-length", b"%d" % len(data))], [data]

        async def replayed() -> Event:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        await self._app(scope, replayed, send)

    def _load(self, args: Any) -> None:
        base = args.model + (f"@{args.revision}" if args.revision else "")
        device = os.environ.get(DEVICE, "cpu")
        loading = Loading(device, "float32" if device == "cpu" else "auto", None, None, bool(args.trust_remote_code))
        sources = Sources.find(None, base, loading)
        self._tokenizer = sources.load_tokenizer()
        router = TurnRouter(load_trunk(sources.load_base), self._fit)
        router.check_base()
        router.warm_up()
        self._router = router
        logger.info("AdaFuse routes `%s` by turn on %s, over up to %d LoRAs.", AUTO, device, len(self._fit.taught))

    async def _routed(self, data: bytes, models: Any) -> bytes:
        """The body, with a model of vLLM's in the place of `auto`."""
        try:
            body = json.loads(data)
        except (ValueError, RecursionError):
            return data
        if not isinstance(body, dict) or body.get("model") != AUTO:
            return data
        among = loaded = models.lora_requests.keys() & set(self._fit.taught)
        if (named := body.pop("experts", None)) is not None:
            if not (isinstance(named, list) and named and all(isinstance(n, str) and n in loaded for n in named)):
                raise ValueError("`experts` must list LoRAs that are loaded, and that the router knows.")
            among = set(named)
        chosen = await asyncio.get_running_loop().run_in_executor(self._thread, self._choose, body, among)
        return json.dumps(body | {"model": chosen or models.model_name()}).encode()

    def _choose(self, body: dict[str, Any], among: set[str]) -> str | None:
        assert self._router is not None
        salt = body.get("cache_salt")
        mixes = self._router.choose([Question(chat, among, salt and str(salt)) for chat in self._chats(body)])
        chosen = {next(iter(mix), None) for mix in mixes}
        if len(chosen) > 1:
            raise ValueError("These prompts need different LoRAs, and a request to vLLM has one. Send each on its own.")
        return chosen.pop() if chosen else None

    def _chats(self, body: dict[str, Any]) -> list[Turns]:
        """One for each prompt. What is malformed is left out, for vLLM to refuse."""
        assert self._router is not None
        finder, prompt = self._router.finder, body.get("prompt")
        if isinstance(prompt, str | list) and "messages" not in body:
            prompts = prompt if isinstance(prompt, list) and not all(type(one) is int for one in prompt) else [prompt]
            found = (
                self._tokenizer(_text(one), verbose=False)["input_ids"] if isinstance(one, str) else one
                for one in prompts
            )
            return [finder.in_ids(ids) for ids in found if isinstance(ids, list) and all(map(_is_token, ids))]
        items = body.get("messages", body.get("input"))
        items = items if isinstance(items, list) else [{"role": "user", "content": items}]
        messages = [(item.get("role", ""), _text(item.get("content"))) for item in items if isinstance(item, dict)]
        return [finder.in_messages(messages, self._tokenizer)]


def _may_pass(request: Request) -> bool:
    """vLLM checks its keys after every middleware. A caller that it will refuse mustn't cost a reading first."""
    keys = request.app.state.args.api_key or [key for key in [os.environ.get("VLLM_API_KEY")] if key]
    given = request.headers.get("authorization", "").partition(" ")[2].encode()
    return not keys or any(secrets.compare_digest(given, key.encode()) for key in keys)


def _is_token(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 31


def _text(content: Any) -> str:
    """Images and other parts aren't read. JSON may hold half of a surrogate pair, which no tokenizer takes."""
    if isinstance(content, list):
        content = " ".join(
            filter(None, (_text(part.get("text") if isinstance(part, dict) else part) for part in content))
        )
    return content.encode(errors="replace").decode() if isinstance(content, str) else ""
