"""Reads Transformers' generation and batching configurations as our `Request` and `Limits`."""

import copy
import dataclasses
import math
import random
from collections.abc import Mapping
from typing import Any

import numpy
import torch
from transformers import GenerationConfig

from ..._compat import batching
from ...sampling.bias import Bias
from ...sampling.settings import Sampling
from ...schedule.checks import check_sampling
from ...schedule.request import Limits, Request

REFUSED = {
    "num_beams": 1,
    "guidance_scale": 1,
    **dict.fromkeys(("constraints", "force_words_ids", "penalty_alpha", "dola_layers"), 0),
    **dict.fromkeys(("stop_strings", "token_healing", "max_time"), 0),
}
"""Settings that change `generate`'s tokens and that a batch can't follow, each with the value that does nothing."""
NEED_PROCESSORS = {
    **dict.fromkeys(("typical_p", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("remove_invalid_values", "renormalize_logits"), False),
    **dict.fromkeys(("top_h", "sequence_bias", "bad_words_ids", "forced_bos_token_id", "forced_eos_token_id")),
    **dict.fromkeys(("begin_suppress_tokens", "exponential_decay_length_penalty", "watermarking_config")),
}
"""Those that our sampler lacks, in the same form."""
_WARPERS = ("temperature", "top_k", "top_p", "min_p")


class RequestMaker:
    """Makes requests that get what `generate` gives with `config`, and refuses a `config` for which they wouldn't.

    Attributes:
        config: With the model's settings and Transformers' defaults filled in, but for the default length.
    """

    def __init__(self, model: Any, config: GenerationConfig, batching_config: Any) -> None:
        self._model, self._batching = model, batching_config
        self.config = whole = batching.with_defaults(model, config)
        if config.max_length is None:
            whole.max_length = model.generation_config.max_length
        refused = _in_use(whole, REFUSED) + ["cache_implementation"] * (whole.cache_implementation == "quantized")
        if refused:
            setting = f"`{refused[0]}={getattr(whole, refused[0])!r}`"
            raise ValueError(f"Continuous batching can't follow {setting}. Leave it out, or use `generate`.")
        self._needs_processors = bool(_in_use(whole, NEED_PROCESSORS))
        self._tokens = range(model.config.get_text_config().vocab_size)
        suppressed = filter(self._tokens.__contains__, map(int, whole.suppress_tokens or ()))
        self._suppressed = Bias(dict.fromkeys(suppressed, -math.inf))

    def sampling(self, own: Mapping[str, Any]) -> Sampling:
        """The configuration's, with the settings that a request has of its `own`."""
        if unknown := own.keys() - {field.name for field in dataclasses.fields(Sampling)}:
            raise ValueError(f"A request takes no `{min(unknown)}`.")
        names = ("repetition_penalty", *(_WARPERS if self.config.do_sample else ()))
        given = {name: getattr(self.config, name) for name in names} | dict(own)
        bias = Bias({**own["logit_bias"], **self._suppressed}) if own.get("logit_bias") else self._suppressed
        given = {name: value for name, value in given.items() if value is not None}
        sampling = dataclasses.replace(Sampling(**given), logit_bias=bias)
        check_sampling(sampling)
        return sampling

    def seeded(self, sampling: Sampling, name: str, child: str) -> Sampling:
        """For the request `name`, each `child` of which draws differently.

        Without any seed, the stream starts from PyTorch's generator, so that `torch.manual_seed` repeats a run.
        """
        if not sampling.temperature or (sampling.seed is not None and not child):
            return sampling
        if sampling.seed is not None or self._batching.seed is not None:
            start = f"{self._batching.seed}{name}" if sampling.seed is None else sampling.seed
            return dataclasses.replace(sampling, seed=random.Random(f"{start}{child}").getrandbits(63))
        return dataclasses.replace(sampling, seed=int(torch.randint(1 << 62, (), device="cpu")))

    def request(
        self, prompt: list[int], sampling: Sampling, most: int | None, ends: int | list[int] | None, capacity: int
    ) -> Request:
        """`most` and `ends` stand in for `max_new_tokens` and `eos_token_id`."""
        config = self.config
        most = config.max_new_tokens if most is None else most
        if most is None and config.max_length is not None and config.max_length <= len(prompt):
            raise ValueError(f"The prompt has {len(prompt)} tokens, and `max_length` is {config.max_length}.")
        if most is None:
            most = max(1, min(capacity, config.max_length or capacity) - len(prompt))
        least = max(0, config.min_length - len(prompt)) if config.min_new_tokens is None else config.min_new_tokens
        ends = config.eos_token_id if ends is None else ends
        end_tokens = frozenset(filter(self._tokens.__contains__, () if ends is None else numpy.ravel(ends).tolist()))
        logprobs = 0 if self._batching.return_logprobs else None
        request = Request(prompt, most, None, sampling, end_tokens, logprobs=logprobs, min_new_tokens=least)
        return self._with_processors(request) if self._needs_processors else request

    def _with_processors(self, request: Request) -> Request:
        """Their order matters, so they take over every setting that Transformers knows."""
        config, own = copy.copy(self.config), request.sampling
        config.do_sample, config.temperature, config.top_k = own.temperature > 0, float(own.temperature), own.top_k
        config.top_p, config.min_p, config.repetition_penalty = (
            own.top_p,
            own.min_p or None,
            float(own.repetition_penalty),
        )
        config.max_length, config.min_length = len(request.prompt) + request.max_new_tokens, 0
        config.min_new_tokens, config.eos_token_id = request.min_new_tokens, sorted(request.end_tokens) or None
        bias = own.logit_bias
        if self._suppressed:
            bias = {token: added for token, added in bias.items() if token not in self._suppressed}
        rest = Sampling(1.0, own.frequency_penalty, own.presence_penalty, bias, float(config.do_sample), seed=own.seed)
        processors = batching.processors_for(self._model, config, request.prompt)
        return dataclasses.replace(request, sampling=rest, min_new_tokens=0, processors=processors)


def _in_use(config: GenerationConfig, neutral: Mapping[str, Any]) -> list[str]:
    return [name for name, value in neutral.items() if getattr(config, name, None) not in (None, value, [])]


def limits_of(config: Any, repeatable: bool) -> Limits:
    """Transformers 5.17 calls a page a block. Its size matters to us only as the unit of `num_blocks`."""
    size = getattr(config, "page_size", None) or config.block_size
    graphs = config.use_cuda_graph
    given = {"step_tokens": config.max_batch_tokens, "running": config.max_requests_per_batch}
    return Limits(
        pages=config.num_blocks and -(-config.num_blocks * size // Limits.page_size),
        memory_share=config.max_memory_percent,
        graphs=graphs is None or (any(graphs) if isinstance(graphs, tuple) else graphs),
        reuses_prefixes=config.allow_block_sharing,
        repeatable=repeatable,
        **{name: value for name, value in given.items() if value is not None},
    )
