"""Quantized bases through `generate`, on the Llama2-7B shape: times in ms, and relative errors of the logits."""

import copy
from collections.abc import Callable
from typing import Any

import harness
import torch
from harness import LINEARS, TINY, adapted, base_model, generator, median_ms, our_ms_per_token
from torch import Tensor, nn

from peft_adafuse import record_routing, release_caches
from peft_adafuse.tuner.passes.recording import replay_routing

STEPS = 8
Quantize = Callable[[nn.Linear], nn.Module]
Values = Callable[[Any], Tensor]


def in_nf4(plain: nn.Linear) -> nn.Module:
    import bitsandbytes

    sizes, options = (plain.in_features, plain.out_features), {"quant_type": "nf4", "compress_statistics": True}
    layer = bitsandbytes.nn.Linear4bit(*sizes, False, torch.bfloat16, device="meta", **options)
    layer.weight = bitsandbytes.nn.Params4bit(plain.weight.data, False, module=layer, **options)
    layer.support_avx512bf16_for_cpu = False
    return layer.to(harness.DEVICE)


def quantize_blocks(base: Any, quantize: Quantize) -> Any:
    for name, layer in _linears(base):
        base.set_submodule(name, quantize(layer))
    return base


def nf4() -> dict[str, Any]:
    """bitsandbytes' NF4 with double quantization."""
    import bitsandbytes

    def values(layer: Any) -> Tensor:
        (state := copy.copy(layer.weight.quant_state)).dtype = torch.float32
        return bitsandbytes.functional.dequantize_4bit(layer.weight.data, state)

    return _measure(in_nf4, values)


def fp8() -> dict[str, Any]:
    """FP8 with a scale for each row, in Transformers' layer for compressed-tensors."""
    from transformers.integrations.compressed_tensors import CompressedTensorsFP8Linear

    def quantize(plain: nn.Linear) -> nn.Module:
        with torch.device("meta"):
            layer = CompressedTensorsFP8Linear(plain.in_features, plain.out_features)
        scales = plain.weight.data.float().abs().amax(1, keepdim=True) / 448
        layer.weight = nn.Parameter((plain.weight.data / scales).to(torch.float8_e4m3fn), requires_grad=False)
        layer.weight_scale = nn.Parameter(scales.view(1, -1), requires_grad=False)
        return layer

    return _measure(quantize, lambda layer: layer.weight.float() * layer.weight_scale.T)


def int4() -> dict[str, Any]:
    """torchao's INT4 in groups of 128, which needs a GPU."""
    from torchao.quantization import Int4WeightOnlyConfig, quantize_

    def quantize(plain: nn.Linear) -> nn.Module:
        quantize_(plain, Int4WeightOnlyConfig(group_size=128, int4_packing_format="tile_packed_to_4d"))
        return plain

    def values(layer: Any) -> Tensor:
        """The library has no other way to read them, so these are rounded to bf16 as its product rounds them."""
        return layer(torch.eye(layer.in_features, dtype=torch.bfloat16, device=harness.DEVICE)).T.float()

    return {} if TINY else _measure(quantize, values)


def _linears(model: Any) -> list[tuple[str, Any]]:
    """The base's own layers in the blocks."""
    named = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    return [(name, layer) for name, layer in named if name.removesuffix(".base_layer").rpartition(".")[2] in LINEARS]


@torch.no_grad()
def _measure(quantize: Quantize, values: Values) -> dict[str, Any]:
    with adapted(quantize_blocks(base_model(), quantize)) as model, harness.keeping_every_cache():
        figures = {f"rows {rows}": our_ms_per_token(model, rows=rows, repeats=3) for rows in (1, 16)}
        generate = generator(model)
        figures["first token"] = median_ms(lambda: generate(1))
        return figures | _errors(model, values)


def _errors(model: Any, values: Values) -> dict[str, float]:
    """Against the same quantized weights in fp32, on one text and one route. It leaves the model in fp32."""
    text = generator(model)(STEPS + 1)

    def logits(strategy: str) -> Tensor:
        def dictate(ids: Tensor, scores: Tensor) -> Tensor:
            return torch.zeros_like(scores).scatter(1, text[:, ids.shape[1], None], 1.0)

        options = {"logits_processor": [dictate], "output_logits": True, "return_dict_in_generate": True}
        return torch.cat(generator(model, adafuse_strategy=strategy, **options)(STEPS + 1).logits[1:])

    with record_routing(model) as route:
        outputs = {"our error": logits("gather")}
    harness.require(model, "fused")
    with replay_routing(model, route.ids, route.weights):
        outputs["the library's error"] = logits("off")
    release_caches(model)
    for name, layer in _linears(model):
        plain = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
        plain.weight = nn.Parameter(values(layer), requires_grad=False)
        model.set_submodule(name, plain)
    with replay_routing(model.float(), route.ids, route.weights):
        exact = model(text[:, :-1]).logits[0, harness.PROMPT :]
    return {name: ((output - exact).norm() / exact.norm()).item() for name, output in outputs.items()}


if __name__ == "__main__":
    harness.run_sections(__doc__, {section.__name__: section for section in (nf4, fp8, int4)}, "quantized.json")
