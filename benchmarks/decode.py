"""Decoding speed through `generate`, in ms per token, on random bf16 weights of real shapes."""

import warnings
from typing import Any

import baselines
import harness
import processes
import torch
from harness import LONG, SHORT, TINY, adapted, bare_in_our_loop, base_model, generator, ms_per_token, our_ms_per_token

from peft_adafuse import record_routing, release_caches
from peft_adafuse.generate.merges import Merge, MergeInPlace
from peft_adafuse.ops import loader, reference
from peft_adafuse.tuner.passes.recording import replay_routing
from peft_adafuse.tuner.state import find_state

CASES = {f"{shape}, batch 1": (shape, 1) for shape in ("Llama2-7B", "Mistral-7B", "Llama3.2-1B")}
CASES |= {f"Llama2-7B, batch {rows}": ("Llama2-7B", rows) for rows in (4, 16, 64)}


def headline() -> dict[str, Any]:
    """Llama2-7B, batch 1: against the base model's own `generate`, in our loop, and against the memory's speed."""
    base, bandwidth = base_model(), harness.copy_bandwidth()
    figures = {"copy TB/s": bandwidth / 1e9, "floor": harness.weight_bytes(base) / bandwidth}
    figures["base"] = ms_per_token(generator(base), 56, 2)
    with bare_in_our_loop(base) as model:
        figures["base, our loop"] = our_ms_per_token(model)
    with adapted(base) as model:
        return figures | {"AdaFuse": our_ms_per_token(model)}


def variants() -> dict[str, Any]:
    """The headline's model with other adapters and on the generic executor, and the memory that a call takes."""
    base = base_model()
    figures: dict[str, Any] = {"base": _with_memory(base, ms_per_token(generator(base), 56, 2))}
    with bare_in_our_loop(base) as model:
        figures["base, our loop"] = _with_memory(model, our_ms_per_token(model))
    for name, fp32 in (("AdaFuse", True), ("AdaFuse, bf16 banks", False)):
        with adapted(base, fp32=fp32) as model:
            figures[name] = _with_memory(model, our_ms_per_token(model)) | _route_statistics(model, rows=1)
            with baselines.generic_graph(model):
                figures[f"{name}, generic graph"] = our_ms_per_token(model, fused=False, repeats=2)
    for name, options in (("rank 64", {"r": 64, "lora_alpha": 64}), ("64 experts", {"num_experts": 64})):
        with adapted(base, **options) as model:
            figures[f"AdaFuse, {name}"] = our_ms_per_token(model)
    return figures


def shapes() -> dict[str, Any]:
    """Three shapes and three larger batches, against the bare base in our loop."""
    bandwidth = harness.copy_bandwidth()
    return {name: _in_our_loop(base_model(shape), rows, bandwidth) for name, (shape, rows) in CASES.items()}


def inductor() -> dict[str, Any]:
    """The same cases on the bare base: under Inductor in two ways, and on our kernels."""
    kinds = {"base, stock compiled": processes.stock_compiled, "base, our graph compiled": processes.our_graph_compiled}
    compiled = processes.run_in_turns(
        {f"{name}: {kind}": (kinds[kind], *CASES[name]) for name in CASES for kind in kinds}
    )
    figures = {name: {kind: compiled[f"{name}: {kind}"] for kind in kinds} for name in CASES}
    for name, (shape, rows) in CASES.items():
        with bare_in_our_loop(base_model(shape)) as model:
            figures[name]["base, our loop"] = our_ms_per_token(model, rows=rows, repeats=3)
    return figures


def context() -> dict[str, Any]:
    """A short text in a cache that has grown, and a long one."""
    base, bandwidth, length = base_model(), harness.copy_bandwidth(), 64 if TINY else 8192
    with adapted(base) as model:
        figures = {"small cache": our_ms_per_token(model)}
        generator(model, prompt=length // 2 - SHORT)(SHORT)
        figures["grown cache"] = our_ms_per_token(model)
        figures["8,192 tokens"] = our_ms_per_token(model, prompt=length - LONG // 2)
    cache_bytes = harness.cache_bytes(base, length)
    return figures | {"8,192 tokens, floor": (harness.weight_bytes(base) + cache_bytes) / bandwidth}


def first_call() -> dict[str, Any]:
    """Seconds of extra wait, in new processes."""
    with processes.no_compiled_kernels():
        job = (processes.first_call,)
        waits = processes.run_in_turns({"empty kernel cache": job, "warm kernel cache": job})
    return {name: wait[0] for name, wait in waits.items()} | {"new prompt length": waits["warm kernel cache"][1]}


def paper() -> dict[str, Any]:
    """The paper's comparisons, with bf16 banks: a router in every layer, and the three ways to merge."""
    base, bandwidth = base_model(), harness.copy_bandwidth()
    with adapted(base, fp32=False) as model:
        figures: dict[str, Any] = {"gather": our_ms_per_token(model)}
        with baselines.router_in_every_layer(model, graphed=False, kernels=False):
            figures["router in every layer, eager"] = ms_per_token(generator(model), 24, 1)
        for name, kernels in (("graph", False), ("graph and our kernels", True)):
            with baselines.router_in_every_layer(model, graphed=True, kernels=kernels):
                figures[f"router in every layer, {name}"] = our_ms_per_token(model, fused=False, long=72)
        figures["merge"] = our_ms_per_token(model, adafuse_strategy="merge", long=72, repeats=2)
        figures["merge, pinned"] = our_ms_per_token(model, adafuse_strategy="merge", experts="0", repeats=2)
        in_place = {"adafuse_strategy": "merge_inplace", "long": 72, "repeats": 2}  # two anchors in 64 tokens
        figures["merge_inplace"] = our_ms_per_token(model, **in_place)
        release_caches(model)
        with baselines.merging_layer_by_layer():
            figures["merge_inplace, layer by layer"] = our_ms_per_token(model, **in_place)
    with adapted(base) as model:
        return figures | {"the merge alone": _merge_alone(model, bandwidth)}


def alternatives() -> dict[str, Any]:
    """What PEFT offers today, with bf16 adapters of rank 16."""
    base = base_model()
    with adapted(base) as model:
        figures = {"AdaFuse": our_ms_per_token(model)}
    figures["base"] = ms_per_token(generator(base), 24, 2)
    with adapted(base, baselines.lora_config(16), fp32=False) as model:
        figures["PEFT LoRA"] = ms_per_token(generator(model), 24, 1)
    with baselines.saved_loras(base) as paths:
        figures["PEFT Arrow"] = ms_per_token(generator(baselines.arrow(paths)), 14, 1)
        figures["PEFT X-LoRA"] = ms_per_token(generator(baselines.xlora(paths)), 11, 1)
    return figures


def accuracy() -> dict[str, Any]:
    """Each strategy's relative error in the logits of 24 steps, against an fp32 pass, on one text and one route."""
    with adapted(base_model()) as model:
        text = generator(model)(24)

        def logits(strategy: str) -> torch.Tensor:
            def dictate(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
                return torch.zeros_like(scores).scatter(1, text[:, ids.shape[1], None], 1.0)

            options = {"logits_processor": [dictate], "output_logits": True, "return_dict_in_generate": True}
            return torch.cat(generator(model, adafuse_strategy=strategy, **options)(24).logits[1:])

        with record_routing(model) as route:
            logits("gather")
        outputs = {}
        for strategy in ("off", "gather", "merge"):
            with replay_routing(model, route.ids, route.weights):
                outputs[strategy] = logits(strategy)
        release_caches(model)
        with torch.no_grad(), record_routing(model.float()) as exact_route:
            model(text[:, :-1])
        with torch.no_grad(), replay_routing(model, route.ids, route.weights):
            exact = model(text[:, :-1]).logits[0, harness.PROMPT :]
    flips = (route.ids.sort().values != exact_route.ids.sort().values).any(-1).float().mean().item()
    return {name: ((out - exact).norm() / exact.norm()).item() for name, out in outputs.items()} | {"flips": flips}


def _in_our_loop(base: Any, rows: int, bandwidth: float) -> dict[str, Any]:
    harness.free_memory()
    figures: dict[str, Any] = {"floor": harness.weight_bytes(base) / bandwidth}
    with bare_in_our_loop(base) as model:
        figures["base, our loop"] = our_ms_per_token(model, rows=rows, repeats=3)
    # Four rows use all eight experts only if they are told to.
    pins = [{str(2 * row): 0.5, str(2 * row + 1): 0.5} for row in range(rows)] if rows == 4 else None
    with adapted(base) as model:
        figures["AdaFuse"] = our_ms_per_token(model, rows=rows, repeats=3, experts=pins)
        figures |= _route_statistics(model, rows, experts=pins)
        figures["AdaFuse, bf16 banks"] = our_ms_per_token(model.bfloat16(), rows=rows, repeats=3, experts=pins)
    return figures


def _with_memory(model: Any, per_token: float) -> dict[str, float]:
    figures = {"ms/token": per_token}
    if not TINY:
        torch.cuda.reset_peak_memory_stats()
        generator(model)(SHORT)
        figures["peak GB"] = torch.cuda.max_memory_allocated() / 1e9
    return figures


def _route_statistics(model: Any, rows: int, **options: Any) -> dict[str, float]:
    with record_routing(model) as record:
        generator(model, rows, **options)(LONG)
    ids = record.ids[:, harness.PROMPT :].sort().values
    changes = (ids[:, 1:] != ids[:, :-1]).any(-1).float().mean().item()
    if rows == 1 and changes < 0.5 and not TINY:
        warnings.warn(
            f"The route changes on only {changes:.0%} of the tokens, which flatters the merges.", stacklevel=1
        )
    in_use = sum(len(step.unique()) for step in ids.unbind(1)) / ids.shape[1]
    return {"route changes": changes, "experts in use": in_use}


def _merge_alone(model: Any, bandwidth: float) -> dict[str, float]:
    """Milliseconds to merge fp32 banks into all layers. It leaves the weights changed."""
    ops = reference if TINY else loader.load_package()
    route = (
        torch.tensor([1, 5], dtype=torch.int32, device=harness.DEVICE),
        torch.full((2,), 0.5, device=harness.DEVICE),
    )
    figures = {}
    for engine_class, old in ((Merge, None), (MergeInPlace, route)):
        table = engine_class(find_state(model), "default", ops, 2)._table
        figures[f"sgmm_merge, {engine_class.strategy}"] = harness.median_ms(lambda: ops.sgmm_merge(table, route, old))  # noqa: B023
    halves = [layer._replace(a=layer.a[:4].bfloat16(), b=layer.b[:4].bfloat16()) for layer in table.layers]
    pairs = [(layer.weight, layer.b.flatten(0, 1).T, layer.a.flatten(0, 1)) for layer in halves]
    figures["addmm_, operands ready"] = harness.median_ms(lambda: [weight.addmm_(b, a) for weight, b, a in pairs])
    return figures | {"floor": 2 * sum(target.nbytes for target in table.targets) / bandwidth}


if __name__ == "__main__":
    sections = (headline, variants, shapes, inductor, context, first_call, paper, alternatives, accuracy)
    harness.run_sections(__doc__, {section.__name__: section for section in sections}, "decode.json")
