"""What the benchmarks share: random models of real shapes, timers, and the results file."""

import argparse
import contextlib
import gc
import json
import re
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from peft import get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from peft_adafuse import AdaFuseConfig, last_decode

TINY = not torch.cuda.is_available()
"""Without a GPU the scripts run on toy models, which checks the scripts and measures nothing."""
DEVICE = torch.device("cpu" if TINY else "cuda:0")
PROMPT, LONG, SHORT = (8, 6, 2) if TINY else (128, 200, 8)
synchronize = torch.cpu.synchronize if TINY else torch.cuda.synchronize
LINEARS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]

_LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
_QWEN_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}
_SMALL_QWEN = {
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "Llama2-7B": ("llama", {}),
    "Mistral-7B": ("mistral", {}),
    "Qwen3-8B": ("qwen3", {**_QWEN_8B, "num_key_value_heads": 8}),
    "Qwen3-1.7B": ("qwen3", {**_SMALL_QWEN, "hidden_size": 2048, "intermediate_size": 6144}),
    "Qwen3-0.6B": ("qwen3", {**_SMALL_QWEN, "hidden_size": 1024, "intermediate_size": 3072}),
    "Llama3.2-1B": ("llama", {**_LLAMA_1B, "vocab_size": 128256, "tie_word_embeddings": True}),
}
_LIBRARIES = {"attention": "flash|sdpa|fmha|cudnn", "cuBLAS": "nvjet|gemm|cublas", "optimizer": "multi_tensor_apply"}
_TOY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 500, "head_dim": 16}


def base_model(shape: str = "Llama2-7B", device: torch.device = DEVICE, **overrides: Any) -> Any:
    family, sizes = SHAPES[shape]
    if TINY:
        sizes = {**_TOY, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = AutoConfig.for_model(family, max_position_embeddings=40960, pad_token_id=0, **sizes | overrides)
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@contextlib.contextmanager
def adapted(base: Any, config: Any = None, fp32: bool = True, **options: Any) -> Iterator[Any]:
    """`base` with an adapter for a while: by default 8 random experts of rank 16 on every linear, Top-2."""
    if config is None:
        options = {"num_experts": 8, "r": 16, "lora_alpha": 16, "init_weights": False, **options}
        config = AdaFuseConfig(task_type="CAUSAL_LM", **options)
    torch.manual_seed(1)
    with DEVICE:
        model = get_peft_model(base, config, autocast_adapter_dtype=fp32).eval()
    try:
        yield model
    finally:
        model.unload()
        free_memory()


@contextlib.contextmanager
def bare_in_our_loop(base: Any) -> Iterator[Any]:
    """The base model alone on our decoding loop, which needs an adapter to exist: the smallest, disabled."""
    one_layer = {"target_modules": ["o_proj"], "layers_to_transform": [0]}
    with adapted(base, num_experts=1, top_k=1, r=1, **one_layer) as model, model.disable_adapter():
        yield model


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def seconds(work: Callable[[], Any]) -> float:
    """With the garbage collector off, as in `timeit`: one full collection takes as long as 30 tokens."""
    gc.disable()
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    elapsed = time.perf_counter() - start
    gc.enable()
    return elapsed


def median_ms(work: Callable[[], Any], repeats: int = 5) -> float:
    work()
    return 1e3 * statistics.median(seconds(work) for _ in range(repeats))


def kernel_ms(work: Callable[[Callable[[], None]], Any]) -> Counter[str]:
    """The device's time by kind of kernel, from the moment when `work` calls its argument.

    Where two kernels overlap, the later one counts from the end of the earlier.
    """

    def start() -> None:
        synchronize()
        profile.start()

    profile = torch.profiler.profile()
    work(lambda: None)
    seconds(lambda: work(start))
    profile.stop()
    kernels = [event for event in profile.events() if event.device_type.name == "CUDA"]
    times: Counter[str] = Counter()
    end = 0.0
    for kernel in sorted(kernels, key=lambda event: event.time_range.start):
        ours = re.fullmatch(r"[a-z_]+", kernel.name)
        kind = (
            ours[0]
            if ours
            else next((kind for kind, names in _LIBRARIES.items() if re.search(names, kernel.name)), "other")
        )
        times[kind] += max(0, kernel.time_range.end - max(end, kernel.time_range.start)) / 1e3
        end = max(end, kernel.time_range.end)
    return times


def step_kernel_ms(generate: Callable[[int], Any]) -> dict[str, float]:
    """The same for one step: a call with four more tokens, less a short one."""
    short, long = (kernel_ms(lambda start: (start(), generate(new))) for new in (2, 6))  # noqa: B023
    return {kind: (long[kind] - short[kind]) / 4 for kind in long if long[kind] - short[kind] > 0.01}


def generator(model: Any, rows: int = 1, prompt: int = PROMPT, **options: Any) -> Callable[[int], Any]:
    """A function that greedily generates exactly so many tokens."""
    ids = torch.randint(5, 500 if TINY else 30000, (rows, prompt), generator=torch.Generator().manual_seed(2)).to(
        DEVICE
    )
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "do_sample": False} | options

    def generate(new: int) -> Any:
        output = model.generate(**inputs, max_new_tokens=new, min_new_tokens=new)
        if getattr(output, "sequences", output).shape[1] != prompt + new:
            raise RuntimeError("The answer ended early, so its time is for fewer tokens.")
        return output

    return generate


def ms_per_token(generate: Callable[[int], Any], long: int = LONG, repeats: int = 5) -> float:
    """Median wall clock of a long call minus that of a short one, over the difference in tokens."""
    long = min(long, LONG)
    generate(long)  # cuDNN's attention plans each length the first time that it meets it
    times = [(seconds(lambda: generate(long)), seconds(lambda: generate(SHORT))) for _ in range(repeats)]
    long_call, short_call = map(statistics.median, zip(*times, strict=True))
    return 1e3 * (long_call - short_call) / (long - SHORT)


def our_ms_per_token(model: Any, fused: bool = True, long: int = LONG, repeats: int = 5, **options: Any) -> float:
    """The same, and it fails if the path that it names isn't the one that ran."""
    result = ms_per_token(generator(model, **options), long, repeats)
    report = last_decode(model)
    if not TINY and not (report and report.graph and report.fused == fused and "failed" not in str(report.reason)):
        raise RuntimeError(f"The wrong path ran: {report}")
    return result


def require(model: Any, path: str) -> None:
    """Fail unless this field of the last call's report is true."""
    if not TINY and not getattr(report := last_decode(model), path):
        raise RuntimeError(f"The wrong path ran: {report}")


def keeping_every_cache() -> contextlib.AbstractContextManager:
    """A cache too large to keep between calls would be made, and its graphs captured, in every timed call."""
    return mock.patch("peft_adafuse.tuner.kept.MAX_MEMORY_SHARE", 1)


def copy_bandwidth() -> float:
    """Bytes read plus bytes written per millisecond, on a buffer far larger than L2."""
    buffer = torch.randn(2**16 if TINY else 2**30, device=DEVICE)
    return 20 * buffer.nbytes / median_ms(lambda: [buffer.mul_(1.0) for _ in range(10)])


def weight_bytes(base: Any) -> int:
    """What a step must read: every linear layer, the head included."""
    return sum(module.weight.nbytes for module in base.modules() if isinstance(module, torch.nn.Linear))


def cache_bytes(base: Any, tokens: int) -> int:
    config = base.config
    return 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * tokens


def run_sections(description: str, sections: dict[str, Callable[[], dict[str, Any]]], output: str) -> None:
    """The command line of a benchmark. Each section holds its own baselines, so compare only within one."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sections", nargs="*", metavar="section", help=f"of {', '.join(sections)}; all by default")
    parser.add_argument("--output", type=Path, default=Path(output), help="a JSON file; other sections in it are kept")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(sections):
        parser.error(f"unknown sections: {', '.join(sorted(unknown))}")
    for name in arguments.sections or sections:
        start = time.perf_counter()
        figures = json.loads(json.dumps(sections[name]()), parse_float=lambda text: float(f"{float(text):.4g}"))
        record(arguments.output, name, figures, start)
        free_memory()


def record(output: Path, name: str, figures: dict[str, Any], start: float) -> None:
    """Prints a section, and saves it with the card and the versions beside the file's other sections."""
    print(f"{name} ({time.perf_counter() - start:.0f} s): {json.dumps(figures)}", flush=True)
    machine = {"device": "CPU" if TINY else torch.cuda.get_device_name()}
    machine |= {library: version(library) for library in ("torch", "transformers", "peft")}
    results = json.loads(output.read_text()) if output.exists() else {}
    output.write_text(json.dumps(results | {name: {"machine": machine, **figures}}, indent=2) + "\n")
