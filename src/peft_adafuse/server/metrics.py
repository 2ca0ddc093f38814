"""`/metrics`, in Prometheus' format."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60)
_GAUGES = {
    "running": ("requests_running", "Answers that are being written"),
    "waiting": ("requests_waiting", "Answers that wait for pages, slots or a place in the step"),
    "pages": ("cache_pages", "Pages in the cache"),
    "pages_used": ("cache_pages_used", "Pages that running answers use"),
}
_COUNTERS = {
    "steps": ("steps", "Passes through the model"),
    "prompt_tokens": ("prefix_queried_tokens", "Prompt tokens that were looked up among the kept prefixes"),
    "cached_tokens": ("prefix_hit_tokens", "Prompt tokens that came from a kept prefix"),
    "set_aside": ("requests_set_aside", "Times that an answer gave up its pages, to be computed again"),
    "guessed_tokens": ("guessed_tokens", "Tokens of answers that were guessed right, and so needed no step"),
    "hits": ("pool_hits", "Times that a request found its LoRA in a slot"),
    "loads": ("pool_loads", "Times that a LoRA was put into a slot"),
    "evictions": ("pool_evictions", "Times that a LoRA lost its slot"),
}
"""By their names in the batcher's and the pool's statistics."""


class Metrics:
    """The server's counters. A request adds to them when it ends, so that they cost nothing for each token."""

    def __init__(self) -> None:
        disable_created_metrics()
        self._registry = registry = CollectorRegistry()
        self._stats: dict[str, int] = {}

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"adafuse_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"adafuse_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        self.requests = counter("requests", "Requests that have ended", "status")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of prompts")
        self.completion_tokens = counter("completion_tokens", "Tokens of answers")
        self.expert_tokens = counter("expert_tokens", "Each expert's share of the tokens of answers", "expert")
        self.base_tokens = counter("base_tokens", "The share of the tokens of answers that no expert had")
        self.abstentions = counter("abstentions", "Prompts that the turn router left to the base")
        self.first_token = histogram("time_to_first_token", "From a request's arrival to its first token")
        self.per_token = histogram("time_per_output_token", "An answer's mean time from one token to the next")
        registry.register(self)

    def render(self, stats: dict[str, int]) -> bytes:
        """`stats` come from the model's process."""
        self._stats = stats
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        for family, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for key, (name, meaning) in table.items():
                if key in self._stats:
                    yield family(f"adafuse_{name}", meaning, self._stats[key])
        if own := self._stats.get("new_tokens", 0) - self._stats.get("guessed_tokens", 0):
            meaning = "Tokens that a step has given an answer, on average"
            yield GaugeMetricFamily("adafuse_tokens_per_step", meaning, self._stats["new_tokens"] / own)
