"""Runs a base model on a few tokens, to see in what order its linear layers are called and what each is given.

Every answer depends on the architecture alone. So it is the same for all weights and dtypes, and on ranks whose weights
are not loaded yet.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..._compat.generation import CACHE
from ..._compat.peft import set_disabled
from ..._compat.torch import own_tensors
from ..layers.linear import AdaFuseLinear, linear_features

_TOKENS = [[1, 3, 5], [2, 4, 5]]
_ROWS, _LENGTH = len(_TOKENS), len(_TOKENS[0])


class Trace(NamedTuple):
    """What one forward pass showed.

    Attributes:
        calls: For each layer, in the order of their first calls: whether each call was given every token.
        first_with_context: The first layer of the first block whose input depends on earlier tokens.
        before_blocks: The modules with tensors of their own that had run when the first block began.
        called: All such modules that ran.
    """

    calls: dict[str, list[bool]]
    first_with_context: str | None
    before_blocks: set[nn.Module]
    called: set[nn.Module]


def trace(model: Any, linears: dict[str, nn.Module], first_block: nn.Module, candidates: set[str]) -> Trace:
    """Run `model` once. Only one of the `candidates` can be the first with context."""
    calls: dict[str, list[bool]] = defaultdict(list)
    names = {module: name for name, module in linears.items()}
    dye = _Dye({module for module in first_block.modules() if names.get(module) in candidates})

    called: set[nn.Module] = set()
    before_blocks: set[nn.Module] = set()

    def note(module: nn.Module, args: tuple, output: Any) -> None:
        calls[names[module]].append(_has_every_token(output))

    with _probing(model) as run, ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_hook(note))
        hooks.enter_context(first_block.register_forward_pre_hook(lambda *_: before_blocks.update(called)))
        for module in (module for module in model.modules() if own_tensors(module)):
            hooks.enter_context(module.register_forward_pre_hook(lambda module, _: called.add(module)))
        dye.attach(model, first_block, hooks)
        try:
            run(_TOKENS, use_cache=False)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise ValueError(
                f"AdaFuse runs a model on a few `input_ids` to find its layers, and {type(model).__name__} failed on "
                f"them: {type(error).__name__}: {error}"
            ) from error
    return Trace(dict(calls), None if dye.reached is None else names[dye.reached], before_blocks, called)


def rereading_layers(model: Any, linears: dict[str, nn.Module]) -> set[str]:
    """The layers that a decoding step gives the cached tokens again, as Doge does its `dt_proj`."""
    found: set[str] = set()
    names = {module: name for name, module in linears.items()}

    def note(module: nn.Module, args: tuple, output: Any) -> None:
        if isinstance(output, Tensor) and output.shape[:-1].numel() > _ROWS:
            found.add(names[module])

    # A model that keeps no cache, or can't step this way, has no such layers to find.
    with _probing(model) as run, ExitStack() as hooks, suppress(Exception):
        if (cache := getattr(run([row[:-1] for row in _TOKENS], use_cache=True), CACHE, None)) is not None:
            for module in names:
                hooks.enter_context(module.register_forward_hook(note))
            run([row[-1:] for row in _TOKENS], use_cache=True, **{CACHE: cache})
    return found


def expand_compressed_weights(model: Any) -> None:
    """compressed-tensors does so in a hook, at the first pass. Until then no engine could serve the model."""
    if hasattr(model, "ct_decompress_hook"):
        with _probing(model) as run:
            run(_TOKENS, use_cache=False)


class _Dye:
    """Follows the earlier tokens through the first block, by making their embeddings NaN.

    Whatever is computed from a NaN is NaN, even with a weight of zero. So a layer has context exactly if the last
    token's input to it is NaN. On the way, embeddings and linear layers give ones in place of their own numbers, which
    could overflow. The dye is washed out once it has told us, so that no later kernel picks experts by a NaN.

    Attributes:
        reached: The first of the candidates with context.
    """

    def __init__(self, candidates: set[nn.Module]) -> None:
        self._candidates = candidates
        self._dyed: list[Tensor] = []
        self._washed = False
        self.reached: nn.Module | None = None

    def attach(self, model: Any, first_block: nn.Module, hooks: ExitStack) -> None:
        for module in model.modules():
            if module is model.get_input_embeddings():
                hooks.enter_context(module.register_forward_hook(self._after_token_embedding))
            elif isinstance(module, nn.Embedding):
                hooks.enter_context(module.register_forward_hook(self._after_other_embedding))
            elif linear_features(module) is not None:
                hooks.enter_context(module.register_forward_hook(self._after_linear))
        hooks.enter_context(first_block.register_forward_pre_hook(self._before_block, with_kwargs=True))
        hooks.enter_context(first_block.register_forward_hook(self._after_block))

    def _after_token_embedding(self, module: nn.Module, args: tuple, output: Any) -> Tensor | None:
        if self._washed or not _has_every_token(output):
            return None
        return self._paint(output, torch.arange(_LENGTH, device="cpu").repeat(_ROWS) < _LENGTH - 1)

    def _after_other_embedding(self, module: nn.Module, args: tuple, output: Any) -> Tensor | None:
        return torch.ones_like(output) if isinstance(output, Tensor) and not self._washed else None

    def _after_linear(self, module: nn.Module, args: tuple, output: Any) -> Tensor | None:
        if self._washed or not args or not _has_every_token(output):
            return None
        x = args[0].to_local() if isinstance(args[0], DTensor) else args[0]
        dyed = x.isnan().reshape(_ROWS * _LENGTH, -1).any(-1)
        if dyed[-1] and module in self._candidates:
            self.reached = module
            self._wash()
            return torch.ones_like(output)
        return self._paint(output, dyed)

    def _before_block(self, block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        self._dyed += [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]

    def _after_block(self, block: nn.Module, args: tuple, output: Any) -> None:
        self._dyed += [part for part in (output if isinstance(output, tuple) else [output]) if isinstance(part, Tensor)]
        self._wash()

    def _paint(self, like: Tensor, tokens: Tensor) -> Tensor:
        painted = torch.ones_like(like).masked_fill(tokens.view(*like.shape[:-1], 1).to(like.device), torch.nan)
        self._dyed.append(painted)
        return painted

    def _wash(self) -> None:
        """In place, since the block holds on to these tensors as its residual."""
        self._washed = True
        while self._dyed:
            if (tensor := self._dyed.pop()).is_floating_point() and tensor.isnan().any():
                tensor.data = tensor.nan_to_num(1.0)


def _has_every_token(output: Any) -> bool:
    return isinstance(output, Tensor) and output.shape[:-1] in [(_ROWS, _LENGTH), (_ROWS * _LENGTH,)]


@contextmanager
def _probing(model: Any) -> Iterator[Callable[..., Any]]:
    """Yields a function that runs the bare base model on token ids, in eval mode and without gradients."""
    device = model.get_input_embeddings().weight.device
    stand_ins = _stand_ins(model)

    def run(tokens: list[list[int]], **options: Any) -> Any:
        input_ids = torch.tensor(tokens, device="cpu" if device.type == "meta" else device)
        with torch.no_grad():
            return torch.func.functional_call(model, stand_ins, kwargs={"input_ids": input_ids, **options})

    modes = {module: module.training for module in model.modules()}
    adapted = {layer: bool(layer.disable_adapters) for layer in modes if isinstance(layer, AdaFuseLinear)}
    try:
        # In eval mode, bitsandbytes and gptqmodel repack 4-bit CPU weights so that they can't train. But gptqmodel's
        # fastest GPU layers have no training mode.
        for module in modes:
            module.training = linear_features(module) is not None and getattr(module, "SUPPORTS_TRAINING", True)
        for layer in adapted:
            set_disabled(layer, True)
        yield run
    finally:
        for module, mode in modes.items():
            module.training = mode
        for layer, disabled in adapted.items():
            set_disabled(layer, disabled)


def _stand_ins(model: nn.Module) -> dict[str, Tensor]:
    """Arbitrary values for weights that have none yet.

    Those of a base on the meta device share memory, taking that of the largest tensor. Those of norms may be memory
    that was never written, whose NaNs would pass for the dye.
    """
    if not model.get_input_embeddings().weight.is_meta or hasattr(model, "hf_device_map"):  # type: ignore[operator]
        vectors = {name: p for name, p in model.named_parameters() if type(p) is nn.Parameter and p.ndim == 1}
        return {name: torch.ones_like(p) for name, p in vectors.items() if not p.is_meta and not p.isfinite().all()}
    empty = {name: tensor for name, tensor in (*model.named_parameters(), *model.named_buffers()) if tensor.is_meta}
    pattern = torch.arange(4099, device="cpu").square().cos() / 10
    pools = {}
    for dtype in {tensor.dtype for tensor in empty.values()}:
        largest = max(tensor.numel() for tensor in empty.values() if tensor.dtype == dtype)
        pools[dtype] = pattern.to(dtype).repeat(largest // len(pattern) + 1)
    return {name: pools[tensor.dtype][: tensor.numel()].view(tensor.shape) for name, tensor in empty.items()}
