"""`--load-format adafuse`: loads the base as vLLM usually does, and adds the adapter to its linear layers."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
import vllm
from torch import Tensor, nn
from vllm.logger import init_logger
from vllm.model_executor.model_loader import DefaultModelLoader

from . import support
from .adapter import Adapter
from .layer import MOST_PARTS, Routing, why_no_kernels

if TYPE_CHECKING:
    from .placement import Placement

logger = init_logger("vllm.adafuse")  # vLLM shows the messages of its own loggers only


class AdaFuseLoader(DefaultModelLoader):
    """Takes the options `adapter` and `experts`, and leaves any others to vLLM's default loader."""

    def __init__(self, load_config: Any) -> None:
        support.check_interfaces(vllm.__version__)
        options = load_config.model_loader_extra_config
        if not isinstance(options, dict) or not isinstance(options.get("adapter"), str | os.PathLike):
            raise ValueError(
                "`--load-format adafuse` needs the adapter's folder or repository, as in "
                f"""`--model-loader-extra-config '{{"adapter": "org/repo"}}'`; got {options!r}."""
            )
        usual = copy.copy(load_config)
        usual.load_format, usual.model_loader_extra_config = "auto", dict(options)
        self._source = usual.model_loader_extra_config.pop("adapter")
        self._experts = usual.model_loader_extra_config.pop("experts", None)
        self._adapter: Adapter | None = None
        self._placement: Placement | None = None
        super().__init__(usual)

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        from .wrapping import wrap  # it imports what `check_interfaces` has vouched for

        if model_config.runner_type == "draft":  # a speculative decoder's small model inherits our options
            return super().load_model(vllm_config, model_config, prefix)
        if not vllm.__version__.startswith(f"{support.TESTED}."):
            logger.warning("AdaFuse is tested with vLLM %s, and this is %s.", support.TESTED, vllm.__version__)
        device = torch.empty(0, device=vllm_config.device_config.device).device  # with its index
        without_kernels = why_no_kernels(device, model_config.dtype)
        with self._refusing():
            support.check_settings(vllm_config)
            adapter = self._adapter = Adapter.read(self._source, self._experts)
            support.key_compile_cache(vllm_config, f"{adapter.identity} {without_kernels}")
        model = super().load_model(vllm_config, model_config, prefix)
        assert self._placement is not None
        sites, self._adapter, self._placement = self._placement.sites.values(), None, None
        with self._refusing():
            wrap(model, sites, adapter.banks, Routing(adapter.router, device, model_config.dtype, not without_kernels))

        choice = "routed" if adapter.router is not None else f"pinned to {self._experts!r}"
        logger.info("AdaFuse serves %s, made for %s, %s.", self._source, adapter.base or "an unnamed base", choice)
        if not without_kernels and any(len(site.parts) > MOST_PARTS for site in sites):
            without_kernels = f"some layers join more than {MOST_PARTS} others"
        if without_kernels:
            logger.warning("AdaFuse runs experts as PyTorch products: %s.", without_kernels)
        return model

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        """The adapter is placed first, so that one for another base is refused before the long wait for weights."""
        from .placement import Placement

        if self._adapter is not None:
            with self._refusing():
                self._placement = Placement(model, self._adapter)
        super().load_weights(model, model_config)
        if self._placement is not None:
            with self._refusing():
                self._placement.check_rows()

    def get_all_weights(self, model_config: Any, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        for key, tensor in super().get_all_weights(model_config, model):
            if self._placement is not None:
                self._placement.sample(key, tensor)
            yield key, tensor

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError) as error:
            raise ValueError(f"Can't serve the adapter {self._source} on vLLM. {error}") from error
