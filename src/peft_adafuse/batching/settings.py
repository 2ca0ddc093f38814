"""Reads Transformers' generation and batching configurations as our `Sampling` and `Limits`."""

import dataclasses
import math
import random
from typing import Any

import torch

from .checks import check_sampling
from .request import Limits, Sampling

_ONLY_IN_TRANSFORMERS = (
    *("typical_p", "epsilon_cutoff", "eta_cutoff", "top_h", "sequence_bias", "bad_words_ids", "no_repeat_ngram_size"),
    *("forced_bos_token_id", "forced_eos_token_id", "begin_suppress_tokens", "exponential_decay_length_penalty"),
    *("remove_invalid_values", "renormalize_logits", "watermarking_config"),
)


def why_not_our_sampler(config: Any) -> str | None:
    for name in _ONLY_IN_TRANSFORMERS:
        if (value := getattr(config, name, None)) and not (name == "typical_p" and value == 1):
            return f"it uses `{name}`"
    return None


def limits_of(config: Any) -> Limits:
    """Transformers 5.17 calls a page a block. Its size matters to us only as the unit of `num_blocks`."""
    size = getattr(config, "page_size", None) or config.block_size
    graphs = config.use_cuda_graph
    given = {"step_tokens": config.max_batch_tokens, "running": config.max_requests_per_batch}
    return Limits(
        pages=config.num_blocks and -(-config.num_blocks * size // Limits.page_size),
        memory_share=config.max_memory_percent,
        graphs=graphs is None or (any(graphs) if isinstance(graphs, tuple) else graphs),
        reuses_prefixes=config.allow_block_sharing,
        **{name: value for name, value in given.items() if value is not None},
    )


def sampling_of(config: Any, batching: Any, own: dict[str, Any], child: str, name: str) -> Sampling:
    """The settings of the request `name`, of which `own` are its alone. Each `child` of a request draws differently.

    Without a seed in either, the stream starts from PyTorch's generator, so that `torch.manual_seed` repeats a run.
    """
    if unknown := own.keys() - {field.name for field in dataclasses.fields(Sampling)}:
        raise ValueError(f"A request takes no `{min(unknown)}`.")
    defaults = {"repetition_penalty": config.repetition_penalty}
    defaults["logit_bias"] = dict.fromkeys(config.suppress_tokens or (), -math.inf)
    if config.do_sample:
        defaults |= {setting: getattr(config, setting) for setting in ("top_k", "top_p", "min_p")}
        defaults["temperature"] = 1.0 if config.temperature is None else config.temperature
    sampling = Sampling(**{setting: value for setting, value in (defaults | own).items() if value is not None})
    check_sampling(sampling)
    if not sampling.temperature or (sampling.seed is not None and not child):
        return sampling
    if sampling.seed is not None or batching.seed is not None:
        start = f"{batching.seed}{name}" if sampling.seed is None else sampling.seed
        return dataclasses.replace(sampling, seed=random.Random(f"{start}{child}").getrandbits(63))
    return dataclasses.replace(sampling, seed=int(torch.randint(1 << 62, (), device="cpu")))
