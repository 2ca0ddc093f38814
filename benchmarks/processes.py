"""Measurements that need a process of their own: Inductor, which takes a minute to compile, and a first call.

The workers prepare at the same time. They then take turns, so each is timed alone.
"""

import contextlib
import functools
import multiprocessing
import os
import re
import tempfile
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import baselines
import torch
from harness import (
    LONG,
    PROMPT,
    SHORT,
    adapted,
    bare_in_our_loop,
    base_model,
    free_memory,
    generator,
    keeping_every_cache,
    ms_per_token,
    our_ms_per_token,
    seconds,
)
from transformers import CompileConfig

from peft_adafuse import release_caches

Measure = Iterator[Callable[[], Any]]


def _folded(shape: str) -> Any:
    """A model whose blocks all use the memory of one, so that a dozen fit on the GPU while they compile."""
    model, small = base_model(shape, torch.device("meta")), base_model(shape, num_hidden_layers=1)
    weights = small.state_dict()
    model.load_state_dict({key: weights[re.sub(r"\.\d+\.", ".0.", key)] for key in model.state_dict()}, assign=True)
    model.model.rotary_emb = small.model.rotary_emb
    return model


def _unfolded(model: Any) -> Any:
    for parameter in model.get_decoder().layers.parameters():
        parameter.data = torch.randn_like(parameter) * 0.02 if parameter.ndim > 1 else parameter.clone()
    return model


@contextlib.contextmanager
def stock_compiled(shape: str, rows: int) -> Measure:
    model, options = _folded(shape), {"cache_implementation": "static", "max_cache_len": PROMPT + LONG}
    for _ in range(2):
        generator(model, rows, **options)(SHORT)
    yield lambda: ms_per_token(generator(_unfolded(model), rows, **options), repeats=2)


@contextlib.contextmanager
def our_graph_compiled(shape: str, rows: int) -> Measure:
    options = {"rows": rows, "compile_config": CompileConfig(dynamic=False)}
    keep_all = keeping_every_cache()  # a smaller cache would compile again
    with bare_in_our_loop(_folded(shape)) as model, baselines.generic_graph(model), keep_all:
        generator(model, **options)(LONG)
        release_caches(model)
        free_memory()
        yield lambda: our_ms_per_token(_unfolded(model), fused=False, repeats=2, **options)


@contextlib.contextmanager
def no_compiled_kernels() -> Iterator[None]:
    """New processes start with empty caches: ours, and the one that NVRTC has had since CUDA 12.9."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, ADAFUSE_KERNEL_CACHE=f"{folder}/ours", CUDA_CACHE_PATH=f"{folder}/nvrtc"),
    ):
        yield


@contextlib.contextmanager
def first_call() -> Measure:
    """Seconds that the first call takes beyond a later one, and that a new prompt length does."""
    with adapted(base_model()) as model:
        prompts = (PROMPT, PROMPT * 3 // 4)
        for prompt in prompts:  # PyTorch's own start-up, for each length too, is the base model's as well
            generator(model, prompt=prompt, adafuse_strategy="off")(2)
        calls = [functools.partial(generator(model, prompt=prompt), SHORT) for prompt in prompts]
        yield lambda: [seconds(call) - seconds(call) for call in calls]


def run_in_turns(jobs: dict[str, tuple[Any, ...]]) -> dict[str, Any]:
    """Each job is one of the functions above, and its arguments."""
    context, pipes = multiprocessing.get_context("spawn"), {}
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    for name, job in jobs.items():
        pipes[name], far_end = context.Pipe()
        context.Process(target=_work, args=(far_end, *job), daemon=True).start()
        far_end.close()
    results = {name: pipe.recv() for name, pipe in pipes.items()}
    for name, pipe in pipes.items():
        if results[name] is None:
            pipe.send(None)
            results[name] = pipe.recv()
        print(f"  {name}: {results[name]}", flush=True)
    return results


def _work(pipe: Any, job: Callable[..., Any], *arguments: Any) -> None:
    try:
        with job(*arguments) as measure:
            pipe.send(None)
            pipe.recv()
            pipe.send(measure())
            os._exit(0)  # frees the GPU's memory for the next one at once
    except Exception:
        pipe.send(f"failed: {traceback.format_exc(limit=-2)}")
