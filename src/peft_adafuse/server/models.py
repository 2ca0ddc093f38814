"""The names that a request may choose among."""

import asyncio
import logging
import os
from typing import Any

from ..experts.importing.sources import HubPath, LoraError
from ..turns.router import NamedMix
from .client import ModelClient
from .errors import Refusal, bad_field, unusable_lora
from .link import RoutingJob, Served
from .loras import Conventions, inspect_lora
from .protocol.chat import ChatTemplate
from .settings import AUTO, BASE, Settings
from .vocabulary import Vocabulary

_NAMES_SHOWN = 32

logger = logging.getLogger(__name__)


class Models:
    """An adapter's experts or a pool's LoRAs, and the chat template that goes with each."""

    def __init__(self, settings: Settings, served: Served, vocabulary: Vocabulary) -> None:
        self.served, self.vocabulary, self._settings = served, vocabulary, settings
        self._experts: dict[str, str | None] = dict.fromkeys(served.experts) | settings.loras  # with a LoRA's source
        self._base_template = ChatTemplate(vocabulary, served, Conventions())
        self._templates: dict[str, ChatTemplate] = {}
        self._changing = asyncio.Lock()
        self._taught = dict.fromkeys(served.taught or ())

    def names(self) -> list[str]:
        """An expert with a reserved name can be had through `experts`."""
        return [
            *[AUTO] * bool(self.served.route_by),
            BASE,
            *(name for name in self._experts if name not in (AUTO, BASE)),
        ]

    def check_name(self, name: str) -> None:
        if not (self.served.route_by if name == AUTO else name == BASE or name in self._experts):
            raise _unknown(name, "model")

    def choose(self, model: str | None, experts: NamedMix | list[str] | None) -> NamedMix | None:
        """The `experts=` that a request's two fields mean. With `None`, a router decides."""
        if isinstance(experts, list):
            self._check_candidates(model, experts)
            return None
        if experts is not None and model in (None, AUTO, BASE):
            if unknown := experts.keys() - self._experts.keys():
                raise _unknown(min(unknown), "experts")
            return experts
        if model is None and not self.served.route_by:
            names = self.names()
            shown = ", ".join(map(repr, names[:_NAMES_SHOWN])) + ", and more" * (len(names) > _NAMES_SHOWN)
            raise Refusal(400, f"`model` is missing. This server has {shown}.", "missing_required_parameter", "model")
        self.check_name(name := AUTO if model is None else model)
        named = None if name == AUTO else {} if name == BASE else {name: 1.0}
        if experts not in (None, named):
            message = f"`model` is {name!r}, and `experts` chooses otherwise. With a mix, send the model {BASE!r}."
            raise Refusal(400, message, param="experts")
        return named

    def candidates(self, among: list[str] | None, by_turn: bool) -> list[str]:
        """The experts that may answer a request for `auto`."""
        return among or [name for name in self._experts if not by_turn or name in self._taught]

    async def route(self, client: ModelClient, routing: RoutingJob) -> list[NamedMix]:
        """The turn router's choice for each prompt. A LoRA may be unloaded while it decides."""
        while True:
            chosen = await client.call("route", routing)
            if all(name in self._experts for mix in chosen for name in mix):
                return chosen
            routing = routing._replace(among=self._experts.keys() & (routing.among or self._experts))

    def _check_candidates(self, model: str | None, names: list[str]) -> None:
        if model not in (None, AUTO) or self.served.taught is None:
            raise bad_field(
                "experts", f"A list limits a turn router's choice, so it needs one, and the model {AUTO!r}."
            )
        if unknown := set(names) - self._experts.keys():
            raise _unknown(min(unknown), "experts")
        if untaught := set(names) - self._taught.keys():
            raise bad_field("experts", f"The router doesn't know {min(untaught)!r:.200}, so it can't choose that.")

    async def template(self, mix: NamedMix | None) -> ChatTemplate:
        """That of the LoRA with the largest weight. One on the Hub, or one that was broken, is inspected now."""
        name = max(mix, key=mix.__getitem__) if mix and max(mix.values()) > 0 else None
        if name is None or (source := self._experts[name]) is None:
            return self._base_template
        if (template := self._templates.get(name)) is None:
            template = await self._inspect_or_refuse(name, source)
            if self._experts.get(name) == source:
                self._templates.setdefault(name, template)
        return template

    def check_local_loras(self) -> list[str]:
        """Returns a note on each that can't be served."""
        notes = []
        for name, source in self._settings.loras.items():
            if _looks_local(source):
                try:
                    self._templates[name] = self._inspect(name, source)
                except LoraError as error:
                    notes.append(f"Warning: {error}")
        return notes

    async def load(self, client: ModelClient, name: str, path: str, replace: bool, examples: list[Any] | None) -> None:
        """Add or replace a LoRA. It is read whole first, so a broken one changes nothing."""
        if name in (AUTO, BASE):
            raise bad_field("lora_name", f"{name!r} is reserved.")
        if examples is not None and self.served.taught is None:
            raise bad_field("examples", "They teach a router, and the server was started without `--router`.")
        source = await asyncio.to_thread(self._under_root, path)
        async with self._changing:
            if name in self._experts and not replace:
                raise bad_field("lora_name", f"{name!r} is loaded already. Send `load_inplace: true` to replace it.")
            template = await self._inspect_or_refuse(name, source)
            await client.call("load", name, source, examples)
            self._taught |= {} if examples is None else {name: None}
            self._experts[name], self._templates[name] = source, template

    async def unload(self, client: ModelClient, name: str) -> None:
        async with self._changing:
            if name not in self._experts:
                raise _unknown(name, "lora_name")
            del self._experts[name]
            self._templates.pop(name, None)
            await client.call("unload", name)

    def _under_root(self, path: str) -> str:
        """The same message for a folder outside the root as for a missing one, so that it tells nothing of the disk."""
        root = self._settings.lora_root
        assert root is not None
        try:
            folder = (root / path).resolve(strict=True)
            if folder.is_relative_to(root) and folder.is_dir():
                files = [*folder.iterdir(), *folder.glob("*/*.jinja")]
                if all(file.resolve().is_relative_to(root) for file in files):
                    return str(folder)
        except (OSError, ValueError, RuntimeError):  # missing, unreadable, with a null byte, or a loop of links
            pass
        raise bad_field("lora_path", "It must be a folder under `--lora-root`, with no link that leads out of it.")

    def _inspect(self, name: str, source: str) -> ChatTemplate:
        own = inspect_lora(name, source, self.vocabulary, self._settings.max_rank)
        return self._base_template if own == Conventions() else ChatTemplate(self.vocabulary, self.served, own)

    async def _inspect_or_refuse(self, name: str, source: str) -> ChatTemplate:
        try:
            return await asyncio.to_thread(self._inspect, name, source)
        except LoraError as error:
            logger.warning("%r", str(error))
            raise unusable_lora(error, [source]) from error


def _looks_local(source: str) -> bool:
    """A mistyped `loras/sql` could name a repository, but not if there is a folder `loras`."""
    first, slash, _ = source.partition("/")
    return not HubPath.may_be(source) or not slash or os.path.isdir(first)


def _unknown(name: str, param: str) -> Refusal:
    message = f"The model {name!r:.200} does not exist. `/v1/models` lists those that do."
    return Refusal(404, message, "model_not_found", param)
