"""The engine on prompts, large batches, sampling and many requests, with random bf16 weights of real shapes."""

import functools
import itertools
import math
import random
import statistics
from collections.abc import Callable
from typing import Any
from unittest import mock

import adapters
import harness
from harness import LONG, PROMPT, SHORT, TINY, adapted, base_model, generator, median_ms, our_ms_per_token
from transformers import ContinuousBatchingConfig, GenerationConfig

from peft_adafuse.schedule.guesser import Guesser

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


def guessing() -> dict[str, Any]:
    """Milliseconds for a step that checks guesses, and for a token of a text in which no guess is right."""

    def dictated(ids: Any, scores: Any) -> Any:
        scores[:, 5 + ids.shape[1] * 7 % 400] = math.inf  # never the end token
        return scores

    with adapted(base_model()) as model:

        def measure(**options: Any) -> float:
            return our_ms_per_token(model, repeats=3, logits_processor=[dictated], **options)

        figures = {"plain": measure()}
        with mock.patch.object(Guesser, "_successor", lambda guesser, last: 499):
            figures["never right"] = measure(adafuse_speculate=True)
            with mock.patch.object(Guesser, "pays", True):
                figures["with 7 guesses"] = measure(adafuse_speculate=True)
    return figures


def profile() -> dict[str, Any]:
    """The device's milliseconds by kind of kernel: for a prompt, and for a step in the middle of an answer."""

    def prompt(length: int) -> dict[str, float]:
        generate = generator(model, prompt=length)
        return harness.kernel_ms(lambda start: (start(), generate(1)))

    def step(**options: Any) -> dict[str, float]:
        def work(start: Callable[[], None]) -> None:
            def start_after_prompt(ids: Any, scores: Any) -> Any:
                if ids.shape[1] == length:
                    start()
                return scores

            generator(model, prompt=length, logits_processor=[start_after_prompt], **options)(1 + SHORT)

        length = PROMPT + LONG // 2
        return {kind: ms / SHORT for kind, ms in harness.kernel_ms(work).items()}

    with adapted(base_model()) as model, harness.keeping_every_cache():
        figures = {f"{n} tokens": prompt(n) for n in PROMPTS}
        figures |= {f"{count} rows": step(rows=count) for count in (1, 8, *ROWS)}
        with mock.patch.object(Guesser, "_successor", lambda guesser, last: 499):
            return figures | {"7 guesses": step(adafuse_speculate=True)}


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
    sections = (prompts, rows, sampling, guessing, profile, requests, stock_requests)
    harness.run_sections(__doc__, {section.__name__: section for section in sections}, "engine.json")
