"""What /metrics shows. No label takes its value from a request."""

from collections.abc import Callable, Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from nspeed import __version__

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)


class Metrics(Collector):
    def __init__(self, model_names: Iterable[str]) -> None:
        self.registry = registry = CollectorRegistry()
        self._totals: list[tuple[str, str, Callable[[], float]]] = []
        registry.register(self)
        ProcessCollector(registry=registry)
        served = Info("nspeed", "What is being served.", ["model"], registry=registry)
        for name in model_names:
            served.labels(name).info({"version": __version__})
        self.requests = Counter("nspeed_requests", "HTTP requests.", ["path", "status"], registry=registry)
        self.sequences = Counter("nspeed_sequences", "Choices that have ended.", ["reason"], registry=registry)
        self.prompt_tokens = Counter("nspeed_prompt_tokens", "Prompt tokens of finished choices.", registry=registry)
        self.cached_tokens = Counter("nspeed_cached_tokens", "Prompt tokens that were reused.", registry=registry)
        self.generated_tokens = Counter("nspeed_generated_tokens", "Tokens of ended choices.", registry=registry)
        self.first_token = Histogram(
            "nspeed_first_token_seconds",
            "From a request to a choice's first token.",
            buckets=_SECONDS,
            registry=registry,
        )
        self.between_tokens = Histogram(
            "nspeed_token_seconds", "A choice's mean time between tokens.", buckets=_SECONDS, registry=registry
        )

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(name, meaning, registry=self.registry).set_function(read)

    def total(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        """A counter that is kept elsewhere."""
        self._totals.append((name, meaning, read))

    def collect(self) -> list[Metric]:
        return [CounterMetricFamily(name, meaning, read()) for name, meaning, read in self._totals]
