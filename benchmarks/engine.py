"""The engine on prompts, large batches, sampling and many requests, with random bf16 weights of real shapes."""

import dataclasses
import functools
import itertools
import math
import random
import statistics
import tempfile
import time
from typing import Any
from unittest import mock

import adapters
import harness
import torch
from harness import LONG, PROMPT, SHORT, TINY, adapted, base_model, generator, median_ms, our_ms_per_token
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers import ContinuousBatchingConfig, DynamicCache, GenerationConfig

from peft_adafuse import last_decode
from peft_adafuse._compat.generation import CACHE
from peft_adafuse.schedule.building.guesser import Guesser

REQUESTS, LENGTHS = (6, (4, 12)) if TINY else (128, (100, 500))
PROMPTS, ROWS = ((8, 32), (2, 3)) if TINY else ((128, 512, 2048), (128, 256))
SAMPLED = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}


def prompts() -> dict[str, Any]:
    """Milliseconds to the first token through `generate`, by the prompt's length."""
    base = base_model()

    def first_tokens(model: Any) -> dict[int, float]:
        return {length: median_ms(functools.partial(generator(model, prompt=length), 1), 7) for length in PROMPTS}

    figures = {"base": first_tokens(base)}
    with adapted(base) as model:
        figures["AdaFuse"] = first_tokens(model)
        harness.require(model, "fused")
    return figures


def rows() -> dict[str, Any]:
    """Milliseconds for a step of many rows through `generate`, and its floor with the rows' cached tokens."""
    base, bandwidth, figures = base_model(), harness.copy_bandwidth(), {}
    cached = harness.cache_bytes(base, PROMPT + (LONG + SHORT) // 2)
    with adapted(base) as model, harness.keeping_every_cache():
        for count in ROWS:
            floor = (harness.weight_bytes(base) + count * cached) / bandwidth
            figures[count] = {"ms": our_ms_per_token(model, rows=count, repeats=1), "floor": floor}
    return figures


def sampling() -> dict[str, Any]:
    """Milliseconds for a step through the scheduler on the Qwen3-8B shape. One row also has a repetition penalty."""
    figures = {}
    with adapted(base_model("Qwen3-8B")) as model:
        for count in (1, 32):
            texts, own = _random_prompts([PROMPT] * count), {"repetition_penalty": 1.1} if count == 1 else {}

            figures[count] = {"greedy": _step_ms(model, texts, {}), "sampled": _step_ms(model, texts, SAMPLED | own)}
            harness.require(model, "fused")
    return figures


def beams() -> dict[str, Any]:
    """Milliseconds for a step of four beams, and for one of four rows, on the Qwen3-8B shape."""
    with adapted(base_model("Qwen3-8B")) as model:
        return {
            "rows": our_ms_per_token(model, rows=4, repeats=3),
            "beams": our_ms_per_token(model, repeats=3, num_beams=4),
        }


def returned_cache() -> dict[str, Any]:
    """Milliseconds to the first token on the Qwen3-8B shape: of a short prompt, and of 50 tokens after a cache."""
    held, new = (40, 5) if TINY else (4000, 50)
    with adapted(base_model("Qwen3-8B")) as model:
        cache, times = DynamicCache(config=model.config), []
        generator(model, prompt=held, **{CACHE: cache})(1)
        for _ in range(8):
            times.append(harness.seconds(functools.partial(generator(model, prompt=held + new, **{CACHE: cache}), 1)))
            cache.crop(-new)
        harness.require(model, "fused")
        return {
            "after a cache": 1e3 * statistics.median(times[1:]),
            "prompt": median_ms(functools.partial(generator(model), 1), 7),
        }


def own_head() -> dict[str, Any]:
    """New tokens per second for 32 clients on 32 pooled LoRAs of the Qwen3-8B shape, if one has its own `lm_head`."""
    base, names = base_model("Qwen3-8B"), adapters.NAMES
    with adapters.pooled(base, len(names)) as (pool, folder), tempfile.TemporaryDirectory() as other:
        weights = load_file(f"{folder}/adapter_model.safetensors")
        weights["base_model.model.lm_head.weight"] = -base.lm_head.weight.detach().cpu()
        save_file(weights, f"{other}/adapter_model.safetensors")
        dataclasses.replace(LoraConfig.from_pretrained(folder), modules_to_save=["lm_head"]).save_pretrained(other)
        pool.register("head", other)
        return {"without": _sustained(base, names), "with": _sustained(base, ["head", *names[1:]])}


def guessing() -> dict[str, Any]:
    """Milliseconds for a step, by the guesses that it checks; and for a token where no guess is right.

    Random weights give nearly even chances, so a sampled token is never one that was guessed.
    """
    with adapted(base_model()) as model:
        figures = {"plain": our_ms_per_token(model, repeats=3)}
        for guesses in (3, 7, 15):
            with mock.patch.object(Guesser, "wanted", 1 + guesses):
                figures[f"{guesses} guesses"] = ms_per_guessing_step(model)
        drawn: dict[str, Any] = {"repeats": 3, "do_sample": True, "top_k": 0}
        figures["sampled"] = our_ms_per_token(model, **drawn)
        figures["never right"] = our_ms_per_token(model, adafuse_speculate=True, **drawn)
    return figures | {"never right, over plain": figures["never right"] / figures["sampled"]}


def ms_per_guessing_step(model: Any) -> float:
    """Each call has a new prompt, or it would be guessed whole."""

    def call(new: int) -> tuple[float, float]:
        ids = torch.tensor(_random_prompts([PROMPT]), device=harness.DEVICE)
        options = {"max_new_tokens": new, "min_new_tokens": new, "do_sample": False, "adafuse_speculate": True}
        seconds = harness.seconds(lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **options))
        return seconds, (new - 1) / last_decode(model).tokens_per_step  # type: ignore[union-attr]

    pairs = [(call(LONG), call(SHORT)) for _ in range(4)][1:]
    harness.require(model, "graph")
    return 1e3 * statistics.median((long[0] - short[0]) / ((long[1] - short[1]) or math.nan) for long, short in pairs)


def repeatable() -> dict[str, Any]:
    """Milliseconds for a token and for a prompt; and how many of 16 greedy requests keep their bits among others."""
    prompts, figures = _random_prompts([random.randint(PROMPT // 2, PROMPT) for _ in range(REQUESTS)]), {}
    config = GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=min(64, LONG))
    batching = ContinuousBatchingConfig(return_logprobs=True)
    with adapted(base_model()) as model:
        for name, on in (("default", False), ("repeatable", True)):
            first = functools.partial(generator(model, prompt=PROMPTS[-1], adafuse_repeatable=on), 1)
            own = {"token": our_ms_per_token(model, repeats=3, adafuse_repeatable=on), "prompt": median_ms(first)}
            options = {"continuous_batching_config": batching, "adafuse_repeatable": on, "progress_bar": False}
            runs = [
                list(model.generate_batch(prompts[:count], config, **options).values())[:16] for count in (16, 48, 128)
            ]
            bits = [{(*one.generated_tokens, *one.logprobs) for one in same} for same in zip(*runs, strict=True)]
            figures[name] = own | {"the same": sum(len(one) == 1 for one in bits)}
    return figures | {"token over default": figures["repeatable"]["token"] / figures["default"]["token"]}


def profile() -> dict[str, Any]:
    """The device's milliseconds by kind of kernel: for a prompt, and for a step in the middle of an answer."""

    def prompt(length: int) -> dict[str, float]:
        generate = generator(model, prompt=length)
        return harness.kernel_ms(lambda start: (start(), generate(1)))

    def step(**options: Any) -> dict[str, float]:
        return harness.step_kernel_ms(generator(model, prompt=PROMPT + LONG // 2, **options))

    with adapted(base_model()) as model, harness.keeping_every_cache():
        figures = {f"{n} tokens": prompt(n) for n in PROMPTS}
        figures |= {f"{count} rows": step(rows=count) for count in (1, 16, *ROWS)}
        figures["repeatable"] = step(adafuse_repeatable=True)
        with mock.patch.object(Guesser, "wanted", 16):
            return figures | {"15 guesses": step(adafuse_speculate=True, do_sample=True, top_k=0)}


def requests() -> dict[str, Any]:
    """New tokens per second of a kept manager, for requests of many lengths that arrive at once."""
    base = base_model()
    with adapted(base) as model:
        figures = {"routed": _tokens_per_second(model.get_base_model(), [None] * REQUESTS)}
    with adapters.pooled(base, adapters.ROWS):
        names = [adapters.NAMES[index % adapters.ROWS] for index in range(REQUESTS)]
        return figures | {"pooled": _tokens_per_second(base, names)}


def stock_requests() -> dict[str, Any]:
    """The same requests on Transformers' engine and the bare base, with graphs."""
    return {"base": _tokens_per_second(base_model(), None)}


def _step_ms(model: Any, prompts: list[list[int]], settings: dict[str, Any]) -> float:
    """The median time between a request's tokens."""
    config = GenerationConfig(max_new_tokens=LONG, eos_token_id=-1, **settings)
    result, *_ = model.generate_batch(prompts, config, record_timestamps=True).values()
    return 1e3 * statistics.median(after - before for before, after in itertools.pairwise(result.timestamps))


def _random_prompts(lengths: list[int]) -> list[list[int]]:
    return [[random.randrange(5, 500) for _ in range(length)] for length in lengths]


def _sustained(model: Any, names: list[str]) -> float:
    """Each client asks again as soon as it has its answer. The clock runs for the last four of six rounds."""
    config, draw = GenerationConfig(do_sample=False, eos_token_id=-1), random.Random(0)
    batching, ends = (
        ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=512, max_requests_per_batch=len(names)),
        [],
    )
    with model.continuous_batching_context_manager(config, continuous_batching_config=batching) as manager:

        def ask(name: str) -> None:
            new = draw.randint(3 * PROMPT // 4, 5 * PROMPT // 4)
            manager.add_request(*_random_prompts([PROMPT]), f"{name} {len(ends)}", max_new_tokens=new, experts=name)

        for name in names:
            ask(name)
        while len(ends) <= 6 * len(names):
            if (result := manager.get_result()).error is not None:
                raise RuntimeError(result.error)
            ends.append((time.perf_counter(), manager.batcher.stats().new_tokens))
            ask(result.request_id.split()[0])
        if not TINY and not (manager.report.fused and manager.report.graph):
            raise RuntimeError(f"The wrong path ran: {manager.report}")
        manager.stop(hard_stop=True)
    (start, before), (end, after) = ends[2 * len(names)], ends[-1]
    return (after - before) / (end - start)


def _tokens_per_second(model: Any, experts: list[Any] | None) -> float:
    """The graphs are captured before the clock starts."""
    draw = random.Random(0)
    lengths, answers = ([draw.randint(*LENGTHS) for _ in range(REQUESTS)] for _ in range(2))
    config = GenerationConfig(do_sample=False, eos_token_id=-1)
    batching = ContinuousBatchingConfig(use_cuda_graph=not TINY, num_blocks=3 * REQUESTS, max_batch_tokens=2048)
    with model.continuous_batching_context_manager(config, continuous_batching_config=batching) as manager:

        def run(answers: list[int]) -> None:
            for index, (prompt, new) in enumerate(zip(_random_prompts(lengths), answers, strict=True)):
                manager.add_request(
                    prompt, max_new_tokens=new, **{} if experts is None else {"experts": experts[index]}
                )
            if sum(len(manager.get_result().generated_tokens) for _ in answers) != sum(answers):
                raise RuntimeError("Some requests failed.")

        run([2] * REQUESTS)
        seconds = harness.seconds(lambda: run(answers))
        if experts is not None and not TINY and not (manager.report.fused and manager.report.graph):
            raise RuntimeError(f"The wrong path ran: {manager.report}")
    return sum(answers) / seconds


if __name__ == "__main__":
    sections = (
        prompts,
        rows,
        sampling,
        beams,
        returned_cache,
        own_head,
        guessing,
        repeatable,
        profile,
        requests,
        stock_requests,
    )
    harness.run_sections(__doc__, {section.__name__: section for section in sections}, "engine.json")
