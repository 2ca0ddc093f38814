"""The model's process: it loads, warms up, says what it serves, and then takes requests until it is told to stop."""

import contextlib
import multiprocessing
import signal
from collections.abc import Iterator
from typing import Any

import torch
from transformers import GenerationConfig

from .._compat.server import Engine, GenerationState, run_until_parent_exits, set_torch_threads_for_serving
from ..generate.hook import last_decode
from ..tuner.state import find_state
from .batch import Batch
from .loading import Sources
from .runner import Job, Runner
from .settings import Offer, Sampling, Settings

STOP_SECONDS = 10
DEFAULT_CONTEXT = 4096
"""For models whose configuration sets no limit."""
_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")
_HARMLESS = (*_TOKENS, "do_sample", "temperature", "top_k", "top_p", "max_length", "max_new_tokens", "use_cache")


@contextlib.contextmanager
def running_model(settings: Settings) -> Iterator[tuple[Engine, Offer]]:
    """Start the process, and wait until it can serve."""
    sources, spawn = Sources.find(settings), multiprocessing.get_context("spawn")
    requests, results, (reader, writer) = spawn.Queue(), spawn.Queue(), spawn.Pipe(duplex=False)
    arguments = (_main, settings, sources, requests, results, writer)
    (process := spawn.Process(target=run_until_parent_exits, args=arguments, name="model")).start()
    writer.close()
    try:
        try:
            if isinstance(offer := reader.recv(), str):
                raise ValueError(offer)
        except EOFError:
            raise OSError("The model's process ended while it was loading. It may have run out of memory.") from None
        yield Engine(sources.base, sources.loader, process, requests, results), offer
        requests.put(("stop", None))
        process.join(STOP_SECONDS)
    finally:
        requests.cancel_join_thread()
        process.kill()
        process.join()


def _main(settings: Settings, sources: Sources, requests: Any, results: Any, ready: Any) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # supervisors signal the whole group, and the parent ends us
    results.cancel_join_thread()
    try:
        model, batch, offer = _prepare(settings, sources)
    except Exception as error:
        return ready.send(str(error) or repr(error))
    with contextlib.closing(Runner(model, batch, lambda *message: results.put(message))) as runner:
        ready.send(offer)
        for method, number, *arguments in iter(requests.get, ("stop", None)):
            if method == "cancel":
                runner.cancel(number)
            else:
                runner.submit(Job(number, **arguments[0]))


def _prepare(settings: Settings, sources: Sources) -> tuple[Any, Batch | None, Offer]:
    model, _ = sources.load(settings)
    set_torch_threads_for_serving(model.device)
    context = GenerationState(max_model_len=settings.max_model_len).context_length(model.config) or DEFAULT_CONTEXT
    experts, routed, notes = _describe(model, settings)
    notes.insert(0, f"Loaded {sources.base} in {str(model.dtype).removeprefix('torch.')} on {model.device}.")
    model.generation_config.num_beams = model.generation_config.num_return_sequences = None
    own, vocabulary = model.generation_config, model.config.get_text_config().vocab_size
    defaults = Sampling(1.0 if own.temperature is None else own.temperature, own.top_k or vocabulary, own.top_p or 1.0)

    batch, refusal = None, "`--no-continuous-batching` was given"
    if settings.continuous_batching is not False:
        try:
            batch = Batch(model, settings, context)
        except Exception as error:
            if settings.continuous_batching or settings.batching:
                raise
            refusal = f"continuous batching can't run this model ({error})"
    if batch is None:
        notes.append(f"Concurrent requests wait their turn, because {refusal}.")
    else:
        context = min(context, batch.capacity)
        graphs = "with" if any(batch.manager.continuous_batching_config.cuda_graph_booleans) else "without"
        notes.append(f"Concurrent requests use continuous batching, on {batch.attention}, {graphs} CUDA graphs.")
        notes += _drop_unbatchable_defaults(model)
    with contextlib.nullcontext() if batch is None else batch.paused():
        notes.append(_warm_up(model, None if routed else {}))
    notes.append(f"A request may have {context} tokens, prompt and answer.")
    return model, batch, Offer(experts, routed, context, vocabulary, defaults, bool(own.do_sample), notes)


def _describe(model: Any, settings: Settings) -> tuple[list[str], bool, list[str]]:
    if (state := find_state(model)).residency is not None:
        note = (
            f"A pool of {len(settings.loras)} LoRAs has {settings.max_resident} slots. Each is read on its first use."
        )
        return list(settings.loras), False, [note]
    config = state.config(adapter := state.require_adapter())
    notes = [f"The adapter {settings.adapter} has {config.num_experts} experts."]
    if not (ready := state.router_is_ready(adapter)):
        notes.append("Its router is untrained, so there is no model `auto`.")
    if config.modules_to_save or config.trainable_token_indices:
        notes.append("Its `modules_to_save` and trained tokens apply to the model `base` too.")
    return config._names, ready and state.router(adapter) is not None, notes


def _warm_up(model: Any, experts: Any) -> str:
    prompt = torch.ones(1, 2, dtype=torch.long, device=model.device)
    model.generate(prompt, attention_mask=prompt, experts=experts, min_new_tokens=3, max_new_tokens=3, do_sample=False)
    report = last_decode(model)
    assert report is not None
    path = "the fused step" if report.fused else "the generic graph" if report.graph else "PyTorch, without a graph"
    path = "Transformers' own loop" if report.strategy == "off" else path
    return f"A lone request decodes on {path}" + (f", because {report.reason}." if report.reason else ".")


def _drop_unbatchable_defaults(model: Any) -> list[str]:
    """So that an answer doesn't depend on whether its request was alone."""
    own = model.generation_config
    model.generation_config = GenerationConfig(**{name: getattr(own, name) for name in _TOKENS})
    lost = [
        f"{name}={value}"
        for name, value in own.to_diff_dict().items()
        if value and name not in (*_HARMLESS, "transformers_version") and not name.startswith("_")
    ]
    return [f"The model's {', '.join(lost)} will apply only with `--no-continuous-batching`."] if lost else []
